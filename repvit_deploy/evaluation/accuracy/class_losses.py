"""The loss of the worst class, which a mean hides. It is a lower confidence bound, so a rare class is not noise."""

import math
from collections import Counter
from collections.abc import Mapping

from repvit_deploy.core.spec import PERCENT_PER_POINT
from repvit_deploy.evaluation.accuracy.evaluator import Evaluation, align_evaluations
from repvit_deploy.evaluation.accuracy.metrics import MetricDrop
from repvit_deploy.tasks.base import ClassLoss, sum_losses_by_class
from repvit_deploy.tasks.label_matching import CLASS_MATCHES, RESULT_MATCHES


def count_views(evaluation: Evaluation) -> int:
    """Return the number of views of each source image."""
    return evaluation.image_count // len(set(evaluation.group_ids))


def find_class_metric_loss(reference: Evaluation, drop: MetricDrop, quantity: str) -> dict[str, float]:
    """Treat the AP drop of a class as the fraction of its objects that is lost."""
    counts = reference.object_counts
    class_losses = {
        class_id: ClassLoss(counts[class_id] * estimate.value / 100, counts[class_id])
        for class_id, estimate in drop.by_class.items()
    }
    return _find_worst_loss(reference, class_losses, quantity)


def find_class_threshold_losses(reference: Evaluation, candidate: Evaluation, allowance: float) -> dict[str, float]:
    """Return the net fraction of correct results that a class loses, and that of wrong detections that it gains.

    These are relative to the class's own results, so they also reveal the loss of a class whose AP is low.
    """
    kind = RESULT_MATCHES if reference.task.spec.is_detector else CLASS_MATCHES
    reference_correct, reference_wrong = _count_results(reference, kind)
    candidate_correct, candidate_wrong = _count_results(candidate, kind)
    lost_results = {
        class_id: ClassLoss(count - candidate_correct[class_id], count) for class_id, count in reference_correct.items()
    }
    losses = _find_worst_loss(reference, lost_results, "the recall", allowance)
    if kind == RESULT_MATCHES:
        # A more accurate model can have more wrong detections too, in proportion to its correct ones.
        added_errors = {}
        for class_id, count in (candidate_correct + candidate_wrong).items():
            growth = max(candidate_correct[class_id] / max(reference_correct[class_id], 1), 1)
            added_errors[class_id] = ClassLoss(candidate_wrong[class_id] - growth * reference_wrong[class_id], count)
        losses |= _find_worst_loss(reference, added_errors, "the precision", allowance)
    return losses


def find_class_result_losses(reference: Evaluation, candidate: Evaluation) -> dict[str, float]:
    """Without labels, return the worst class among the results that only one model has at its own threshold."""
    task = reference.task
    reference_predictions, candidate_predictions = align_evaluations(reference, candidate)
    samples_by_quantity = {
        "missing detections": task.find_missing_results(reference_predictions, candidate_predictions, reference.conf),
        "added detections": task.find_missing_results(candidate_predictions, reference_predictions, candidate.conf),
    }
    losses: dict[str, float] = {}
    for quantity, samples in samples_by_quantity.items():
        if samples is not None:
            losses |= _find_worst_loss(reference, sum_losses_by_class(samples.class_ids, samples.losses), quantity)
    return losses


def _count_results(evaluation: Evaluation, kind: str) -> tuple[Counter[int], Counter[int]]:
    """Return the numbers of correct and of wrong results of each class."""
    correct_counts: Counter[int] = Counter()
    wrong_counts: Counter[int] = Counter()
    for image in evaluation.images:
        if kind in image.matches:
            matches = image.matches[kind]
            correct_counts.update(matches.class_ids[matches.is_correct[:, 0]].tolist())
            wrong_counts.update(matches.class_ids[~matches.is_correct[:, 0]].tolist())
    return correct_counts, wrong_counts


def _find_worst_loss(
    reference: Evaluation, class_losses: Mapping[int, ClassLoss], quantity: str, allowance: float = 0.0
) -> dict[str, float]:
    """Return the loss of the worst class beyond `allowance` percent.

    Only the classes that changed share the false positive rate: if no other did, a few lost objects are evidence.
    """
    view_count = count_views(reference)  # the views of an object are not independent samples
    changed_losses = {
        class_id: ClassLoss(loss.loss_sum / view_count, math.ceil(loss.sample_count / view_count))
        for class_id, loss in class_losses.items()
        if loss.loss_sum != 0
    }
    worst_losses = reference.task.find_worst_class_loss(changed_losses, quantity)
    return {name: max(loss - allowance / PERCENT_PER_POINT, 0.0) for name, loss in worst_losses.items()}
