"""Fold a residual add into a pointwise convolution. Folding it into a kernel is a branch merge: see `branches`.

into the stage's final 1x1:  [A B C]·cat(y0, y1, y1 + W h + b)  =  [A, B+C, CW]·cat(y0, y1, h) + C b
into the block's final 1x1:  x + W h  =  [W, I]·cat(h, x)
"""

from collections import deque
from dataclasses import dataclass

from torch import fx

from repvit_deploy.frontend.fusion.algebra import append_affine, create_identity_layer
from repvit_deploy.frontend.fusion.concat import (
    ConcatProjection,
    insert_concat,
    match_concat_projections,
    replace_concat_projections,
)
from repvit_deploy.frontend.fusion.rule import MatchFailure, require_condition, require_single_consumer
from repvit_deploy.frontend.graph.graph import Graph, aten, get_layer_name
from repvit_deploy.frontend.graph.matchers import Layer, has_broadcast, match_affine, match_layer, match_sum
from repvit_deploy.storage.manifest import Fold

_MAX_VISITED_NODES = 256  # bounds the search for a skip connection, so that rewriting is linear in the graph's size


@dataclass(frozen=True)
class Residual:
    """`skip_coefficient * skip + branch_coefficient * branch`"""

    skip_coefficient: float
    skip: fx.Node
    branch_coefficient: float
    branch: fx.Node


def match_residual(node: fx.Node) -> Residual | None:
    """Match a sum in which one operand is an ancestor of the other, or an affine of such an ancestor."""
    terms = match_sum(node)
    if terms is None:
        return None
    for (skip_coefficient, skip), (branch_coefficient, branch) in (terms, terms[::-1]):
        skip_sources = {skip}
        if affine := match_affine(skip):
            skip_sources.add(affine.input)
        if _has_ancestor_in(branch, skip_sources):
            return Residual(skip_coefficient, skip, branch_coefficient, branch)
    return None


def _has_ancestor_in(node: fx.Node, candidates: set[fx.Node]) -> bool:
    visited_nodes = {node}
    pending_nodes = deque([node])
    while pending_nodes and len(visited_nodes) < _MAX_VISITED_NODES:
        for producer in pending_nodes.popleft().all_input_nodes:
            if producer in candidates:
                return True
            if producer not in visited_nodes and producer.op != "get_attr":
                visited_nodes.add(producer)
                pending_nodes.append(producer)
    return False


def fold_identity_into_stage(graph: Graph, node: fx.Node, at_any_cost: bool = False) -> Fold | None:
    """Fold the residual add `node` into the pointwise layers after its concat. Add FLOPs only if `at_any_cost`."""
    residual = match_residual(node)
    if residual is None:
        return None
    require_condition(not has_broadcast(node), "the add broadcasts one operand")
    concat = next(iter(node.users))
    require_condition(
        len(node.users) == 1 and concat.target is aten.cat.default, "the sum has a consumer other than one concat"
    )
    projections = match_concat_projections(concat)
    original_weight_count = sum(projection.weight_count for projection in projections)
    for projection in projections:
        weight_block = projection.weight_blocks.pop(node)
        projection.add_operand(residual.skip, residual.skip_coefficient * weight_block)
        projection.add_operand(residual.branch, residual.branch_coefficient * weight_block)
    last_layer = match_layer(residual.branch)
    if last_layer and len(last_layer.node.users) == 1 and _is_inlining_profitable(last_layer, projections):
        original_weight_count += last_layer.weight.numel()
        for projection in projections:
            projection.inline_producer(last_layer)
    require_condition(
        at_any_cost or sum(projection.weight_count for projection in projections) <= original_weight_count,
        "the skip connection would become an operand of the concat, which adds FLOPs",
    )
    fold = Fold(rule="identity into the stage's final 1x1", layer=get_layer_name(node))
    replace_concat_projections(graph, concat, projections)
    return fold


def _is_inlining_profitable(producer: Layer, projections: list[ConcatProjection]) -> bool:
    """Return True if `producer` can be composed with all `projections` without adding FLOPs."""
    if not producer.is_pointwise or producer.channel_axis != projections[0].layer.channel_axis:
        return False
    output_channels = sum(projection.layer.out_channels for projection in projections)
    return output_channels * producer.in_channels <= producer.weight.numel() + output_channels * producer.out_channels


def fold_identity_into_block(graph: Graph, node: fx.Node, at_any_cost: bool = False) -> Fold | None:
    """Fold the residual add `node` into its branch's last layer. This always adds FLOPs, so it needs `at_any_cost`."""
    residual = match_residual(node)
    if residual is None:
        return None
    last_layer = match_layer(residual.branch)
    if last_layer is None or not last_layer.is_pointwise:
        raise MatchFailure("the branch does not end in a pointwise conv")
    require_condition(not has_broadcast(node), "the add broadcasts one operand")
    require_single_consumer(last_layer.node)
    require_condition(at_any_cost, "folding it into the block's final 1x1 adds FLOPs (--fold-identity all does so)")
    skip_layer = create_identity_layer(last_layer)
    skip_source = residual.skip
    affine = match_affine(skip_source)
    if affine is not None and affine.axis in (None, last_layer.channel_axis):
        skip_layer = append_affine(skip_layer, affine.scale, affine.shift)
        skip_source = affine.input
    bias = residual.branch_coefficient * last_layer.bias + residual.skip_coefficient * skip_layer.bias
    projection = ConcatProjection(last_layer, {}, bias)
    projection.add_operand(last_layer.input, residual.branch_coefficient * last_layer.weight)
    projection.add_operand(skip_source, residual.skip_coefficient * skip_layer.weight)
    operands = list(projection.weight_blocks)
    fold = Fold(rule="identity into the block's final 1x1", layer=get_layer_name(node))
    concat = insert_concat(graph, operands, last_layer.channel_axis, node)
    graph.replace_node(node, projection.create_layer(operands, concat).emit_node(graph, node))
    return fold


def reject_identity_fold(graph: Graph, node: fx.Node) -> None:
    """Report `--fold-identity none` as the reason that the residual add `node` is not folded."""
    require_condition(match_residual(node) is None, "--fold-identity none retains it")
