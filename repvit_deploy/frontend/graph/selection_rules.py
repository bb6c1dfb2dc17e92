"""For each kind of operator: the parts of its operands that determine a selection of its result."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import fx

from repvit_deploy.frontend.graph.graph import Graph, aten, get_arguments, get_example_shape, get_shape, is_tensor
from repvit_deploy.frontend.graph.matchers import is_activation, match_layer

_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default)
_RESHAPES = (aten.reshape, aten.flatten, aten.squeeze, aten.unsqueeze)
_ELEMENTWISE = (aten._to_copy, aten.copy)  # besides activations and the operators that torch tags as pointwise
_SPATIAL = (aten.adaptive_avg_pool2d, aten.avg_pool2d, aten.max_pool2d, aten.upsample_nearest2d)
_REDUCTIONS = (aten.mean.dim, aten.sum.dim_IntList, aten.amax.default)
_SOFTMAXES = (aten.softmax, aten.log_softmax, aten._softmax, aten._log_softmax)


class Selection(NamedTuple):
    axis: int  # negative
    indices: tuple[int, ...]


type Request = tuple[fx.Node, Selection | None]  # an operand, and the part of it that is read; None is all of it


@dataclass(frozen=True)
class Plan:
    """`emit` inserts the selected part of a node, from one node for each of `requests`."""

    requests: list[Request]
    emit: Callable[[list[fx.Node]], fx.Node]


def plan_selection(graph: Graph, node: fx.Node, selection: Selection) -> Plan | None:
    """Return None if no rule can compute `selection` of `node` without the rest of it."""
    for rule in (_plan_layer, _plan_slice, _plan_concat, _plan_reshape, _plan_permute, _plan_independent):
        if plan := rule(graph, node, selection):
            return plan
    return None


def match_slice(node: fx.Node) -> tuple[fx.Node, int, range] | None:
    """Match a slice, a part of a split or a single index. Return its source, negative axis and static indices."""
    split: Any = node.args[0] if node.target is operator.getitem else None
    is_split_part = split is not None and split.target in _SPLITS
    if not is_split_part and node.target not in (aten.slice.Tensor, aten.select.int):
        return None
    call = split if is_split_part else node
    arguments = get_arguments(call)
    source = arguments["input"]
    axis = _get_negative_axis(source, arguments["dim"])
    size = get_shape(source)[axis]
    if not isinstance(size, int) or call.all_input_nodes != [source]:
        return None
    if is_split_part:
        part_index: Any = node.args[1]
        start = sum(part.shape[axis] for part in split.meta["val"][:part_index])
        return source, axis, range(start, start + get_shape(node)[axis])
    if node.target is aten.select.int:
        start = arguments["index"] % size
        return source, axis, range(start, start + 1)
    return source, axis, range(size)[arguments["start"] : arguments["end"] : arguments["step"]]


def insert_concat(graph: Graph, parts: list[fx.Node], axis: int, before: fx.Node) -> fx.Node:
    if len(parts) == 1:
        return parts[0]
    return graph.insert_call(aten.cat.default, parts, axis + len(get_shape(parts[0])), before=before)


def _plan_layer(graph: Graph, node: fx.Node, selection: Selection) -> Plan | None:
    layer = match_layer(node)
    if layer is None or not layer.is_dense or layer.channel_axis != selection.axis:
        return None
    rows = list(selection.indices)
    selected_layer = replace(layer, weight=layer.weight[rows], bias=layer.bias[rows])
    return Plan([(layer.input, None)], lambda parts: replace(selected_layer, input=parts[0]).emit_node(graph, node))


def _plan_slice(graph: Graph, node: fx.Node, selection: Selection) -> Plan | None:
    match = match_slice(node)
    if match is None:
        return None
    source, axis, indices = match
    if node.target is aten.select.int:  # it removes `axis`
        source_axis = selection.axis - 1 if selection.axis <= axis else selection.axis
        return _plan_same_call(graph, node, [(source, selection._replace(axis=source_axis))])
    if axis == selection.axis:
        source_indices = tuple(indices[index] for index in selection.indices)
        return Plan([(source, Selection(axis, source_indices))], operator.itemgetter(0))
    bounds = axis + len(get_shape(source)), indices.start, indices.stop, indices.step
    return Plan([(source, selection)], lambda parts: graph.insert_call(aten.slice.Tensor, *parts, *bounds, before=node))


def _plan_concat(graph: Graph, node: fx.Node, selection: Selection) -> Plan | None:
    """Plan a concat, or a write to a slice, which concatenates the new values with the remaining ones."""
    if node.target not in (aten.cat.default, aten.slice_scatter.default):
        return None
    arguments = get_arguments(node)
    operands = arguments["tensors"] if node.target is aten.cat.default else [arguments["input"], arguments["src"]]
    axis = _get_negative_axis(node, arguments["dim"])
    if axis != selection.axis:
        return _plan_same_call(graph, node, [(operand, selection) for operand in operands])
    origins = [[(operand, index) for index in range(get_shape(operand)[axis])] for operand in operands]
    if node.target is aten.cat.default:
        columns = [origin for operand_origins in origins for origin in operand_origins]
    else:
        columns, written_columns = origins
        columns[arguments["start"] : arguments["end"] : arguments["step"]] = written_columns
    requests: list[Request] = []
    for operand, group in groupby((columns[index] for index in selection.indices), key=operator.itemgetter(0)):
        requests.append((operand, Selection(axis, tuple(index for _, index in group))))
    return Plan(requests, lambda parts: insert_concat(graph, parts, axis, node))


def _plan_reshape(graph: Graph, node: fx.Node, selection: Selection) -> Plan | None:
    """Plan a reshape in which one source axis has outer x selected x inner elements, such as anchors x columns."""
    if _get_operator(node) not in _RESHAPES:
        return None
    source = node.all_input_nodes[0]
    source_shape, shape = get_example_shape(source), get_example_shape(node)
    size = shape[selection.axis]
    stride = math.prod(shape[selection.axis :]) // size
    for axis in range(-len(source_shape), 0):
        inner_count, remainder = divmod(stride, math.prod(source_shape[axis:]) // source_shape[axis])
        if remainder or not isinstance(get_shape(source)[axis], int) or source_shape[axis] % (size * inner_count):
            continue
        source_indices = torch.arange(source_shape[axis]).reshape(-1, size, inner_count)[:, list(selection.indices)]
        request = source, Selection(axis, tuple(source_indices.flatten().tolist()))
        if node.target is not aten.reshape.default:
            return _plan_same_call(graph, node, [request])
        sizes = list(get_arguments(node)["shape"])
        sizes[selection.axis] = len(selection.indices)
        return _plan_same_call(graph, node, [request], (source, sizes))
    return None


def _plan_permute(graph: Graph, node: fx.Node, selection: Selection) -> Plan | None:
    if node.target not in (aten.permute.default, aten.transpose.int):
        return None
    arguments = get_arguments(node)
    order = list(arguments.get("dims") or range(len(get_shape(node))))
    if node.target is aten.transpose.int:
        first, second = arguments["dim0"], arguments["dim1"]
        order[first], order[second] = order[second], order[first]
    source_axis = _get_negative_axis(node, order[selection.axis])
    return _plan_same_call(graph, node, [(arguments["input"], selection._replace(axis=source_axis))])


def _plan_independent(graph: Graph, node: fx.Node, selection: Selection) -> Plan | None:
    """Plan an operator that computes each index of the selected axis from the same index of its operands."""
    operands = list(filter(is_tensor, node.all_input_nodes))
    axis = selection.axis
    is_channel_axis = axis == 1 - len(get_shape(node))
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    requests: list[Request]
    if is_pointwise or is_activation(node) or _get_operator(node) in _ELEMENTWISE:
        requests = [(operand, None if _is_broadcast(operand, axis) else selection) for operand in operands]
    elif node.target is aten.batch_norm.default and is_channel_axis:
        requests = [(operands[0], selection), *((operand, selection._replace(axis=-1)) for operand in operands[1:])]
    elif _get_operator(node) in _SPATIAL and is_channel_axis:
        requests = [(operands[0], selection)]
    elif node.target in _REDUCTIONS and (arguments := get_arguments(node))["dim"]:
        reduced_axes = [_get_negative_axis(operands[0], reduced_axis) for reduced_axis in arguments["dim"]]
        source_axes = range(-len(get_shape(operands[0])), 0)
        result_axes = [other for other in source_axes if arguments["keepdim"] or other not in reduced_axes]
        requests = [(operands[0], selection._replace(axis=result_axes[axis]))]
    else:
        return None
    return _plan_same_call(graph, node, requests)


def plan_softmax(graph: Graph, node: fx.Node, selection: Selection) -> Plan | None:
    """Plan a softmax over the selected logits only. Unlike the other rules, this changes the selected values."""
    if _get_operator(node) not in _SOFTMAXES:
        return None
    return _plan_same_call(graph, node, [(node.all_input_nodes[0], selection)])


def _plan_same_call(graph: Graph, node: fx.Node, requests: list[Request], args: Any = None) -> Plan:
    """Plan the operator of `node` on the requested parts of its operands. `args` defaults to those of `node`."""

    def emit_call(parts: list[fx.Node]) -> fx.Node:
        parts_by_operand = {operand: part for (operand, _), part in zip(requests, parts, strict=True)}
        new_args, kwargs = fx.map_arg((args or node.args, node.kwargs), lambda old: parts_by_operand.get(old, old))
        target: Any = node.target
        return graph.insert_call(target, *new_args, before=node, **kwargs)

    return Plan(requests, emit_call)


def _get_operator(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _get_negative_axis(node: fx.Node, axis: int) -> int:
    rank = len(get_shape(node))
    return axis % rank - rank


def _is_broadcast(operand: fx.Node, axis: int) -> bool:
    shape = get_shape(operand)
    return len(shape) < -axis or shape[axis] == 1
