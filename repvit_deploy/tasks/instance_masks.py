"""The masks of one prediction at the resolution of its image. Each is decoded on request, and only inside its box."""

import math
from dataclasses import dataclass

import numpy as np

from repvit_deploy.core.spec import Box, Size
from repvit_deploy.storage.predictions import Mask

_BAND_HEIGHT = 64  # in image rows


@dataclass(frozen=True)
class InstanceMasks:
    coefficients: np.ndarray  # masks x prototypes
    prototypes: np.ndarray
    prototype_box: Box  # the region of the image that `prototypes` cover
    boxes: np.ndarray
    image_size: Size

    def decode_masks(self) -> np.ndarray:
        masks = np.zeros((len(self.boxes), *self.image_size), bool)
        for index, mask in enumerate(masks):
            region, values = self.decode_region(index)
            mask[region] = values
        return masks

    def encode_mask(self, index: int) -> Mask:
        """Return mask `index` in COCO's run-length encoding, which scans the image column by column."""
        height, width = self.image_size
        (rows, columns), values = self.decode_region(index)
        x, y = np.nonzero(np.diff(values.T, prepend=False, append=False))
        positions, counts = np.unique((x + columns.start) * height + y + rows.start, return_counts=True)
        # A run that continues from the bottom of one column to the top of the next has no transition there.
        transitions = positions[(counts == 1) & (positions < height * width)]
        run_lengths = np.diff(transitions, prepend=0, append=height * width)
        return Mask(size=self.image_size, counts=_compress_run_lengths(run_lengths))

    def decode_region(self, index: int) -> tuple[tuple[slice, slice], np.ndarray]:
        """Return the rows and columns of box `index`, and the boolean mask inside it.

        The logits are upsampled before they are thresholded, which gives a smooth outline.
        """
        left, top, right, bottom = map(math.ceil, np.nan_to_num(self.boxes[index]).tolist())
        if right <= left or bottom <= top:
            return np.s_[0:0, 0:0], np.zeros((0, 0), bool)
        x1, y1, x2, y2 = self.prototype_box
        _, height, width = self.prototypes.shape
        rows, y_positions = _locate_pixels(top, bottom, y1, y2, height)
        columns, x_positions = _locate_pixels(left, right, x1, x2, width)
        logits = np.einsum("c,cyx->yx", self.coefficients[index], self.prototypes[:, rows, columns])
        logits = logits @ _compute_weights(x_positions, logits.shape[1]).T
        y_weights = _compute_weights(y_positions, len(logits))
        mask = np.empty((bottom - top, right - left), bool)
        for start in range(0, len(mask), _BAND_HEIGHT):  # a band reads few cells, and its logits stay in the cache
            band = slice(start, start + _BAND_HEIGHT)
            cells = _get_cell_range(y_positions[band])
            np.greater(y_weights[band, cells] @ logits[cells], 0, out=mask[band])
        return np.s_[top:bottom, left:right], mask


def _locate_pixels(start: int, stop: int, low: float, high: float, length: int) -> tuple[slice, np.ndarray]:
    """Return the prototype cells that image pixels `start` to `stop` read, and each pixel's position among them.

    Along this axis, the `length` cells cover the image from `low` to `high`.
    """
    positions = (np.arange(start + 0.5, stop, dtype=np.float32) - low) * (length / (high - low)) - 0.5
    positions = positions.clip(0, length - 1)
    cells = _get_cell_range(positions)
    return cells, positions - cells.start


def _get_cell_range(positions: np.ndarray) -> slice:
    return slice(math.floor(positions[0]), math.ceil(positions[-1]) + 1)


def _compute_weights(positions: np.ndarray, cell_count: int) -> np.ndarray:
    """Return the linear interpolation weights of pixels x cells."""
    weights = np.zeros((len(positions), cell_count + 1), np.float32)
    pixel_indices, cell_indices = np.arange(len(positions)), positions.astype(np.intp)
    fractions = positions - cell_indices
    weights[pixel_indices, cell_indices] = 1 - fractions
    weights[pixel_indices, cell_indices + 1] = fractions
    return weights[:, :cell_count]


def _compress_run_lengths(run_lengths: np.ndarray) -> str:
    """Apply COCO's text encoding: differences as signed groups of 5 bits, with a continuation bit, offset by 48."""
    values = run_lengths.astype(np.int64)
    values[3:] -= run_lengths[1:-2]
    shifted_values = values[:, None] >> np.arange(0, 35, 5)
    has_next_group = (shifted_values < -16) | (shifted_values >= 16)
    is_written = np.column_stack([np.ones(len(values), bool), has_next_group[:, :-1]])
    characters = (shifted_values & 31) + 32 * has_next_group + 48
    return characters[is_written].astype(np.uint8).tobytes().decode()
