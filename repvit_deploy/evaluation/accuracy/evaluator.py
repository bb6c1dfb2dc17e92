"""The one evaluator of `gate`, `compare`, INT8, FP16 and pruning. It scores what the application would receive."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data.annotations import Region
from repvit_deploy.data.dataset import Dataset
from repvit_deploy.data.images import PreprocessedImage
from repvit_deploy.evaluation.accuracy.metrics import (
    AveragePrecision,
    Estimate,
    Metric,
    MetricDrop,
    Percentage,
    compute_drop,
    convert_to_drop,
)
from repvit_deploy.inference.predictor import Predictor
from repvit_deploy.tasks.base import Agreement, Predictions, Task
from repvit_deploy.tasks.decoders import create_decoder
from repvit_deploy.tasks.label_matching import (
    BOX_MATCHES,
    CLASS_MATCHES,
    OVERLAP_THRESHOLDS,
    RESULT_MATCHES,
    LabelMatches,
)

MAP_METRIC = "mAP50-95"
TOP1_METRIC = "top-1"
PRECISION_METRIC = "precision"
RECALL_METRIC = "recall"
_MAX_DETAILED_IMAGES = 256  # whose masks and keypoints are stored for agreement; labels score those of every image


@dataclass(frozen=True)
class ImageEvaluation:
    path: Path | None  # None for a synthetic image
    region: Region  # the image within the model's input
    prediction: Any
    matches: dict[str, LabelMatches]  # by kind; empty without usable labels


@dataclass(frozen=True)
class Evaluation:
    """The predictions of one model on some images, with the class IDs of the evaluator's reference."""

    task: Task
    images: list[ImageEvaluation]
    conf: float  # the model's own confidence threshold, at which precision and recall are measured
    min_conf: float  # the threshold that its graph applies

    @property
    def image_count(self) -> int:
        return len(self.images)

    @property
    def predictions(self) -> Predictions:
        return [image.prediction for image in self.images]

    @cached_property
    def group_ids(self) -> np.ndarray:
        """An ID for each image. The views of one source image share an ID, since their errors are correlated."""
        ids: dict[Path | int, int] = {}
        return np.array([ids.setdefault(image.path or index, len(ids)) for index, image in enumerate(self.images)])

    @cached_property
    def object_counts(self) -> Counter[int]:
        """The number of labeled objects of each class, or of images for a classifier."""
        matches_by_image = self._get_matches(BOX_MATCHES) or self._get_matches(CLASS_MATCHES)
        return Counter(
            class_id for matches in matches_by_image.values() for class_id in matches.label_class_ids.tolist()
        )

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        """The metrics that the labels support, by name. The first is the box mAP50-95 or the top-1 accuracy."""
        if not self.object_counts:
            return {}
        if class_matches := self._get_matches(CLASS_MATCHES):
            return {TOP1_METRIC: self._create_recall(class_matches)}
        metrics = self._create_map_metrics(BOX_MATCHES, "")
        if self.task.extras_kind:
            metrics |= self._create_map_metrics(self.task.extras_kind, f"{self.task.extras_kind} ")
        result_matches = self._get_matches(RESULT_MATCHES)
        metrics[PRECISION_METRIC] = self._create_precision(result_matches)
        metrics[RECALL_METRIC] = self._create_recall(result_matches)
        return metrics

    def apply_threshold(self, min_score: float) -> "Evaluation":
        """Return a copy whose metrics count only the detections that score above `min_score`."""
        images = []
        for image in self.images:
            matches = {
                kind: match.select_predictions(match.scores > min_score) for kind, match in image.matches.items()
            }
            images.append(replace(image, matches=matches))
        return replace(self, images=images, conf=max(self.conf, min_score))

    def _get_matches(self, kind: str) -> dict[int, LabelMatches]:
        return {index: image.matches[kind] for index, image in enumerate(self.images) if kind in image.matches}

    def _create_map_metrics(self, kind: str, prefix: str) -> dict[str, Metric]:
        """Return no metrics if most objects lack the labels for `kind`: the rest would not represent the dataset."""
        matches_by_image = self._get_matches(kind)
        object_count = sum(len(matches.label_class_ids) for matches in matches_by_image.values())
        if 2 * object_count < self.object_counts.total():
            return {}
        return {
            prefix + MAP_METRIC: AveragePrecision(self.group_ids, matches_by_image, len(OVERLAP_THRESHOLDS)),
            prefix + "mAP50": AveragePrecision(self.group_ids, matches_by_image, 1),
        }

    def _create_precision(self, matches_by_image: dict[int, LabelMatches]) -> Metric:
        samples = {index: (match.class_ids, match.is_correct[:, 0]) for index, match in matches_by_image.items()}
        return self._create_percentage(samples)

    def _create_recall(self, matches_by_image: dict[int, LabelMatches]) -> Metric:
        samples = {index: (match.label_class_ids, match.is_label_found) for index, match in matches_by_image.items()}
        return self._create_percentage(samples)

    def _create_percentage(self, samples_by_image: dict[int, tuple[np.ndarray, np.ndarray]]) -> Metric:
        class_ids, values = zip(*samples_by_image.values(), strict=True)
        image_indices = np.repeat(list(samples_by_image), list(map(len, values)))
        return Percentage(self.group_ids, image_indices, np.concatenate(class_ids), np.concatenate(values))


class AccuracyEvaluator:
    """Evaluates models of the task and the classes of `spec` on the images at `image_paths`.

    The labels are read once from `dataset`. The models can differ in input size, head and in-graph processing.
    """

    def __init__(self, spec: ModelSpec, image_paths: Iterable[Path | None], dataset: Dataset | None) -> None:
        self.task = create_decoder(spec).task
        self._dataset = dataset
        paths = list(dict.fromkeys(path for path in image_paths if path))
        labels = self.task.load_labels(paths, dataset) if dataset and paths else None
        self._labels_by_path: dict[Path | None, Any] = dict(zip(paths, labels, strict=True)) if labels else {}

    def evaluate(self, predictor: Predictor, images: Iterable[PreprocessedImage]) -> Evaluation:
        """Run `predictor` on `images`. Each prediction is matched and compacted at once, which bounds memory."""
        task = predictor.task
        class_ids = _match_class_order(predictor.spec.class_names, self.task.spec.class_names)
        evaluations: list[ImageEvaluation] = []
        for image, prediction in predictor.predict_for_evaluation(images):
            if class_ids is not None:
                prediction = task.reorder_classes(prediction, class_ids)
            labels = self._labels_by_path.get(image.path)
            matches = {}
            if self._dataset and labels is not None:
                matches = task.match_labels(prediction, labels, image.content_region, self._dataset)
            prediction = task.compact_prediction(prediction, retain_details=len(evaluations) < _MAX_DETAILED_IMAGES)
            evaluations.append(ImageEvaluation(image.path, image.content_region, prediction, matches))
        return Evaluation(self.task, evaluations, predictor.spec.nms.conf, predictor.decoder.min_conf)


def concatenate_evaluations(evaluations: Sequence[Evaluation]) -> Evaluation:
    """Join the evaluations of one model on several splits or views."""
    return replace(evaluations[0], images=[image for evaluation in evaluations for image in evaluation.images])


def compare_metrics(reference: Evaluation, candidate: Evaluation) -> dict[str, MetricDrop]:
    """Return the drop of each labeled metric, by name."""
    _require_same_images(reference, candidate)
    return {name: compute_drop(metric, candidate.metrics[name]) for name, metric in reference.metrics.items()}


def compute_agreement(reference: Evaluation, candidate: Evaluation) -> Agreement:
    """Compare the predictions, without labels. Detections that a threshold in only one graph removes do not count."""
    predictions = align_evaluations(reference, candidate)
    if reference.min_conf != candidate.min_conf:
        predictions = reference.task.align_thresholds(*predictions)
    return reference.task.compute_agreement(*predictions)


def estimate_agreement_drop(reference: Evaluation, agreement: Agreement) -> Estimate:
    """Return 100 minus the agreement. Its interval has no width if the agreement is not a mean of samples."""
    drop = 100 - agreement.value
    if agreement.samples is None:
        return Estimate(drop, lambda: np.array([drop]))
    loss = Percentage(reference.group_ids, *agreement.samples)
    return Estimate(drop, lambda: loss.replicates.overall)


def compare_results(reference: Evaluation, candidate: Evaluation) -> dict[str, MetricDrop]:
    """Return the percentage of each detector's results that the other lacks, each at its own confidence threshold."""
    reference_predictions, candidate_predictions = align_evaluations(reference, candidate)
    task = reference.task
    losses = {
        "missing detections": task.find_missing_results(reference_predictions, candidate_predictions, reference.conf),
        "added detections": task.find_missing_results(candidate_predictions, reference_predictions, candidate.conf),
    }
    return {name: convert_to_drop(Percentage(reference.group_ids, *loss)) for name, loss in losses.items() if loss}


def align_evaluations(reference: Evaluation, candidate: Evaluation) -> tuple[Predictions, Predictions]:
    """Return the predictions of both, in the coordinates of `reference`."""
    _require_same_images(reference, candidate)
    reference_predictions, candidate_predictions = [], []
    for reference_image, candidate_image in zip(reference.images, candidate.images, strict=True):
        reference_prediction, candidate_prediction = reference.task.align_predictions(
            reference_image.prediction, candidate_image.prediction, reference_image.region, candidate_image.region
        )
        reference_predictions.append(reference_prediction)
        candidate_predictions.append(candidate_prediction)
    return reference_predictions, candidate_predictions


def _require_same_images(reference: Evaluation, candidate: Evaluation) -> None:
    if [image.path for image in reference.images] != [image.path for image in candidate.images]:
        raise ValueError("reference and candidate must be evaluated on the same images, in the same order.")


def _match_class_order(names: Sequence[str], reference_names: Sequence[str]) -> np.ndarray | None:
    """Return the index in `reference_names` of each of `names` if only their order differs, and otherwise None."""
    if list(names) == list(reference_names) or sorted(names) != sorted(reference_names):
        return None
    class_ids = np.empty(len(names), int)
    class_ids[np.argsort(names, kind="stable")] = np.argsort(reference_names, kind="stable")
    return class_ids
