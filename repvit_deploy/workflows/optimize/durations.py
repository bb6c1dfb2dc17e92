"""Estimates of how long the parts of a search take, as multiples of durations that were measured in this run."""

from typing import NamedTuple

from repvit_deploy.backends.runner import create_wall_clock_timer
from repvit_deploy.data.perturbations import PERTURBATIONS
from repvit_deploy.evaluation.accuracy.validator import MAX_VALIDATION_IMAGES
from repvit_deploy.frontend.graph.matchers import match_layer
from repvit_deploy.tasks.decoders import create_decoder
from repvit_deploy.workflows.export import pruning
from repvit_deploy.workflows.export.context import ExportContext

_EXPORTS_PER_CAPTURE = 2.5  # the duration of an export with its probes, relative to loading and capturing the model


class _Workload(NamedTuple):
    export_count: float
    evaluation_count: float

    def compute_seconds(self, export_seconds: float, evaluation_seconds: float) -> float:
        return self.export_count * export_seconds + self.evaluation_count * evaluation_seconds


_BEFORE_PRUNING = _Workload(1.5, 3.5)  # the exact model, the reference outputs and the rectangle
_FP32_AFTER_PRUNING = _Workload(0.7, 0.5)  # a pruned model is faster to evaluate
_INT8_AFTER_PRUNING = _Workload(1.5, 4)  # FP32, and then calibration and a few INT8 configurations


def allocate_pruning_seconds(
    remaining_seconds: float, min_seconds: float, export_seconds: float, evaluation_seconds: float
) -> float | None:
    """Return what remains for pruning after the time for its exports, or None if that is less than `min_seconds`."""
    if remaining_seconds - _FP32_AFTER_PRUNING.compute_seconds(export_seconds, evaluation_seconds) < min_seconds:
        return None
    return max(remaining_seconds - _INT8_AFTER_PRUNING.compute_seconds(export_seconds, evaluation_seconds), min_seconds)


def estimate_min_search_seconds(context: ExportContext, capture_seconds: float) -> float:
    """Return the duration of a search with one pruning trial. It needs only the capture, and a few forward passes."""
    assert context.dataset is not None
    timer = create_wall_clock_timer(lambda: context.reference.original(context.reference.samples.batches[0]))
    image_seconds = min(timer() for _ in range(2)) / context.spec.batch
    image_count = min(len(context.dataset.held_out), MAX_VALIDATION_IMAGES) * (1 + len(PERTURBATIONS))
    evaluation_seconds = image_count * image_seconds
    export_seconds = _EXPORTS_PER_CAPTURE * capture_seconds
    workloads = _BEFORE_PRUNING, _FP32_AFTER_PRUNING
    seconds = sum(workload.compute_seconds(export_seconds, evaluation_seconds) for workload in workloads)
    if find_pruning_problem(context) is None:
        seconds += pruning.estimate_min_pruning_seconds(context)
    return seconds


def find_pruning_problem(context: ExportContext) -> str | None:
    """Return why `context` cannot be pruned, or None if it can."""
    if not create_decoder(context.spec).is_prunable:
        return "its head returns only its top-k detections"
    layers = filter(None, map(match_layer, context.graph.nodes))
    if not any(layer.weight.ndim == 4 for layer in layers):
        return "it has no 2-D convolution"
    return None
