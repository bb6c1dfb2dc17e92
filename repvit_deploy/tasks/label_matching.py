"""Matches the predictions of one image to its labels. All labeled metrics are computed from these matches."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from repvit_deploy.data.annotations import Label
from repvit_deploy.tasks.boxes import compute_areas

OVERLAP_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_MIN_CROWD_COVERAGE = 0.5

# The kinds of matches. A detection task with extra values adds its own.
BOX_MATCHES = "box"
RESULT_MATCHES = "result"  # of the detections that the application receives
CLASS_MATCHES = "class"  # of a classifier's top class


@dataclass(frozen=True)
class LabelMatches:
    label_class_ids: np.ndarray
    class_ids: np.ndarray  # of the predictions, by descending score
    scores: np.ndarray
    is_correct: np.ndarray  # predictions x `OVERLAP_THRESHOLDS`

    @property
    def is_label_found(self) -> np.ndarray:
        """For each class, as many of its labels as it has true positives at the lowest threshold are True."""
        is_found = np.zeros(len(self.label_class_ids), bool)
        for class_id, count in Counter(self.class_ids[self.is_correct[:, 0]].tolist()).items():
            is_found[np.flatnonzero(self.label_class_ids == class_id)[:count]] = True
        return is_found

    def select_predictions(self, is_selected: np.ndarray) -> "LabelMatches":
        return replace(
            self,
            class_ids=self.class_ids[is_selected],
            scores=self.scores[is_selected],
            is_correct=self.is_correct[is_selected],
        )


def convert_labels_to_rows(labels: Sequence[Label]) -> np.ndarray:
    """Return rows of x1, y1, x2, y2, 1 and class."""
    return np.array([(*label.box, 1.0, label.class_id) for label in labels]).reshape(-1, 6)


def match_by_overlap(
    rows: np.ndarray, labels: Sequence[Label], overlaps: np.ndarray, crowds: Sequence[Label] = ()
) -> LabelMatches:
    """At each threshold, assign each of `rows` in turn to the unassigned label of its class with the largest overlap.

    `overlaps` is rows x labels. An unassigned row inside one of `crowds` is omitted, as in COCO.
    """
    label_class_ids = np.array([label.class_id for label in labels], np.int32)
    overlaps = np.where(rows[:, 5, None] == label_class_ids, np.nan_to_num(overlaps), 0)
    threshold_indices = np.arange(len(OVERLAP_THRESHOLDS))
    is_correct = np.zeros((len(rows), len(OVERLAP_THRESHOLDS)), bool)
    is_unassigned = np.ones((len(OVERLAP_THRESHOLDS), len(labels)), bool)
    for row_index in np.flatnonzero(overlaps.max(axis=1, initial=0) >= OVERLAP_THRESHOLDS[0]):
        available_overlaps = overlaps[row_index] * is_unassigned
        is_correct[row_index] = available_overlaps.max(axis=1) >= OVERLAP_THRESHOLDS
        is_unassigned[threshold_indices, available_overlaps.argmax(axis=1)] &= ~is_correct[row_index]
    matches = LabelMatches(label_class_ids, rows[:, 5].astype(np.int32), rows[:, 4].copy(), is_correct)
    if not crowds:
        return matches
    return matches.select_predictions(is_correct.any(axis=1) | ~_is_inside_crowd(rows, crowds))


def _is_inside_crowd(rows: np.ndarray, crowds: Sequence[Label]) -> np.ndarray:
    crowd_rows = convert_labels_to_rows(crowds)
    sizes = np.minimum(rows[:, None, 2:4], crowd_rows[:, 2:4]) - np.maximum(rows[:, None, :2], crowd_rows[:, :2])
    is_covered = sizes.clip(min=0).prod(axis=2) > _MIN_CROWD_COVERAGE * compute_areas(rows)[:, None]
    return (is_covered & (rows[:, 5, None] == crowd_rows[:, 5])).any(axis=1)
