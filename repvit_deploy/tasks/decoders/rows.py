"""The base of the decoders whose first output is batch x k x (box, score, class, extra values), and needs no NMS."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.spec import ModelSpec, Size
from repvit_deploy.tasks.boxes import MIN_SCORE, convert_to_corners
from repvit_deploy.tasks.columns import ColumnTransform
from repvit_deploy.tasks.decoders.base import OutputSample
from repvit_deploy.tasks.decoders.detection import MIN_CANDIDATE_COUNT, DetectionDecoder
from repvit_deploy.tasks.tensors import MIN_SCORE_SCALE, compute_relative_error, compute_scale, is_in_unit_range

_MAX_NORMALIZED_COORDINATE = 1.5  # a box in pixels has larger coordinates
_MIN_ORDERED_CORNER_FRACTION = 0.9


class RowDecoder(DetectionDecoder):
    output_meaning: ClassVar[str] = "the best detections, which need no NMS; keep those with a good score"
    layout_summary = "rows of a box, a score and a class, which the model's own top-k chose"

    def convert_to_rows(
        self, output: np.ndarray, conf: float | None = None, input_size: Size | None = None
    ) -> np.ndarray:
        """Convert the first output of one image to rows by descending score, with corners in pixels."""
        if conf is not None:
            output = output[output[:, 4] > conf]
        rows = output[np.argsort(-output[:, 4], kind="stable")]
        if self.spec.has_normalized_boxes:
            rows[:, :4] *= (input_size or self.spec.imgsz)[::-1] * 2
        if self.spec.has_centered_boxes:
            rows[:, :4] = convert_to_corners(rows[:, :4])
        return rows

    def decode_candidates(self, output: np.ndarray) -> np.ndarray:
        rows = self.convert_to_rows(output)
        count = max(int(np.count_nonzero(rows[:, 4] > MIN_SCORE)), MIN_CANDIDATE_COUNT)
        return self.task.convert_to_detections(rows[:count])

    def select_detections(self, candidates: np.ndarray) -> np.ndarray:
        return candidates

    def select_rows(
        self, output: np.ndarray, conf: float, class_ids: Sequence[int] | None = None, input_size: Size | None = None
    ) -> np.ndarray:
        rows = self.convert_to_rows(output, conf, input_size)
        return rows if class_ids is None else rows[np.isin(rows[:, 5], class_ids)]

    def compute_part_errors(self, expected: Outputs, actual: Outputs) -> dict[str, float]:
        if not np.isfinite(actual[0]).all():
            return {"detections": math.inf}
        error = max(map(self.compute_image_error, expected[0], actual[0]))
        return {"detections": error} | self.compute_secondary_errors(expected, actual)

    def compute_image_error(self, expected: np.ndarray, actual: np.ndarray) -> float:
        """Return the smallest error that explains the difference between two unordered top-k results of one image.

        The scores must agree at each rank. Each row needs a match, unless its score is near the lowest score.
        """
        from scipy.optimize import linear_sum_assignment

        score_scale = compute_scale(expected[:, 4], MIN_SCORE_SCALE)
        column_scales = [compute_scale(expected[:, :4])] * 4 + [score_scale, 1.0]
        column_scales += [compute_scale(expected[:, 6:])] * (expected.shape[1] - 6)
        costs = np.zeros((len(expected), len(actual)))
        for column, scale in enumerate(column_scales):
            costs = np.maximum(costs, np.abs(expected[:, column, None] - actual[:, column]) / scale)
        lowest_score = expected[:, 4].min()
        costs = np.minimum(costs, (np.maximum(expected[:, 4, None], actual[:, 4]) - lowest_score) / score_scale)
        ranking_error = np.abs(np.sort(expected[:, 4]) - np.sort(actual[:, 4])).max() / score_scale
        return float(max(costs[linear_sum_assignment(costs**2)].max(), ranking_error))

    def has_valid_rows(self, output: np.ndarray) -> bool:
        return bool(np.isfinite(output).all() and np.isin(output[..., 5], np.arange(self.spec.class_count)).all())

    def describe_primary_output(self, shape: tuple[int, ...]) -> dict[str, Any]:
        names = [column.name for column in self.task.get_row_columns(shape[2], self.spec.has_centered_boxes)]
        return {"meaning": self.output_meaning, "column_axis": 2, "columns": names}

    @property
    def supports_letterbox(self) -> bool:
        return not (self.spec.has_centered_boxes or self.spec.has_normalized_boxes)

    def create_letterbox_transform(self, output_shape: tuple[int, ...]) -> ColumnTransform:
        assert self.spec.letterbox is not None
        return self.task.create_row_transform(output_shape[2], self.spec.letterbox)


def has_top_k_rows(spec: ModelSpec, sample: OutputSample) -> bool:
    """Return True if the first output of `sample` consists of rows that a top-k selected."""
    output = sample.outputs[0]
    if not sample.has_top_k or not sample.has_float_matrices or output.shape[2] != 6 + sample.extra_count:
        return False
    class_ids = output[..., 5]
    is_class_id = (class_ids == class_ids.round()) & (class_ids >= 0) & (class_ids < (spec.class_count or math.inf))
    return bool(is_class_id.all()) and is_in_unit_range(output[..., 4])


def has_normalized_coordinates(output: np.ndarray) -> bool:
    return bool(np.abs(output[..., :4]).max() <= _MAX_NORMALIZED_COORDINATE)


def has_corner_coordinates(output: np.ndarray) -> bool:
    return bool((output[..., 2:4] >= output[..., :2]).mean() > _MIN_ORDERED_CORNER_FRACTION)


def match_anchors(
    rows: np.ndarray,
    get_class_rows: Callable[[int], np.ndarray],
    box_scale: float,
    score_scale: float,
    anchor_penalties: np.ndarray | float = 0.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Assign a distinct, closest dense prediction to each of `rows`. Return their anchors and their rows.

    `get_class_rows(class_id)` returns the row of every anchor for that class. `anchor_penalties` adds to the distance.
    """
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    # The extra values have the weight of one column. They distinguish tied boxes that are equal after clipping.
    extras = rows[:, 6:]
    extra_scales = [compute_scale(extras) * extras.shape[1]] * extras.shape[1]
    column_scales = np.array([box_scale] * 4 + [score_scale, 1.0] + extra_scales)
    anchors = np.zeros(len(rows), int)
    matched_rows = np.empty_like(rows, dtype=np.float64)
    for class_id in np.unique(rows[:, 5]).astype(int):
        has_class = rows[:, 5] == class_id
        anchor_rows = get_class_rows(class_id)
        costs = cdist(rows[has_class] / column_scales, anchor_rows / column_scales, "cityblock") + anchor_penalties
        anchors[has_class] = linear_sum_assignment(costs)[1]
        matched_rows[has_class] = anchor_rows[anchors[has_class]]
    return anchors, matched_rows


def compute_row_errors(
    expected: np.ndarray, actual: np.ndarray, box_scale: float, score_scale: float
) -> dict[str, float]:
    """Compare corresponding rows, and return the error of each part by name."""
    differences = np.abs(expected - actual)
    errors = {
        "detected boxes": float(differences[..., :4].max(initial=0) / box_scale),
        "detected scores": float(differences[..., 4].max(initial=0) / score_scale),
    }
    if actual.shape[-1] > 6:
        errors["detected extras"] = compute_relative_error(expected[..., 6:], actual[..., 6:])
    return errors
