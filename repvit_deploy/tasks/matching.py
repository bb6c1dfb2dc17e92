"""Matches the detections of two models that belong to the same object."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from repvit_deploy.tasks.boxes import compute_iou, estimate_map_loss
from repvit_deploy.tasks.detections import Detections

CONFIDENT_SCORE = 0.25
_MIN_MATCH_IOU = 0.5
_MAX_TIE_BREAK_COST = 0.01  # in IoU, so wrong extra values cannot select a different object
PairwiseCost = Callable[[np.ndarray, np.ndarray], np.ndarray | float]


@dataclass(frozen=True)
class DetectionMatches:
    """The confident detections of a source model in one image, each with the closest candidate of a target model."""

    source_rows: np.ndarray
    target_rows: np.ndarray
    is_matched: np.ndarray
    target_scores: np.ndarray  # 0 where there is no match
    losses: np.ndarray  # 0 for an identical box, and 1 for a missing box


def has_area(rows: np.ndarray) -> np.ndarray:
    """Return True for each box that is at least one pixel wide and high."""
    return (rows[:, 2:4] - rows[:, :2]).min(axis=1) >= 1


def compute_tie_break_cost(source_extras: np.ndarray, target_extras: np.ndarray) -> np.ndarray | float:
    """Prefer the target with the nearest extra values. Clipping to the image can give different anchors one box."""
    if not source_extras.size or source_extras.shape[1] != target_extras.shape[1]:
        return 0.0
    from scipy.spatial.distance import cdist

    distances = cdist(source_extras, target_extras) + 1e-12
    return np.nan_to_num(_MAX_TIE_BREAK_COST * (1 - distances.min(axis=1, keepdims=True) / distances))


def match_detections(
    source: Detections, target: Detections, min_score: float, compute_extra_cost: PairwiseCost
) -> DetectionMatches:
    """Match each detection in `source` that scores at least `min_score` to a candidate in `target`.

    A box counts as missing if its match scores less than half of its own score and less than half of `CONFIDENT_SCORE`.
    """
    rows = source.detections
    is_confident = (rows[:, 4] >= min_score) & (rows[:, 4] >= source.score_cutoff)
    source_rows = rows[is_confident & has_area(rows)]

    pairwise_iou = compute_iou(source_rows, target.candidates)
    costs = np.hypot(1 - pairwise_iou, (source_rows[:, 4, None] - target.candidates[:, 4]) / 2)
    costs += compute_extra_cost(source_rows, target.candidates)
    closest_indices = costs.argmin(axis=1)

    iou = pairwise_iou[np.arange(len(closest_indices)), closest_indices]
    target_rows = target.candidates[closest_indices]
    is_matched = iou >= _MIN_MATCH_IOU
    target_scores = np.where(is_matched, target_rows[:, 4], 0)
    is_found = is_matched & (target_scores >= np.minimum(source_rows[:, 4], CONFIDENT_SCORE) / 2)
    losses = np.where(is_found, estimate_map_loss(1 - iou), 1.0)
    return DetectionMatches(source_rows, target_rows, is_matched, target_scores, losses)
