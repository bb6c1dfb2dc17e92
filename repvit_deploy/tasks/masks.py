"""Masks at the resolution of the prototypes, at which Ultralytics' `val` scores them."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from repvit_deploy.core.image_ops import resize_bilinear
from repvit_deploy.core.spec import Box, Size
from repvit_deploy.data.annotations import Label

_OUTLINE_POINT_COUNT = 1000  # Ultralytics resamples each polygon to this many points


def compute_masks(
    coefficients: np.ndarray, boxes: np.ndarray, prototypes: np.ndarray, prototype_box: Box
) -> np.ndarray:
    """Return a boolean mask for each row of `coefficients`, cropped to the same row of `boxes`."""
    _, height, width = prototypes.shape
    x1, y1, x2, y2 = prototype_box
    y = y1 + np.arange(height)[:, None] * (y2 - y1) / height
    x = x1 + np.arange(width) * (x2 - x1) / width
    left, top, right, bottom = boxes.T[..., None, None]
    is_inside_box = ((x >= left) & (x < right)) & ((y >= top) & (y < bottom))
    logits = np.tensordot(coefficients.astype(np.float32), prototypes.astype(np.float32, copy=False), 1)
    return is_inside_box & (logits > 0)


def compute_mask_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the IoU of each mask of `first` with each mask of `second`."""
    intersections = np.tensordot(first.astype(np.float32), second.astype(np.float32), ((1, 2), (1, 2)))
    unions = first.sum(axis=(1, 2))[:, None] + second.sum(axis=(1, 2)) - intersections
    return intersections / unions.clip(min=1)


def resample_prototypes(prototypes: np.ndarray, source_box: Box, target_box: Box, size: Size) -> np.ndarray:
    """Interpolate `prototypes`, which cover `source_box`, on a grid of `size` that covers `target_box`."""
    if source_box == target_box and size == prototypes.shape[1:]:
        return prototypes
    y_weights = _create_interpolation_matrix(source_box[1::2], prototypes.shape[1], target_box[1::2], size[0])
    x_weights = _create_interpolation_matrix(source_box[::2], prototypes.shape[2], target_box[::2], size[1])
    return y_weights @ prototypes.astype(np.float32, copy=False) @ x_weights.T


def _create_interpolation_matrix(
    source_range: Sequence[float], source_length: int, target_range: Sequence[float], target_length: int
) -> np.ndarray:
    """Return the linear interpolation weights of target pixels x source pixels along one axis."""
    centers = np.interp(np.arange(target_length) + 0.5, (0, target_length), target_range)
    positions = (np.interp(centers, source_range, (0, source_length)) - 0.5).clip(0, source_length - 1)
    return (1 - np.abs(positions[:, None] - np.arange(source_length))).clip(min=0).astype(np.float32)


def render_label_masks(labels: Sequence[Label], canvas_size: Size, size: Size) -> np.ndarray:
    """Render `labels`, which are in the pixels of `canvas_size`, as boolean masks of `size`.

    Where masks overlap, a pixel belongs to the smallest, as in Ultralytics' training and validation.
    """
    masks = np.stack(
        [resize_bilinear(_render_mask(label, canvas_size)[..., None], size)[..., 0] > 0 for label in labels]
    )
    is_occupied = np.zeros(size, bool)
    for index in np.argsort(masks.sum(axis=(1, 2)), kind="stable"):
        masks[index] &= ~is_occupied
        is_occupied |= masks[index]
    return masks


def _render_mask(label: Label, size: Size) -> np.ndarray:
    """Return a uint8 mask. A polygon includes every pixel that its outline touches, as the training targets do."""
    if not label.polygons:
        return label.render_mask(size).astype(np.uint8)
    image = Image.new("L", size[::-1])
    draw = ImageDraw.Draw(image)
    for polygon in label.polygons:
        draw.polygon(_trace_outline(polygon).ravel().tolist(), fill=1, outline=1)
    return np.asarray(image)


def _trace_outline(polygon: np.ndarray) -> np.ndarray:
    """Return the sequence of pixels that the outline of `polygon` passes through."""
    points = np.concatenate([polygon, polygon[:1]])
    indices = np.arange(len(points))
    positions = np.union1d(np.linspace(0, len(polygon), max(_OUTLINE_POINT_COUNT - len(points), 0)), indices)
    pixels = np.column_stack([np.interp(positions, indices, values) for values in points.T]).astype(int)
    is_new_pixel = np.concatenate([[True], np.diff(pixels, axis=0).any(axis=1)])
    return np.concatenate([pixels[is_new_pixel], pixels[:1]])
