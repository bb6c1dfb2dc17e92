"""Locate and parse YOLO label files, which have one line for each object."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data.annotations import (
    CorruptLabelError,
    Label,
    check_label,
    compute_bounding_box,
    remove_duplicates,
)
from repvit_deploy.data.classes import ClassMapper
from repvit_deploy.data.dataset_files import find_existing_path, get_absolute_path, hash_files, read_text

IMAGE_DIRECTORY_NAMES = ("images", "jpegimages", "imgs", "img")  # in lower case
_LABEL_DIRECTORY_NAMES = ("labels", "Labels")


@dataclass
class YoloAnnotations:
    class_names: dict[int, str] = field(default_factory=dict)
    keypoint_shape: tuple[int, int] | None = None
    _label_directories: dict[Path, list[Path]] = field(default_factory=dict, init=False, repr=False)

    def has_labels(self, image_path: Path) -> bool:
        return self.find_label_file(image_path) is not None

    def find_label_file(self, image_path: Path) -> Path | None:
        """Try `image_path` before and after its symlinks are resolved."""
        directory = image_path.parent
        if directory not in self._label_directories:
            self._label_directories[directory] = list(dict.fromkeys(_list_label_directories(directory)))
        label_path = find_existing_path(
            label_directory / f"{image_path.stem}{suffix}"
            for label_directory in self._label_directories[directory]
            for suffix in (".txt", ".TXT")
        )
        if label_path is None and image_path.is_symlink() and image_path.exists():
            return self.find_label_file(image_path.resolve())
        return label_path

    def read_labels(self, image_path: Path, spec: ModelSpec, class_mapper: ClassMapper) -> list[Label]:
        path = self.find_label_file(image_path)
        if path is None:
            return []
        labels = []
        for line_number, line in enumerate(read_text(path).splitlines(), start=1):
            if not line.strip():
                continue
            try:
                dataset_class_id, *values = map(float, line.split())
                label = self._parse_geometry(values, spec)
                check_label(label, spec)
                class_id = class_mapper.map_class(dataset_class_id)
            except ValueError as error:
                raise CorruptLabelError(f"{path}, line {line_number}: {error}") from error
            if class_id is not None:
                labels.append(replace(label, class_id=class_id))
        return remove_duplicates(labels)

    def hash_contents(self, image_paths: Sequence[Path]) -> object:
        return self.class_names, self.keypoint_shape, hash_files(list(map(self.find_label_file, image_paths)))

    def _parse_geometry(self, values: list[float], spec: ModelSpec) -> Label:
        keypoints = None
        if shape := self._infer_keypoint_shape(values, spec):
            keypoints = np.reshape(values[4 : 4 + math.prod(shape)], shape)
            if shape[1] == 2:  # a negative coordinate marks an unlabeled keypoint
                keypoints = np.column_stack([keypoints, (keypoints >= 0).all(axis=1)])
            values = values[:4]
        elif len(values) == 5 or (len(values) % 2 and values[-1].is_integer()):
            values = values[:-1]  # the score of a saved prediction, or CVAT's track id
        if len(values) < 4 or len(values) % 2:
            raise ValueError("expected a class, then a box or a polygon in fractions of the image")
        points = np.reshape(values, (-1, 2))
        if len(points) > 2:
            return Label(0, compute_bounding_box(points), (points,), corners=points if len(points) == 4 else None)
        center, size = points
        return Label(0, compute_bounding_box(np.stack([center - size / 2, center + size / 2])), keypoints=keypoints)

    def _infer_keypoint_shape(self, values: list[float], spec: ModelSpec) -> tuple[int, int] | None:
        """Return the shape of the keypoints that follow the box in `values`, or None if there are none."""
        value_count = len(values) - 4
        if value_count < 2:
            return None
        shape = self.keypoint_shape or spec.keypoint_shape
        if shape and value_count == math.prod(shape):
            return shape
        if self.keypoint_shape:
            if value_count - 1 != math.prod(self.keypoint_shape):  # a track id may follow
                raise ValueError(f"{value_count} values follow the box, but `kpt_shape` is {list(self.keypoint_shape)}")
            return self.keypoint_shape
        # Every third value is a visibility flag. A polygon's coordinates can also be 0 or 1, on the image's border.
        visibilities = set(values[6::3])
        could_be_polygon = spec.task in ("segment", "obb") and 2 not in visibilities
        if value_count % 3 == 0 and visibilities <= {0, 1, 2} and not could_be_polygon:
            return value_count // 3, 3
        return (shape[0], 2) if shape and value_count == 2 * shape[0] else None


def _list_label_directories(image_directory: Path) -> Iterator[Path]:
    """Yield the directories in which `labels` replaces the last `images` component, then `image_directory` itself."""
    for directory in (get_absolute_path(image_directory), image_directory.resolve()):
        parts = directory.parts
        for index in reversed(range(len(parts))):
            if parts[index].lower() in IMAGE_DIRECTORY_NAMES:
                candidates = (Path(*parts[:index], name, *parts[index + 1 :]) for name in _LABEL_DIRECTORY_NAMES)
                if label_directory := find_existing_path(candidates):
                    yield label_directory
                    break
    yield image_directory
