"""Assemble a search from its parts: the validator, the teacher, the pruner and the distiller."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch

from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data.dataset import Dataset
from repvit_deploy.evaluation.accuracy.held_out import create_selection_validator, require_enough_samples
from repvit_deploy.evaluation.accuracy.image_selection import ImageSelection, iterate_training_images, select_images
from repvit_deploy.evaluation.accuracy.shared_budget import SharedBudget
from repvit_deploy.evaluation.accuracy.validator import AccuracyValidator
from repvit_deploy.frontend.graph.graph import Graph
from repvit_deploy.frontend.pruning.augmentation import AugmentedBatchSampler
from repvit_deploy.frontend.pruning.budget import Budget
from repvit_deploy.frontend.pruning.channel_pruner import ChannelPruner
from repvit_deploy.frontend.pruning.cost_model import CostCoefficients
from repvit_deploy.frontend.pruning.device import create_forward_function
from repvit_deploy.frontend.pruning.distillation import Distiller
from repvit_deploy.frontend.pruning.losses import Loss, create_loss
from repvit_deploy.frontend.pruning.network import PrunedModel, build_pruned_graph
from repvit_deploy.frontend.pruning.request import PruningRequest
from repvit_deploy.frontend.pruning.search import PruningSearch
from repvit_deploy.frontend.pruning.search_state import (
    SearchState,
    Trial,
    serialize_search_state,
)
from repvit_deploy.frontend.pruning.teacher import Teacher, TrainingBatch, create_teacher_function
from repvit_deploy.frontend.pruning.trials import (
    LatencyMeter,
)
from repvit_deploy.frontend.pruning.workers import Workers
from repvit_deploy.storage.manifest import Accuracy

_VALIDATION_BATCH_COUNT = 12
_CALIBRATION_BATCH_COUNT = 8


@dataclass(frozen=True)
class SearchSetup:
    base_graph: Graph  # at the training batch size
    spec: ModelSpec
    dataset: Dataset
    request: PruningRequest
    budget: Budget
    workers: Workers
    device: str

    def create_search(
        self, state: SearchState, meter: LatencyMeter, shared_budget: SharedBudget | None
    ) -> PruningSearch:
        selection, validator = self._create_validator(shared_budget)
        loss = create_loss(self.spec)
        graph = build_distillation_graph(self.base_graph, loss)
        load_images = partial(iterate_training_images, selection.held_out, self.dataset, self.spec)
        sampler = AugmentedBatchSampler(load_images, self.spec, self.request.seed, self.device)
        teacher_function = create_teacher_function(graph, self.spec, self.workers.thread_count, self.device)
        teacher = Teacher(teacher_function, sampler, self.workers, self.request.seed)
        loss.calibrate([targets for _, targets in teacher.sample_batches(_CALIBRATION_BATCH_COUNT)])
        validation_batches = self._create_validation_batches(selection, teacher)
        return PruningSearch(
            pruner=ChannelPruner(graph, loss, sampler, state.coefficients, self.budget, self.workers, self.device),
            distiller=Distiller(graph, loss, teacher, validation_batches, self.budget, self.workers, self.device),
            measure_accuracy=partial(self._measure_accuracy, validator),
            measure_speedup=meter.measure_speedup,
            save_trials=partial(self._save_trials, state.coefficients),
            budget=self.budget,
            max_drop=self.request.max_drop,
            usable_fraction=_compute_usable_fraction(validator.reference_evaluation.image_count),
            target_speedup=self.request.target_speedup,
            trials=state.trials,
        )

    def _create_validator(self, shared_budget: SharedBudget | None) -> tuple[ImageSelection, AccuracyValidator]:
        if shared_budget:
            return shared_budget.select_images(self.spec), shared_budget.create_validator(self.spec)
        max_drop = self.request.max_drop
        reference = create_forward_function(self.base_graph, self.device)
        selection = select_images(self.spec, self.dataset, reference, self.request.calibration_image_count, max_drop)
        validator = create_selection_validator(self.spec, self.dataset, selection, reference, is_pruned=True)
        require_enough_samples(validator, selection, max_drop)
        return selection, validator

    def _create_validation_batches(self, selection: ImageSelection, teacher: Teacher) -> list[TrainingBatch]:
        """Return batches of held-out images. Too few images are repeated, because the batch size is static."""
        images = islice(cycle(selection.held_out), _VALIDATION_BATCH_COUNT * self.spec.batch)
        pixels = torch.from_numpy(np.stack([image.pixels for image in images]))
        return teacher.create_batches(pixels.split(self.spec.batch))

    def _measure_accuracy(self, validator: AccuracyValidator, model: PrunedModel) -> Accuracy:
        forward = create_forward_function(build_pruned_graph(self.base_graph, model), self.device)
        accuracy = validator.measure_accuracy(forward)
        return accuracy.model_copy(update={"classes": []})  # a table for each trial would bloat the manifest

    def _save_trials(self, coefficients: CostCoefficients, trials: list[Trial]) -> None:
        if self.request.save_state:
            state = SearchState(trials, coefficients, self.budget.elapsed_seconds, self.budget.step_count)
            self.request.save_state(serialize_search_state(self.base_graph, state))


def build_distillation_graph(base_graph: Graph, loss: Loss) -> Graph:
    """Return a copy of `base_graph` that has only the outputs that `loss` compares."""
    distillation_graph = base_graph.copy()
    example_outputs = [node.meta["val"] for node in base_graph.output_nodes]
    distillation_graph.select_outputs(loss.select_output_indices(example_outputs))
    return distillation_graph


def _compute_usable_fraction(image_count: int) -> float:
    """Return the fraction of the accuracy budget to use. The rest is a margin for overfitting the held-out images."""
    return 1 - min(2 / math.sqrt(image_count), 0.5)
