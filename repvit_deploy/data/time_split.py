"""Split the frames of a video by time, because neighboring frames are near duplicates."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_MAX_CYCLE_COUNT = 4
_MIN_CYCLE_WEIGHT = 200  # in frames with motion; the gaps would remove most of a shorter cycle
# Each cycle has four blocks: training, held out, training and reserve. The gaps are taken from the training blocks.
_BLOCK_ENDS = (0.29, 0.49, 0.78)
_HELD_OUT_BLOCK = 1
_RESERVE_BLOCK = 3
_STATIC_WEIGHT = 0.1
_GAP_SECONDS = 1.0
_MAX_GAP_FRACTION = 0.03  # of the duration, so that the gaps leave most of a short video


@dataclass(frozen=True)
class SampledFrame:
    path: Path
    timestamp: float  # in seconds, as if all videos were played in sequence
    has_motion: bool


def split_frames(frames: Sequence[SampledFrame], video_count: int) -> tuple[list[Path], list[Path]]:
    """Return the shuffled training frames and held-out frames, from `frames` in chronological order.

    Blocks are measured in frames with motion, so both splits have objects even if the scene is mostly empty. The last
    third of the training frames, which `select_images` may withhold, comes from separate blocks too.
    """
    timestamps = np.array([frame.timestamp for frame in frames])
    weights = np.array([1.0 if frame.has_motion else _STATIC_WEIGHT for frame in frames])
    positions = (weights.cumsum() - weights / 2) / weights.sum()
    cycle_count = min(max(weights.sum() // _MIN_CYCLE_WEIGHT, video_count), _MAX_CYCLE_COUNT)
    blocks = np.searchsorted(_BLOCK_ENDS, positions * cycle_count % 1)
    gap = min(_GAP_SECONDS, _MAX_GAP_FRACTION * np.ptp(timestamps))

    def find_distant_frames(is_other_split: np.ndarray) -> np.ndarray:
        return (np.abs(timestamps[:, None] - timestamps[is_other_split]) > gap).all(axis=1)

    def list_shuffled_paths(is_selected: np.ndarray) -> list[Path]:
        paths = [frames[index].path for index in np.flatnonzero(is_selected).tolist()]
        random.Random(0).shuffle(paths)
        return paths

    is_held_out = blocks == _HELD_OUT_BLOCK
    is_reserve = (blocks == _RESERVE_BLOCK) & find_distant_frames(is_held_out)
    training_paths = list_shuffled_paths(find_distant_frames(is_held_out | is_reserve))
    reserve_paths = list_shuffled_paths(is_reserve)[: len(training_paths) // 2]
    return training_paths[: 2 * len(reserve_paths) + 2] + reserve_paths, list_shuffled_paths(is_held_out)
