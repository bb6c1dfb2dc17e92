"""The result of a model for one image, as numpy arrays in the pixels of that image."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.installation import require_package
from repvit_deploy.core.spec import Size
from repvit_deploy.data.frames import Frame
from repvit_deploy.storage import predictions as records
from repvit_deploy.tasks.boxes import convert_rotated_to_polygons
from repvit_deploy.tasks.instance_masks import InstanceMasks

_TOP_CLASS_COUNT = 5
_MAX_REPORTED_VALUES = 4096  # a record has only the shape of a larger output


class StageTimes(NamedTuple):
    """Wall-clock seconds. For a batch, they are divided by its image count."""

    preprocess: float = 0.0
    inference: float = 0.0
    postprocess: float = 0.0


@dataclass(eq=False)
class Prediction:
    """The N detections are sorted by descending score. N is 0 for a model that is not a detector."""

    frame: Frame = field(repr=False)
    class_names: tuple[str, ...] = field(repr=False)  # of the model, by class ID
    is_detection: bool = field(default=False, repr=False)
    boxes: np.ndarray = field(default_factory=lambda: np.empty((0, 4), np.float32))  # N x (x1, y1, x2, y2)
    scores: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    class_ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    keypoints: np.ndarray | None = None  # N x keypoints x (x, y and, if the model outputs one, a score)
    rotated_boxes: np.ndarray | None = None  # N x (center x, center y, width, height, angle in radians)
    probabilities: np.ndarray | None = None  # of each class
    outputs: dict[str, np.ndarray] | None = None  # of unknown meaning, by name
    instance_masks: InstanceMasks | None = field(default=None, repr=False)
    timing: StageTimes = field(default=StageTimes(), repr=False)

    def __len__(self) -> int:
        return len(self.boxes)

    @cached_property
    def masks(self) -> np.ndarray | None:
        """A boolean N x height x width array, which is decoded on first use."""
        return None if self.instance_masks is None else self.instance_masks.decode_masks()

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.get_class_name(class_id) for class_id in self.class_ids.tolist()]

    @property
    def image(self) -> np.ndarray:
        """The pixels, in OpenCV's channel order. An array that the caller passed is not copied."""
        return self.frame.get_pixels()

    @property
    def image_size(self) -> Size:
        return self.frame.size

    @property
    def frame_index(self) -> int | None:
        return self.frame.index

    @property
    def timestamp(self) -> float | None:
        return self.frame.timestamp

    @property
    def dropped_frame_count(self) -> int:
        return self.frame.dropped_count

    def get_class_name(self, class_id: int) -> str:
        return self.class_names[class_id] if 0 <= class_id < len(self.class_names) else str(class_id)

    def find_top_classes(self, count: int = _TOP_CLASS_COUNT) -> list[records.ClassScore]:
        """Return the `count` most probable classes of a classifier, by descending probability."""
        if self.probabilities is None:
            return []
        return [
            records.ClassScore(
                class_id=class_id, name=self.get_class_name(class_id), score=self.probabilities[class_id]
            )
            for class_id in np.argsort(-self.probabilities, kind="stable")[:count].tolist()
        ]

    def draw_annotations(self, image: np.ndarray | None = None) -> np.ndarray:
        """Return a BGR copy of `image`, by default `self.image`, with this prediction drawn on it."""
        from repvit_deploy.tasks.drawing import create_background, draw_prediction

        pixels = create_background(self.image if image is None else image, self.image_size)
        draw_prediction(pixels, self)
        return pixels

    def to_supervision(self) -> Any:
        """Return a copy as `supervision.Detections`, or as `supervision.Classifications` for a classifier."""
        require_package("supervision", "to_supervision")
        import supervision

        if self.probabilities is not None:
            return supervision.Classifications(np.arange(len(self.probabilities)), self.probabilities.copy())
        if not self.is_detection:
            raise UserError("to_supervision requires a detector or a classifier. Read this model's `outputs` instead.")
        data: dict[str, Any] = {"class_name": np.array(self.names, str)}
        if self.rotated_boxes is not None:
            data["xyxyxyxy"] = convert_rotated_to_polygons(self.rotated_boxes)
        if self.keypoints is not None:
            data["keypoints"] = self.keypoints.copy()
        masks = None if self.instance_masks is None else self.instance_masks.decode_masks()
        return supervision.Detections(self.boxes.copy(), masks, self.scores.copy(), self.class_ids.copy(), data=data)

    def to_record(self) -> records.Prediction:
        """Return the record that `predict` writes as JSON."""
        record = records.Prediction()
        if self.is_detection:
            record.detections = [self._create_detection_record(index) for index in range(len(self))]
        if self.probabilities is not None:
            record.top_classes = self.find_top_classes()
        if self.outputs is not None:
            record.outputs = {name: _create_output_record(output) for name, output in self.outputs.items()}
        return record

    def _create_detection_record(self, index: int) -> records.Detection:
        class_id = int(self.class_ids[index])
        return records.Detection(
            class_id=class_id,
            name=self.get_class_name(class_id),
            score=self.scores[index],
            box=self.boxes[index].tolist(),
            rotated_box=None if self.rotated_boxes is None else self.rotated_boxes[index].tolist(),
            keypoints=None if self.keypoints is None else self.keypoints[index].tolist(),
            mask=None if self.instance_masks is None else self.instance_masks.encode_mask(index),
        )


def _create_output_record(output: np.ndarray) -> records.OutputValues:
    values = output.ravel().tolist() if output.size <= _MAX_REPORTED_VALUES else None
    return records.OutputValues(shape=output.shape, values=values)
