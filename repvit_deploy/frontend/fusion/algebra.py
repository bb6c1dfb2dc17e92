"""Arithmetic on the weights of layers. No function edits the graph or modifies a tensor of its arguments."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from repvit_deploy.frontend.graph.matchers import Layer


def _scale_weight(layer: Layer, scale: Tensor, weight_axis: int) -> Tensor:
    """Return the weight of `layer` multiplied by the per-channel `scale` along `weight_axis` (0 or 1) of each group."""
    grouped_weight = layer.weight.unflatten(0, (layer.groups, -1))
    scale_shape = [layer.groups] + [1] * layer.weight.ndim
    scale_shape[weight_axis + 1] = -1
    return (grouped_weight * scale.reshape(scale_shape)).flatten(0, 1)


def append_affine(layer: Layer, scale: Tensor, shift: Tensor) -> Layer:
    """Return the layer that computes `scale * layer(x) + shift`."""
    scale = scale.expand(layer.out_channels)
    output_axis = 1 if layer.is_transposed else 0
    return replace(layer, weight=_scale_weight(layer, scale, output_axis), bias=layer.bias * scale + shift)


def prepend_affine(layer: Layer, scale: Tensor, shift: Tensor) -> Layer:
    """Return the layer that computes `layer(scale * x + shift)`.

    A nonzero `shift` requires that `layer` is neither padded nor transposed, so that every tap reads the input.
    """
    bias = layer.bias
    if shift.any():
        bias = bias + _scale_weight(layer, shift.expand(layer.in_channels), 1).flatten(1).sum(1)
    input_axis = 0 if layer.is_transposed else 1
    return replace(layer, weight=_scale_weight(layer, scale.expand(layer.in_channels), input_axis), bias=bias)


def create_identity_layer(layer: Layer) -> Layer:
    """Return a 1x1 layer that outputs its input, with the groups and output channels of `layer`."""
    spatial_rank = len(layer.kernel_size)
    group_size = layer.out_channels // layer.groups
    ones = (1,) * spatial_rank
    weight = torch.eye(group_size, dtype=torch.float64).repeat(layer.groups, 1).reshape(-1, group_size, *ones)
    return replace(layer, weight=weight, bias=0 * layer.bias, stride=ones, padding=(0,) * spatial_rank, dilation=ones)


def get_kernel_center(layer: Layer) -> tuple[int, ...]:
    """Return, for each spatial axis, twice the offset of the kernel's center from the output position."""
    geometry = zip(layer.kernel_size, layer.dilation, layer.padding, strict=True)
    return tuple(dilation * (size - 1) - 2 * padding for size, dilation, padding in geometry)


def add_layers(layers: Sequence[Layer]) -> Layer:
    """Sum `layers`, which share their input, stride, groups and kernel center, using the largest possible dilation."""
    first_layer = layers[0]
    padding = []
    dilation = []
    kernel_size = []
    for axis in range(len(first_layer.kernel_size)):
        tap_offsets = {
            tap * layer.dilation[axis] - layer.padding[axis]
            for layer in layers
            for tap in range(layer.kernel_size[axis])
        }
        first_offset = min(tap_offsets)
        step = math.gcd(*(offset - first_offset for offset in tap_offsets)) or 1
        padding.append(-first_offset)
        dilation.append(step)
        kernel_size.append((max(tap_offsets) - first_offset) // step + 1)
    weight = first_layer.weight.new_zeros(*first_layer.weight.shape[:2], *kernel_size)
    for layer in layers:
        window = [slice(None)] * 2
        for axis, step in enumerate(dilation):
            start = (padding[axis] - layer.padding[axis]) // step
            tap_stride = max(layer.dilation[axis] // step, 1)
            window.append(slice(start, start + tap_stride * (layer.kernel_size[axis] - 1) + 1, tap_stride))
        weight[tuple(window)] += layer.weight
    bias = torch.stack([layer.bias for layer in layers]).sum(0)
    return replace(first_layer, weight=weight, bias=bias, padding=tuple(padding), dilation=tuple(dilation))


def compose_pointwise(layer: Layer, pointwise_weight: Tensor) -> Layer:
    """Return the layer that applies `pointwise_weight`, without a bias, to the output of the dense `layer`."""
    matrix = pointwise_weight.flatten(1)
    return replace(layer, weight=torch.tensordot(matrix, layer.weight, dims=1), bias=matrix @ layer.bias)


def select_output_channels(layer: Layer, channels: Sequence[int]) -> Layer:
    return replace(layer, weight=layer.weight[list(channels)], bias=layer.bias[list(channels)])
