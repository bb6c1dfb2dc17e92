"""The EXIF orientation of an image, read so that no other malformed tag affects it."""

import struct
from contextlib import suppress

from PIL import Image
from PIL.ExifTags import Base

_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_INTEGER_FORMATS = {3: "H", 8: "H", 4: "I", 9: "I"}  # by TIFF field type; other types are read as one byte
_ASCII_TYPE = 2
_ENTRY_BYTES = 12


def apply_exif_orientation(image: Image.Image, use_other_metadata: bool) -> Image.Image:
    """Return the loaded `image` upright. `use_other_metadata` also consults XMP and PNG text, which OpenCV ignores.

    `ImageOps.exif_transpose` serializes the other tags again, which fails on a mistyped one.
    """
    orientation = None
    with suppress(Exception):  # unreadable metadata means no rotation
        orientation = _find_orientation(image.info.get("exif", b""))
        if orientation is None and use_other_metadata:
            orientation = image.getexif().get(Base.Orientation)
    return image.transpose(_TRANSPOSITIONS[orientation]) if orientation in _TRANSPOSITIONS else image


def _find_orientation(exif: bytes) -> int | None:
    """Scan the first directory of `exif`. Pillow's parser stops at the first tag whose offset is invalid."""
    exif = exif.removeprefix(b"Exif\0\0")
    byte_order = _BYTE_ORDERS.get(exif[:2])
    if byte_order is None:
        return None
    (directory_offset,) = struct.unpack_from(f"{byte_order}I", exif, 4)
    (entry_count,) = struct.unpack_from(f"{byte_order}H", exif, directory_offset)
    for index in range(entry_count):
        entry_offset = directory_offset + 2 + index * _ENTRY_BYTES
        tag, field_type, _, value = struct.unpack_from(f"{byte_order}HHI4s", exif, entry_offset)
        if tag != Base.Orientation:
            continue
        if field_type == _ASCII_TYPE:
            return int(value[:1])
        return struct.unpack_from(byte_order + _INTEGER_FORMATS.get(field_type, "B"), value)[0]
    return None
