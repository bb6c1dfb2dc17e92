"""Metrics over images, overall and by class, and the bootstrap estimate of their noise.

A metric is a function of a weight for each image, so a bootstrap replicate repeats no inference and no matching.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from repvit_deploy.tasks.label_matching import LabelMatches

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_REPLICATE_COUNT = 200
_RECALL_LEVELS = np.linspace(0, 1, 101)
# The trapezoidal rule's total weight of the first N recall levels.
_CUMULATIVE_RECALL_WEIGHTS = np.cumsum([0, 0.005, *[0.01] * 99, 0.005])


class Estimate:
    """A value in points, with its bootstrap distribution, which is computed on first use."""

    def __init__(self, value: float, compute_replicates: Callable[[], np.ndarray]) -> None:
        self.value = value
        self._compute_replicates = compute_replicates

    @cached_property
    def _replicates(self) -> np.ndarray:
        replicates = self._compute_replicates()
        defined_replicates = replicates[np.isfinite(replicates)]
        return defined_replicates if len(defined_replicates) else np.array([self.value])

    @property
    def standard_error(self) -> float:
        return float(self._replicates.std())

    def compute_interval(self, confidence: float = 0.95) -> tuple[float, float]:
        """Return the two-sided percentile interval, extended if necessary to contain `value`."""
        low, high = np.quantile(self._replicates, [(1 - confidence) / 2, (1 + confidence) / 2]).tolist()
        return min(low, self.value), max(high, self.value)


@dataclass(frozen=True)
class MetricDrop:
    """The reference's value of a metric minus the candidate's."""

    overall: Estimate
    by_class: dict[int, Estimate]


class MetricValues(NamedTuple):
    """One value for each column of the weights. It is NaN where the weighted images do not define it."""

    overall: np.ndarray
    by_class: dict[int, np.ndarray]


class Metric(ABC):
    """`group_ids` has an ID from 0 for each image. The views of one source image share an ID."""

    def __init__(self, group_ids: np.ndarray) -> None:
        self._group_ids = group_ids

    @abstractmethod
    def compute_values(self, weights: np.ndarray) -> MetricValues:
        """Compute the metric, in points, for each column of `weights` (images x replicates)."""

    @cached_property
    def _unweighted_values(self) -> MetricValues:
        return self.compute_values(np.ones((len(self._group_ids), 1)))

    @property
    def value(self) -> float:
        return float(np.nan_to_num(self._unweighted_values.overall[0]))

    @cached_property
    def by_class(self) -> dict[int, float]:
        return {class_id: float(values[0]) for class_id, values in self._unweighted_values.by_class.items()}

    @cached_property
    def replicates(self) -> MetricValues:
        """The bootstrap replicates. The seed is fixed, so those of two models on the same images are paired."""
        group_count = int(self._group_ids.max()) + 1
        probabilities = np.full(group_count, 1 / group_count)
        counts = np.random.default_rng(0).multinomial(group_count, probabilities, _REPLICATE_COUNT)
        return self.compute_values(counts.T[self._group_ids].astype(np.float64))


class Percentage(Metric):
    """The mean of samples from 0 to 1. With `max_class_weight`, no class weighs more than that many samples."""

    def __init__(
        self,
        group_ids: np.ndarray,
        image_indices: np.ndarray,
        class_ids: np.ndarray,
        samples: np.ndarray,
        max_class_weight: float = np.inf,
    ) -> None:
        super().__init__(group_ids)
        self._class_ids, class_indices = np.unique(class_ids.astype(int), return_inverse=True)
        shape = len(self._class_ids), len(group_ids)
        self._sums = _sum_by_image(class_indices, image_indices, samples, shape)
        self._counts = _sum_by_image(class_indices, image_indices, np.ones(len(samples)), shape)
        self._max_class_weight = max_class_weight

    def compute_values(self, weights: np.ndarray) -> MetricValues:
        counts = self._counts @ weights
        class_weights = counts.clip(max=self._max_class_weight)
        with np.errstate(invalid="ignore"):
            means = 100 * (self._sums @ weights) / counts
            overall = np.nansum(means * class_weights, axis=0) / class_weights.sum(axis=0)
        return MetricValues(overall, dict(zip(self._class_ids.tolist(), means, strict=True)))


class AveragePrecision(Metric):
    """The mean over the labeled classes of the AP, averaged over the first `threshold_count` overlap thresholds.

    The interpolation is that of Ultralytics' `val`, in which a perfect model has 99.5. COCO's differs by up to 0.5.
    """

    def __init__(
        self, group_ids: np.ndarray, matches_by_image: Mapping[int, LabelMatches], threshold_count: int
    ) -> None:
        super().__init__(group_ids)
        matches = list(matches_by_image.values())
        image_indices = list(matches_by_image)
        self._label_class_ids = np.concatenate([match.label_class_ids for match in matches])
        self._label_images = np.repeat(image_indices, [len(match.label_class_ids) for match in matches])
        order = np.argsort(-np.concatenate([match.scores for match in matches]), kind="stable")
        self._class_ids = np.concatenate([match.class_ids for match in matches])[order]
        self._images = np.repeat(image_indices, [len(match.scores) for match in matches])[order]
        self._is_correct = np.concatenate([match.is_correct[:, :threshold_count] for match in matches])[order]

    def compute_values(self, weights: np.ndarray) -> MetricValues:
        class_ids = np.unique(self._label_class_ids).tolist()
        values = np.array([self._compute_class_values(class_id, weights) for class_id in class_ids])
        with np.errstate(invalid="ignore"):
            overall = np.nansum(values, axis=0) / np.isfinite(values).sum(axis=0)
        return MetricValues(overall, dict(zip(class_ids, values, strict=True)))

    def _compute_class_values(self, class_id: int, weights: np.ndarray) -> np.ndarray:
        label_counts = weights[self._label_images[self._label_class_ids == class_id]].sum(axis=0)
        has_class = self._class_ids == class_id
        images, is_correct = self._images[has_class], self._is_correct[has_class]

        # Recall changes only at a true positive, so the far more numerous false positives need only be counted.
        is_hit = is_correct.any(axis=1)
        hit_count = int(is_hit.sum())
        next_hit_indices = is_hit.cumsum() - is_hit
        counts = _sum_by_image(next_hit_indices, images, np.ones(len(images)), (hit_count + 1, len(weights)))
        prediction_counts = (counts @ weights)[:hit_count].cumsum(axis=0).clip(min=1)
        hit_weights = weights[images[is_hit]]

        areas = np.zeros(weights.shape[1])
        for is_true_positive in is_correct[is_hit].T:
            true_counts = hit_weights[is_true_positive].cumsum(axis=0)
            precisions = true_counts / prediction_counts[is_true_positive]
            envelope = np.maximum.accumulate(precisions[::-1], axis=0)[::-1]
            level_counts = np.searchsorted(_RECALL_LEVELS, true_counts / label_counts.clip(min=1))
            areas += (envelope * np.diff(_CUMULATIVE_RECALL_WEIGHTS[level_counts], axis=0, prepend=0)).sum(axis=0)
        return np.where(label_counts > 0, 100 * areas / is_correct.shape[1], np.nan)


def compute_drop(reference: Metric, candidate: Metric) -> MetricDrop:
    """Subtract two metrics of the same images. A class that either metric does not define is omitted."""

    def subtract_class_replicates(class_id: int) -> np.ndarray:
        return reference.replicates.by_class[class_id] - candidate.replicates.by_class[class_id]

    overall = Estimate(
        reference.value - candidate.value, lambda: reference.replicates.overall - candidate.replicates.overall
    )
    by_class = {
        class_id: Estimate(value - candidate.by_class[class_id], partial(subtract_class_replicates, class_id))
        for class_id, value in reference.by_class.items()
        if class_id in candidate.by_class
    }
    return MetricDrop(overall, by_class)


def convert_to_drop(loss: Metric) -> MetricDrop:
    """Return the estimates of a metric that is itself a loss relative to the reference."""

    def get_class_replicates(class_id: int) -> np.ndarray:
        return loss.replicates.by_class[class_id]

    by_class = {
        class_id: Estimate(value, partial(get_class_replicates, class_id)) for class_id, value in loss.by_class.items()
    }
    return MetricDrop(Estimate(loss.value, lambda: loss.replicates.overall), by_class)


def _sum_by_image(
    row_indices: np.ndarray, image_indices: np.ndarray, values: np.ndarray, shape: tuple[int, int]
) -> "csr_array":
    """Return the sparse matrix of rows x images in which `values` with the same indices are summed."""
    from scipy.sparse import csr_array

    return csr_array((values.astype(np.float64), (row_indices, image_indices.astype(int))), shape)
