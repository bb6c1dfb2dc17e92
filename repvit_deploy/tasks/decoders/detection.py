"""The base of the decoders whose first output holds boxes."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.spec import Letterbox, Size
from repvit_deploy.data.frames import Frame
from repvit_deploy.data.images import PreprocessedImage
from repvit_deploy.tasks.decoders.base import OutputDecoder
from repvit_deploy.tasks.detect import DetectTask
from repvit_deploy.tasks.detections import Detections, compute_score_cutoff
from repvit_deploy.tasks.prediction import Prediction
from repvit_deploy.tasks.registry import create_detection_task
from repvit_deploy.tasks.tensors import MIN_SCORE_SCALE, compute_relative_error, compute_scale, subsample_tensor

MIN_CANDIDATE_COUNT = 100  # for each image, regardless of their scores


class DetectionDecoder(OutputDecoder):
    """See `tasks.detect` for the terms dense output, rows and detections."""

    task: DetectTask
    is_prunable = False

    def create_task(self) -> DetectTask:
        return create_detection_task(self.spec)

    @abstractmethod
    def decode_candidates(self, output: np.ndarray) -> np.ndarray:
        """Return at least one candidate detection from the first output of one image, by descending score."""

    @abstractmethod
    def select_detections(self, candidates: np.ndarray) -> np.ndarray:
        """Return the `candidates` that are final results."""

    @abstractmethod
    def select_rows(
        self, output: np.ndarray, conf: float, class_ids: Sequence[int] | None = None, input_size: Size | None = None
    ) -> np.ndarray:
        """Return the final rows that score above `conf` in the first output of one image.

        `class_ids` defaults to all classes, and `input_size` to `spec.imgsz`.
        """

    @abstractmethod
    def describe_primary_output(self, shape: tuple[int, ...]) -> dict[str, Any]:
        """Return the `OutputMetadata` fields `meaning`, `column_axis` and `columns` of the first output."""

    def get_score_cutoff(self, candidates: np.ndarray) -> float:
        """Return the score below which rounding can decide whether a row is among the truncated `candidates`."""
        return compute_score_cutoff(candidates)

    def decode_prediction(
        self, frame: Frame, letterbox: Letterbox, outputs: Outputs, class_ids: Sequence[int] | None = None
    ) -> Prediction:
        rows = self.select_rows(outputs[0], self.spec.nms.conf, class_ids, letterbox.canvas_size)
        return self.task.create_prediction(frame, rows[: self.spec.nms.max_det], outputs, letterbox)

    def decode_for_evaluation(self, image: PreprocessedImage, outputs: Outputs) -> Detections:
        candidates = self.decode_candidates(outputs[0])
        detections = self.select_detections(candidates)
        results = self.task.convert_to_detections(self.select_rows(outputs[0], self.spec.nms.conf))
        left, top, width, height = image.content_region
        for rows in (candidates, detections, results):  # after NMS, as in `decode_prediction`
            rows[:, :4] = rows[:, :4].clip([left, top] * 2, [left + width, top + height] * 2)
        prototypes = self.task.extract_prototypes(outputs)
        score_cutoff = self.get_score_cutoff(candidates)
        return Detections(candidates, detections, score_cutoff, results, prototypes, self.spec.canvas_box)

    def describe_outputs(self, outputs: Outputs) -> list[dict[str, Any]]:
        if self.spec.has_normalized_boxes:
            units = "fractions of the input's width and height, from its top left corner"
        else:
            units = f"pixels of the {'frame' if self.spec.letterbox else 'input'}, from its top left corner"
        descriptions = super().describe_outputs(outputs)
        descriptions[0] = self.describe_primary_output(outputs[0].shape)
        descriptions[0] |= {"units": units + self.task.extra_units, "scores": "probabilities"}
        for index, description in self.task.describe_extra_outputs().items():
            descriptions[index] = description
        return descriptions

    def subsample_output(self, output: np.ndarray, index: int, image_count: int, values_per_image: int) -> np.ndarray:
        """Retain all channels, and by default the whole first output, whose rows can be in any order."""
        if index == 0:
            return output
        return subsample_tensor(output, self.get_subsample_size(image_count, values_per_image), retained_axis_count=2)

    def compute_dense_errors(
        self, expected: np.ndarray, actual: np.ndarray, score_count: int | None = None
    ) -> dict[str, float]:
        """Compare batches of dense outputs. `score_count` defaults to the class count."""
        expected_parts = self._split_dense_output(expected, score_count or self.spec.class_count)
        actual_parts = self._split_dense_output(actual, score_count or self.spec.class_count)
        errors = {}
        for name, expected_part in expected_parts.items():
            min_scale = MIN_SCORE_SCALE if name.endswith("scores") else 0.0
            errors[name] = compute_relative_error(expected_part, actual_parts[name], min_scale)
        return errors

    def compute_secondary_errors(self, expected: Outputs, actual: Outputs) -> dict[str, float]:
        """Compare the exported outputs after the first."""
        return {
            self.task.get_part_name(index): compute_relative_error(expected[index], actual[index])
            for index in range(1, len(expected) - self.auxiliary_output_count)
        }

    def compute_dense_scales(self, dense: np.ndarray) -> tuple[float, float]:
        """Return the divisors of box errors and of score errors, from a batch of dense outputs."""
        return compute_scale(dense[:, :4]), compute_scale(dense[:, 4 : 4 + self.spec.class_count], MIN_SCORE_SCALE)

    def _split_dense_output(self, dense: np.ndarray, score_count: int) -> dict[str, np.ndarray]:
        boxes, scores, extras = np.split(dense, [4, 4 + score_count], axis=1)
        return {"boxes": boxes, "scores": scores} | self.task.split_extras(extras)
