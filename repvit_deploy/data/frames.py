"""The images that an application passes to `Predictor`, in OpenCV's channel order: gray, BGR or BGRA."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.image_ops import resize_bilinear, reverse_channels, split_channels
from repvit_deploy.core.spec import ModelSpec, Size
from repvit_deploy.data.image_decoding import decode_pil_image, read_image

_CONVERTIBLE_CHANNEL_COUNTS = {(1, 3), (4, 3), (3, 1), (4, 1)}  # of the frame and of the model
_GRAY_WEIGHTS = np.array([0.114, 0.587, 0.299], np.float32)  # of blue, green and red


class Frame:
    """A height x width x channels uint8 image. A subclass can defer decoding until the pixels are requested."""

    index: int | None = None  # in its stream
    timestamp: float | None = None  # in seconds
    dropped_count: int = 0  # of the frames that its stream has dropped so far

    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels = pixels

    @property
    def size(self) -> Size:
        return self._pixels.shape[0], self._pixels.shape[1]

    def get_pixels(self) -> np.ndarray:
        return self._pixels

    def resize_pixels(self, size: Size) -> np.ndarray:
        return self._pixels if size == self.size else resize_bilinear(self._pixels, size)


def load_frame(image: Any, spec: ModelSpec) -> Frame:
    """Convert an array, a PIL image or the path of an image file. Raise `UserError` if `spec` cannot take it."""
    if isinstance(image, Frame):
        return image
    if isinstance(image, np.ndarray):
        _validate_array(image, spec.channels)
        return Frame(np.atleast_3d(image))
    if isinstance(image, Image.Image):
        return convert_decoded_image(decode_pil_image(image, spec).pixels, spec)
    if isinstance(image, str | os.PathLike):
        if not Path(image).is_file():
            raise UserError(f"{image} is not an image file: it is a directory, or does not exist.")
        return convert_decoded_image(read_image(Path(image), spec).pixels, spec)
    if image is None:
        raise UserError("The image is None, which OpenCV returns when it cannot read a file or a camera.")
    raise UserError(f"Expected a uint8 numpy array, a PIL image or a path, got {type(image).__name__}.")


def convert_decoded_image(pixels: np.ndarray, spec: ModelSpec) -> Frame:
    """Convert `pixels` from the network's channel order, in which `read_image` returns them."""
    return Frame(swap_red_and_blue(pixels) if has_rgb_order(spec) else pixels)


def swap_red_and_blue(pixels: np.ndarray) -> np.ndarray:
    return reverse_channels(pixels) if pixels.shape[2] == 3 else pixels.take([2, 1, 0, 3], axis=2)


def has_rgb_order(spec: ModelSpec) -> bool:
    """Return True if the network takes red first. Ultralytics converts from BGR only for 3 channels."""
    return spec.channels == 3 or (spec.channels == 4 and spec.image_loader != "opencv")


def convert_channel_count(pixels: np.ndarray, channel_count: int) -> np.ndarray:
    """Convert between gray, BGR and BGRA. Alpha is dropped, as `cv2.imread` drops it."""
    if pixels.shape[2] == channel_count:
        return pixels
    _validate_array(pixels, channel_count)
    if channel_count == 1:
        return (pixels[..., :3] @ _GRAY_WEIGHTS + 0.5).astype(np.uint8)[..., None]
    return np.dstack([pixels] * 3 if pixels.shape[2] == 1 else split_channels(pixels)[:3])


def _validate_array(image: np.ndarray, channel_count: int) -> None:
    if image.dtype != np.uint8:
        raise UserError(f"Expected an image of dtype uint8, with values from 0 to 255, got {image.dtype}.")
    if image.size == 0:
        raise UserError(f"The image is empty: expected at least one pixel, got shape {image.shape}.")
    actual_count = image.shape[2] if image.ndim == 3 else 1
    if image.ndim in (2, 3) and (
        actual_count == channel_count or (actual_count, channel_count) in _CONVERTIBLE_CHANNEL_COUNTS
    ):
        return
    expected_channels = "3 (BGR), 4 (BGRA) or 1 (gray)" if channel_count in (1, 3) else str(channel_count)
    advice = " Pass several images to predict_batch." if image.ndim == 4 else ""
    raise UserError(f"Expected an image of height x width x {expected_channels}, got shape {image.shape}.{advice}")
