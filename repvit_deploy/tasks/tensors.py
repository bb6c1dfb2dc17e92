"""Error measures and subsampling for output tensors."""

import math

import numpy as np

# Runtimes compute a sigmoid to an absolute error of about 1e-7, so very small scores have no relative precision.
MIN_SCORE_SCALE = 0.01
_SUBSAMPLING_STEP = 3  # an even step would sample only one phase of a grid


def is_label_tensor(values: np.ndarray) -> bool:
    """Return True for an integer or boolean tensor, whose values are treated as class labels."""
    return values.dtype.kind in "biu"


def is_in_unit_range(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def compute_scale(values: np.ndarray, min_scale: float = 0.0) -> float:
    """Return the divisor for errors in `values`: their largest magnitude, at least `min_scale`, and never 0."""
    scale = max(_compute_max_abs(values), min_scale)
    return 1.0 if scale == 0 else scale


def _compute_max_abs(values: np.ndarray) -> float:
    """Return the largest magnitude, or NaN, without copying a large batch."""
    return float(np.maximum(float(values.max(initial=0)), -float(values.min(initial=0))))


def compute_relative_error(expected: np.ndarray, actual: np.ndarray, min_scale: float = 0.0) -> float:
    """Return the largest difference divided by the largest value, or for labels the fraction that differs."""
    if is_label_tensor(expected):
        return np.count_nonzero(expected != actual) / max(expected.size, 1)
    difference = np.asarray(np.subtract(expected, actual, dtype=np.float64))
    error = _compute_max_abs(difference) / compute_scale(expected, min_scale)
    return math.inf if math.isnan(error) else error


def subsample_tensor(tensor: np.ndarray, max_size: int, retained_axis_count: int = 0) -> np.ndarray:
    """Return a copy of `tensor` with at most `max_size` values, and its first `retained_axis_count` axes complete.

    Long axes are usually positions and short axes are quantities, so the longest axis is reduced first.
    """
    while tensor.size > max_size and max(tensor.shape[retained_axis_count:], default=1) > 1:
        axis = retained_axis_count + int(np.argmax(tensor.shape[retained_axis_count:]))
        tensor = tensor.take(range(0, tensor.shape[axis], _SUBSAMPLING_STEP), axis)
    return tensor.copy()
