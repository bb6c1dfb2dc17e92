"""The `OutputDecoder` interface: how a tensor layout is recognized, compared and converted to a prediction."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.spec import Letterbox, ModelSpec, Nms
from repvit_deploy.data.frames import Frame
from repvit_deploy.data.images import PreprocessedImage
from repvit_deploy.tasks.base import Task
from repvit_deploy.tasks.columns import ColumnTransform
from repvit_deploy.tasks.prediction import Prediction
from repvit_deploy.tasks.tensors import compute_relative_error, subsample_tensor


@dataclass(frozen=True)
class OutputSample:
    """The outputs of one forward pass, from which a decoder recognizes its layout."""

    outputs: Outputs
    has_top_k: bool  # whether the forward pass ran a top-k or a sort
    extra_count: int  # the values that each detection has in addition to its box, scores and class

    @property
    def has_float_matrices(self) -> bool:
        """Whether the first output is one floating-point matrix for each image."""
        return self.outputs[0].ndim == 3 and self.outputs[0].dtype.kind == "f"


class OutputDecoder(ABC):
    name: ClassVar[str]  # the value of `ModelSpec.head`, which exported files store
    match_order: ClassVar[int] = 0  # `match_outputs` is tried in ascending order
    layout_summary: ClassVar[str] = "of unknown meaning"  # reported as an assumption when `match_outputs` matches

    auxiliary_output_count: ClassVar[int] = 0  # trailing outputs of the reference that are verified but not exported
    needs_nms: ClassVar[bool] = False  # whether the application must run NMS on the outputs
    has_nms: ClassVar[bool] = False  # whether the graph runs NMS
    has_top_k: ClassVar[bool] = False  # whether the model selects its own detections, without NMS
    has_pre_top_k_output: ClassVar[bool] = False  # whether the auxiliary output is the input of that top-k
    supports_graph_nms: ClassVar[bool] = False  # whether --nms can be used
    is_prunable: ClassVar[bool] = True  # whether --prune can distill from the outputs

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.task = self.create_task()

    @abstractmethod
    def create_task(self) -> Task:
        """Create the task that matches and scores the predictions of this decoder."""

    @classmethod
    def match_outputs(cls, spec: ModelSpec, sample: OutputSample) -> ModelSpec | None:
        """Return `spec` with whatever `sample` reveals if it has this layout, and otherwise None.

        `spec.task` is a detection task that is being tried. The caller sets `head` in the result.
        """
        return None

    # Decoding. `outputs` are those of one image, without the batch axis.

    @abstractmethod
    def decode_prediction(
        self, frame: Frame, letterbox: Letterbox, outputs: Outputs, class_ids: Sequence[int] | None = None
    ) -> Prediction:
        """Return the result for the application, in the pixels of `frame`. It must not share memory with `outputs`.

        `letterbox` is the position of `frame` in the input. `spec.nms` and `class_ids` select the detections.
        """

    @abstractmethod
    def decode_for_evaluation(self, image: PreprocessedImage, outputs: Outputs) -> Any:
        """Return the prediction that `task` scores. It must not share memory with `outputs`."""

    @property
    def min_conf(self) -> float:
        """The score threshold that the graph applies."""
        return 0.0

    # Comparison. `expected` and `actual` are the outputs of one batch.

    def compute_errors(self, expected: Outputs, actual: Outputs) -> dict[str, float]:
        """Return the relative error of each part, by name. `actual` may omit the auxiliary outputs.

        The part names are stored in manifests, where they select tolerances.
        """
        expected_shapes = [output.shape for output in expected[: len(actual)]]
        actual_shapes = [output.shape for output in actual]
        if len(actual) < len(expected) - self.auxiliary_output_count or expected_shapes != actual_shapes:
            return {"output shapes": math.inf}
        return self.compute_part_errors(expected, actual)

    def compute_part_errors(self, expected: Outputs, actual: Outputs) -> dict[str, float]:
        """Like `compute_errors`, for outputs whose shapes are correct. By default, each output is one part."""
        return {
            self.get_part_name(index): compute_relative_error(expected_output, actual_output)
            for index, (expected_output, actual_output) in enumerate(zip(expected, actual, strict=True))
        }

    def get_part_name(self, output_index: int) -> str:
        return self.task.get_output_name(output_index)

    def subsample_output(self, output: np.ndarray, index: int, image_count: int, values_per_image: int) -> np.ndarray:
        """Reduce output `index` of a batch for storage, in a form that `compute_errors` accepts.

        `values_per_image` is the limit for all outputs together.
        """
        return subsample_tensor(output, self.get_subsample_size(image_count, values_per_image), retained_axis_count=1)

    def get_subsample_size(self, image_count: int, values_per_image: int) -> int:
        return image_count * values_per_image // len(self.spec.output_names)

    # Export

    def describe_outputs(self, outputs: Outputs) -> list[dict[str, Any]]:
        """Return the `OutputMetadata` fields that give the meaning of each exported output."""
        return [{"meaning": "unknown: what the model's forward returns"} for _ in outputs]

    @property
    def supports_letterbox(self) -> bool:
        """Whether --frame can be used, which maps the coordinates in the outputs to the frame."""
        return False

    def get_raw_spec(self) -> ModelSpec:
        """Return the spec of the model in the layout that in-graph NMS, the letterbox and pruning require."""
        return self.spec

    def get_exported_spec(self) -> ModelSpec:
        """Return the spec of the exported network, which has no auxiliary outputs."""
        return self.spec

    def get_spec_with_nms(self, nms: Nms) -> ModelSpec:
        """Return the spec of this network followed by in-graph NMS."""
        return replace(self.spec, head="nms", nms=nms)

    def get_spec_without_nms(self) -> ModelSpec:
        """Return the spec of the network that precedes the in-graph NMS, if there is any."""
        return self.spec

    def create_letterbox_transform(self, output_shape: tuple[int, ...]) -> ColumnTransform:
        """Create the transform of the first output, of `output_shape`, from `spec.letterbox` to the frame."""
        raise NotImplementedError(f"Head '{self.name}' does not support an in-graph letterbox.")

    def apply_postprocessing(self, outputs: Outputs) -> Outputs:
        """Apply the in-graph NMS and letterbox transform of `spec` in numpy, and append the auxiliary outputs."""
        primary_output, *other_outputs = outputs
        return [self.create_letterbox_transform(primary_output.shape)(primary_output), *other_outputs]
