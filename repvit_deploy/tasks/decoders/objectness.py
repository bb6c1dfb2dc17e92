"""YOLOv5's head: batch x anchors x (center, size, objectness, a score for each class, extra values)."""

from dataclasses import replace
from typing import Any

import numpy as np

from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.tasks.decoders.base import OutputSample
from repvit_deploy.tasks.decoders.dense import DenseDecoder
from repvit_deploy.tasks.decoders.raw import RawDecoder
from repvit_deploy.tasks.tensors import is_in_unit_range, subsample_tensor

_OBJECTNESS_COLUMN = 4


class ObjectnessDecoder(DenseDecoder):
    """In-graph NMS, the letterbox and pruning are supported by converting the model with `get_raw_spec`."""

    name = "objectness"
    match_order = 4
    layout_summary = "a box, an objectness and class scores for each anchor"
    supports_graph_nms = True
    is_prunable = True

    @classmethod
    def match_outputs(cls, spec: ModelSpec, sample: OutputSample) -> ModelSpec | None:
        if not sample.has_float_matrices or not spec.class_count:
            return None
        output = sample.outputs[0]
        if output.shape[2] != 5 + spec.class_count + sample.extra_count:
            return None
        return spec if is_in_unit_range(output[..., 4 : 5 + spec.class_count]) else None

    def convert_to_dense(self, output: np.ndarray) -> np.ndarray:
        dense = np.delete(output.T, _OBJECTNESS_COLUMN, axis=0)
        dense[4 : 4 + self.spec.class_count] *= output[:, _OBJECTNESS_COLUMN]
        return dense

    def compute_primary_errors(self, expected: np.ndarray, actual: np.ndarray) -> dict[str, float]:
        """Compare the objectness and the class scores separately, since their product can hide an error."""
        return self.compute_dense_errors(expected.swapaxes(1, 2), actual.swapaxes(1, 2), 1 + self.spec.class_count)

    def subsample_output(self, output: np.ndarray, index: int, image_count: int, values_per_image: int) -> np.ndarray:
        if index > 0:
            return super().subsample_output(output, index, image_count, values_per_image)
        return subsample_tensor(output.swapaxes(1, 2), values_per_image, retained_axis_count=2).swapaxes(1, 2)

    def describe_primary_output(self, shape: tuple[int, ...]) -> dict[str, Any]:
        names = [column.name for column in self.task.get_dense_columns(shape[2] - 1)]
        names.insert(_OBJECTNESS_COLUMN, "objectness")
        meaning = "a prediction for each anchor, before NMS; multiply each class's score by the objectness"
        return {"meaning": meaning, "column_axis": 2, "columns": names}

    @property
    def supports_letterbox(self) -> bool:
        return True

    def get_raw_spec(self) -> ModelSpec:
        return replace(self.spec, head=RawDecoder.name, is_converted_from_objectness=True)
