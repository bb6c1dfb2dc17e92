"""Read, locate and hash the files of a dataset, which may have been written on another machine."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.files import compute_file_sha256

SPLITS_BY_NAME = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
_MAX_TEXT_MIB = 256
_MAX_PATH_DEPTH = 32
_HASH_THREAD_COUNT = 4
_HASH_CHUNK_SIZE = 256


def find_split(name: str) -> str | None:
    """Return "train", "val" or "test" for a name such as `Validation` or `instances_val2017`, or else None."""
    splits = {SPLITS_BY_NAME[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLITS_BY_NAME}
    return splits.pop() if len(splits) == 1 else None


def read_text(path: Path, max_mib: int = _MAX_TEXT_MIB) -> str:
    if path.stat().st_size > max_mib * 2**20:
        raise UserError(f"{path} is over the limit of {max_mib:,} MiB.")
    return decode_text(path.read_bytes())


def decode_text(content: bytes) -> str:
    """Decode UTF-8 or UTF-16, with or without a byte order mark."""
    return content.decode(json.detect_encoding(content), errors="replace")


def read_lines(path: Path) -> list[str]:
    """Return the stripped, non-empty lines of `path`."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def parse_path(text: str) -> Path:
    """Parse a path that may have been written on Windows."""
    return Path(os.path.expanduser(text.strip().replace("\\", "/")))  # noqa: PTH111 - pathlib raises for an unknown user


def get_absolute_path(path: Path) -> Path:
    return Path(get_path_key(path))


def get_path_key(path: Path) -> str:
    """Return the absolute path as a string, which is a smaller and faster dictionary key than a `Path`."""
    return os.path.abspath(path)  # noqa: PTH100 - unlike `resolve`, it follows no symlink


def list_path_suffixes(path: Path) -> Iterator[Path]:
    """Yield b/c and c for a/b/c."""
    parts = path.parts[1:][-_MAX_PATH_DEPTH:]
    return (Path(*parts[index:]) for index in range(len(parts)))


def find_existing_path(candidates: Iterable[Path]) -> Path | None:
    return next(filter(os.path.exists, candidates), None)  # `Path.exists` raises for a name that is too long


def list_directory(directory: Path) -> list[Path]:
    """Return the sorted entries that are not hidden, or none if `directory` cannot be read."""
    try:
        names = sorted(os.listdir(directory))  # noqa: PTH208 - strings sort faster than paths
    except OSError:
        return []
    return [directory / name for name in names if not name.startswith((".", "__MACOSX"))]


def hash_files(paths: Sequence[Path | None]) -> list[str | None]:
    """Return the SHA-256 of each file, or None if it is absent or unreadable."""
    chunks = (paths[start : start + _HASH_CHUNK_SIZE] for start in range(0, len(paths), _HASH_CHUNK_SIZE))
    with ThreadPoolExecutor(_HASH_THREAD_COUNT) as pool:
        return [
            digest for digests in pool.map(lambda chunk: list(map(_hash_file, chunk)), chunks) for digest in digests
        ]


def _hash_file(path: Path | None) -> str | None:
    with suppress(OSError):
        if path and path.is_file():
            return compute_file_sha256(path)
    return None
