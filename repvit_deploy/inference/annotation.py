"""Annotated images, which `predict --save` writes."""

import io

import numpy as np
from PIL import Image

from repvit_deploy.core.errors import escape_newlines
from repvit_deploy.core.image_ops import reverse_channels
from repvit_deploy.core.report_files import ANNOTATED_IMAGE_MARKER
from repvit_deploy.core.spec import format_count
from repvit_deploy.tasks.label_fonts import load_label_fonts

_JPEG_QUALITY = 92
_MAX_JPEG_DIMENSION = 65500


def encode_jpeg(pixels: np.ndarray) -> bytes:
    """Encode the BGR array `pixels`. The JPEG comment marks the file as one that may be overwritten."""
    image = Image.fromarray(reverse_channels(pixels))
    image.thumbnail((_MAX_JPEG_DIMENSION, _MAX_JPEG_DIMENSION))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=_JPEG_QUALITY, comment=ANNOTATED_IMAGE_MARKER)
    return buffer.getvalue()


def describe_transliteration(class_names: tuple[str, ...]) -> list[str]:
    """Return a note on those of `class_names` that no font can draw, or no note if there are none."""
    fonts = load_label_fonts(class_names)
    names = fonts.transliterated_names
    if not names:
        return []
    text = fonts.get_label(names[0]).text
    return [
        f"Transliterated {format_count(len(names), 'class name')} that no installed font can draw, "
        f"such as {escape_newlines(names[0])} as {text}. Install a font for that script, such as one of Noto's."
    ]
