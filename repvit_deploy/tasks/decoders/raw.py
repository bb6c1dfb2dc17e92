"""The raw head: batch x (center, size, a score for each class, extra values) x anchors."""

from typing import Any

import numpy as np

from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.tasks.columns import ColumnTransform
from repvit_deploy.tasks.decoders.base import OutputSample
from repvit_deploy.tasks.decoders.dense import DenseDecoder
from repvit_deploy.tasks.tensors import is_in_unit_range, subsample_tensor


class RawDecoder(DenseDecoder):
    name = "raw"
    match_order = 3
    layout_summary = "a box and class scores for each anchor"
    supports_graph_nms = True
    is_prunable = True

    @classmethod
    def match_outputs(cls, spec: ModelSpec, sample: OutputSample) -> ModelSpec | None:
        if not sample.has_float_matrices or not spec.class_count:
            return None
        output = sample.outputs[0]
        if output.shape[1] != 4 + spec.class_count + sample.extra_count:
            return None
        return spec if is_in_unit_range(output[:, 4 : 4 + spec.class_count]) else None

    def convert_to_dense(self, output: np.ndarray) -> np.ndarray:
        return output

    def compute_primary_errors(self, expected: np.ndarray, actual: np.ndarray) -> dict[str, float]:
        return self.compute_dense_errors(expected, actual)  # without a copy of the batch

    def subsample_output(self, output: np.ndarray, index: int, image_count: int, values_per_image: int) -> np.ndarray:
        return subsample_tensor(output, self.get_subsample_size(image_count, values_per_image), retained_axis_count=2)

    def describe_primary_output(self, shape: tuple[int, ...]) -> dict[str, Any]:
        names = [column.name for column in self.task.get_dense_columns(shape[1])]
        return {"meaning": "a prediction for each anchor, before NMS", "column_axis": 1, "columns": names}

    @property
    def supports_letterbox(self) -> bool:
        return True

    def create_letterbox_transform(self, output_shape: tuple[int, ...]) -> ColumnTransform:
        assert self.spec.letterbox is not None
        return self.task.create_dense_transform(output_shape[1], self.spec.letterbox)
