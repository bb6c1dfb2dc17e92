"""Measures how far a selection of boxes is from a result of NMS.

Rounding can move a score or an overlap across its threshold, and ties can be ordered either way, so the selection
cannot be required to equal that of `tasks.nms`. It must instead have the properties that define the result: retained
boxes are confident and not suppressed, and each omitted box is suppressed.
"""

import numpy as np

from repvit_deploy.tasks.boxes import compute_iou
from repvit_deploy.tasks.detect import DetectTask
from repvit_deploy.tasks.nms import compute_resolution_rounds, compute_rotated_overlaps, rank_confident_anchors

_MAX_ASPECT_RATIO = 1000  # above it, FP32 rounding dominates the determinant of a rotated box's covariance


class NmsVerifier:
    """Verifies selections from the dense output of one image. Errors are relative to `box_scale` and `score_scale`."""

    def __init__(
        self, task: DetectTask, dense: np.ndarray, is_fast_nms: bool, box_scale: float, score_scale: float
    ) -> None:
        self._task = task
        self._nms = task.spec.nms
        self._dense = dense
        self._scores = dense[4 : 4 + task.spec.class_count]
        self._best_scores = self._scores.max(axis=0)
        self._is_fast_nms = is_fast_nms
        self._box_scale = box_scale
        self._score_scale = score_scale

    def compute_selection_error(self, class_ids: np.ndarray, anchors: np.ndarray) -> float:
        """Return the smallest error in the dense output for which NMS retains exactly `class_ids` and `anchors`."""
        retained = self._gather_detections(class_ids, anchors)
        min_score = retained[:, 4].min() if len(retained) == self._nms.max_det else self._nms.conf
        candidate_anchors = rank_confident_anchors(self._scores, min_score)
        omitted_anchors = np.setdiff1d(candidate_anchors, anchors)
        omitted = self._gather_best_class_detections(omitted_anchors)
        # A box can be omitted because its score is near `min_score`, or near the score of its second class.
        second_scores = np.sort(self._scores[:, omitted_anchors], axis=0)[-2] if len(self._scores) > 1 else 0
        tie_errors = (omitted[:, 4] - np.maximum(min_score, second_scores)) / self._score_scale

        confidence_errors = (
            np.maximum(self._nms.conf, self._best_scores[anchors]) - retained[:, 4]
        ) / self._score_scale
        overlap_errors = np.triu(self._compute_overlap_margins(retained, retained), 1)
        omission_errors = np.minimum(tie_errors, self._compute_suppression_errors(retained, omitted))
        errors = [confidence_errors, overlap_errors]
        if self._is_fast_nms:
            errors.append(np.minimum(self._compute_suppression_margins(omitted, retained), tie_errors[:, None]))
            omission_errors = self._propagate_suppression(omitted, omission_errors)
        elif self._nms.rounds and not self._task.has_rotated_boxes and (omission_errors > 0).any():
            omission_errors[np.isin(omitted_anchors, self._find_unresolved_anchors(candidate_anchors))] = 0
        return float(max(part.max(initial=0) for part in [*errors, omission_errors]))

    def _gather_detections(self, class_ids: np.ndarray, anchors: np.ndarray) -> np.ndarray:
        return self._task.convert_to_detections(self._task.gather_rows(self._dense, class_ids, anchors))

    def _gather_best_class_detections(self, anchors: np.ndarray) -> np.ndarray:
        return self._gather_detections(self._scores[:, anchors].argmax(axis=0), anchors)

    def _compute_overlap_margins(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the box error that moves each pair's overlap to the threshold; negative if it is below."""
        if self._task.has_rotated_boxes:
            overlaps, sizes = compute_rotated_overlaps(first, second), second[:, 8:10]
        else:
            overlaps, sizes = compute_iou(first, second), second[:, 2:4] - second[:, :2]
        margins = (overlaps - self._nms.iou) * np.abs(sizes).min(axis=1).clip(min=1) / self._box_scale
        margins[(first[:, None, 5] != second[:, 5]) & (margins < 0)] = -np.inf
        if self._task.has_rotated_boxes:
            margins[_is_singular(first)[:, None] & _is_singular(second)] = 0
        return margins

    def _compute_suppression_margins(self, suppressors: np.ndarray, detections: np.ndarray) -> np.ndarray:
        """Return the error that stops each suppressor from suppressing each detection; negative if it does not."""
        score_margins = (suppressors[:, 4, None] - detections[:, 4]) / self._score_scale
        return np.minimum(score_margins, self._compute_overlap_margins(suppressors, detections))

    def _compute_suppression_errors(self, suppressors: np.ndarray, detections: np.ndarray) -> np.ndarray:
        """Return, for each of `detections`, the smallest error for which one of `suppressors` suppresses it."""
        return -self._compute_suppression_margins(suppressors, detections).max(axis=0, initial=-np.inf)

    def _propagate_suppression(self, omitted: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Lower the omission `errors`, given that an `omitted` box suppresses others in Fast NMS.

        A box counts as a suppressor only once its own omission is explained, so tied boxes cannot explain each other's.
        """
        errors = errors.copy()
        pending_indices = np.arange(len(omitted))
        max_error = 0.0
        while len(pending_indices):
            max_error = max(max_error, errors[pending_indices].min())
            is_explained = errors[pending_indices] <= max_error
            suppressors, pending_indices = omitted[pending_indices[is_explained]], pending_indices[~is_explained]
            suppression_errors = self._compute_suppression_errors(suppressors, omitted[pending_indices])
            errors[pending_indices] = np.minimum(errors[pending_indices], suppression_errors)
        return errors

    def _find_unresolved_anchors(self, anchors: np.ndarray) -> np.ndarray:
        """Return the ranked `anchors` that the matrix form omits because they are undecided at its round limit."""
        round_limit = self._nms.rounds or 0
        anchors = anchors[: self._nms.candidates]
        round_counts = compute_resolution_rounds(self._gather_best_class_detections(anchors), self._nms, round_limit)
        return anchors[round_counts > round_limit]


def _is_singular(detections: np.ndarray) -> np.ndarray:
    """Return a mask of the rotated boxes that are line segments. Rounding decides the ProbIoU of two such boxes."""
    sizes = np.abs(detections[:, 8:10])
    return sizes.max(axis=1) > _MAX_ASPECT_RATIO * sizes.min(axis=1)
