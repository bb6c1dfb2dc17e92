"""Check the sizes that a container declares against its file.

FFmpeg's demuxers report most truncations as a normal end of file, and skip a corrupt Matroska cluster silently.
"""

from pathlib import Path
from typing import BinaryIO

_EBML_SEGMENT_ID = 0x18538067
_EBML_CLUSTER_ID = 0x1F43B675
_MP4_MEDIA_BOXES = (b"moov", b"moof", b"mdat")  # cameras append proprietary trailers, which are not boxes
_TS_SYNC_BYTE = b"\x47"


def has_valid_structure(path: Path, format_name: str) -> bool:
    """Return False if `path` ends inside an element, or has a malformed one. `format_name` is FFmpeg's."""
    if format_name not in STRUCTURE_CHECKS:
        return True
    with path.open("rb") as file:
        return STRUCTURE_CHECKS[format_name](file, path.stat().st_size)


def _has_valid_mp4_boxes(file: BinaryIO, file_size: int) -> bool:
    offset = 0
    box_type = b""
    while offset + 8 <= file_size:
        file.seek(offset)
        header = file.read(16)
        box_size, box_type = int.from_bytes(header[:4], "big"), header[4:8]
        if box_size == 1:
            box_size = int.from_bytes(header[8:], "big")
        if box_size < 8:  # 0 extends to the end of the file
            return True
        offset += box_size
    return offset <= file_size or box_type not in _MP4_MEDIA_BOXES


def _has_valid_riff_chunks(file: BinaryIO, file_size: int) -> bool:
    offset = 0
    while (header := file.read(8)).startswith(b"RIFF"):  # a file over 1 GiB has several
        chunk_size = int.from_bytes(header[4:], "little")
        if chunk_size == 0xFFFFFFFF:  # written to a pipe
            return True
        offset += 8 + chunk_size
        file.seek(offset)
    return offset <= file_size


def _has_valid_ebml_elements(file: BinaryIO, file_size: int) -> bool:
    end_offset = file_size
    while file.tell() < end_offset:
        element_id, id_length = _read_ebml_integer(file)
        encoded_size, size_length = _read_ebml_integer(file)
        if not (1 <= id_length <= 4 and size_length):
            return False
        length_marker = 1 << 7 * size_length
        size = encoded_size - length_marker
        if size == length_marker - 1:  # an unknown size, which a live recording has: its children follow
            continue
        if file.tell() + size > end_offset:
            return False
        if element_id == _EBML_SEGMENT_ID:
            end_offset = file.tell() + size
        elif element_id != _EBML_CLUSTER_ID:
            file.seek(size, 1)
    return True


def _read_ebml_integer(file: BinaryIO) -> tuple[int, int]:
    """Return a variable-length integer with its length marker, and its length, which is 0 if it is malformed."""
    first_byte = file.read(1)
    if first_byte in (b"", b"\0"):
        return 0, 0
    length = 9 - first_byte[0].bit_length()
    content = first_byte + file.read(length - 1)
    return int.from_bytes(content, "big"), length if len(content) == length else 0


def _has_whole_ts_packets(file: BinaryIO, file_size: int) -> bool:
    header = file.read(1024)
    for packet_size, sync_offset in ((188, 0), (192, 4)):  # M2TS prefixes each packet with a timestamp
        if header[sync_offset::packet_size].startswith(3 * _TS_SYNC_BYTE):
            return file_size % packet_size == 0
    return True


STRUCTURE_CHECKS = {
    "mov": _has_valid_mp4_boxes,
    "avi": _has_valid_riff_chunks,
    "matroska": _has_valid_ebml_elements,
    "mpegts": _has_whole_ts_packets,
}
