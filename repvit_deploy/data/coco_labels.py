"""Convert one annotation of a COCO JSON file to a `Label`."""

import math
from typing import Any

import numpy as np

from repvit_deploy.core.spec import Size
from repvit_deploy.data.annotations import Label, compute_bounding_box

_MAX_MASK_PIXELS = 2**28


def parse_annotation(annotation: dict[str, Any], image_size: Size, class_id: int, is_crowd: bool) -> Label:
    """`annotation` is in the pixels of `image_size`. Invalid values raise one of Python's built-in errors."""
    scale = np.array(image_size[::-1], float)
    segmentation = annotation.get("segmentation") or []
    rle = _parse_rle(segmentation) if isinstance(segmentation, dict) else None
    polygons = [] if rle else _parse_polygons(segmentation)
    corners = polygons[0] if len(polygons) == 1 and len(polygons[0]) == 4 else None

    if annotation.get("bbox"):
        if len(annotation["bbox"]) != 4:
            raise ValueError("`bbox` must be [x, y, width, height]")
        origin, size = np.array(annotation["bbox"], float).reshape(2, 2)
        points = np.stack([origin, origin + size])
        if rotation := float((annotation.get("attributes") or {}).get("rotation") or 0):
            points = corners = _rotate_box(origin + size / 2, size, rotation)
    elif polygons:
        points = np.concatenate(polygons)
    elif rle:
        from faster_coco_eval import mask as coco_mask  # slow to import

        origin, size = coco_mask.toBbox(rle).reshape(2, 2) * scale / rle["size"][::-1]
        points = np.stack([origin, origin + size])
    else:
        raise ValueError("it has neither `bbox` nor `segmentation`")

    keypoints = None
    if annotation.get("keypoints"):
        keypoints = np.array(annotation["keypoints"], float).reshape(-1, 3) / [*scale, 1]
    return Label(
        class_id,
        compute_bounding_box(points / scale),
        tuple(polygon / scale for polygon in polygons),
        rle,
        keypoints,
        None if corners is None else corners / scale,
        is_crowd,
    )


def has_crowd_flag(annotation: dict[str, Any]) -> bool:
    attributes = annotation.get("attributes")
    if isinstance(attributes, dict) and "occluded" in attributes and isinstance(annotation.get("segmentation"), dict):
        return attributes.get("is_crowd") in (1, "1", "true")  # CVAT sets `iscrowd` on every mask that is an RLE
    return annotation.get("iscrowd") in (1, "1")


def _parse_polygons(segmentation: list[Any]) -> list[np.ndarray]:
    if segmentation and not isinstance(segmentation[0], list):
        segmentation = [segmentation]
    polygons = [np.array(coordinates, float).reshape(-1, 2) for coordinates in segmentation]
    return [polygon for polygon in polygons if len(polygon) >= 3]


def _parse_rle(segmentation: dict[str, Any]) -> dict[str, Any]:
    """Validate an RLE, and return its compressed form."""
    from faster_coco_eval import mask as coco_mask  # slow to import

    height, width = map(int, segmentation["size"])
    if min(height, width) < 1 or height * width > _MAX_MASK_PIXELS:
        raise ValueError(f"the RLE's size, {height}x{width}, is not between 1 and {_MAX_MASK_PIXELS:,} pixels")
    counts = segmentation["counts"]
    if isinstance(counts, str):
        rle = {"size": [height, width], "counts": counts.encode("ascii")}
        coco_mask.decode(rle)  # raises if the run lengths do not match the size
        return rle
    counts = [int(count) for count in counts]
    if sum(counts) != height * width or min(counts) < 0:
        raise ValueError(f"the RLE's `counts` do not sum to {height}x{width} pixels")
    return coco_mask.frPyObjects({"size": [height, width], "counts": counts}, height, width)


def _rotate_box(center: np.ndarray, size: np.ndarray, degrees: float) -> np.ndarray:
    """Return the corners of a box that is rotated clockwise around its center, as CVAT stores it."""
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * size / 2
    return center + offsets @ np.array([[cosine, sine], [-sine, cosine]])
