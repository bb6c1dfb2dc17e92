"""The columns of a detector's output, and the transform of their coordinates from a letterbox to the image."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from repvit_deploy.core.spec import Letterbox
from repvit_deploy.data.annotations import Region

_UNBOUNDED = float(np.finfo(np.float32).max)


class Column(NamedTuple):
    name: str
    axis: Literal["x", "y"] | None = None  # None if the value is not in pixels
    kind: Literal["point", "center", "length"] = "point"  # only a point is clipped, and a length is not shifted


CORNER_COLUMNS = (Column("x1", "x"), Column("y1", "y"), Column("x2", "x"), Column("y2", "y"))
CENTERED_COLUMNS = (
    Column("cx", "x", "center"),
    Column("cy", "y", "center"),
    Column("width", "x", "length"),
    Column("height", "y", "length"),
)


class ColumnTransform(NamedTuple):
    """clip(value * scale + offset, low, high), for each column."""

    scale: np.ndarray
    offset: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def has_clipping(self) -> bool:
        return bool((self.high < _UNBOUNDED).any())

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return (values * self.scale + self.offset).clip(self.low, self.high).astype(values.dtype)


def create_column_transform(columns: Sequence[Column], letterbox: Letterbox, clip_points: bool) -> ColumnTransform:
    """Create the transform from the canvas of `letterbox` to its image, for `columns` on the last axis."""
    content_region = letterbox.left, letterbox.top, letterbox.content_size[1], letterbox.content_size[0]
    image_region = 0, 0, letterbox.image_size[1], letterbox.image_size[0]
    return create_region_transform(columns, content_region, image_region, clip_points)


def create_region_transform(
    columns: Sequence[Column], source: Region, target: Region, clip_points: bool = True
) -> ColumnTransform:
    """Create the transform that maps the region `source` to the region `target`, for `columns` on the last axis."""
    axis_ranges = {"x": (*source[::2], *target[::2]), "y": (*source[1::2], *target[1::2]), None: (0, 1, 0, 1)}
    parameters = []
    for column in columns:
        source_start, source_length, target_start, target_length = axis_ranges[column.axis]
        scale = target_length / source_length
        offset = 0.0 if column.kind == "length" else target_start - source_start * scale
        if clip_points and column.axis and column.kind == "point":
            parameters.append((scale, offset, float(target_start), float(target_start + target_length)))
        else:
            parameters.append((scale, offset, -_UNBOUNDED, _UNBOUNDED))
    return ColumnTransform(*np.array(parameters).T)
