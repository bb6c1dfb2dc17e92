"""The rules that turn two models' predictions into losses, for `gate`, `compare`, INT8, FP16 and pruning.

A loss is in points, so that --max-drop limits all of them. For a percentage, one point is `PERCENT_PER_POINT`.
"""

import math

import numpy as np

from repvit_deploy.core.spec import PERCENT_PER_POINT
from repvit_deploy.evaluation.accuracy.class_losses import (
    count_views,
    find_class_metric_loss,
    find_class_result_losses,
    find_class_threshold_losses,
)
from repvit_deploy.evaluation.accuracy.evaluator import (
    MAP_METRIC,
    PRECISION_METRIC,
    RECALL_METRIC,
    TOP1_METRIC,
    Evaluation,
    compare_metrics,
    compare_results,
    compute_agreement,
    estimate_agreement_drop,
)
from repvit_deploy.evaluation.accuracy.metrics import Estimate, MetricDrop
from repvit_deploy.storage.accuracy import ClassResult, MetricResult
from repvit_deploy.storage.manifest import Accuracy
from repvit_deploy.tasks.base import Agreement, sum_losses_by_class
from repvit_deploy.tasks.detection_agreement import MISSING_BOXES_LOSS

AGREEMENT_METRIC = "agreement"
NON_FINITE_LOSS = 1e6  # replaces NaN and Inf, which JSON cannot represent
# Below this distance from chance, a large fraction of the accuracy can be lost within the budget.
_MIN_INFORMATIVE_POINTS = 10.0
_MAX_ALLOWANCE = 25.0  # in percent
_ALLOWANCE_PER_BOX_LOSS = 125.0  # gives about 4% for each 0.01 of IoU between the boxes of two models
_MIN_RETRAINED_ALLOWANCE = 1.0  # below it, a classifier's outputs are those of the reference, rescaled
# Prefixes of the names in `Agreement.losses`.
_KEYPOINT_SCORE_PREFIXES = ("keypoint scores", "the keypoint scores")


def assess_candidate(reference: Evaluation, candidate: Evaluation, is_approximation: bool = False) -> Accuracy:
    """Measure everything that `candidate` loses against `reference`, on the same images.

    With informative labels, a retrained candidate may have other boxes and scores. One that `is_approximation` of
    the reference may not, so it is subject to the same rules without that allowance.
    """
    agreement = compute_agreement(reference, candidate)
    drops = _compare_label_metrics(reference, candidate)
    metrics = {
        name: _create_metric_result(reference.metrics[name].value, candidate.metrics[name].value, drop.overall)
        for name, drop in drops.items()
    }
    informative_names = list_informative_metrics(reference, candidate)
    if informative_names:
        metric_name = informative_names[0]
        allowance = _estimate_retraining_allowance(reference, candidate, agreement)
        losses = {name: drops[name].overall.value for name in informative_names[1:]}
        losses |= _find_label_losses(reference, candidate, drops, informative_names, allowance)
        score_drift = agreement.score_drift
        if is_approximation:
            losses |= agreement.losses
        else:
            losses |= _find_unlabeled_losses(reference, agreement, informative_names, allowance)
            score_drift = _discount_score_drift(score_drift, allowance, drops[metric_name].overall)
        classes = _create_labeled_class_results(reference, candidate, drops)
        drops_by_class = {class_id: drop.value for class_id, drop in drops[metric_name].by_class.items()}
    else:
        metric_name = reference.task.agreement_metric if is_approximation else AGREEMENT_METRIC
        agreement_drop = estimate_agreement_drop(reference, agreement)
        metrics[metric_name] = _create_metric_result(100.0, agreement.value, agreement_drop)
        losses = agreement.losses | agreement.estimated_losses | find_class_result_losses(reference, candidate)
        for name, drop in compare_results(reference, candidate).items():
            losses[name] = _compute_percentage_loss(drop.overall)
        score_drift = agreement.score_drift
        classes = _create_unlabeled_class_results(reference, agreement, metric_name)
        drops_by_class = {}
    metric = metrics[metric_name]
    return Accuracy(
        metric=metric_name,
        image_count=len(set(reference.group_ids)),
        # `Accuracy.drop` is the difference of these two, and must exclude what an in-graph threshold may drop.
        reference=metric.candidate + metric.drop if reference.min_conf != candidate.min_conf else metric.baseline,
        value=metric.candidate,
        score_drift=_replace_non_finite(score_drift, -100),
        losses={part: _replace_non_finite(loss, NON_FINITE_LOSS) for part, loss in losses.items()},
        drops_by_class=drops_by_class,
        drop_interval=metric.drop_interval,
        metrics=metrics,
        classes=classes,
    )


def list_informative_metrics(reference: Evaluation, candidate: Evaluation) -> list[str]:
    """Return the labeled metrics that --max-drop limits: those in which either model is well above chance."""
    names = []
    for name in (MAP_METRIC, reference.task.extras_metric, TOP1_METRIC):
        if name is not None and name in reference.metrics:
            class_values = [list(model.metrics[name].by_class.values()) for model in (reference, candidate)]
            chance_value = 100 / len(class_values[0]) if name == TOP1_METRIC else 0.0
            if max(np.mean(values) for values in class_values) >= chance_value + _MIN_INFORMATIVE_POINTS:
                names.append(name)
    return names


def _compare_label_metrics(reference: Evaluation, candidate: Evaluation) -> dict[str, MetricDrop]:
    """Compare mAP without the low scores that an in-graph threshold drops, up to the reference's own threshold.

    The application never receives those. What a higher threshold drops is a loss.
    """
    drops = compare_metrics(reference, candidate)
    if reference.min_conf == candidate.min_conf:
        return drops
    min_score = max(reference.min_conf, min(candidate.min_conf, reference.conf))
    truncated_drops = compare_metrics(reference.apply_threshold(min_score), candidate.apply_threshold(min_score))
    return truncated_drops | {name: drops[name] for name in (PRECISION_METRIC, RECALL_METRIC) if name in drops}


def _estimate_retraining_allowance(reference: Evaluation, candidate: Evaluation, agreement: Agreement) -> float:
    """Return how much the two models differ in general, in percent. A single part may differ by that much more.

    Rescaled scores, a lost class or ruined masks leave everything else equal, so they get almost no allowance.
    """
    if reference.task.spec.is_detector:
        # The agreement is quadratic in a small displacement, and the scores change in proportion to it.
        box_losses = agreement.samples.losses if agreement.samples else np.zeros(0)
        matched_losses = box_losses[box_losses < 1]
        difference = _ALLOWANCE_PER_BOX_LOSS * np.sqrt(matched_losses).sum() / max(len(matched_losses), 1)
    else:
        outputs = [np.stack(model.predictions) for model in (reference, candidate)]
        with np.errstate(all="ignore"):
            correlation = np.corrcoef(outputs[0].ravel(), outputs[1].ravel())[0, 1]
        difference = 100 * np.sqrt(np.clip(1 - correlation**2, 0, 1))
    return min(_replace_non_finite(difference, 0.0), _MAX_ALLOWANCE)


def _find_label_losses(
    reference: Evaluation, candidate: Evaluation, drops: dict[str, MetricDrop], names: list[str], allowance: float
) -> dict[str, float]:
    """Return what the means in `names` can hide: the worst class, and the results at each model's own threshold."""
    losses = find_class_threshold_losses(reference, candidate, allowance)
    for name in names:
        if name != TOP1_METRIC:  # the threshold losses cover a classifier's classes
            losses |= find_class_metric_loss(reference, drops[name], f"the {name.replace(MAP_METRIC, 'AP')}")
    for name in (PRECISION_METRIC, RECALL_METRIC):
        if name in drops:
            losses[f"the {name}"] = _compute_percentage_loss(drops[name].overall, allowance)
    return losses


def _find_unlabeled_losses(
    reference: Evaluation, agreement: Agreement, informative_names: list[str], allowance: float
) -> dict[str, float]:
    """Return the agreement losses of the outputs that no label measures."""
    if not reference.task.spec.is_detector:
        return agreement.losses if allowance < _MIN_RETRAINED_ALLOWANCE else {}
    if reference.task.extras_metric in informative_names:
        names = [name for name in agreement.losses if name.startswith(_KEYPOINT_SCORE_PREFIXES)]
    else:
        names = [name for name in agreement.losses if not name.startswith(MISSING_BOXES_LOSS)]
    # These losses estimate points of mAP, as the agreement of the boxes does.
    point_allowance = min(2 * (100 - agreement.value), allowance)
    return {name: agreement.losses[name] - point_allowance for name in names}


def _discount_score_drift(score_drift: float, allowance: float, metric_drop: Estimate) -> float:
    """Return the part of `score_drift` that retraining does not explain. A better model has higher scores."""
    if score_drift > 0 and metric_drop.compute_interval()[1] < 0 and allowance >= _MIN_RETRAINED_ALLOWANCE:
        return 0.0
    return float(np.sign(score_drift) * np.maximum(abs(score_drift) - allowance, 0))


def _compute_percentage_loss(drop: Estimate, allowance: float = 0.0) -> float:
    """Return the lower confidence bound of `drop` beyond `allowance`, in points."""
    lower_bound, _ = drop.compute_interval()
    return max(lower_bound - allowance, 0.0) / PERCENT_PER_POINT


def _create_metric_result(baseline: float, candidate: float, drop: Estimate) -> MetricResult:
    if not math.isfinite(candidate):
        return MetricResult(baseline=baseline, candidate=-NON_FINITE_LOSS, drop=baseline + NON_FINITE_LOSS)
    interval = drop.compute_interval()
    has_width = interval[0] < interval[1]  # otherwise the bootstrap says nothing about the noise
    return MetricResult(
        baseline=baseline, candidate=candidate, drop=drop.value, drop_interval=interval if has_width else None
    )


def _create_labeled_class_results(
    reference: Evaluation, candidate: Evaluation, drops: dict[str, MetricDrop]
) -> list[ClassResult]:
    results = []
    for class_id, object_count in sorted(reference.object_counts.items()):
        metrics = {
            name: MetricResult(
                baseline=reference.metrics[name].by_class[class_id],
                candidate=candidate.metrics[name].by_class[class_id],
                drop=drop.by_class[class_id].value,
            )
            for name, drop in drops.items()
            if class_id in drop.by_class
        }
        class_name = reference.task.get_class_name(class_id)
        results.append(ClassResult(name=class_name, samples=object_count // count_views(reference), metrics=metrics))
    return results


def _create_unlabeled_class_results(reference: Evaluation, agreement: Agreement, name: str) -> list[ClassResult]:
    if agreement.samples is None:
        return []
    results = []
    for class_id, loss in sum_losses_by_class(agreement.samples.class_ids, agreement.samples.losses).items():
        drop = _replace_non_finite(100 * loss.loss_sum / loss.sample_count, 100.0)
        metrics = {name: MetricResult(baseline=100.0, candidate=100 - drop, drop=drop)}
        class_name = reference.task.get_class_name(class_id)
        results.append(ClassResult(name=class_name, samples=loss.sample_count, metrics=metrics))
    return results


def _replace_non_finite(value: float, replacement: float) -> float:
    return float(value) if math.isfinite(value) else replacement
