"""Optional rules that trade one cost for another. Each backend selects among them.

conv1x1(cat(upsample(a), b))  =  upsample(conv_a(a)) + conv_b(b)
split(activation(conv(x)))    =  activation(conv_0(x)), activation(conv_1(x))
conv1x1(cat(a, b))            =  conv_a(a) + conv_b(b)
"""

import math
from dataclasses import replace
from typing import Any

from torch import fx

from repvit_deploy.frontend.fusion.algebra import select_output_channels
from repvit_deploy.frontend.fusion.concat import insert_concat, match_concat_projections
from repvit_deploy.frontend.fusion.rule import MatchFailure, require_condition, require_single_consumer
from repvit_deploy.frontend.graph.graph import Graph, aten, get_arguments, get_example_shape, get_layer_name
from repvit_deploy.frontend.graph.matchers import is_activation, match_layer, match_split
from repvit_deploy.storage.manifest import Fold

_NEAREST_UPSAMPLE_OPERATORS = (aten.upsample_nearest2d.vec, aten.upsample_nearest2d.default)
_CHANNEL_AXIS = -3


def move_conv_before_upsample(graph: Graph, node: fx.Node) -> Fold | None:
    """Move the pointwise convolutions after the nearest upsample `node` ahead of it, also through a concat."""
    if node.target not in _NEAREST_UPSAMPLE_OPERATORS:
        return None
    source = get_arguments(node)["input"]
    require_condition(
        math.prod(get_example_shape(node)) > math.prod(get_example_shape(source)), "it does not enlarge its input"
    )
    require_condition(node.all_input_nodes == [source], "its output size is computed at run time")
    require_single_consumer(node)
    consumer = next(iter(node.users))
    fold = Fold(rule="1x1 before the upsample", layer=get_layer_name(node))
    if consumer.target is aten.cat.default:
        _move_projections_before_upsample(graph, node, source, consumer)
        return fold
    layer = match_layer(consumer)
    if layer is None or not layer.is_pointwise or layer.channel_axis != _CHANNEL_AXIS:
        raise MatchFailure("its consumer is not a pointwise conv")
    conv = replace(layer, input=source).emit_node(graph, consumer)
    graph.replace_node(consumer, _copy_call(graph, node, conv, before=consumer))
    return fold


def _move_projections_before_upsample(graph: Graph, upsample: fx.Node, source: fx.Node, concat: fx.Node) -> None:
    """Split each consumer of `concat` into a convolution of `source`, then upsampled, and one of the other operands."""
    projections = match_concat_projections(concat)
    require_condition(projections[0].layer.channel_axis == _CHANNEL_AXIS, "its concat is not along the channel axis")
    other_operands = [operand for operand in projections[0].weight_blocks if operand is not upsample]
    other_concat = insert_concat(graph, other_operands, _CHANNEL_AXIS, concat) if other_operands else None
    for projection in projections:
        old_node = projection.layer.node
        layer = projection.create_layer([upsample], source, include_bias=other_concat is None)
        total = _copy_call(graph, upsample, layer.emit_node(graph, old_node), before=old_node)
        if other_concat is not None:
            other_conv = projection.create_layer(other_operands, other_concat).emit_node(graph, old_node)
            total = graph.insert_call(aten.add.Tensor, other_conv, total, before=old_node)
        graph.replace_node(old_node, total)


def _copy_call(graph: Graph, call: fx.Node, new_input: fx.Node, before: fx.Node) -> fx.Node:
    """Insert a copy of `call` whose first argument is `new_input`."""
    target: Any = call.target
    return graph.insert_call(target, new_input, *call.args[1:], before=before, **call.kwargs)


def convert_split_to_convs(graph: Graph, node: fx.Node) -> Fold | None:
    """Replace a channel split of `node`, a layer or its activation, with one layer for each output of the split."""
    has_activation = is_activation(node)
    layer = match_layer(node.all_input_nodes[0] if has_activation else node)
    if layer is None:
        return None
    channel_ranges = match_split(node, layer.channel_axis)
    if not channel_ranges:
        return None
    if has_activation:
        require_single_consumer(layer.node)
    require_condition(layer.is_dense, f"{get_layer_name(layer.node)} is grouped or transposed")
    channels = [channel for channel_range in channel_ranges.values() for channel in channel_range]
    require_condition(
        all(channel_ranges.values()) and len(set(channels)) == len(channels), "the channel ranges overlap or are empty"
    )
    fold = Fold(rule="channel split into separate convs", layer=get_layer_name(layer.node))
    replacements = {}
    for split_output, channel_range in channel_ranges.items():
        replacement = select_output_channels(layer, channel_range).emit_node(graph, node)
        if has_activation:
            replacement = _copy_call(graph, node, replacement, before=node)
        replacements[split_output] = replacement
    for split_output, replacement in replacements.items():
        graph.replace_node(split_output, replacement)
    return fold


def convert_concat_to_sum(graph: Graph, node: fx.Node) -> Fold | None:
    """Replace each pointwise convolution of the concat `node` with a sum of one convolution for each operand."""
    if node.target is not aten.cat.default:
        return None
    projections = match_concat_projections(node)
    require_condition(projections[0].layer.kernel_size, "its consumer is a linear layer")
    fold = Fold(rule="concat and 1x1 into a sum of convs", layer=get_layer_name(projections[0].layer.node))
    for projection in projections:
        old_node = projection.layer.node
        first_operand, *other_operands = projection.weight_blocks
        total = projection.create_layer([first_operand], first_operand).emit_node(graph, old_node)
        for operand in other_operands:
            conv = projection.create_layer([operand], operand, include_bias=False).emit_node(graph, old_node)
            total = graph.insert_call(aten.add.Tensor, conv, total, before=old_node)
        graph.replace_node(old_node, total)
    return fold
