"""Collapse a single-input block of convolutions, average pools, affines, pads, sums and concats into one conv."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import fx

from repvit_deploy.frontend.fusion.identity import match_residual
from repvit_deploy.frontend.fusion.linear_form import LinearForm, Pair, add_forms, concatenate_forms, convert_to_pair
from repvit_deploy.frontend.fusion.rule import MatchFailure, require_condition
from repvit_deploy.frontend.graph.graph import (
    OPEN_SLICE_END,
    Graph,
    aten,
    get_arguments,
    get_example_shape,
    get_layer_name,
    get_shape,
    is_tensor,
)
from repvit_deploy.frontend.graph.matchers import (
    Layer,
    has_broadcast,
    match_affine,
    match_concat,
    match_layer,
    match_sum,
)
from repvit_deploy.storage.manifest import Fold

_MAX_BLOCK_NODES = 96
# Concatenated branches grow to the largest kernel. Such blocks are designed for that, and the concat's copy is saved.
_MAX_CONCAT_COST_RATIO = 3
_CHANNEL_AXIS = -3


@dataclass(frozen=True)
class _LinearOperation:
    operands: list[fx.Node]
    compute_form: Callable[..., LinearForm]  # takes the form of each operand
    multiplication_count: int = 0  # for each output position; nonzero only for a convolution or a pool


type _Block = dict[fx.Node, _LinearOperation]  # in topological order


def collapse_linear_block(graph: Graph, node: fx.Node, fold_residuals: bool = True) -> Fold | None:
    """Collapse the largest eligible block that ends at `node`. It may contain a residual only if `fold_residuals`."""
    if not (match_sum(node) or node.target in (aten.conv2d.default, aten.cat.default, aten.avg_pool2d.default)):
        return None
    for source, block in reversed(list(_find_blocks(node))):
        convs = [member for member in block if member.target is aten.conv2d.default]
        kernel_count = sum(operation.multiplication_count > 0 for operation in block.values())
        if not convs or kernel_count < 2:
            continue
        if not fold_residuals and any(map(match_residual, block)):
            continue
        try:
            _require_cost_within_limit(node, block, _compute_block_form(source, block, "meta"))
            conv = _emit_conv(graph, _compute_block_form(source, block, "cpu"), source, convs[-1], replaced_node=node)
        except MatchFailure:  # try a smaller block; the simpler rules report the reasons
            continue
        fold = Fold(rule="linear block into one conv", layer=get_layer_name(node))
        graph.replace_node(node, conv)
        return fold
    return None


def _find_blocks(output_node: fx.Node) -> Iterator[tuple[fx.Node, _Block]]:
    """Yield (source, block) for each single-input block whose only output is `output_node`, smallest first."""
    block: _Block = {}
    frontier = {output_node}
    while len(block) < _MAX_BLOCK_NODES:
        node = max(frontier)  # the last in graph order
        if node is not output_node and any(consumer not in block for consumer in node.users):
            return
        operation = _match_linear_operation(node)
        if operation is None:
            return
        block = {node: operation, **block}
        frontier.remove(node)
        frontier.update(operation.operands)
        if len(frontier) == 1:
            yield next(iter(frontier)), block


def _match_linear_operation(node: fx.Node) -> _LinearOperation | None:
    if not is_tensor(node) or len(get_shape(node)) != 4 or not isinstance(get_shape(node)[1], int):
        return None
    if node.target is aten.conv2d.default and (layer := match_layer(node)):
        return _LinearOperation([layer.input], partial(_append_layer, layer), layer.weight.numel())
    affine = match_affine(node)
    if affine is not None and affine.axis in (None, _CHANNEL_AXIS):
        return _LinearOperation(
            [affine.input], partial(LinearForm.append_affine, scale=affine.scale, shift=affine.shift)
        )
    terms = match_sum(node)
    if terms and not has_broadcast(node):
        (_, left_operand), (right_coefficient, right_operand) = terms
        return _LinearOperation([left_operand, right_operand], partial(_add_scaled_form, right_coefficient))
    if operands := match_concat(node, _CHANNEL_AXIS):
        return _LinearOperation(operands, concatenate_forms)
    if len(node.all_input_nodes) > 1:  # an argument is computed at run time
        return None
    if node.target is aten.avg_pool2d.default:
        return _match_average_pool(node)
    if node.target is aten.pad.default:
        return _match_zero_padding(node)
    if node.target is aten.slice.Tensor:
        return _match_spatial_crop(node)
    return None


def _append_layer(layer: Layer, form: LinearForm) -> LinearForm:
    """Return the form of the 2D convolution `layer` applied to `form`, expanding a dilated kernel with zeros."""
    device = form.bias.device
    weight = layer.weight.to(device)
    kernel_size = [(size - 1) * step + 1 for size, step in zip(layer.kernel_size, layer.dilation, strict=True)]
    undilated_weight = weight.new_zeros(*weight.shape[:2], *kernel_size)
    undilated_weight[..., :: layer.dilation[0], :: layer.dilation[1]] = weight
    stride = convert_to_pair(layer.stride)
    padding = convert_to_pair(layer.padding)
    return form.append_conv(LinearForm(undilated_weight, layer.bias.to(device), layer.groups, stride, padding, padding))


def _add_scaled_form(right_coefficient: float, left: LinearForm, right: LinearForm) -> LinearForm:
    scale = torch.tensor(float(right_coefficient), dtype=torch.float64)
    return add_forms(left, right.append_affine(scale, 0 * scale))


def _match_average_pool(node: fx.Node) -> _LinearOperation | None:
    """Match an average pool whose divisor is the same at every position, which makes it a depthwise convolution."""
    arguments = get_arguments(node)
    kernel_size = _broadcast_to_pair(arguments["kernel_size"])
    stride = _broadcast_to_pair(arguments["stride"] or arguments["kernel_size"])
    padding = _broadcast_to_pair(arguments["padding"])
    if arguments["ceil_mode"] or (any(padding) and not arguments["count_include_pad"]):
        return None
    channel_count = get_shape(node)[1]
    tap_weight = 1 / (arguments["divisor_override"] or math.prod(kernel_size))

    def append_pool(form: LinearForm) -> LinearForm:
        weight = form.weight.new_full((channel_count, 1, *kernel_size), tap_weight)
        bias = torch.zeros_like(form.bias)
        return form.append_conv(LinearForm(weight, bias, channel_count, stride, padding, padding))

    return _LinearOperation([arguments["input"]], append_pool, channel_count * math.prod(kernel_size))


def _broadcast_to_pair(sizes: list[int]) -> Pair:
    return sizes[0], sizes[-1]


def _match_zero_padding(node: fx.Node) -> _LinearOperation | None:
    arguments = get_arguments(node)
    if arguments["mode"] != "constant" or arguments["value"] or len(arguments["pad"]) > 4:
        return None
    left, right, top, bottom = [*arguments["pad"], 0, 0][:4]
    return _create_padding_operation(arguments["input"], before=(top, left), after=(bottom, right))


def _match_spatial_crop(node: fx.Node) -> _LinearOperation | None:
    """Match a slice that removes a fixed number of rows or columns, as a negative padding."""
    arguments = get_arguments(node)
    source = arguments["input"]
    axis = arguments["dim"] % 4
    start = arguments["start"] or 0
    end = arguments["end"]
    if axis < 2 or arguments["step"] != 1 or start < 0:
        return None
    length = get_shape(source)[axis]
    if isinstance(length, int):
        end_padding = slice(end).indices(length)[1] - length
    elif end is None or end >= OPEN_SLICE_END:
        end_padding = 0
    elif end < 0:
        end_padding = end
    else:  # the number of removed elements depends on the dynamic length
        return None
    if axis == 2:
        return _create_padding_operation(source, before=(-start, 0), after=(end_padding, 0))
    return _create_padding_operation(source, before=(0, -start), after=(0, end_padding))


def _create_padding_operation(source: fx.Node, before: Pair, after: Pair) -> _LinearOperation:
    return _LinearOperation([source], partial(LinearForm.append_padding, before=before, after=after))


def _compute_block_form(source: fx.Node, block: _Block, device: str) -> LinearForm:
    """Return the output of `block` as one convolution of `source`, with its weights on `device`."""
    channel_count = get_shape(source)[1]
    require_condition(isinstance(channel_count, int), "its input has a dynamic channel count")
    forms = {source: LinearForm.create_identity(channel_count, device)}
    for node, operation in block.items():
        forms[node] = operation.compute_form(*(forms[operand] for operand in operation.operands))
    return forms[next(reversed(block))]


def _count_positions(node: fx.Node) -> int:
    return math.prod(get_example_shape(node)[2:])


def _require_cost_within_limit(output_node: fx.Node, block: _Block, form: LinearForm) -> None:
    """Raise `MatchFailure` if `form` needs more multiplications than are allowed for replacing `block`."""
    max_cost = sum(operation.multiplication_count * _count_positions(node) for node, operation in block.items())
    if output_node.target is aten.cat.default and all(operand in block for operand in block[output_node].operands):
        max_cost *= _MAX_CONCAT_COST_RATIO
    cost = form.weight.numel() * _count_positions(output_node)
    require_condition(cost <= max_cost, "one conv would cost more FLOPs than the block")


def _emit_conv(
    graph: Graph, form: LinearForm, source: fx.Node, template_conv: fx.Node, replaced_node: fx.Node
) -> fx.Node:
    """Insert `form` as a convolution of `source` ahead of `replaced_node`, under the layer name of `template_conv`."""
    padding = form.padding_before
    require_condition(
        padding == form.padding_after and min(padding) >= 0, "its padding would be asymmetric or negative"
    )
    layer = Layer(template_conv, source, form.weight, form.bias, form.stride, padding, (1, 1), form.groups)
    conv = layer.emit_node(graph, replaced_node)
    if get_shape(conv) != get_shape(replaced_node):
        graph.erase_unused_nodes(conv)
        raise MatchFailure("its output shape cannot be proven equal to the block's")
    return conv
