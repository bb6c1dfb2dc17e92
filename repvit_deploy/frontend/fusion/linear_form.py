"""Represent a tensor as one convolution of a source tensor, and apply linear operators to that representation.

output[y]  =  bias + sum over k of weight[k] * source[stride * y + k - padding_before], with zeros outside the source

No function edits the graph.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from repvit_deploy.frontend.fusion.rule import require_condition

type Pair = tuple[int, int]  # (height, width)

# Relative to the largest weight: the rounding error left when a bias is canceled by a separately computed copy.
_ZERO_BIAS_TOLERANCE = 1e-12


def convert_to_pair(values: Iterable[int]) -> Pair:
    height, width = values
    return height, width


@dataclass(frozen=True)
class LinearForm:
    """An undilated 2D convolution. On the meta device it has only shapes, which gives its FLOPs without arithmetic."""

    weight: Tensor
    bias: Tensor
    groups: int
    stride: Pair = (1, 1)
    padding_before: Pair = (0, 0)
    padding_after: Pair = (0, 0)

    @classmethod
    def create_identity(cls, channel_count: int, device: str) -> Self:
        weight = torch.ones(channel_count, 1, 1, 1, dtype=torch.float64, device=device)
        return cls(weight, weight.new_zeros(channel_count), channel_count)

    @property
    def kernel_size(self) -> Pair:
        return convert_to_pair(self.weight.shape[2:])

    def merge_groups(self, groups: int) -> Self:
        """Return the same function with only `groups` groups, each with a block-diagonal weight."""
        merge_factor = self.groups // groups
        if merge_factor == 1:
            return self
        blocks = self.weight.unflatten(0, (groups, merge_factor, -1))
        identity = torch.eye(merge_factor, dtype=blocks.dtype, device=blocks.device)
        # The axes are (group, output block, output channel, input block, input channel, height, width).
        block_diagonal = blocks[:, :, :, None] * identity[None, :, None, :, None, None, None]
        return replace(self, weight=block_diagonal.flatten(0, 2).flatten(1, 2), groups=groups)

    def append_affine(self, scale: Tensor, shift: Tensor) -> Self:
        """Return the form of `scale * output + shift`."""
        scale = scale.to(self.bias.device)
        shift = shift.to(self.bias.device)
        return replace(self, weight=self.weight * scale.reshape(-1, 1, 1, 1), bias=self.bias * scale + shift)

    def append_padding(self, before: Pair, after: Pair) -> Self:
        """Return the form of the zero-padded output; a negative width crops.

        Raise `MatchFailure` unless the convolution itself evaluates to zero at the added positions.
        """
        for axis, size in enumerate(self.kernel_size):
            for width, padding in ((before[axis], self.padding_before[axis]), (after[axis], self.padding_after[axis])):
                require_condition(width <= 0 or padding >= size - 1, "padding after a kernel would change the border")
        if max(*before, *after) > 0 and not self.bias.is_meta:
            has_zero_bias = self.bias.abs().max() <= _ZERO_BIAS_TOLERANCE * self.weight.abs().max()
            require_condition(has_zero_bias, "padding after a bias would change the border")
        return replace(
            self,
            padding_before=convert_to_pair(
                self.padding_before[axis] + before[axis] * self.stride[axis] for axis in (0, 1)
            ),
            padding_after=convert_to_pair(
                self.padding_after[axis] + after[axis] * self.stride[axis] for axis in (0, 1)
            ),
        )

    def append_conv(self, conv: "LinearForm") -> Self:
        """Return the form of `conv` applied to the output."""
        groups = math.gcd(self.groups, conv.groups)
        inner = self.append_padding(conv.padding_before, conv.padding_after).merge_groups(groups)
        outer = conv.merge_groups(groups)
        # Each outer tap adds a copy of the inner kernel, offset by the inner stride: a transposed convolution.
        outer_taps = outer.weight.unflatten(0, (groups, -1)).transpose(0, 1).flatten(1, 2)
        weight = functional.conv_transpose2d(outer_taps, inner.weight, stride=inner.stride, groups=groups)
        propagated_bias = outer.weight.sum((2, 3)).unflatten(0, (groups, -1)) @ inner.bias.reshape(groups, -1, 1)
        return replace(
            inner,
            weight=weight.unflatten(1, (groups, -1)).transpose(0, 1).flatten(0, 1),
            bias=outer.bias + propagated_bias.flatten(),
            stride=convert_to_pair(inner.stride[axis] * outer.stride[axis] for axis in (0, 1)),
        )


def add_forms(left: LinearForm, right: LinearForm) -> LinearForm:
    """Return the form of the sum of two outputs."""
    left, right = _align_forms([left, right], math.gcd(left.groups, right.groups))
    return replace(left, weight=left.weight + right.weight, bias=left.bias + right.bias)


def concatenate_forms(*forms: LinearForm) -> LinearForm:
    """Return the form of the outputs of `forms` concatenated along the channel axis."""
    aligned_forms = _align_forms(forms, groups=1)
    weight = torch.cat([form.weight for form in aligned_forms])
    bias = torch.cat([form.bias for form in aligned_forms])
    return replace(aligned_forms[0], weight=weight, bias=bias)


def _align_forms(forms: Sequence[LinearForm], groups: int) -> list[LinearForm]:
    """Convert `forms` to `groups` groups and to a common kernel size and padding."""
    require_condition(len({form.stride for form in forms}) == 1, "the branches differ in stride")
    size_changes = {
        tuple(form.padding_before[axis] + form.padding_after[axis] - form.kernel_size[axis] for axis in (0, 1))
        for form in forms
    }
    require_condition(len(size_changes) == 1, "the branches differ in output size")
    before = convert_to_pair(max(form.padding_before[axis] for form in forms) for axis in (0, 1))
    after = convert_to_pair(max(form.padding_after[axis] for form in forms) for axis in (0, 1))
    aligned_forms = []
    for form in forms:
        kernel_padding = []
        for axis in (1, 0):  # `functional.pad` lists the last axis first
            kernel_padding += [before[axis] - form.padding_before[axis], after[axis] - form.padding_after[axis]]
        weight = functional.pad(form.merge_groups(groups).weight, kernel_padding)
        aligned_forms.append(replace(form, weight=weight, groups=groups, padding_before=before, padding_after=after))
    return aligned_forms
