"""Decode an image file as the model's training loader did. The result depends only on the file and the model."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, TiffImagePlugin
from PIL.Image import open as open_image  # Ultralytics later patches in a function that tries to install a decoder
from PIL.TiffImagePlugin import BITSPERSAMPLE, EXTRASAMPLES

from repvit_deploy.core.errors import UserError, escape_newlines, summarize_error
from repvit_deploy.core.spec import ModelSpec, format_count
from repvit_deploy.data.orientation import apply_exif_orientation

MAX_IMAGE_PIXELS = 178_956_970  # Pillow's default limit
_PIXEL_LIMIT_REASON = f"it is over the limit of {MAX_IMAGE_PIXELS:,} pixels. Downscale it, or cut it into tiles"
_INTEGER_WHITE_LEVELS = (2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_MAX_WHITE_LEVEL = _INTEGER_WHITE_LEVELS[-1]
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_UNASSOCIATED_ALPHA = (2,)  # a value of the TIFF tag ExtraSamples


class ImageDecodeError(UserError):
    """A file cannot be converted to the model's input."""


@dataclass(frozen=True)
class DecodedImage:
    pixels: np.ndarray  # height x width x channels, uint8, in the network's channel order
    white_level: int | None = None  # the value that was mapped to 255, if it was inferred from the file's values


class _TiffFile(TiffImagePlugin.TiffImageFile):
    """Retains the fourth band of a color TIFF as stored. Pillow drops it, or divides the colors by it."""

    def _setup(self) -> None:
        self.extra_samples = self.tag_v2.get(EXTRASAMPLES, ())
        if len(self.extra_samples) == 1:
            self.tag_v2[EXTRASAMPLES] = _UNASSOCIATED_ALPHA
        super()._setup()


def read_image(path: Path, spec: ModelSpec) -> DecodedImage:
    """Decode `path` to `spec.channels` channels, or raise an `ImageDecodeError` that names the file and the cause."""
    try:
        with _open_image_file(path) as image:
            return _decode_image(image, spec)
    except Exception as error:  # Pillow's parsers raise many exception types on malformed files
        reason = _describe_decode_error(error)
        raise ImageDecodeError(escape_newlines(f"{path} cannot be decoded as an image: {reason}.")) from error


def decode_pil_image(image: Image.Image, spec: ModelSpec) -> DecodedImage:
    """Like `read_image`, for an image that the application has opened."""
    try:
        if not image.width or not image.height:
            raise ImageDecodeError(f"it is empty, with size {image.size}")
        return _decode_image(image, spec)
    except Exception as error:  # Pillow reads the file lazily
        raise ImageDecodeError(f"The PIL image cannot be decoded: {_describe_decode_error(error)}.") from error


def describe_white_levels(white_levels: set[int]) -> list[str]:
    """Return a note that lists the inferred `white_levels`, or no note if there are none."""
    if not white_levels:
        return []
    levels = ", ".join(map(str, sorted(white_levels)))
    return [
        f"The white level of each 16-bit or float image was inferred from its own maximum: {levels}. "
        "If training scaled them differently, convert them to 8 bits in the same way."
    ]


def _describe_decode_error(error: Exception) -> str:
    if isinstance(error, ImageDecodeError):
        return str(error)
    if isinstance(error, Image.DecompressionBombError):
        return _PIXEL_LIMIT_REASON
    if isinstance(error, Image.UnidentifiedImageError):
        return "its format is unsupported, or its header is corrupt"
    return summarize_error(error).rstrip(".")


@contextmanager
def _open_image_file(path: Path) -> Iterator[Image.Image]:
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # about metadata, and about sizes within our limit
        signature = file.read(4)
        if not signature:
            raise ImageDecodeError("the file is empty")
        file.seek(0)
        yield _TiffFile(file) if signature in TiffImagePlugin.PREFIXES else open_image(file)


def _decode_image(image: Image.Image, spec: ModelSpec) -> DecodedImage:
    page_count = _count_channel_pages(image, spec)
    if page_count * image.width * image.height > MAX_IMAGE_PIXELS:
        raise ImageDecodeError(_PIXEL_LIMIT_REASON)
    if page_count > 1:
        _require_channel_count(page_count, spec)
        return _convert_to_8_bit(_stack_pages(image, page_count), image, spec)

    is_opencv = spec.image_loader == "opencv"
    # Ultralytics reads with IMREAD_UNCHANGED unless the model has 1 or 3 channels. That adds no channel.
    is_unchanged = is_opencv and spec.channels not in (1, 3)
    if is_unchanged or spec.channels not in _MODES:
        _require_channel_count(_count_stored_channels(image), spec)
    image.load()
    white_level = None
    if isinstance(image, _TiffFile):  # Pillow has applied its orientation
        if is_opencv and _has_8_bit_unassociated_alpha(image):
            image = Image.merge("RGBA", image.convert("RGBa").split())  # OpenCV premultiplies
    elif not is_unchanged:
        image = apply_exif_orientation(image, use_other_metadata=not is_opencv)
    if _has_high_bit_depth(image):
        gray_image = _convert_to_8_bit(np.asarray(image), image, spec)
        image, white_level = Image.fromarray(gray_image.pixels), gray_image.white_level
    pixels = np.atleast_3d(np.asarray(image.convert(_MODES[spec.channels])))
    if is_unchanged:
        pixels = pixels.take([2, 1, 0, 3], axis=2)  # Ultralytics converts from BGR only for 3 channels
    return DecodedImage(pixels, white_level)


def _count_channel_pages(image: Image.Image, spec: ModelSpec) -> int:
    """Return the page count of a TIFF whose pages are channels, or 1 if only the first page or frame is read."""
    if not isinstance(image, _TiffFile) or spec.channels in (1, 3) or len(image.getbands()) > 1:
        return 1
    return image.n_frames


def _count_stored_channels(image: Image.Image) -> int:
    """Count as OpenCV does, which expands a palette to 3 channels, and gray with alpha to 4."""
    if image.mode == "CMYK":
        return 3
    if image.mode in ("L", "1") or _has_high_bit_depth(image):
        return 1
    return 4 if image.has_transparency_data else 3


def _require_channel_count(channel_count: int, spec: ModelSpec) -> None:
    if channel_count != spec.channels:
        raise ImageDecodeError(
            f"it has {format_count(channel_count, 'channel')}, and the model takes {spec.channels}. "
            "Use a TIFF with one gray page for each channel"
        )


def _stack_pages(image: Image.Image, page_count: int) -> np.ndarray:
    pages = []
    size, mode = image.size, image.mode
    for index in range(page_count):
        image.seek(index)
        if (image.size, image.mode) != (size, mode):
            raise ImageDecodeError(f"page {index + 1} differs from page 1 in size or pixel format")
        pages.append(np.array(image if _has_high_bit_depth(image) else image.convert("L")))
    return np.stack(pages, axis=2)


def _has_8_bit_unassociated_alpha(image: _TiffFile) -> bool:
    return image.mode == "RGBA" and image.extra_samples == _UNASSOCIATED_ALPHA and image.tag_v2[BITSPERSAMPLE][0] == 8


def _has_high_bit_depth(image: Image.Image) -> bool:
    """Return True for gray images only: of a 16-bit color image, Pillow decodes the high byte, as OpenCV does."""
    return image.mode.startswith(("I", "F"))


def _convert_to_8_bit(values: np.ndarray, image: Image.Image, spec: ModelSpec) -> DecodedImage:
    """Scale `values`, the samples of `image`, to uint8."""
    if values.dtype == np.uint8:
        return DecodedImage(values)
    if not (values.min() >= 0 and values.max() <= _MAX_WHITE_LEVEL):
        raise ImageDecodeError(
            f"it has NaN, negative values or values above {_MAX_WHITE_LEVEL}. Convert it to 8 bits, as in training"
        )
    white_levels: tuple[int, ...] = _INTEGER_WHITE_LEVELS
    if values.dtype.kind == "f":
        white_levels = (1, *white_levels)
    elif isinstance(image, _TiffFile) and image.tag_v2[BITSPERSAMPLE][0] == 12:
        return DecodedImage((values >> 4).astype(np.uint8))
    elif spec.image_loader == "opencv" or not (values % 257).any():  # 257 x value is an 8-bit image saved with 16 bits
        return DecodedImage((values >> 8).astype(np.uint8))
    max_value = values.max()
    white_level = min(level for level in white_levels if max_value <= level)
    return DecodedImage(np.round(values * np.float32(255 / white_level)).astype(np.uint8), white_level)
