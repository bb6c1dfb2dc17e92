"""File type detection for checkpoints."""

import zipfile
from pathlib import Path

from repvit_deploy.core.errors import UserError

MAX_CHECKPOINT_BYTES = 8 * 2**30
MAX_PICKLE_BYTES = 256 * 2**20


def is_model_config(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def has_safetensors_header(content: bytes) -> bool:
    """Return True if `content`, a file's bytes or at least its first 10, starts a safetensors file."""
    return content[8:10] == b'{"'


def require_checkpoint(path: Path) -> None:
    """Raise a UserError that names the file type, unless `path` has the signature of a checkpoint."""
    if not path.is_file():
        raise UserError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")
    if path.stat().st_size > MAX_CHECKPOINT_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_CHECKPOINT_BYTES >> 30} GiB for a checkpoint.")
    with path.open("rb") as file:
        header = file.read(256)
    if not header:
        raise UserError(f"{path} is empty. Copy or download it again.")
    if header.startswith(b"PK"):
        _require_torch_archive(path)
    elif has_safetensors_header(header) or header.startswith(b"\x80"):  # the latter starts a pickle
        return
    elif is_model_config(path):
        raise UserError(
            f"{path} is a model YAML, which has no weights. Train it: only `inspect` and `compare` accept it."
        )
    elif b"git-lfs" in header:
        raise UserError(f"{path} is a Git LFS pointer, not the checkpoint. Run: git lfs pull")
    elif b"<html" in header.lower() or b"<!doctype" in header.lower():
        raise UserError(f"{path} is an HTML page, not the checkpoint. Download the raw file.")
    elif header.startswith(b"\x08"):
        raise UserError(f"{path} is an ONNX file. Pass its checkpoint, or run `export` with --trt or --triton.")
    else:
        raise UserError(f"{path} is not a PyTorch checkpoint or a safetensors file.")


def _require_torch_archive(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = {entry.filename.partition("/")[2]: entry.file_size for entry in archive.infolist()}
    except zipfile.BadZipFile as error:
        raise create_corrupt_file_error(path) from error
    if "constants.pkl" in sizes:
        raise UserError(f"{path} is a TorchScript file. Pass its source checkpoint.")
    if "archive_format" in sizes:
        raise UserError(f"{path} is an exported program (.pt2). Pass its run directory or its source checkpoint.")
    if "data.pkl" not in sizes:
        raise UserError(f"{path} is a zip archive, not a PyTorch checkpoint. Unpack it first.")
    if sum(sizes.values()) > MAX_CHECKPOINT_BYTES or sizes["data.pkl"] > MAX_PICKLE_BYTES:
        limits = f"{MAX_CHECKPOINT_BYTES >> 30} GiB in total and {MAX_PICKLE_BYTES >> 20} MiB of pickle"
        raise UserError(f"{path} unpacks to more than the limit of {limits}.")


def create_corrupt_file_error(path: Path) -> UserError:
    return UserError(f"{path} is truncated or damaged. Copy or download it again.")
