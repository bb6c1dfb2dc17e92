"""A model that is a directory of files. Its checksum list names them, and the hash of that list identifies the model.

Any other entry, such as `.DS_Store` or a user's notes, is not part of the model.
"""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from repvit_deploy.core.files import (
    annotate_write_errors,
    compute_file_sha256,
    compute_sha256,
    create_partial_path,
    write_atomically,
)

CHECKSUMS_FILENAME = "SHA256SUMS"  # in the format of `sha256sum`
DirectoryFiles = Mapping[str, bytes]  # the content of each file, by name
_CHECKSUM_LINE = re.compile(r"^([0-9a-f]{64})  (\w[\w.-]*)$", re.MULTILINE)  # a name has no path separator


def serialize_checksums(files: DirectoryFiles) -> bytes:
    return "".join(f"{compute_sha256(files[name])}  {name}\n" for name in sorted(files)).encode()


def add_checksums(files: DirectoryFiles) -> DirectoryFiles:
    return {**files, CHECKSUMS_FILENAME: serialize_checksums(files)}


def read_checksums(directory: Path) -> dict[str, str]:
    """Return the expected hash of each file of `directory`, by name. It is empty if there is no checksum list."""
    path = directory / CHECKSUMS_FILENAME
    if not path.is_file():
        return {}
    return {name: sha256 for sha256, name in _CHECKSUM_LINE.findall(path.read_text("ascii", errors="replace"))}


def has_sha256(path: Path, sha256: str) -> bool:
    return path.is_file() and compute_file_sha256(path) == sha256


def is_directory_intact(directory: Path, checksums_sha256: str) -> bool:
    """Return True if the checksum list of `directory` has the hash `checksums_sha256`, and each file matches it."""
    if not has_sha256(directory / CHECKSUMS_FILENAME, checksums_sha256):
        return False
    return all(has_sha256(directory / name, sha256) for name, sha256 in read_checksums(directory).items())


def get_size_bytes(path: Path) -> int:
    """Return the size of the file `path`, or the total size of the visible files in the model directory `path`."""
    if not path.is_dir():
        return path.stat().st_size
    return sum(file.stat().st_size for file in path.glob("[!.]*") if file.is_file())


def write_files(directory: Path, files: DirectoryFiles) -> None:
    for name, content in files.items():
        write_atomically(directory / name, content)


@contextmanager
def stage_directory(path: Path, files: DirectoryFiles) -> Iterator[Path]:
    """Write `files` to a temporary directory next to `path`, and yield that directory for renaming."""
    temporary_path = create_partial_path(path)
    with annotate_write_errors(path):
        temporary_path.mkdir(parents=True)
    try:
        write_files(temporary_path, files)
        yield temporary_path
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)
