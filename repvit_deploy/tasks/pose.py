"""Pose estimation. The extra values are the x, the y and optionally the score of each keypoint."""

from typing import TYPE_CHECKING

import numpy as np

from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import PERCENT_PER_POINT, Letterbox
from repvit_deploy.data.annotations import Label
from repvit_deploy.tasks.base import Task
from repvit_deploy.tasks.boxes import compute_areas
from repvit_deploy.tasks.columns import Column
from repvit_deploy.tasks.detect import DetectTask
from repvit_deploy.tasks.detections import Detections
from repvit_deploy.tasks.label_matching import convert_labels_to_rows
from repvit_deploy.tasks.prediction import Prediction

if TYPE_CHECKING:  # predicting does not import the dataset readers
    from repvit_deploy.data.dataset import Dataset

_KEYPOINT_COLUMNS = (Column("x", "x"), Column("y", "y"), Column("score"))
_OKS_FALLOFF = 0.14  # relative to the object's size: the mean of COCO's keypoint constants
MIN_VISIBLE_SCORE = 0.5
_COCO_KEYPOINT_SHAPE = 17, 3
_COCO_SIGMAS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000
_OBJECT_AREA_FRACTION = 0.53  # of its box; OKS is defined on the area of the mask, which pose labels lack


class PoseTask(DetectTask):
    extras_name = "keypoints"
    extras_kind = "keypoint"

    @property
    def keypoint_shape(self) -> tuple[int, int]:
        """The keypoint count, and the value count of each keypoint."""
        if self.spec.keypoint_shape is None:
            raise ValueError("spec.keypoint_shape is None, but the pose task requires it.")
        return self.spec.keypoint_shape

    @property
    def has_keypoint_scores(self) -> bool:
        return self.keypoint_shape[1] == len(_KEYPOINT_COLUMNS)

    def get_extra_columns(self, column_count: int) -> list[Column]:
        keypoint_count, value_count = self.keypoint_shape
        return [
            column._replace(name=f"keypoint {index} {column.name}")
            for index in range(keypoint_count)
            for column in _KEYPOINT_COLUMNS[:value_count]
        ]

    def split_extras(self, extras: np.ndarray) -> dict[str, np.ndarray]:
        if not self.has_keypoint_scores:
            return super().split_extras(extras)
        return {"keypoints": np.delete(extras, np.s_[2::3], axis=1), "keypoint scores": extras[:, 2::3]}

    def add_extras(self, prediction: Prediction, extras: np.ndarray, outputs: Outputs, letterbox: Letterbox) -> None:
        prediction.keypoints = extras.reshape(len(extras), *self.keypoint_shape)

    def is_comparable(self, other: Task) -> bool:
        return super().is_comparable(other) and self.spec.keypoint_shape == other.spec.keypoint_shape

    def has_labeled_extras(self, label: Label) -> bool:
        return label.keypoints is not None and len(label.keypoints) == self.keypoint_shape[0]

    def compute_extra_overlaps(
        self, prediction: Detections, rows: np.ndarray, labels: list[Label], dataset: "Dataset"
    ) -> np.ndarray:
        """Return the OKS over the labeled keypoints."""
        label_keypoints = np.stack([label.keypoints for label in labels if label.keypoints is not None])
        keypoints = rows[:, 6:].reshape(len(rows), 1, *self.keypoint_shape)
        squared_distances = ((keypoints[..., :2] - label_keypoints[..., :2]) ** 2).sum(axis=3)
        areas = _OBJECT_AREA_FRACTION * compute_areas(convert_labels_to_rows(labels)).clip(min=1e-9)
        similarities = np.exp(-squared_distances / (8 * areas[:, None] * self._get_sigmas(dataset) ** 2))
        is_labeled = label_keypoints[..., 2] > 0
        return np.where(is_labeled, similarities, 0).sum(axis=2) / is_labeled.sum(axis=1).clip(min=1)

    def _get_sigmas(self, dataset: "Dataset") -> np.ndarray:
        """Return the OKS standard deviation of each keypoint. The defaults are those of Ultralytics' `val`."""
        keypoint_count = self.keypoint_shape[0]
        if dataset.keypoint_sigmas:
            if len(dataset.keypoint_sigmas) != keypoint_count:
                raise UserError(
                    f"`kpt_oks_sigmas` of {dataset.source} has {len(dataset.keypoint_sigmas)} values, "
                    f"but the model has {keypoint_count} keypoints."
                )
            return np.array(dataset.keypoint_sigmas)
        if self.keypoint_shape == _COCO_KEYPOINT_SHAPE:
            return _COCO_SIGMAS
        return np.full(keypoint_count, 1 / keypoint_count)

    def compute_extra_losses(
        self, reference: Detections, candidate: Detections, reference_rows: np.ndarray, candidate_rows: np.ndarray
    ) -> dict[str, np.ndarray]:
        shape = len(reference_rows), *self.keypoint_shape
        reference_keypoints = reference_rows[:, 6:].reshape(shape)
        candidate_keypoints = candidate_rows[:, 6:].reshape(shape)
        areas = compute_areas(reference_rows)[:, None]
        squared_distances = ((reference_keypoints[..., :2] - candidate_keypoints[..., :2]) ** 2).sum(axis=2)
        oks_errors = 1 - np.exp(-squared_distances / (2 * areas * _OKS_FALLOFF**2))
        if not self.has_keypoint_scores:
            return {"keypoints": 200 * oks_errors.mean(axis=1)}
        reference_scores, candidate_scores = reference_keypoints[..., 2], candidate_keypoints[..., 2]
        is_visible = reference_scores >= np.minimum(MIN_VISIBLE_SCORE, reference_scores.max(axis=1, keepdims=True))
        return {
            "keypoints": 200 * (oks_errors * is_visible).sum(axis=1) / is_visible.sum(axis=1).clip(min=1),
            "keypoint scores": 100 * np.abs(reference_scores - candidate_scores).mean(axis=1) / PERCENT_PER_POINT,
        }
