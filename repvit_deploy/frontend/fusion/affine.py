"""Fold a batch norm, or any other per-channel scale or shift, into an adjacent layer.

into the producer:  s * (W x + b) + t  =  (s W) x + (s b + t)
into a consumer:    W (s * x + t) + b  =  (W s) x + (W t + b)
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor, fx

from repvit_deploy.frontend.fusion.algebra import append_affine, prepend_affine
from repvit_deploy.frontend.fusion.rule import MatchFailure, require_condition, require_single_consumer
from repvit_deploy.frontend.graph.counts import get_operator_name
from repvit_deploy.frontend.graph.graph import Graph, aten, get_arguments, get_layer_name, get_shape
from repvit_deploy.frontend.graph.matchers import (
    Affine,
    has_broadcast,
    is_layer,
    match_affine,
    match_concat,
    match_layer,
    match_sum,
)
from repvit_deploy.storage.manifest import Fold


def fold_affine_into_producer(graph: Graph, node: fx.Node) -> Fold | None:
    """Fold the affine `node` into the layers that produce its input, also through sums, concats and reshapes."""
    affine = _match_constant_affine(node)
    if affine is None:
        return None
    emit_replacement = _plan_producer_fold(graph, affine, affine.input, affine.scale, affine.shift)
    fold = Fold(rule=f"{_get_affine_label(affine)} into the layer before", layer=get_layer_name(node))
    graph.replace_node(node, emit_replacement())
    return fold


def _plan_producer_fold(
    graph: Graph, affine: Affine, producer: fx.Node, scale: Tensor, shift: Tensor
) -> Callable[[], fx.Node]:
    """Check that `scale` and `shift` fold into `producer`, and return a function that emits the folded nodes.

    Emission is deferred so that a `MatchFailure` in any operand leaves the graph unchanged.
    """
    insert_call = partial(graph.insert_call, before=affine.node)
    producer_name = get_layer_name(producer)
    if layer := match_layer(producer):
        require_single_consumer(producer)
        require_condition(
            affine.axis in (None, layer.channel_axis), f"it does not act on the output channels of {producer_name}"
        )
        return lambda: append_affine(layer, scale, shift).emit_node(graph, affine.node)
    require_condition(not is_layer(producer), f"the weights of {producer_name} are computed at run time")
    terms = match_sum(producer)
    if terms and not has_broadcast(producer):
        require_single_consumer(producer)
        (_, left_operand), (right_coefficient, right_operand) = terms
        emit_left = _plan_producer_fold(graph, affine, left_operand, scale, shift)
        emit_right = _plan_producer_fold(graph, affine, right_operand, scale * right_coefficient, 0 * shift)
        return lambda: insert_call(aten.add.Tensor, emit_left(), emit_right())
    if affine.axis is not None and (operands := match_concat(producer, affine.axis)):
        require_single_consumer(producer)
        sizes = [get_shape(operand)[affine.axis] for operand in operands]
        emitters = []
        for operand, operand_scale, operand_shift in zip(operands, scale.split(sizes), shift.split(sizes), strict=True):
            emitters.append(_plan_producer_fold(graph, affine, operand, operand_scale, operand_shift))
        return lambda: insert_call(aten.cat.default, [emit_operand() for emit_operand in emitters], affine.axis)
    if affine.axis is None and producer.target is aten.reshape.default:
        require_single_consumer(producer)
        emit_input = _plan_producer_fold(graph, affine, get_arguments(producer)["input"], scale, shift)
        return lambda: insert_call(aten.reshape.default, emit_input(), producer.args[1])
    if producer.op == "placeholder":
        raise MatchFailure("its input is the model's input, not a conv or linear")
    raise MatchFailure(f"its producer is {get_operator_name(producer)}, not a conv or linear")


def fold_affine_into_consumers(graph: Graph, node: fx.Node) -> Fold | None:
    """Fold the affine `node` into the layers that consume it."""
    affine = _match_constant_affine(node)
    if affine is None:
        return None
    folded_layers = []
    for consumer in node.users:
        layer = match_layer(consumer)
        if layer is None:
            raise MatchFailure(f"its consumer is {get_operator_name(consumer)}, not a conv or linear")
        consumer_name = get_layer_name(consumer)
        require_condition(
            affine.axis in (None, layer.channel_axis), f"it does not act on the input channels of {consumer_name}"
        )
        if affine.shift.any() and (any(layer.padding) or layer.is_transposed):
            raise MatchFailure(f"{consumer_name} is padded or transposed, so the shift would be wrong at the border")
        folded_layers.append(replace(prepend_affine(layer, affine.scale, affine.shift), input=affine.input))
    fold = Fold(rule=f"{_get_affine_label(affine)} into the layer after", layer=get_layer_name(node))
    for layer in folded_layers:
        graph.replace_node(layer.node, layer.emit_node(graph, layer.node))
    return fold


def _match_constant_affine(node: fx.Node) -> Affine | None:
    """Match an affine, and raise `MatchFailure` for a batch norm whose parameters are not constants."""
    affine = match_affine(node)
    if affine is None and get_operator_name(node) == "batch_norm":
        raise MatchFailure("its statistics or weights are computed at run time")
    return affine


def _get_affine_label(affine: Affine) -> str:
    return "BN" if affine.is_batch_norm else "scale or shift"
