"""The base of the decoders whose first output has a prediction for each anchor, and needs NMS."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.spec import Size
from repvit_deploy.tasks.boxes import MIN_SCORE
from repvit_deploy.tasks.decoders.detection import MIN_CANDIDATE_COUNT, DetectionDecoder

_MAX_CANDIDATE_COUNT = 3000


class DenseDecoder(DetectionDecoder):
    needs_nms = True

    @abstractmethod
    def convert_to_dense(self, output: np.ndarray) -> np.ndarray:
        """Convert the first output of one image to (cx, cy, width, height, class scores, extra values) x anchors."""

    def compute_part_errors(self, expected: Outputs, actual: Outputs) -> dict[str, float]:
        return self.compute_primary_errors(expected[0], actual[0]) | self.compute_secondary_errors(expected, actual)

    def compute_primary_errors(self, expected: np.ndarray, actual: np.ndarray) -> dict[str, float]:
        """Compare batches of the first output."""
        expected_dense = np.stack([self.convert_to_dense(output) for output in expected])
        actual_dense = np.stack([self.convert_to_dense(output) for output in actual])
        return self.compute_dense_errors(expected_dense, actual_dense)

    def decode_candidates(self, output: np.ndarray) -> np.ndarray:
        dense = self.convert_to_dense(output)
        scores = dense[4 : 4 + self.spec.class_count].ravel()
        count = max(int(np.count_nonzero(scores > MIN_SCORE)), MIN_CANDIDATE_COUNT)
        count = min(count, _MAX_CANDIDATE_COUNT, scores.size)
        top_indices = np.sort(np.argpartition(-scores, count - 1)[:count])
        top_indices = top_indices[np.argsort(-scores[top_indices], kind="stable")]
        class_ids, anchors = np.divmod(top_indices, dense.shape[1])
        return self.task.convert_to_detections(self.task.gather_rows(dense, class_ids, anchors))

    def select_detections(self, candidates: np.ndarray) -> np.ndarray:
        return candidates[self.task.apply_nms(candidates)]

    def select_rows(
        self, output: np.ndarray, conf: float, class_ids: Sequence[int] | None = None, input_size: Size | None = None
    ) -> np.ndarray:
        rows = self.task.select_confident_rows(self.convert_to_dense(output), conf)
        if class_ids is not None:
            rows = rows[np.isin(rows[:, 5], class_ids)]
        return rows[self.task.apply_nms(self.task.convert_to_detections(rows))]
