"""Greedy channel selection: repeatedly prune the group with the lowest importance per unit of cost saved."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from repvit_deploy.frontend.pruning.budget import Budget
from repvit_deploy.frontend.pruning.cost_model import CostModel
from repvit_deploy.frontend.pruning.dependency_graph import DependencyGraph
from repvit_deploy.frontend.pruning.importance import InputImportance


@dataclass(frozen=True)
class ChannelSelection:
    pruned_ids: set[int]
    remaining_cost: float
    importance_threshold: float  # the highest importance per unit of cost among the pruned channels


@dataclass(frozen=True)
class _GroupProposal:
    """The least important channels of a group, whose removal leaves the next lower multiple of the alignment."""

    channel_ids: list[int]
    importance: float
    consumer_importances: dict[int, InputImportance]  # after the removal, by convolution index


def iterate_channel_selections(
    dependency_graph: DependencyGraph,
    input_importances: dict[int, InputImportance],
    cost_model: CostModel,
    budget: Budget,
) -> Iterator[ChannelSelection]:
    """Yield growing selections, from the empty one until every group has its minimum width."""
    input_importances = dict(input_importances)
    alignment = cost_model.coefficients.channel_alignment
    channel_counts = cost_model.channel_counts
    groups = [group.tolist() for group in dependency_graph.groups]
    occurrence_counts = [_count_occurrences(dependency_graph, group[0]) for group in groups]
    consumer_indices = [
        [index for index in input_importances if group[0] in dependency_graph.input_ids[index]] for group in groups
    ]
    pruned_ids: set[int] = set()
    importance_threshold = 0.0
    proposals: dict[int, _GroupProposal] = {}  # by group index
    while True:
        current_cost = cost_model.compute_total_cost(channel_counts)
        yield ChannelSelection(set(pruned_ids), current_cost, importance_threshold)

        for group_index, group in enumerate(groups):
            if group_index not in proposals and len(group) > alignment:
                budget.raise_if_exhausted()
                importances = {index: input_importances[index] for index in consumer_indices[group_index]}
                pruned_count = len(group) % alignment or alignment
                proposals[group_index] = _propose_channels(group, pruned_count, importances, dependency_graph)
        if not proposals:
            return

        proposed_counts = {}
        importance_per_cost = {}
        for group_index, proposal in proposals.items():
            proposed_counts[group_index] = channel_counts - len(proposal.channel_ids) * occurrence_counts[group_index]
            saved_cost = current_cost - cost_model.compute_total_cost(proposed_counts[group_index])
            importance_per_cost[group_index] = proposal.importance / max(saved_cost, 1)
        best_index = min(importance_per_cost, key=importance_per_cost.__getitem__)
        best_proposal = proposals.pop(best_index)
        importance_threshold = max(importance_threshold, importance_per_cost[best_index])
        channel_counts = proposed_counts[best_index]
        input_importances |= best_proposal.consumer_importances
        pruned_ids.update(best_proposal.channel_ids)
        groups[best_index] = [channel_id for channel_id in groups[best_index] if channel_id not in pruned_ids]
        # A proposal that shares a consumer with the applied one is outdated.
        proposals = {
            group_index: proposal
            for group_index, proposal in proposals.items()
            if proposal.consumer_importances.keys().isdisjoint(best_proposal.consumer_importances)
        }


def _count_occurrences(dependency_graph: DependencyGraph, channel_id: int) -> np.ndarray:
    """Count `channel_id` among the inputs and the outputs of each convolution. The result is convolutions x 2."""
    input_counts = [np.count_nonzero(ids == channel_id) for ids in dependency_graph.input_ids.values()]
    output_counts = [np.count_nonzero(ids == channel_id) for ids in dependency_graph.output_ids.values()]
    return np.column_stack([input_counts, output_counts])


def _propose_channels(
    group: list[int],
    pruned_count: int,
    consumer_importances: dict[int, InputImportance],
    dependency_graph: DependencyGraph,
) -> _GroupProposal:
    """Select the `pruned_count` least important IDs of `group`, updating the importances after each."""
    consumer_importances = dict(consumer_importances)
    # Each array is IDs x occurrences, because a convolution can consume a channel twice through a concat.
    input_channels = {
        index: np.array([np.flatnonzero(dependency_graph.input_ids[index] == channel_id) for channel_id in group])
        for index in consumer_importances
    }
    is_available = np.ones(len(group), bool)
    channel_ids = []
    total_importance = 0.0
    for _ in range(pruned_count):
        scores = np.zeros(len(group))
        for index, importance in consumer_importances.items():
            scores += importance.compute_scores()[input_channels[index]].sum(axis=1)
        lowest_index = int(np.argmin(np.where(is_available, scores, np.inf)))
        for index in consumer_importances:
            for channel in input_channels[index][lowest_index]:
                consumer_importances[index] = consumer_importances[index].remove_channel(channel)
        is_available[lowest_index] = False
        channel_ids.append(group[lowest_index])
        total_importance += scores[lowest_index]
    return _GroupProposal(channel_ids, total_importance, consumer_importances)
