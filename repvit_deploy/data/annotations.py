"""The label of one object, independent of the annotation file's format."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from repvit_deploy.core.spec import ModelSpec, Size

Region = tuple[float, float, float, float]  # left, top, width and height
_COORDINATE_RANGE = -1.0, 2.0  # an object may extend beyond the image


class CorruptLabelError(Exception):
    """The labels of one image cannot be parsed. The message names the file and the cause."""


@dataclass(frozen=True, eq=False)
class Label:
    """Coordinates are fractions of the original image, or pixels after `map_to_pixels`."""

    class_id: int
    box: np.ndarray  # x1, y1, x2, y2
    polygons: tuple[np.ndarray, ...] = ()  # the parts of the mask, each points x 2
    rle: dict[str, Any] | None = None  # instead of `polygons`: a compressed COCO RLE of the whole original image
    keypoints: np.ndarray | None = None  # keypoints x (x, y, visibility); a visibility of 0 means unlabeled
    corners: np.ndarray | None = None  # 4 x 2: a rotated box, or a polygon with four points
    is_crowd: bool = False  # a group of objects, in which detections are neither true nor false positives
    image_region: Region = (0, 0, 1, 1)  # the original image, in the coordinates of the other fields

    @property
    def has_mask(self) -> bool:
        return bool(self.polygons) or self.rle is not None

    def map_to_pixels(self, region: Region) -> "Label":
        """Convert from fractions to pixels. `region` is usually `PreprocessedImage.content_region`."""
        offset, scale = np.array(region[:2]), np.array(region[2:])
        return replace(
            self,
            box=(self.box.reshape(2, 2) * scale + offset).ravel(),
            polygons=tuple(polygon * scale + offset for polygon in self.polygons),
            keypoints=None if self.keypoints is None else self.keypoints * [*scale, 1] + [*offset, 0],
            corners=None if self.corners is None else self.corners * scale + offset,
            image_region=region,
        )

    def render_mask(self, size: Size) -> np.ndarray:
        """Return a boolean mask of `size` (height, width). The label must be in pixels and have a mask."""
        from faster_coco_eval import mask as coco_mask  # slow to import

        height, width = size
        if self.rle is None:
            parts = coco_mask.frPyObjects([polygon.ravel().tolist() for polygon in self.polygons], height, width)
            return coco_mask.decode(coco_mask.merge(parts)).astype(bool)
        left, top, content_width, content_height = map(round, self.image_region)
        mask = Image.fromarray(coco_mask.decode(self.rle) * 255)
        canvas = Image.new("L", (width, height))
        canvas.paste(mask.resize((content_width, content_height), Image.Resampling.BILINEAR), (left, top))
        return np.asarray(canvas) > 127


def compute_bounding_box(points: np.ndarray) -> np.ndarray:
    """Return x1, y1, x2, y2 of `points` (count x 2)."""
    return np.concatenate([points.min(axis=0), points.max(axis=0)])


def check_label(label: Label, spec: ModelSpec) -> None:
    """Raise ValueError if `label`, in fractions of the image, is far outside it or does not fit the model."""
    coordinates = [label.box, *label.polygons]
    if label.keypoints is not None:
        coordinates.append(label.keypoints[label.keypoints[:, 2] != 0, :2])
        if spec.keypoint_shape and len(label.keypoints) != spec.keypoint_shape[0]:
            raise ValueError(f"the label has {len(label.keypoints)} keypoints, and the model {spec.keypoint_shape[0]}")
    minimum, maximum = _COORDINATE_RANGE
    if not all(((minimum <= values) & (values <= maximum)).all() for values in coordinates):
        raise ValueError("the coordinates are outside the image; YOLO's are fractions of its size, and COCO's pixels")


def remove_duplicates(labels: list[Label]) -> list[Label]:
    """A repeated label is one object."""
    unique_labels = {}
    for label in labels:
        arrays = [array.tobytes() for array in (label.box, label.keypoints, *label.polygons) if array is not None]
        unique_labels[(label.class_id, label.is_crowd, label.rle and label.rle["counts"], *arrays)] = label
    return list(unique_labels.values())
