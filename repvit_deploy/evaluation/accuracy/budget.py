"""Applies --max-drop to the measures of `assess_candidate`. Every command accepts or rejects a model here."""

from repvit_deploy.core.spec import PERCENT_PER_POINT
from repvit_deploy.storage.manifest import Accuracy


def _get_max_score_drift(max_drop: float) -> float:
    return PERCENT_PER_POINT * max(max_drop, 1)


def describe_budget_violations(accuracy: Accuracy, max_drop: float) -> list[str]:
    """Return a phrase for each measure in `accuracy` that exceeds `max_drop`."""
    violations = []
    if accuracy.drop > max_drop:
        violations.append(f"loses {accuracy.drop:.2f} points of {accuracy.metric}")
    max_score_drift = _get_max_score_drift(max_drop)
    if abs(accuracy.score_drift) > max_score_drift:
        violations.append(f"shifts the scores by {accuracy.score_drift:+.1f}% (allowed: {max_score_drift:g}%)")
    violations += [f"loses {loss:.2f} points in {part}" for part, loss in accuracy.losses.items() if loss > max_drop]
    return violations


def compute_budget_usage(accuracy: Accuracy, max_drop: float) -> float:
    """Return the largest fraction of its limit that any measure uses. A value above 1 exceeds the budget."""
    max_loss = max([accuracy.drop, *accuracy.losses.values()])
    return max(max_loss / max(max_drop, 1e-9), abs(accuracy.score_drift) / _get_max_score_drift(max_drop))


def is_within_budget(accuracy: Accuracy, max_drop: float, budget_fraction: float = 1.0) -> bool:
    return compute_budget_usage(accuracy, max_drop) <= budget_fraction


def is_excess_within_noise(accuracy: Accuracy, max_drop: float) -> bool:
    """Return True if the only violations are drops of metrics whose confidence intervals include a gain."""
    noisy_names = [
        name
        for name, metric in accuracy.metrics.items()
        if metric.drop_interval and metric.drop_interval[0] < 0 and (name == accuracy.metric or name in accuracy.losses)
    ]
    noisy_count = sum(accuracy.metrics[name].drop > max_drop for name in noisy_names)
    return 0 < noisy_count == len(describe_budget_violations(accuracy, max_drop))
