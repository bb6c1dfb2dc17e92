"""One pruning step: estimate importances, select channels and layers, and refit the remaining weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from repvit_deploy.frontend.graph.graph import Graph, get_example_shape
from repvit_deploy.frontend.pruning.ablation import AblationEvaluator
from repvit_deploy.frontend.pruning.augmentation import AugmentedBatchSampler
from repvit_deploy.frontend.pruning.budget import Budget
from repvit_deploy.frontend.pruning.channel_selection import ChannelSelection, iterate_channel_selections
from repvit_deploy.frontend.pruning.cost_model import CostCoefficients, CostModel
from repvit_deploy.frontend.pruning.dependency_graph import build_dependency_graph, get_retained_indices
from repvit_deploy.frontend.pruning.importance import ConvImportance, estimate_conv_importances
from repvit_deploy.frontend.pruning.layer_removal import (
    LayerRemoval,
    bypass_layers,
    list_layer_removals,
    remove_branches,
)
from repvit_deploy.frontend.pruning.losses import Loss
from repvit_deploy.frontend.pruning.network import (
    ConvWeights,
    PrunedModel,
    build_pruned_graph,
    find_smooth_activations,
    get_conv_weights,
)
from repvit_deploy.frontend.pruning.refit import refit_convs
from repvit_deploy.frontend.pruning.workers import Workers

_IMPORTANCE_PIXEL_COUNT = 3 * 2**20
_REGRESSION_PIXEL_COUNT = 2**21
_ABLATION_PIXEL_COUNT = 2**20
_REFIT_PIXEL_COUNT = 2**22
_MIN_BATCH_COUNT = 2
_MAX_BATCH_COUNT = 24
# Distillation recovers more of a removed layer's loss than of a removed channel's.
_LAYER_IMPORTANCE_FACTOR = 0.5
_MIN_CREDIT_FRACTION = 0.25  # of a step's saving


@dataclass(frozen=True)
class ChannelPruner:
    base_graph: Graph  # the unpruned graph, a result of `index_convs`
    loss: Loss
    sampler: AugmentedBatchSampler
    coefficients: CostCoefficients
    budget: Budget
    workers: Workers
    device: str

    @cached_property
    def unpruned_model(self) -> PrunedModel:
        return PrunedModel(get_conv_weights(self.base_graph))

    @property
    def has_smooth_activations(self) -> bool:
        return bool(find_smooth_activations(self.base_graph))

    def compute_relative_cost(self, model: PrunedModel) -> float:
        """Return the cost of `model` as a fraction of the unpruned model's."""
        return self._compute_cost(model) / CostModel(self.base_graph, self.coefficients).total_cost

    def convert_to_relu(self, model: PrunedModel) -> PrunedModel:
        """Replace the smooth activations of `model` with ReLU, and refit its weights."""
        all_channels = {index: list(range(len(bias))) for index, (_, bias) in model.weights.items()}
        return self._refit_model(model, replace(model, use_relu=True), all_channels)

    def prune_model(self, model: PrunedModel, cost_fraction: float) -> PrunedModel:
        """Prune `model` to approximately `cost_fraction` of its current cost, and refit its weights."""
        graph = build_pruned_graph(self.base_graph, model)
        cost_model = CostModel(graph, self.coefficients)
        convs = cost_model.convs
        dependency_graph = build_dependency_graph(graph, convs)
        importance_batches = self._iterate_batches(_IMPORTANCE_PIXEL_COUNT)
        importances = estimate_conv_importances(graph, convs, self.loss, importance_batches, self.device)
        input_importances = {index: importance.input_importance for index, importance in importances.items()}
        target_cost = cost_fraction * cost_model.total_cost
        plans = _iterate_pruning_plans(
            iterate_channel_selections(dependency_graph, input_importances, cost_model, self.budget),
            self._measure_layer_importances(graph, cost_model, importances),
            target_cost,
        )
        estimation_error = 0.0
        for plan in plans:
            if plan.estimated_cost + estimation_error > target_cost and not plan.is_last:
                continue
            sliced_weights = dependency_graph.slice_weights(convs, plan.pruned_ids)
            pruned_model = self._remove_layers(model, sliced_weights, plan.removals, importances)
            cost = self._compute_cost(pruned_model)
            if cost <= target_cost:
                break
            estimation_error = cost - plan.estimated_cost
        retained_channels = {
            index: get_retained_indices(channel_ids, plan.pruned_ids)
            for index, channel_ids in dependency_graph.output_ids.items()
        }
        return self._refit_model(model, pruned_model, retained_channels)

    def _compute_cost(self, model: PrunedModel) -> float:
        return CostModel(build_pruned_graph(self.base_graph, model), self.coefficients).total_cost

    def _remove_layers(
        self,
        model: PrunedModel,
        sliced_weights: ConvWeights,
        removals: list[LayerRemoval],
        importances: dict[int, ConvImportance],
    ) -> PrunedModel:
        # An earlier step has replaced these convolutions with their biases.
        constant_weights = {index: pair for index, pair in model.weights.items() if index not in sliced_weights}
        model = replace(model, weights=constant_weights | sliced_weights)
        if branch_indices := [removal.conv_index for removal in removals if not removal.is_bypass]:
            weights = remove_branches(build_pruned_graph(self.base_graph, model), branch_indices, importances)
            model = replace(model, weights=constant_weights | weights)
        if bypass_indices := [removal.conv_index for removal in removals if removal.is_bypass]:
            weights, bypassed_indices = bypass_layers(build_pruned_graph(self.base_graph, model), bypass_indices)
            weights = {
                index: pair for index, pair in (model.weights | weights).items() if index not in bypassed_indices
            }
            model = PrunedModel(weights, model.use_relu, model.bypassed_indices | bypassed_indices)
        return model

    def _measure_layer_importances(
        self, graph: Graph, cost_model: CostModel, importances: dict[int, ConvImportance]
    ) -> dict[LayerRemoval, float]:
        losses = AblationEvaluator(graph, self.loss, self.budget, self.workers, self.device).measure_losses(
            list_layer_removals(graph, cost_model),
            self._iterate_batches(_REGRESSION_PIXEL_COUNT),
            list(self._iterate_batches(_ABLATION_PIXEL_COUNT)),
        )
        estimates = {cost_model.convs[index].node: value.total_importance for index, value in importances.items()}
        layer_importances = {}
        for removal, loss in losses.items():
            constant_convs = [node for node, sources in removal.substitutions.items() if not sources]
            if constant_convs:
                # A detection level can serve rare objects, which the estimate's larger sample is likelier to contain.
                layer_importances[removal] = max(loss, sum(estimates[node] for node in constant_convs))
            else:
                layer_importances[removal] = _LAYER_IMPORTANCE_FACTOR * loss
        return layer_importances

    def _iterate_batches(self, pixel_count: int) -> Iterator[Tensor]:
        """Yield batches with approximately `pixel_count` pixels in total."""
        batch_size, _, height, width = get_example_shape(self.base_graph.input)
        batch_count = min(max(pixel_count // (batch_size * height * width), _MIN_BATCH_COUNT), _MAX_BATCH_COUNT)
        for _ in range(batch_count):
            self.budget.raise_if_exhausted()
            yield self.sampler.sample_batch()

    def _refit_model(
        self, reference_model: PrunedModel, model: PrunedModel, retained_channels: dict[int, list[int]]
    ) -> PrunedModel:
        refitted_weights = refit_convs(
            build_pruned_graph(self.base_graph, reference_model),
            build_pruned_graph(self.base_graph, model),
            retained_channels,
            list(self._iterate_batches(_REFIT_PIXEL_COUNT)),
            self.budget,
            self.device,
        )
        return replace(model, weights=model.weights | refitted_weights)


class _PruningPlan(NamedTuple):
    pruned_ids: set[int]
    removals: list[LayerRemoval]
    estimated_cost: float
    is_last: bool


def _iterate_pruning_plans(
    selections: Iterator[ChannelSelection], layer_importances: dict[LayerRemoval, float], target_cost: float
) -> Iterator[_PruningPlan]:
    """Yield growing plans. Each adds the channels or the layer with the lowest importance per unit of cost."""
    pending_removals = list(layer_importances)
    removals: list[LayerRemoval] = []
    selection = next(selections)
    min_credit = _MIN_CREDIT_FRACTION * (selection.remaining_cost - target_cost)
    next_selection = next(selections, None)
    while True:
        # A lower bound: channels that are pruned from a removed layer are counted twice.
        estimated_cost = selection.remaining_cost - sum(removal.saved_cost for removal in removals)
        is_last = next_selection is None and not pending_removals
        yield _PruningPlan(selection.pruned_ids, removals, estimated_cost, is_last)
        if is_last:
            return
        # A layer gets no credit for passing the target, so a small step does not remove a large, useful branch.
        credit = max(estimated_cost - target_cost, min_credit)
        ratios = {removal: layer_importances[removal] / min(removal.saved_cost, credit) for removal in pending_removals}
        if next_selection and all(next_selection.importance_threshold < ratio for ratio in ratios.values()):
            selection = next_selection
            next_selection = next(selections, None)
        else:
            removals = [*removals, min(ratios, key=ratios.__getitem__)]
            pending_removals = [removal for removal in pending_removals if not removal.has_conflict(removals[-1])]
