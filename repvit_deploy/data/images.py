"""Preprocess decoded images, and batch them as the network's input."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from repvit_deploy.core.files import compute_sha256
from repvit_deploy.core.image_ops import resize_bilinear, split_channels
from repvit_deploy.core.spec import LETTERBOX_PAD_VALUE, Letterbox, ModelSpec, Size
from repvit_deploy.data.center_crop import crop_center
from repvit_deploy.data.frames import swap_red_and_blue

_MAX_BLANK_RANGE = 2


@dataclass(frozen=True)
class PreprocessedImage:
    pixels: np.ndarray  # height x width x channels, uint8, in the network's channel order
    content_region: tuple[int, int, int, int]  # left, top, width and height of the original within `pixels`
    path: Path | None = None

    @property
    def digest(self) -> str:
        return compute_sha256(self.pixels.tobytes())

    @property
    def is_blank(self) -> bool:
        left, top, width, height = self.content_region
        content = self.pixels[top : top + height, left : left + width]
        return int(np.ptp(content, axis=(0, 1)).max()) <= _MAX_BLANK_RANGE


class InputEncoder:
    """Writes uint8 pixels in the input format of `spec`. With `is_bgr`, their red and blue are swapped."""

    def __init__(self, spec: ModelSpec, is_bgr: bool = False) -> None:
        self._is_uint8 = spec.channel_order is not None
        self._swaps_channels = is_bgr != (spec.channel_order == "bgr" and spec.channels == 3)
        self._mean = np.array(spec.preprocessing.mean, np.float32)[:, None, None]
        self._std = np.array(spec.preprocessing.std, np.float32)[:, None, None]
        self._is_standardized = bool((self._mean != 0).any() or (self._std != 1).any())

    def write_pixels(self, pixels: np.ndarray, target: np.ndarray, top: int = 0, left: int = 0) -> None:
        """Write height x width x channels `pixels` at `top` and `left` of `target`, which is one image of a batch."""
        rows, columns = slice(top, top + pixels.shape[0]), slice(left, left + pixels.shape[1])
        if self._is_uint8:
            target[rows, columns] = swap_red_and_blue(pixels) if self._swaps_channels else pixels
            return
        planes = split_channels(pixels)
        if self._swaps_channels:
            planes[0], planes[2] = planes[2], planes[0]
        region = target[:, rows, columns]
        for plane, target_plane in zip(planes, region, strict=True):
            target_plane[...] = plane
            target_plane /= 255  # while the plane is in the cache
        if self._is_standardized:
            region -= self._mean
            region /= self._std


def is_center_cropped(spec: ModelSpec) -> bool:
    return spec.preprocessing.crop is not None or spec.preprocessing.resize_method == "crop"


def compute_letterbox(image_size: Size, spec: ModelSpec, size: Size) -> Letterbox:
    """Return the position of an image in an input of `size`. A stretched or cropped image fills the input."""
    if spec.preprocessing.resize_method == "letterbox" and not is_center_cropped(spec):
        return Letterbox.fit_image(image_size, size)
    return Letterbox(image_size, size, size)


def preprocess_image(pixels: np.ndarray, spec: ModelSpec, size: Size, path: Path | None = None) -> PreprocessedImage:
    """Resize `pixels`, a height x width x channels uint8 image, to `size` with the resize method of `spec`."""
    if is_center_cropped(spec):
        return PreprocessedImage(crop_center(pixels, spec.preprocessing, size), (0, 0, size[1], size[0]), path)
    return letterbox_image(pixels, compute_letterbox((pixels.shape[0], pixels.shape[1]), spec, size), path)


def letterbox_image(pixels: np.ndarray, letterbox: Letterbox, path: Path | None = None) -> PreprocessedImage:
    top, left = letterbox.top, letterbox.left
    height, width = letterbox.content_size
    canvas = np.full((*letterbox.canvas_size, pixels.shape[2]), LETTERBOX_PAD_VALUE, np.uint8)
    canvas[top : top + height, left : left + width] = resize_bilinear(pixels, letterbox.content_size)
    return PreprocessedImage(canvas, (left, top, width, height), path)


def create_input_batch(images: list[PreprocessedImage], spec: ModelSpec) -> np.ndarray:
    """Stack `images` as the input of `spec`: NHWC uint8, or normalized NCHW float32."""
    height, width, _ = images[0].pixels.shape
    batch = np.empty(spec.get_input_shape(len(images), (height, width)), np.uint8 if spec.channel_order else np.float32)
    encoder = InputEncoder(spec)
    for image, target in zip(images, batch, strict=True):
        encoder.write_pixels(image.pixels, target)
    return batch


def iterate_batches(
    images: Iterable[PreprocessedImage], spec: ModelSpec
) -> Iterator[tuple[list[PreprocessedImage], np.ndarray]]:
    """Yield the images and the input array of each batch. The last array is padded by repeating its images."""
    iterator = iter(images)
    while batch_images := list(islice(iterator, spec.batch)):
        padded_images = list(islice(cycle(batch_images), spec.batch))
        yield batch_images, create_input_batch(padded_images, spec)


def generate_synthetic_image(seed: int, channels: int, size: Size) -> PreprocessedImage:
    """Draw shapes of many scales on a gradient, and add noise. White noise alone averages out in the first layers."""
    generator = np.random.default_rng(seed)
    y = np.linspace(0, 1, size[0])[:, None]
    x = np.linspace(0, 1, size[1])[None, :]
    base_color, y_gradient, x_gradient = generator.uniform(0, 255, (3, channels))
    canvas = (base_color + y[..., None] * y_gradient + x[..., None] * x_gradient).astype(np.float32) / 3
    for radius in np.geomspace(0.35, 0.015, 48):
        y_distances = np.abs(y - generator.random()) / (radius * generator.uniform(0.6, 1.4))
        x_distances = np.abs(x - generator.random()) / (radius * generator.uniform(0.6, 1.4))
        rows = _convert_to_slice(y_distances < 1)
        columns = _convert_to_slice(x_distances < 1)
        max_squared_distance = 1 if generator.random() < 0.6 else 2  # an ellipse, or its bounding rectangle
        mask = y_distances[rows] ** 2 + x_distances[:, columns] ** 2 < max_squared_distance
        color = generator.uniform(0, 255, channels).astype(np.float32)
        canvas[rows, columns] += 0.8 * mask[..., None] * (color - canvas[rows, columns])
    canvas += 8 * generator.standard_normal(canvas.shape, np.float32)
    return PreprocessedImage(canvas.clip(0, 255).astype(np.uint8), (0, 0, size[1], size[0]))


def _convert_to_slice(mask: np.ndarray) -> slice:
    """Return the slice of the contiguous True elements of the vector `mask`."""
    start = np.argmax(mask)
    return slice(start, start + mask.sum())
