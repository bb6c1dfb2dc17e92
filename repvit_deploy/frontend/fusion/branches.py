"""Merge parallel branches of one input into one layer.

conv_a(x) + conv_b(x) + (s * x + t)  =  conv(x), with the kernels summed around their common center
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import fx

from repvit_deploy.frontend.fusion.algebra import add_layers, append_affine, create_identity_layer, get_kernel_center
from repvit_deploy.frontend.fusion.rule import MatchFailure, require_condition, require_single_consumer
from repvit_deploy.frontend.graph.graph import Graph, aten, get_arguments, get_layer_name, get_shape
from repvit_deploy.frontend.graph.matchers import Layer, SumTerm, has_broadcast, match_affine, match_layer, match_sum
from repvit_deploy.storage.manifest import Fold


@dataclass(frozen=True)
class _InputPadding:
    """The padding that a layer applies to `source`, by itself or through a preceding symmetric pad."""

    source: fx.Node
    mode: str
    widths: tuple[int, ...]


def merge_branches(graph: Graph, node: fx.Node) -> Fold | None:
    """Merge two layers that are terms of the sum `node` and have the same input."""
    return _merge_term_pair(graph, node, _match_parallel_layer, "parallel branches into one layer")


def fold_identity_into_kernel(graph: Graph, node: fx.Node) -> Fold | None:
    """Merge a layer and a skip connection around it that are terms of the sum `node`."""
    return _merge_term_pair(graph, node, _match_skip_connection, "identity into the kernel")


def _merge_term_pair(
    graph: Graph, node: fx.Node, match_branch: Callable[[Layer, fx.Node], Layer | None], rule_name: str
) -> Fold | None:
    """Merge one layer among the terms of the nested sum `node` with one term that `match_branch` accepts.

    The largest layer is tried first. The driver's next sweep merges the remaining terms.
    """
    if match_sum(node) is None:
        return None
    terms = _flatten_sum(node)
    layers = {index: layer for index, (_, operand) in enumerate(terms) if (layer := match_layer(operand))}
    failures = []
    for main_index, main_layer in sorted(layers.items(), key=lambda entry: -entry[1].weight.numel()):
        main_coefficient = terms[main_index][0]
        for branch_index, (coefficient, operand) in enumerate(terms):
            if branch_index == main_index:
                continue
            try:
                branch_layer = match_branch(main_layer, operand)
                if branch_layer is None:
                    continue
                require_condition(not has_broadcast(node), "the add broadcasts one branch")
                merged_layer = _merge_layers(
                    _scale_layer(main_layer, main_coefficient), _scale_layer(branch_layer, coefficient)
                )
            except MatchFailure as failure:
                failures.append(failure)
                continue
            fold = Fold(rule=rule_name, layer=get_layer_name(node))
            remaining_terms = [term for index, term in enumerate(terms) if index not in (main_index, branch_index)]
            _replace_sum(graph, node, merged_layer, remaining_terms)
            return fold
    if failures:
        raise failures[0]
    return None


def _replace_sum(graph: Graph, node: fx.Node, merged_layer: Layer, remaining_terms: list[SumTerm]) -> None:
    total = merged_layer.emit_node(graph, node)
    for coefficient, operand in remaining_terms:
        total = graph.insert_call(aten.add.Tensor, total, operand, alpha=coefficient, before=node)
    graph.replace_node(node, total)


def _flatten_sum(node: fx.Node, outer_coefficient: float = 1) -> list[SumTerm]:
    """Return the terms of the sum `node`, expanding each nested sum that has no other consumer and no broadcast."""
    terms = []
    for coefficient, operand in match_sum(node) or ():
        if len(operand.users) == 1 and match_sum(operand) and not has_broadcast(operand) and not has_broadcast(node):
            terms += _flatten_sum(operand, outer_coefficient * coefficient)
        else:
            terms.append((outer_coefficient * coefficient, operand))
    return terms


def _scale_layer(layer: Layer, coefficient: float) -> Layer:
    scale = torch.tensor([coefficient], dtype=torch.float64)
    return append_affine(layer, scale, 0 * scale)


def _get_input_padding(layer: Layer) -> _InputPadding:
    if layer.input.target is aten.pad.default and not any(layer.padding):
        arguments = get_arguments(layer.input)
        widths = list(arguments["pad"])
        is_symmetric = len(widths) == 2 * len(layer.kernel_size) and widths[::2] == widths[1::2]
        if is_symmetric and not arguments["value"] and all(isinstance(width, int) and width >= 0 for width in widths):
            return _InputPadding(arguments["input"], arguments["mode"], tuple(reversed(widths[::2])))
    return _InputPadding(layer.input, "constant", layer.padding)


def _match_parallel_layer(main_layer: Layer, node: fx.Node) -> Layer | None:
    """Match a layer that has the same input as `main_layer`, ignoring padding."""
    layer = match_layer(node)
    if layer is None or _get_input_padding(layer).source is not _get_input_padding(main_layer).source:
        return None
    require_single_consumer(node)
    return layer


def _match_skip_connection(main_layer: Layer, node: fx.Node) -> Layer | None:
    """Match the input of `main_layer`, possibly through a chain of affines, and return it as a 1x1 layer."""
    source = _get_input_padding(main_layer).source
    affines = []
    while node is not source:
        affine = match_affine(node)
        if affine is None:
            return None
        affines.append(affine)
        node = affine.input
    preserves_shape = get_shape(main_layer.node) == get_shape(source) and all(step == 1 for step in main_layer.stride)
    require_condition(preserves_shape, f"{get_layer_name(main_layer.node)} changes the shape of its input")
    skip_layer = replace(create_identity_layer(main_layer), input=source)
    for affine in reversed(affines):
        require_condition(
            affine.axis in (None, main_layer.channel_axis), "the scale on the skip connection does not act on channels"
        )
        skip_layer = append_affine(skip_layer, affine.scale, affine.shift)
    return skip_layer


def _merge_layers(main_layer: Layer, branch_layer: Layer) -> Layer:
    """Return the layer that computes the sum of both, or raise `MatchFailure` if it is inexact or costs more."""
    layers = [main_layer, branch_layer]
    require_single_consumer(main_layer.node)
    require_condition(not any(layer.is_transposed for layer in layers), "a branch is a transposed conv")
    require_condition(main_layer.node.target is branch_layer.node.target, "the branches act on different axes")
    require_condition(main_layer.stride == branch_layer.stride, "the branches differ in stride")
    require_condition(main_layer.groups == branch_layer.groups, "the branches differ in groups")
    paddings = [_get_input_padding(layer) for layer in layers]
    padding_modes = {padding.mode for padding in paddings if any(padding.widths)}
    require_condition(len(padding_modes) < 2, "the branches differ in padding mode")
    padded_layers = [replace(layer, padding=padding.widths) for layer, padding in zip(layers, paddings, strict=True)]
    kernel_centers = {get_kernel_center(layer) for layer in padded_layers}
    require_condition(len(kernel_centers) == 1, "the branches' kernels are not centered on the same pixel")
    merged_layer = add_layers(padded_layers)
    require_condition(
        merged_layer.weight.numel() <= main_layer.weight.numel() + branch_layer.weight.numel(),
        "the merged kernel would cost more FLOPs than both branches",
    )
    # Reuse the input of a branch that already has all the padding that the merged kernel needs.
    for layer, padding in zip(layers, paddings, strict=True):
        if padding.widths == merged_layer.padding:
            return replace(merged_layer, input=layer.input, padding=layer.padding)
    require_condition(
        all(padding.mode == "constant" for padding in paddings), "neither branch has the padding of the merged kernel"
    )
    return replace(merged_layer, input=paddings[0].source)
