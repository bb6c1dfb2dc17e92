"""The two ways to make a network shallower. The refit then compensates in the consumers.

A branch is removed:      x + f(x) → x        cat(x, f(x)) → x
A layer is bypassed:      g(relu(conv(x))) → g'(x)
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import fx

from repvit_deploy.frontend.graph.graph import Graph, aten, get_example_shape, get_shape
from repvit_deploy.frontend.graph.matchers import Layer, find_graph_regions, match_concat
from repvit_deploy.frontend.pruning.cost_model import CostModel
from repvit_deploy.frontend.pruning.dependency_graph import is_per_channel
from repvit_deploy.frontend.pruning.importance import ConvImportance
from repvit_deploy.frontend.pruning.network import (
    ConvWeights,
    bypass_conv,
    find_stem_indices,
    get_activated_output,
    get_conv_weights,
    get_convs,
)
from repvit_deploy.frontend.pruning.zero_propagation import ZeroPropagation


@dataclass(frozen=True, eq=False)
class LayerRemoval:
    conv_index: int  # the bypassed convolution, or one whose removal removes the branch
    is_bypass: bool
    saved_cost: float
    removed_nodes: frozenset[fx.Node]
    # Each value that changes, with the remaining values from which its consumers can estimate it.
    substitutions: dict[fx.Node, list[fx.Node]]

    def has_conflict(self, other: "LayerRemoval") -> bool:
        """Return True if either removal's importance was measured with a value that the other one changes."""
        return self._depends_on(other) or other._depends_on(self)

    def _depends_on(self, other: "LayerRemoval") -> bool:
        used_nodes = set(self.substitutions).union(*self.substitutions.values(), self.removed_nodes)
        return not used_nodes.isdisjoint([*other.removed_nodes, *other.substitutions])


@dataclass(frozen=True)
class _BranchPlan:
    propagation: ZeroPropagation
    constant_convs: set[fx.Node]  # removed final convolutions, which output their mean instead of zeros
    live_nodes: set[fx.Node]


class _BranchPlanner:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        layers = get_convs(graph).values()
        self._hidden_convs = find_graph_regions(graph).body_nodes.intersection(layer.node for layer in layers)
        self._dense_convs = {layer.node for layer in layers if layer.is_dense}

    def plan_removal(self, removed_convs: set[fx.Node]) -> _BranchPlan | None:
        """Return None if the graph would be invalid without `removed_convs`, or independent of its input."""
        propagation = ZeroPropagation(self._graph, removed_convs & self._hidden_convs, self._hidden_convs)
        constant_convs = {
            node
            for node in self._dense_convs - self._hidden_convs
            if node in removed_convs or node.all_input_nodes[0] in propagation.zero_nodes
        }
        live_nodes = propagation.find_live_nodes(self._dense_convs, constant_convs)
        if live_nodes is None or self._graph.input not in live_nodes:
            return None
        return _BranchPlan(propagation, constant_convs, live_nodes)


def list_layer_removals(graph: Graph, cost_model: CostModel) -> list[LayerRemoval]:
    removals = [*_iterate_branch_removals(graph, cost_model), *_iterate_bypasses(graph, cost_model)]
    return [removal for removal in removals if removal.saved_cost > 0]


def _iterate_branch_removals(graph: Graph, cost_model: CostModel) -> Iterator[LayerRemoval]:
    planner = _BranchPlanner(graph)
    stem_indices = find_stem_indices(graph)
    nodes = graph.nodes
    seen_node_sets = set()
    for index, layer in cost_model.convs.items():
        plan = planner.plan_removal({layer.node}) if layer.is_dense and index not in stem_indices else None
        if plan is None:
            continue
        removed_nodes = frozenset(nodes) - plan.live_nodes
        if removed_nodes in seen_node_sets:
            continue
        seen_node_sets.add(removed_nodes)
        substitutions: dict[fx.Node, list[fx.Node]] = {}
        for node in nodes:
            if node in plan.constant_convs:
                substitutions[node] = []
            elif node in plan.live_nodes and not plan.propagation.zero_nodes.isdisjoint(node.all_input_nodes):
                substitutions[node] = [source for source in node.all_input_nodes if source in plan.live_nodes]
        yield LayerRemoval(index, False, _compute_branch_cost(plan, cost_model), removed_nodes, substitutions)


def _compute_branch_cost(plan: _BranchPlan, cost_model: CostModel) -> float:
    layers = list(cost_model.convs.values())
    channel_counts = cost_model.channel_counts.copy()
    for row, layer in enumerate(layers):
        if not plan.propagation.zero_nodes.isdisjoint(layer.input.all_input_nodes):
            channel_counts[row, 0] = len(plan.propagation.find_nonzero_input_channels(layer.node))
    conv_costs = cost_model.compute_conv_costs(channel_counts)
    node_costs = cost_model.non_conv_costs | dict(zip((layer.node for layer in layers), conv_costs, strict=True))
    return cost_model.total_cost - sum(cost for node, cost in node_costs.items() if node in plan.live_nodes)


def _iterate_bypasses(graph: Graph, cost_model: CostModel) -> Iterator[LayerRemoval]:
    layers = list(cost_model.convs.values())
    stem_indices = find_stem_indices(graph)
    for row, (index, layer) in enumerate(cost_model.convs.items()):
        consumers = None if index in stem_indices else _find_bypass_consumers(layer, layers)
        if consumers is None:
            continue
        channel_counts = cost_model.channel_counts.copy()
        for consumer_row, consumer in enumerate(layers):
            channel_counts[consumer_row, 0] += consumers.count(consumer.node) * (layer.in_channels - layer.out_channels)
        saved_cost = cost_model.total_cost - cost_model.compute_total_cost(channel_counts)
        saved_cost += cost_model.compute_conv_costs(channel_counts)[row]
        output = get_activated_output(layer.node)
        yield LayerRemoval(index, True, saved_cost, frozenset([layer.node, output]), {output: [layer.input]})


def _find_bypass_consumers(layer: Layer, layers: Collection[Layer]) -> list[fx.Node] | None:
    """Return the dense convolutions that would take the input of `layer`, or None if it has any other consumer."""
    if get_example_shape(layer.input)[2:] != get_example_shape(layer.node)[2:] or layer.stride != (1, 1):
        return None
    dense_convs = {other.node for other in layers if other.is_dense}
    consumers = []
    pending_nodes = list(get_activated_output(layer.node).users)
    while pending_nodes:
        node = pending_nodes.pop()
        parts = match_concat(node, -3)
        if node in dense_convs:
            consumers.append(node)
        elif (parts and layer.input not in parts) or is_per_channel(node):
            pending_nodes += node.users
        else:
            return None
    return consumers


def remove_branches(graph: Graph, conv_indices: list[int], importances: dict[int, ConvImportance]) -> ConvWeights:
    """Return the weights of `graph` without `conv_indices`, and without the convolutions that only they depended on.

    An index is skipped if the graph would be invalid without it and the earlier ones.
    """
    convs = get_convs(graph)
    planner = _BranchPlanner(graph)
    removed_convs: set[fx.Node] = set()
    plan = planner.plan_removal(removed_convs)
    assert plan is not None
    for index in conv_indices:
        if next_plan := planner.plan_removal(removed_convs | {convs[index].node}):
            removed_convs.add(convs[index].node)
            plan = next_plan

    retained_weights = {}
    for index, (weight, bias) in get_conv_weights(graph).items():
        node = convs[index].node
        if node in plan.constant_convs:
            retained_weights[index] = torch.zeros(len(bias), 0), importances[index].output_mean
        elif node in plan.live_nodes and convs[index].is_dense:
            retained_weights[index] = weight[:, plan.propagation.find_nonzero_input_channels(node)], bias
        elif node in plan.live_nodes:
            retained_weights[index] = weight, bias
    return retained_weights


def bypass_layers(graph: Graph, conv_indices: list[int]) -> tuple[ConvWeights, set[int]]:
    """Bypass those of `conv_indices` that allow it, in place. Return the remaining weights and the bypassed indices.

    The consumers get weights of zero with the new input channel count, which the refit must replace.
    """
    weights = get_conv_weights(graph)
    bypassed_indices = set()
    consumers: set[fx.Node] = set()
    for index in conv_indices:
        convs = get_convs(graph)
        if index in convs and (new_consumers := _find_bypass_consumers(convs[index], convs.values())):
            consumers.update(new_consumers)
            bypassed_indices.add(index)
            del weights[index]
            bypass_conv(graph, convs[index].node)
    for index, layer in get_convs(graph).items():
        if layer.node in consumers:
            weight_shape = layer.out_channels, _count_channels(layer.input), *layer.kernel_size
            weights[index] = torch.zeros(weight_shape), weights[index][1]
    return weights, bypassed_indices


def _count_channels(node: fx.Node) -> int:
    """Count the channels of `node` from its producers, because a bypass outdates the shapes that follow it."""
    if node.target is aten.cat.default and (parts := match_concat(node, -3)):
        return sum(map(_count_channels, parts))
    if is_per_channel(node):
        return _count_channels(node.all_input_nodes[0])
    return int(get_shape(node)[1])
