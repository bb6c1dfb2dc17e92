"""Oriented bounding boxes. Rows hold a center and a size, and the angle is the last extra value."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.spec import Letterbox
from repvit_deploy.data.annotations import Label
from repvit_deploy.tasks.boxes import compute_probiou, convert_to_corners, estimate_map_loss
from repvit_deploy.tasks.columns import CENTERED_COLUMNS, CORNER_COLUMNS, Column
from repvit_deploy.tasks.detect import DetectTask
from repvit_deploy.tasks.detections import Detections
from repvit_deploy.tasks.label_matching import convert_labels_to_rows
from repvit_deploy.tasks.nms import apply_fast_nms
from repvit_deploy.tasks.prediction import Prediction

if TYPE_CHECKING:  # predicting does not import the dataset readers
    from repvit_deploy.data.dataset import Dataset

_SAMPLE_POINT_COUNT = 1024  # for the Monte Carlo estimate of IoU


class ObbTask(DetectTask):
    has_rotated_boxes = True
    overlap_metric = "ProbIoU"
    nms_algorithm = "fast"
    min_map_score = 0.01
    extras_name = "angles"
    extra_units = "; the angle in radians, clockwise"
    extras_kind = "rotated"

    def get_box_columns(self, is_centered: bool) -> Sequence[Column]:
        return CENTERED_COLUMNS

    def get_extra_columns(self, column_count: int) -> list[Column]:
        return [*super().get_extra_columns(column_count - 1), Column("angle")]

    def get_detection_columns(self, column_count: int) -> list[Column]:
        return [*CORNER_COLUMNS, Column("score"), Column("class"), *CENTERED_COLUMNS, Column("angle")]

    def convert_dense_boxes(self, centered_boxes: np.ndarray) -> np.ndarray:
        return centered_boxes

    def convert_to_detections(self, rows: np.ndarray) -> np.ndarray:
        """Replace each box with its axis-aligned bounding box, and store its center, size and angle as extra values."""
        boxes, angles = rows[:, :4], rows[:, -1]
        return np.column_stack([convert_to_corners(boxes, angles), rows[:, 4:6], boxes, angles])

    def apply_nms(self, detections: np.ndarray) -> np.ndarray:
        return apply_fast_nms(detections, self.spec.nms)

    def add_extras(self, prediction: Prediction, extras: np.ndarray, outputs: Outputs, letterbox: Letterbox) -> None:
        prediction.rotated_boxes = extras
        np.clip(prediction.boxes, 0, letterbox.image_size[::-1] * 2, out=prediction.boxes)

    def has_labeled_extras(self, label: Label) -> bool:
        return label.corners is not None

    def compute_result_overlaps(self, rows: np.ndarray, labels: list[Label]) -> np.ndarray:
        if labels and all(map(self.has_labeled_extras, labels)):
            return _compute_label_probiou(rows, labels)
        return super().compute_result_overlaps(rows, labels)

    def compute_extra_overlaps(
        self, prediction: Detections, rows: np.ndarray, labels: list[Label], dataset: "Dataset"
    ) -> np.ndarray:
        return _compute_label_probiou(rows, labels)

    def compute_extra_match_cost(self, source_rows: np.ndarray, target_rows: np.ndarray) -> np.ndarray | float:
        """Distinguish rotated boxes that have the same axis-aligned bounding box."""
        return (1 - compute_probiou(source_rows, target_rows)) / 10

    def compute_extra_losses(
        self, reference: Detections, candidate: Detections, reference_rows: np.ndarray, candidate_rows: np.ndarray
    ) -> dict[str, np.ndarray]:
        iou = _estimate_rotated_iou(reference_rows[:, 6:], candidate_rows[:, 6:])
        return {"rotated boxes": 100 * estimate_map_loss(1 - iou)}


def _compute_label_probiou(rows: np.ndarray, labels: list[Label]) -> np.ndarray:
    boxes = [_fit_rotated_box(label.corners) for label in labels if label.corners is not None]
    return compute_probiou(rows, np.column_stack([convert_labels_to_rows(labels), boxes]))


def _fit_rotated_box(corners: np.ndarray) -> tuple[float, float, float, float, float]:
    """Return the center, size and angle of the smallest rectangle that contains `corners`.

    One of its edges is parallel to the line through two of the corners.
    """
    points = corners[:, 0] + 1j * corners[:, 1]
    angles = np.angle(points[:, None] - points).ravel()
    rotated_points = points * np.exp(-1j * angles)[:, None]
    coordinates = np.stack([rotated_points.real, rotated_points.imag], axis=2)
    minima, sizes = coordinates.min(axis=1), np.ptp(coordinates, axis=1)
    index = sizes.prod(axis=1).argmin()
    center = complex(*(minima[index] + sizes[index] / 2)) * np.exp(1j * angles[index])
    return center.real, center.imag, sizes[index, 0], sizes[index, 1], angles[index]


def _estimate_rotated_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the IoU of corresponding rows of center, size and angle, by sampling points in the boxes of `first`."""
    x1, y1, width1, height1, angle1 = first.T[..., None]
    x2, y2, width2, height2, angle2 = second.T[..., None]
    unit_x, unit_y = np.random.default_rng(0).uniform(-0.5, 0.5, (2, _SAMPLE_POINT_COUNT))
    offsets = (width1 * unit_x + 1j * height1 * unit_y) * np.exp(1j * angle1)
    points = (x1 + 1j * y1) + offsets
    local_points = (points - (x2 + 1j * y2)) * np.exp(-1j * angle2)  # in the coordinates of the second box
    is_inside = (np.abs(local_points.real) <= np.abs(width2) / 2) & (np.abs(local_points.imag) <= np.abs(height2) / 2)
    area1 = np.abs(width1 * height1)[:, 0]
    area2 = np.abs(width2 * height2)[:, 0]
    intersection = np.minimum(is_inside.mean(axis=1) * area1, area2)
    return intersection / np.maximum(area1 + area2 - intersection, 1e-9)
