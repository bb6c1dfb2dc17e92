"""Verifies image decoding and preprocessing against the library that trained the model.

Every other check gives the checkpoint and the exported file the same tensor, so it cannot detect a wrong tensor.
Decoding is compared apart from the later steps: decoders differ by several gray levels at edges, and a tolerance that
allowed for that would also accept a wrong resize filter.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from repvit_deploy.core.errors import NOTHING_WRITTEN, CheckFailed, escape_newlines, summarize_error
from repvit_deploy.core.spec import ModelSpec, Size, format_count
from repvit_deploy.data.dataset import Dataset
from repvit_deploy.data.image_decoding import ImageDecodeError, open_image
from repvit_deploy.data.images import create_input_batch, preprocess_image
from repvit_deploy.storage.manifest import Check, Deviation

_IMAGE_COUNT = 4
_MAX_ASPECT_RATIO = 50  # a library resizes the whole image before it crops, which can take gigabytes
_BLOCK_SIZE = 8
_ROUNDING_LEVELS = 1  # OpenCV resizes in fixed point, so a difference of one gray level is not counted as an error
_DECODING_PART = "decoded pixels"
_INPUT_PART = "network input"
_TOLERANCE_LEVELS = {_DECODING_PART: 3.0, _INPUT_PART: 1.5}


@dataclass(frozen=True)
class LibraryPreprocessing:
    name: str
    size: Size
    # Returns height x width x channels uint8 in the network's channel order, or None if it cannot decode the file.
    decode_image: Callable[[Path], np.ndarray | None]
    transform_image: Callable[[np.ndarray], np.ndarray]  # from such an array to the channels x height x width input
    applies_jpeg_orientation: bool


class LibraryError(Exception):
    """The library's own preprocessing failed, so there is no reference."""


@contextmanager
def translate_library_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:  # another release of the library, or a fork, can raise anything
        raise LibraryError(summarize_error(error)) from error


def verify_preprocessing(library: LibraryPreprocessing, spec: ModelSpec, dataset: Dataset) -> Check | None:
    """Compare the preprocessing of `spec` with `library`. Return None if `dataset` has no usable image."""
    errors_by_path = {}
    for path in dataset.held_out + dataset.calibration:
        try:
            pixels = dataset.read_image(path, spec).pixels
        except ImageDecodeError:
            continue
        if max(pixels.shape[:2]) <= _MAX_ASPECT_RATIO * min(pixels.shape[:2]):
            errors_by_path[path] = _measure_errors(library, spec, path, pixels)
        if len(errors_by_path) == _IMAGE_COUNT:
            break
    if not errors_by_path:
        return None

    parts = {}
    for part, tolerance in _TOLERANCE_LEVELS.items():
        errors = {path: errors[part] for path, errors in errors_by_path.items() if part in errors}
        if not errors:
            continue
        worst_path = max(errors, key=errors.__getitem__)
        error = max(round(errors[worst_path] - _ROUNDING_LEVELS, 2), 0)
        parts[part] = Deviation(error=error / 255, tolerance=tolerance / 255)
        if not parts[part].passed:
            raise CheckFailed(
                f"The preprocessing differs from that of {library.name}, on {escape_newlines(worst_path)}.\n"
                f"  {part}: {errors[worst_path]:.1f} gray levels, allowed {tolerance + _ROUNDING_LEVELS:g}\n"
                f"{NOTHING_WRITTEN}"
            )
    inputs = format_count(len(errors_by_path), "image file")
    return Check(stage=f"preprocessing against {library.name}", inputs=inputs, parts=parts)


def _measure_errors(library: LibraryPreprocessing, spec: ModelSpec, path: Path, pixels: np.ndarray) -> dict[str, float]:
    """Return the difference in gray levels of each comparable part, for the file `path` that we decode to `pixels`."""
    # A video frame has no file.
    is_decoding_comparable = path.is_file() and _is_decoding_comparable(
        path, spec.channels, library.applies_jpeg_orientation
    )
    with translate_library_errors():
        expected_pixels = library.decode_image(path) if is_decoding_comparable else None
        expected_input = library.transform_image(pixels)

    image = preprocess_image(pixels, spec, library.size)
    actual_input = create_input_batch([image], replace(spec, channel_order=None))[0]
    errors = {_INPUT_PART: np.inf}
    if actual_input.shape == expected_input.shape:
        gray_levels_per_unit = 255 * np.array(spec.preprocessing.std)[:, None, None]
        differences = np.abs(actual_input - expected_input) * gray_levels_per_unit
        errors[_INPUT_PART] = float(np.nan_to_num(differences, nan=np.inf).max())
    if expected_pixels is not None and expected_pixels.dtype == np.uint8:
        errors[_DECODING_PART] = _measure_decoding_error(pixels, expected_pixels)
    return errors


def _is_decoding_comparable(path: Path, channel_count: int, applies_jpeg_orientation: bool) -> bool:
    """Return False for a file that decoders convert by different conventions, none of which is wrong."""
    try:
        with warnings.catch_warnings(), open_image(path) as image:
            warnings.simplefilter("error")  # Pillow warns of a malformed EXIF block, of which OpenCV may read more
            is_jpeg = image.format in ("JPEG", "MPO")
            is_rotated = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
            if is_rotated and not (is_jpeg and applies_jpeg_orientation):
                return False
            if channel_count == 1:  # libpng converts color to gray in linear light
                return image.mode == "L" or (image.mode == "RGB" and is_jpeg)
            if channel_count == 3:
                return image.mode in ("L", "RGB")
            return image.mode == "L" or (image.mode == "RGBA" and image.format == "PNG")
    except Exception:  # Pillow's parsers raise many exception types on malformed metadata
        return False


def _measure_decoding_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the worst channel's mean absolute difference of block averages, which chroma upsampling barely changes."""
    if actual.shape != expected.shape:
        return np.inf
    channel_errors = np.abs(_average_blocks(actual) - _average_blocks(expected)).mean(axis=(1, 2))
    return float(channel_errors.max())


def _average_blocks(pixels: np.ndarray) -> np.ndarray:
    planes: Iterable[np.ndarray] = pixels.transpose(2, 0, 1)
    return np.array([Image.fromarray(plane).reduce(_BLOCK_SIZE) for plane in planes], np.float32)
