"""The engine file format: a serialized engine, optionally after Ultralytics' header of a length and JSON."""

import json

_LENGTH_BYTES = 4


def add_header(engine: bytes, metadata: dict[str, str]) -> bytes:
    header = json.dumps(metadata).encode()
    return len(header).to_bytes(_LENGTH_BYTES, "little") + header + engine


def strip_header(content: bytes) -> bytes:
    return content[_find_engine_offset(content) :]


def parse_header(content: bytes) -> dict[str, str]:
    header = json.loads(content[_LENGTH_BYTES : _find_engine_offset(content)] or b"{}")
    return {key: str(value) for key, value in header.items()}


def _find_engine_offset(content: bytes) -> int:
    """Return the offset after the header, or 0 if `content` has no header."""
    offset = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    has_header = content.startswith(b"{", _LENGTH_BYTES) and content[offset - 1 : offset] == b"}"
    return offset if has_header else 0
