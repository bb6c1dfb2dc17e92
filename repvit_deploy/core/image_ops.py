"""Array operations on images, which OpenCV accelerates if it is installed.

OpenCV is not a requirement: its distributions overwrite each other's `cv2`, and it would double the device install.
"""

from functools import cache
from types import ModuleType

import numpy as np

from repvit_deploy.core.spec import Size


@cache
def load_opencv() -> ModuleType | None:
    """Return `cv2`, or None if it is not installed or does not load, as the GUI build does not without libGL."""
    try:
        import cv2
    except ImportError:
        return None
    return cv2


def reverse_channels(pixels: np.ndarray) -> np.ndarray:
    """Return a contiguous copy of the height x width x 3 array `pixels`, converted between BGR and RGB."""
    if cv2 := load_opencv():
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
    return np.stack([pixels[..., 2], pixels[..., 1], pixels[..., 0]], axis=-1)


def split_channels(pixels: np.ndarray) -> list[np.ndarray]:
    """Return each channel of the height x width x channels array `pixels`. numpy reads a contiguous one faster."""
    if _has_opencv_channel_count(pixels) and (cv2 := load_opencv()):
        return list(cv2.split(pixels))
    return list(pixels.transpose(2, 0, 1))


def resize_bilinear(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Resize the uint8 or float32 array `pixels`, height x width with optional channels, without antialiasing."""
    if _has_opencv_channel_count(pixels) and (cv2 := load_opencv()):
        resized = cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_LINEAR)
    else:
        resized = _resize_with_pillow(pixels, size)
    return resized.reshape(*size, *pixels.shape[2:])


def _has_opencv_channel_count(pixels: np.ndarray) -> bool:
    """Return False for a multispectral image, which can have more channels than OpenCV's kernels accept."""
    return pixels.ndim == 2 or pixels.shape[2] <= 4


def _resize_with_pillow(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Use a transform, because `Image.resize` antialiases. Pillow has no modes for other arrays of several channels."""
    from PIL import Image

    if pixels.ndim == 3 and (pixels.shape[2], pixels.dtype) != (3, np.uint8):
        return np.stack([_resize_with_pillow(plane, size) for plane in split_channels(pixels)], axis=-1)
    image = Image.fromarray(pixels)
    return np.array(image.transform(size[::-1], Image.Transform.EXTENT, (0, 0, *image.size), Image.Resampling.BILINEAR))
