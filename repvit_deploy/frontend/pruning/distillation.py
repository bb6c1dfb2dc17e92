"""Train a pruned model to reproduce the outputs of the unpruned model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor, nn

from repvit_deploy.frontend.graph.graph import Graph
from repvit_deploy.frontend.graph.mixed_precision import build_device_module
from repvit_deploy.frontend.pruning.budget import Budget
from repvit_deploy.frontend.pruning.losses import Loss
from repvit_deploy.frontend.pruning.network import PrunedModel, build_pruned_graph, find_stem_indices, get_convs
from repvit_deploy.frontend.pruning.student import Student
from repvit_deploy.frontend.pruning.teacher import Teacher, TensorFunction, TrainingBatch
from repvit_deploy.frontend.pruning.workers import Workers

# Relative to the learning rate at which one random step would double the loss. It is divided by the model's relative
# cost: a heavily pruned model must learn new features, and a lightly pruned one must keep those that it has.
_RELATIVE_LEARNING_RATE = 0.045
_MIN_RELATIVE_COST = 0.1
_MAX_LEARNING_RATE = 0.04
_CONTINUATION_RATE_FACTOR = 0.3  # the full rate would undo the end of the previous distillation
_WARM_UP_STEP_COUNT = 20
_STATISTICS_BATCH_COUNT = 4


class Distiller:
    def __init__(
        self,
        base_graph: Graph,
        loss: Loss,
        teacher: Teacher,
        validation_batches: list[TrainingBatch],
        budget: Budget,
        workers: Workers,
        device: str,
    ) -> None:
        self.relative_learning_rate = _RELATIVE_LEARNING_RATE
        self._base_graph = base_graph
        self._loss = loss
        self._teacher = teacher
        self._validation_batches = validation_batches
        self._budget = budget
        self._workers = workers
        self._device = device

    def compute_validation_loss(self, model: PrunedModel) -> float:
        """Return the loss of `model` on images that training never uses. NaN becomes infinity."""
        module = build_device_module(build_pruned_graph(self._base_graph, model), self._device, channels_last=True)

        def compute_loss(batch: TrainingBatch) -> Tensor:
            pixels, targets = batch
            return self._loss(module(self._teacher.normalize_pixels(pixels)), targets)

        losses = self._workers.map(compute_loss, self._validation_batches)
        return float(torch.stack(losses).mean().nan_to_num(torch.inf))

    def distill_model(
        self, model: PrunedModel, relative_cost: float, budget_fraction: float, is_continued: bool = False
    ) -> tuple[PrunedModel, float]:
        """Train for `budget_fraction`. Return the result and its validation loss, or `model` if its loss is lower.

        `is_continued` means that `model` has already had a long distillation. Training that increases the loss
        reduces the learning rate of later calls.
        """
        end_fraction = self._budget.used_fraction + budget_fraction
        initial_loss = self.compute_validation_loss(model)
        graph = build_pruned_graph(self._base_graph, model)
        if get_convs(graph).keys() <= find_stem_indices(graph):  # nothing is trainable
            return model, initial_loss
        batches = self._teacher.sample_batches(_STATISTICS_BATCH_COUNT)
        sample_batches = [self._teacher.normalize_pixels(pixels) for pixels, _ in batches]
        student = Student(graph, self._loss, sample_batches, self._device)
        unit_rate = math.sqrt(max(initial_loss, 0) / max(student.sensitivity, 1e-30))
        learning_rate = self.relative_learning_rate * unit_rate / max(relative_cost, _MIN_RELATIVE_COST)
        if is_continued:
            learning_rate *= _CONTINUATION_RATE_FACTOR
        with self._workers.reserve_cores():
            self._train_student(student, min(learning_rate, _MAX_LEARNING_RATE), end_fraction)
        trained_model = replace(model, weights=model.weights | student.export_weights())
        trained_loss = self.compute_validation_loss(trained_model)
        if trained_loss < initial_loss:
            return trained_model, trained_loss
        self.relative_learning_rate /= 2
        return model, initial_loss

    def _train_student(self, student: Student, peak_rate: float, end_fraction: float) -> None:
        """After a warm-up, the learning rate decays linearly to zero at `end_fraction` of the budget."""
        budget = self._budget
        optimizer = torch.optim.Adam(student.parameters, betas=(0.9, 0.99), fused=True)
        replicas = [student.create_replica() for _ in range(self._workers.count)]

        @torch.enable_grad()
        def compute_gradients(task: tuple[TensorFunction, TrainingBatch]) -> Sequence[Tensor]:
            replica, (pixels, targets) = task
            loss = self._loss(replica(self._teacher.normalize_pixels(pixels)), targets)
            return torch.autograd.grad(loss, student.parameters, materialize_grads=True)

        start_fraction = budget.used_fraction
        step_count = 0
        while (used_fraction := budget.used_fraction) < end_fraction:
            step_count += 1
            decay = (end_fraction - used_fraction) / (end_fraction - start_fraction)
            optimizer.param_groups[0]["lr"] = peak_rate * min(step_count / _WARM_UP_STEP_COUNT, decay)
            tasks = zip(replicas, self._teacher.sample_batches(len(replicas)), strict=True)
            gradients = self._workers.map(compute_gradients, tasks)
            for parameter, *terms in zip(student.parameters, *gradients, strict=True):
                # The fused optimizer needs each gradient in the memory layout of its parameter.
                parameter.grad = torch.empty_like(parameter).copy_(reduce(torch.add, terms))
            if nn.utils.clip_grad_norm_(student.parameters, 1.0, foreach=True).isfinite():
                optimizer.step()
            budget.step_count += 1
