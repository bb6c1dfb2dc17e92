"""The run directory: the verified artifacts of one checkpoint, and the manifest that describes them."""

import os
import re
from pathlib import Path
from typing import get_args

from repvit_deploy.core.directories import has_sha256, is_directory_intact
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.metadata import get_sidecar_path
from repvit_deploy.core.spec import Precision
from repvit_deploy.storage.manifest import Manifest

RUNS_DIRECTORY = Path("deploy")
MANIFEST_FILENAME = "manifest.json"
FUSED_FILENAME = "fused.pt2"
PRUNED_WEIGHTS_FILENAME = "pruned.safetensors"
PRUNING_PLOT_FILENAME = "pruned.svg"
# An ONNX file or a compiled model of any backend, or its sidecar. An archived name has a size and a hash as well.
_CANONICAL_MODEL_FILENAME = re.compile(
    rf"model(\.pruned)?(\.({'|'.join(get_args(Precision))}))?\.[a-z0-9_-]+(\.npz|\.json)?"
)


def get_onnx_filename(precision: Precision, pruned: bool = False) -> str:
    stem = _get_model_stem(pruned)
    return f"{stem}.onnx" if precision == "fp32" else f"{stem}.{precision}.onnx"


def get_engine_filename(precision: Precision, pruned: bool = False, suffix: str = ".engine") -> str:
    return f"{_get_model_stem(pruned)}.{precision}{suffix}"


def get_metadata_filename(engine_filename: str) -> str:
    return get_sidecar_path(Path(engine_filename)).name


def get_reference_outputs_filename(onnx_filename: str) -> str:
    return f"{onnx_filename}.npz"


def _get_model_stem(pruned: bool) -> str:
    return "model.pruned" if pruned else "model"


def is_canonical_filename(name: str) -> bool:
    """Return True if `name` always refers to the newest artifact of its kind, unlike an archive name."""
    if name in (FUSED_FILENAME, PRUNED_WEIGHTS_FILENAME, PRUNING_PLOT_FILENAME):
        return True
    return _CANONICAL_MODEL_FILENAME.fullmatch(name) is not None


def find_default_run_directory(stem: str, checkpoint_sha256: str) -> Path:
    """Return deploy/<stem>-<hash>, or the existing run of the same checkpoint if that has been renamed."""
    short_hash = checkpoint_sha256[:8]
    default_directory = RUNS_DIRECTORY / f"{stem}-{short_hash}"
    if (default_directory / MANIFEST_FILENAME).is_file():
        return default_directory
    for manifest_path in sorted(RUNS_DIRECTORY.glob(f"*-{short_hash}/{MANIFEST_FILENAME}")):
        directory = manifest_path.parent
        checkpoint = read_manifest(directory).checkpoint
        if checkpoint.sha256 == checkpoint_sha256 and not (directory.resolve() / checkpoint.path).exists():
            return directory
    return default_directory


def get_relative_path(path: Path, start: Path) -> str:
    try:
        return Path(os.path.relpath(path.resolve(), start.resolve())).as_posix()
    except ValueError:  # `path` and `start` are on different Windows drives
        return str(path.resolve())


def read_manifest(directory: Path) -> Manifest:
    if not (directory / MANIFEST_FILENAME).is_file():
        raise UserError(f"{directory} is not a run directory: it has no {MANIFEST_FILENAME}.")
    return Manifest.read(directory / MANIFEST_FILENAME)


def read_matching_manifest(directory: Path, checkpoint_sha256: str) -> Manifest | None:
    """Return the manifest of `directory`, if any. Raise UserError if this checkpoint cannot be written there."""
    if directory.exists() and not directory.is_dir():
        raise UserError(f"{directory} is a file. -o takes a directory.")
    if not (directory / MANIFEST_FILENAME).exists():
        return None
    manifest = read_manifest(directory)
    if manifest.checkpoint.sha256 != checkpoint_sha256:
        raise UserError(f"{directory} is the run of another checkpoint. Choose another -o, or delete that directory.")
    return manifest


def has_build_key(directory: Path, manifest: Manifest, name: str, build_key: str) -> bool:
    """Return True if the artifact `name` is intact and was built with `build_key`."""
    return is_artifact_intact(directory, manifest, name) and manifest.artifacts[name].build_key == build_key


def read_intact_artifact(directory: Path, manifest: Manifest, name: str) -> bytes:
    require_intact_artifact(directory, manifest, name)
    return (directory / name).read_bytes()


def require_intact_artifact(directory: Path, manifest: Manifest, name: str) -> None:
    if not is_artifact_intact(directory, manifest, name):
        raise UserError(f"{directory / name} is missing, or has changed since it was verified. Export it again.")


def is_artifact_intact(directory: Path, manifest: Manifest, name: str) -> bool:
    """Return True if the file or directory `name` exists and has the hash that `manifest` records."""
    artifact = manifest.artifacts.get(name)
    if artifact is None:
        return False
    path = directory / name
    return is_directory_intact(path, artifact.sha256) if path.is_dir() else has_sha256(path, artifact.sha256)
