"""A classifier's resize and center crop. Sizes and offsets are rounded as in its library, so that the pixels match."""

import numpy as np
from PIL import Image

from repvit_deploy.core.image_ops import resize_bilinear
from repvit_deploy.core.spec import Box, CenterCrop, Interpolation, Preprocessing, Size

# An image with an extreme aspect ratio would need gigabytes, so above this limit only the cropped region is resampled.
_MAX_RESIZED_PIXEL_COUNT = 2**24


def crop_center(pixels: np.ndarray, preprocessing: Preprocessing, size: Size, is_bgr: bool = False) -> np.ndarray:
    """Resize and crop the height x width x channels uint8 array `pixels` to `size`."""
    crop = preprocessing.crop
    if crop is None:
        return _resample_center(pixels, size, preprocessing.crop_fraction, "bilinear")
    if crop.mode == "square":
        height, width = pixels.shape[:2]
        length = min(height, width)
        top = (height - length) // 2
        left = (width - length) // 2
        pixels = pixels[top : top + length, left : left + length]
    resized_size = _compute_resized_size(pixels, crop, size)
    if crop.mode == "center" and resized_size[0] * resized_size[1] > _MAX_RESIZED_PIXEL_COUNT:
        return _resample_center(pixels, size, preprocessing.crop_fraction, crop.interpolation)
    if crop.antialias:
        resized = _resize_with_pillow(pixels, resized_size, crop.interpolation)
    else:
        resized = resize_bilinear(pixels, resized_size)
    pad_color = [round(255 * value) for value in preprocessing.mean] if crop.mode == "border" else [0]
    if is_bgr:
        pad_color[:3] = pad_color[:3][::-1]
    return _crop_or_pad(resized, size, pad_color)


def _compute_resized_size(pixels: np.ndarray, crop: CenterCrop, size: Size) -> Size:
    height, width = pixels.shape[:2]
    target_height, target_width = crop.get_resize_size(size)
    if crop.mode in ("squash", "square"):
        return target_height, target_width
    if crop.mode == "center" and target_height == target_width:
        # torchvision truncates the longer dimension. timm rounds it in the other cases.
        shorter_length = min(height, width)
        return target_height * height // shorter_length, target_width * width // shorter_length
    ratios = height / target_height, width / target_width
    ratio = max(ratios) if crop.mode == "border" else min(ratios)
    return max(round(height / ratio), 1), max(round(width / ratio), 1)


def _crop_or_pad(pixels: np.ndarray, size: Size, pad_color: list[int]) -> np.ndarray:
    source_rows, target_rows = _compute_overlap(pixels.shape[0], size[0])
    source_columns, target_columns = _compute_overlap(pixels.shape[1], size[1])
    canvas = np.full((*size, pixels.shape[2]), np.clip(pad_color, 0, 255), np.uint8)
    canvas[target_rows, target_columns] = pixels[source_rows, source_columns]
    return canvas


def _compute_overlap(length: int, crop_length: int) -> tuple[slice, slice]:
    """Return the slices of an image and of its center crop that correspond along one axis."""
    if length < crop_length:
        start = (crop_length - length) // 2
        return slice(None), slice(start, start + length)
    start = round((length - crop_length) / 2)  # half to even, as in torchvision
    return slice(start, start + crop_length), slice(None)


def _resample_center(pixels: np.ndarray, size: Size, crop_fraction: float, interpolation: Interpolation) -> np.ndarray:
    """Resample the central region of `pixels` in one step, without rounding its box to whole pixels."""
    height, width = pixels.shape[:2]
    scale = max(size[0] / height, size[1] / width) / crop_fraction
    left = max(width - size[1] / scale, 0) / 2
    top = max(height - size[0] / scale, 0) / 2
    return _resize_with_pillow(pixels, size, interpolation, (left, top, width - left, height - top))


def _resize_with_pillow(
    pixels: np.ndarray, size: Size, interpolation: Interpolation, box: Box | None = None
) -> np.ndarray:
    # Pillow would treat a second or a fourth channel as alpha, and multiply the others by it.
    planes = [pixels] if pixels.shape[2] == 3 else list(pixels.transpose(2, 0, 1))
    resampling = Image.Resampling[interpolation.upper()]
    return np.dstack([np.asarray(Image.fromarray(plane).resize(size[::-1], resampling, box)) for plane in planes])
