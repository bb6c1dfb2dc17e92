"""Geometry of detections: rows that start with x1, y1, x2, y2, score and class."""

import numpy as np

MIN_SCORE = 0.001  # lower scores do not count in mAP
MIN_UNION_AREA = 1e-9  # avoids a division by 0 in IoU
PROBIOU_EPSILON = 1e-7  # Ultralytics' value, which determines the overlap of rotated boxes without area
_TYPICAL_BOX_ERROR = 0.1  # 1 - IoU between a good detection and its label


def estimate_map_loss(iou_error: np.ndarray, typical_error: float = _TYPICAL_BOX_ERROR) -> np.ndarray:
    """Return the fraction of mAP50-95 that is lost when a detection moves by 1 - IoU = `iou_error`.

    `iou_error` adds in quadrature to `typical_error`, the error against a label. Each 0.01 of IoU costs 2 points.
    """
    return (2 * (np.hypot(typical_error, iou_error) - typical_error)).clip(max=1)


def convert_to_corners(centered_boxes: np.ndarray, angle: np.ndarray | float = 0.0) -> np.ndarray:
    """Convert rows of center and size to x1, y1, x2, y2. With `angle`, return the axis-aligned bounding boxes."""
    cos, sin = np.abs(np.cos(angle)), np.abs(np.sin(angle))
    width, height = centered_boxes[:, 2:].T
    half_sizes = np.column_stack([width * cos + height * sin, width * sin + height * cos]) / 2
    return np.column_stack([centered_boxes[:, :2] - half_sizes, centered_boxes[:, :2] + half_sizes])


def convert_rotated_to_polygons(rotated_boxes: np.ndarray) -> np.ndarray:
    """Convert rows of center, size and angle to boxes x 4 corners x (x, y)."""
    x, y, width, height, angle = rotated_boxes.T[..., None]
    x_offsets = width * np.array([-0.5, 0.5, 0.5, -0.5], rotated_boxes.dtype)
    y_offsets = height * np.array([-0.5, -0.5, 0.5, 0.5], rotated_boxes.dtype)
    cos, sin = np.cos(angle), np.sin(angle)
    return np.stack([x + x_offsets * cos - y_offsets * sin, y + x_offsets * sin + y_offsets * cos], axis=2)


def compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the IoU of each row of `first` with each row of `second`, and 0 between different classes."""
    first_columns, second_columns = first.T[:, :, None], second.T[:, None]
    sizes = np.minimum(first_columns[2:4], second_columns[2:4])
    sizes -= np.maximum(first_columns[:2], second_columns[:2])
    np.maximum(sizes, 0, out=sizes)
    intersections = sizes[0] * sizes[1]
    unions = compute_areas(first)[:, None] + compute_areas(second) - intersections
    iou = intersections / np.maximum(unions, MIN_UNION_AREA)
    return np.where(first_columns[5] == second_columns[5], iou, 0)


def compute_areas(detections: np.ndarray) -> np.ndarray:
    return (detections[:, 2] - detections[:, 0]) * (detections[:, 3] - detections[:, 1])


def compute_probiou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Like `compute_iou`, for the rotated boxes in columns 6 to 10. Ultralytics' OBB thresholds refer to ProbIoU."""
    probiou = compute_pairwise_probiou(first[:, 6:].astype(np.float64), second[:, 6:].astype(np.float64))
    return np.where(first[:, None, 5] == second[:, 5], probiou, 0)


def compute_pairwise_probiou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the ProbIoU of each pair of rows of center, size and angle, in the precision of the arguments.

    Each box is modeled as the Gaussian with its mean and covariance. ProbIoU is 1 minus their Hellinger distance.
    """
    first_moments = _compute_gaussian_moments(first)[:, :, None]
    second_moments = _compute_gaussian_moments(second)[:, None]
    dx, dy = first_moments[:2] - second_moments[:2]
    xx, yy, xy = first_moments[2:5] + second_moments[2:5]
    determinant = xx * yy - xy**2
    with np.errstate(all="ignore"):  # rounding can make a singular `determinant` negative; the result is then 0
        divisor = determinant + PROBIOU_EPSILON
        mahalanobis_squared = (xx * dy**2 + yy * dx**2) / divisor - 2 * (xy * dx * dy / divisor)
        determinant_ratio = determinant / (4 * first_moments[5] * second_moments[5] + PROBIOU_EPSILON)
        distance = mahalanobis_squared / 4 + np.log(determinant_ratio + PROBIOU_EPSILON) / 2
        return np.nan_to_num(1 - np.sqrt(1 - np.exp(-distance.clip(min=0))))


def _compute_gaussian_moments(boxes: np.ndarray) -> np.ndarray:
    """Return the means x and y, the covariances xx, yy and xy, and the square root of the determinant."""
    x, y, width, height, angle = boxes.T
    cos, sin = np.cos(angle), np.sin(angle)
    width_variance, height_variance = width**2 / 12, height**2 / 12
    xx = width_variance * cos**2 + height_variance * sin**2
    yy = width_variance * sin**2 + height_variance * cos**2
    xy = (width_variance - height_variance) * cos * sin
    return np.stack([x, y, xx, yy, xy, np.sqrt((xx * yy - xy**2).clip(min=0))])
