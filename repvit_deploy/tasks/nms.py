"""NMS in numpy, with the results of Ultralytics' post-processing. `onnx_passes.nms` builds the same as a graph.

Axis-aligned boxes use greedy NMS, in which only a retained box suppresses others. Rotated boxes use Fast NMS, in which
a suppressed box does too. An overlap must exceed the threshold to suppress. The NMS functions take detections that
are sorted by descending score, and the lower index wins a tie.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from repvit_deploy.core.spec import Nms
from repvit_deploy.tasks.boxes import compute_iou, compute_pairwise_probiou

ROTATED_CLASS_OFFSET = 7680  # in pixels; the distance by which Ultralytics separates the boxes of consecutive classes
_GREEDY_BLOCK_SIZE = 64
_FAST_BLOCK_SIZE = 64  # suppressors per step of Fast NMS

OverlapFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


def rank_confident_anchors(scores: np.ndarray, conf: float) -> np.ndarray:
    """Return the anchors whose best score in `scores`, classes x anchors, exceeds `conf`, by descending score."""
    best_scores = scores.max(axis=0)
    anchors = (best_scores > conf).nonzero()[0]
    return anchors[(-best_scores[anchors]).argsort(kind="stable")]


def compute_rotated_overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the ProbIoU of each pair of detections, after shifting each box by an offset for its class.

    This differs from `compute_probiou` for boxes without area, whose ProbIoU can be 1 at any distance.
    """
    return compute_pairwise_probiou(_add_class_offsets(first), _add_class_offsets(second))


def _add_class_offsets(detections: np.ndarray) -> np.ndarray:
    boxes = detections[:, 6:].copy()
    boxes[:, :2] += detections[:, 5:6] * ROTATED_CLASS_OFFSET
    return boxes


@lru_cache
def get_fp32_threshold(iou: float) -> float:
    """Return the largest FP32 value that is at most `iou`.

    torchvision compares FP32 overlaps with a float64 threshold. An IoU of 3/5 thus exceeds 0.6, since it rounds up.
    """
    rounded = np.float32(iou)
    return float(np.nextafter(rounded, np.float32(0)) if float(rounded) > iou else rounded)


def apply_greedy_nms(detections: np.ndarray, nms: Nms, compute_overlaps: OverlapFunction = compute_iou) -> np.ndarray:
    """Return the indices of the best `nms.max_det` detections that no retained detection suppresses."""
    threshold = get_fp32_threshold(nms.iou)
    columns = np.ascontiguousarray(detections.T)  # numpy vectorizes the overlaps only over contiguous columns
    retained_indices: list[int] = []
    remaining_indices = np.arange(len(detections))
    while len(remaining_indices) and len(retained_indices) < nms.max_det:
        # One overlap matrix decides a whole block, since the cost of a single row is mostly numpy's overhead.
        block, columns = columns[:, :_GREEDY_BLOCK_SIZE], columns[:, _GREEDY_BLOCK_SIZE:]
        block_rows = _select_unsuppressed_rows(compute_overlaps(block.T, block.T) > threshold)  # NaN does not suppress
        retained_indices += remaining_indices[block_rows].tolist()
        remaining_indices = remaining_indices[_GREEDY_BLOCK_SIZE:]
        if len(remaining_indices):
            is_remaining = ~(compute_overlaps(block.T[block_rows], columns.T) > threshold).any(axis=0)
            remaining_indices, columns = remaining_indices[is_remaining], columns.compress(is_remaining, axis=1)
    return np.array(retained_indices[: nms.max_det], int)


def _select_unsuppressed_rows(suppresses: np.ndarray) -> list[int]:
    """Return the rows of the square matrix `suppresses` that no earlier selected row suppresses."""
    bit_masks = np.packbits(suppresses, axis=1, bitorder="little")
    rows, suppressed_bits = [], 0
    for row in range(len(suppresses)):
        if not suppressed_bits >> row & 1:
            rows.append(row)
            suppressed_bits |= int.from_bytes(bit_masks[row].tobytes(), "little")
    return rows


def apply_fast_nms(detections: np.ndarray, nms: Nms) -> np.ndarray:
    """Return the indices of the best `nms.max_det` rotated detections that no detection of a lower index overlaps."""
    is_retained = np.ones(len(detections), bool)
    for start in range(0, len(detections), _FAST_BLOCK_SIZE):
        if np.count_nonzero(is_retained[:start]) >= nms.max_det:
            break
        suppressors = detections[start : start + _FAST_BLOCK_SIZE]
        pending_indices = start + np.flatnonzero(is_retained[start:])
        has_higher_rank = np.arange(start, start + len(suppressors))[:, None] < pending_indices
        overlaps = compute_rotated_overlaps(suppressors, detections[pending_indices])
        is_retained[pending_indices] = ~(has_higher_rank & (overlaps > nms.iou)).any(axis=0)
    return np.flatnonzero(is_retained)[: nms.max_det]


def compute_resolution_rounds(detections: np.ndarray, nms: Nms, max_rounds: int) -> np.ndarray:
    """Return, for each axis-aligned detection, how many rounds the matrix form of greedy NMS needs to decide it.

    The result is `max_rounds` + 1 for a detection that needs more than `max_rounds`.
    """
    suppresses = np.triu(compute_iou(detections, detections) > get_fp32_threshold(nms.iou), 1)
    round_counts = np.zeros(len(detections), int)
    is_retained = np.ones(len(detections), bool)
    for round_count in range(1, max_rounds + 2):
        next_is_retained = ~suppresses[is_retained].any(axis=0)
        if np.array_equal(next_is_retained, is_retained):
            break
        round_counts[next_is_retained != is_retained] = round_count
        is_retained = next_is_retained
    return round_counts
