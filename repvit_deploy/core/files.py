"""File hashes and atomic writes."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_SUFFIX = ".repvit-deploy-partial"


def get_module_file(module: object) -> str | None:
    """Return `module.__file__` without calling `getattr`, which triggers the imports of a lazy module."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None


def compute_file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@contextmanager
def annotate_write_errors(path: Path) -> Iterator[None]:
    """Make each OSError name `path`: the original names no file for a full disk, and otherwise a temporary file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror}") from error


def create_partial_path(path: Path) -> Path:
    """Return a unique hidden path next to `path`, for content that is not yet complete."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")


@contextmanager
def stage_file(path: Path, content: bytes) -> Iterator[Path]:
    """Write `content` to a temporary file in the directory of `path`, and yield that file for renaming."""
    with annotate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = create_partial_path(path)
    try:
        with annotate_write_errors(path), temporary_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield temporary_path
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with stage_file(path, content) as temporary_path:
        temporary_path.replace(path)
