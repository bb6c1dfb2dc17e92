"""The candidate and round limits of matrix-form NMS, set well above what the sample images need."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from repvit_deploy.backends.base import Backend
from repvit_deploy.core.arrays import ForwardFunction
from repvit_deploy.core.errors import NOTHING_WRITTEN, CheckFailed
from repvit_deploy.core.spec import MAX_TOP_K, ModelSpec
from repvit_deploy.data.images import iterate_batches
from repvit_deploy.evaluation.accuracy.validator import MAX_VALIDATION_IMAGES
from repvit_deploy.storage.manifest import NmsRequirements
from repvit_deploy.tasks.decoders import create_decoder
from repvit_deploy.tasks.nms import compute_resolution_rounds
from repvit_deploy.tasks.registry import create_detection_task
from repvit_deploy.workflows.export.context import ExportContext

# The cost on a GPU grows with the square of the candidate count. A threshold below _LOW_CONF admits many more.
_MIN_CANDIDATES = 1024
_CANDIDATE_ALIGNMENT = 256
_LOW_CONF = 0.05
_MIN_ROUNDS = 16
_MAX_ROUNDS = 256
_SAFETY_FACTOR = 2


def resolve_nms_limits(
    spec: ModelSpec, context: ExportContext, network: ForwardFunction, backend: Backend
) -> tuple[ModelSpec, NmsRequirements | None]:
    """Return `spec` with its NMS limits, and the measurement behind them. The NMS operator has no limits."""
    if not create_decoder(spec).has_nms:
        return spec, None
    has_rotated_boxes = create_detection_task(spec).has_rotated_boxes
    if backend.supports_nms_operator and not has_rotated_boxes:
        return spec, None
    context.progress("Measuring what NMS needs")
    measurements = [_measure_requirements(spec, dense) for dense in _generate_dense_outputs(context, network)]
    requirements = NmsRequirements(
        candidates=max(candidate_count for candidate_count, _ in measurements),
        rounds=max(round_count for _, round_count in measurements),
        image_count=len(measurements),
        has_real_images=context.dataset is not None,
    )
    if requirements.candidates > MAX_TOP_K or requirements.rounds > _MAX_ROUNDS:
        raise CheckFailed(
            f"At --conf {spec.nms.conf:g}, NMS needs more than the {MAX_TOP_K} candidates or {_MAX_ROUNDS} rounds that "
            f"this graph can hold.\n{NOTHING_WRITTEN} Raise --conf, or lower --max-det."
        )

    candidate_limit = MAX_TOP_K
    if not backend.supports_nms_operator and spec.nms.conf >= _LOW_CONF:
        required_count = _SAFETY_FACTOR * max(requirements.candidates, spec.nms.max_det)
        aligned_count = _CANDIDATE_ALIGNMENT * math.ceil(required_count / _CANDIDATE_ALIGNMENT)
        candidate_limit = min(max(aligned_count, _MIN_CANDIDATES), MAX_TOP_K)
    anchor_count = context.reference.expected_outputs[0][0].shape[2]
    is_every_anchor_a_candidate = "size" not in context.dynamic_axes and anchor_count <= candidate_limit
    round_limit = min(max(_SAFETY_FACTOR * requirements.rounds, _MIN_ROUNDS), _MAX_ROUNDS)
    nms = replace(
        spec.nms,
        candidates=None if is_every_anchor_a_candidate else candidate_limit,
        rounds=None if has_rotated_boxes else round_limit,  # Fast NMS is always complete after one round
    )
    return replace(spec, nms=nms), requirements


def _generate_dense_outputs(context: ExportContext, network: ForwardFunction) -> Iterator[np.ndarray]:
    dataset = context.dataset
    if dataset is None:
        for batch in context.reference.samples.batches:
            yield from network(batch)[0]
        return
    all_images = dataset.load_preprocessed_images(dataset.held_out + dataset.calibration, context.spec)
    for images, batch in iterate_batches(islice(all_images, MAX_VALIDATION_IMAGES), context.spec):
        yield from network(batch)[0][: len(images)]


def _measure_requirements(spec: ModelSpec, dense: np.ndarray) -> tuple[int, int]:
    """Return how many candidates contain all that NMS retains, and in how many rounds the matrix converges."""
    task = create_detection_task(spec)
    detections = task.convert_to_detections(task.select_confident_rows(dense, spec.nms.conf))
    candidate_count = int(task.apply_nms(detections).max(initial=-1)) + 1
    if candidate_count > MAX_TOP_K:
        return candidate_count, 0
    if task.has_rotated_boxes:
        return candidate_count, 1
    round_counts = compute_resolution_rounds(detections[:candidate_count], spec.nms, _MAX_ROUNDS)
    return candidate_count, int(round_counts.max(initial=0))
