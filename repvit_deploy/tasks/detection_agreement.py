"""The agreement of two models' detections, for images that have no labels."""

from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np

from repvit_deploy.tasks.base import Agreement, Predictions, SampleLosses, sum_losses_by_class
from repvit_deploy.tasks.boxes import MIN_SCORE
from repvit_deploy.tasks.matching import CONFIDENT_SCORE, DetectionMatches, match_detections

if TYPE_CHECKING:
    from repvit_deploy.tasks.detect import DetectTask

_MIN_EVALUATED_BOXES = 100
_MAX_CLASS_WEIGHT = 50  # in boxes
MISSING_BOXES_LOSS = "the boxes"


def compute_detection_agreement(task: "DetectTask", reference: Predictions, candidate: Predictions) -> Agreement:
    """Average the match quality of both models' confident boxes, scaled to resemble points of mAP50-95.

    If few boxes are confident, as on synthetic images, use the best boxes regardless of their scores.
    """
    scores = collect_sorted_scores(reference)
    min_score = min(CONFIDENT_SCORE, scores[0] / 2, scores[:_MIN_EVALUATED_BOXES][-1])
    min_score = max(min_score, MIN_SCORE * scores[0])  # background anchors would dilute the loss
    forward_matches = _match_predictions(task, reference, candidate, min_score)
    backward_matches = _match_predictions(task, candidate, reference, min_score)
    all_matches = forward_matches + backward_matches
    class_ids = np.concatenate([matches.source_rows[:, 5] for matches in all_matches])
    if not len(class_ids):
        return Agreement(100.0)

    box_losses = np.concatenate([matches.losses for matches in all_matches])
    class_losses = sum_losses_by_class(class_ids, box_losses)
    loss_sums, box_counts = np.array(list(class_losses.values())).T
    # As in mAP, a rare class has the weight of a common class, provided that it has enough boxes.
    value = 100 * (1 - np.average(loss_sums / box_counts, weights=box_counts.clip(max=_MAX_CLASS_WEIGHT)))

    losses = _average_extra_losses(task, reference, candidate, forward_matches)
    losses |= task.find_worst_class_loss(sum_losses_by_class(class_ids, box_losses == 1), MISSING_BOXES_LOSS)
    estimated_losses = task.find_worst_class_loss(class_losses, "the fit of the boxes")
    score_drift = _compute_score_drift(forward_matches, backward_matches)
    image_indices = np.repeat(np.tile(np.arange(len(reference)), 2), [len(matches.losses) for matches in all_matches])
    samples = SampleLosses(image_indices, class_ids, box_losses, _MAX_CLASS_WEIGHT)
    return Agreement(value, score_drift, losses, estimated_losses, samples)


def _match_predictions(
    task: "DetectTask", sources: Predictions, targets: Predictions, min_score: float
) -> list[DetectionMatches]:
    return [
        match_detections(source, target, min_score, task.compute_extra_match_cost)
        for source, target in zip(sources, targets, strict=True)
    ]


def _average_extra_losses(
    task: "DetectTask", reference: Predictions, candidate: Predictions, forward_matches: list[DetectionMatches]
) -> dict[str, float]:
    """Return the mean of each extra loss, and that of its worst class."""
    losses_by_name: dict[str, list[float]] = defaultdict(list)
    class_ids: list[float] = []
    for matches, reference_prediction, candidate_prediction in zip(forward_matches, reference, candidate, strict=True):
        reference_rows = matches.source_rows[matches.is_matched]
        candidate_rows = matches.target_rows[matches.is_matched]
        if reference_rows.shape[1] == 6:  # see `compact_prediction`
            continue
        class_ids += reference_rows[:, 5].tolist()
        image_losses = task.compute_extra_losses(
            reference_prediction, candidate_prediction, reference_rows, candidate_rows
        )
        for name, losses in image_losses.items():
            losses_by_name[name] += losses.tolist()
    mean_losses = {}
    for name, values in losses_by_name.items():
        if values:
            mean_losses[name] = float(np.mean(values))
            class_losses = sum_losses_by_class(np.array(class_ids), (np.array(values) / 100).clip(0, 1))
            mean_losses |= task.find_worst_class_loss(class_losses, f"the {name}")
    return mean_losses


def collect_sorted_scores(predictions: Predictions) -> np.ndarray:
    """Return the scores of all detections in descending order, or a single 0 if there are none."""
    scores = np.concatenate([prediction.detections[:, 4] for prediction in predictions])
    return np.sort(scores)[::-1] if len(scores) else np.zeros(1)


def _compute_score_drift(forward_matches: list[DetectionMatches], backward_matches: list[DetectionMatches]) -> float:
    """Return the change of the summed scores from the reference to the candidate, in percent.

    Sum over the boxes of both models: by selection bias, the best boxes of one model score less in the other.
    """
    reference_sum = sum(matches.source_rows[:, 4].sum() for matches in forward_matches)
    reference_sum += sum(matches.target_scores.sum() for matches in backward_matches)
    candidate_sum = sum(matches.target_scores.sum() for matches in forward_matches)
    candidate_sum += sum(matches.source_rows[:, 4].sum() for matches in backward_matches)
    return 100 * (candidate_sum / reference_sum - 1) if reference_sum else 0.0
