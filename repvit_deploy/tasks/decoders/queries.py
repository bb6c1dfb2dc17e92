"""A DETR head: batch x queries x (box, a score for each class). A top-k selects the queries, so they are unordered."""

from dataclasses import replace
from typing import Any

import numpy as np

from repvit_deploy.core.spec import ModelSpec, Size
from repvit_deploy.tasks.decoders.base import OutputSample
from repvit_deploy.tasks.decoders.rows import RowDecoder, has_corner_coordinates, has_normalized_coordinates
from repvit_deploy.tasks.tensors import is_in_unit_range


class QueryDecoder(RowDecoder):
    name = "queries"
    match_order = 5
    layout_summary = "a box and class scores for each query"
    has_top_k = True

    @classmethod
    def match_outputs(cls, spec: ModelSpec, sample: OutputSample) -> ModelSpec | None:
        if not (sample.has_top_k and sample.has_float_matrices and spec.class_count and spec.task == "detect"):
            return None
        output = sample.outputs[0]
        if output.shape[2] != 4 + spec.class_count or not is_in_unit_range(output[..., 4:]):
            return None
        is_normalized = has_normalized_coordinates(output)  # as in DETR, whose boxes are a center and a size
        is_centered = is_normalized or not has_corner_coordinates(output)
        return replace(spec, has_centered_boxes=is_centered, has_normalized_boxes=is_normalized)

    def convert_to_rows(
        self, output: np.ndarray, conf: float | None = None, input_size: Size | None = None
    ) -> np.ndarray:
        scores = output[:, 4:]
        rows = np.column_stack([output[:, :4], scores.max(axis=1), scores.argmax(axis=1)])
        return super().convert_to_rows(rows.astype(output.dtype), conf, input_size)

    def compute_image_error(self, expected: np.ndarray, actual: np.ndarray) -> float:
        return super().compute_image_error(_convert_to_single_class(expected), _convert_to_single_class(actual))

    def describe_primary_output(self, shape: tuple[int, ...]) -> dict[str, Any]:
        columns = [*self.task.get_box_columns(self.spec.has_centered_boxes), *self.task.get_score_columns()]
        names = [column.name for column in columns]
        return {"meaning": "a prediction for each query, which needs no NMS", "column_axis": 2, "columns": names}

    @property
    def supports_letterbox(self) -> bool:
        return False


def _convert_to_single_class(output: np.ndarray) -> np.ndarray:
    """Return rows of class 0 with the class scores as extra values, since the best class can be a near tie."""
    return np.column_stack([output[:, :4], output[:, 4:].max(axis=1), np.zeros(len(output)), output[:, 4:]])
