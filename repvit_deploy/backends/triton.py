"""`--triton`: add a verified file to a Triton model repository as the next version of a model."""

import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import onnx_ir as ir
from filelock import FileLock

from repvit_deploy.backends.registry import find_backend_for_file, get_backend
from repvit_deploy.backends.triton_config import LABELS_FILENAME, format_model_config, get_max_batch_size
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.files import write_atomically
from repvit_deploy.storage import run_directory
from repvit_deploy.storage.checkpoint_source import HUB_PREFIX
from repvit_deploy.storage.transaction import Run

_CONFIG_FILENAME = "config.pbtxt"
_METADATA_FILENAME = "description.json"


def add_model_version(repository: Path, model_name: str | None, run: Run) -> tuple[Path, list[str]]:
    """Add `run.path` to `repository`. Return the new version's directory, and notes for the user."""
    model_name = model_name or _get_default_model_name(run.manifest.checkpoint.path)
    artifacts = run.manifest.artifacts
    onnx_filename = next(filename for filename in run.files if artifacts[filename].onnx)
    report = artifacts[onnx_filename].onnx
    assert report is not None
    engine = artifacts[run.path.name].engine
    backend = find_backend_for_file(run.path) or get_backend(report.target)
    serving = backend.get_triton_config(engine.precision if engine else report.precision, engine)

    onnx_path = run.folder / onnx_filename
    model = ir.load(onnx_path, format="protobuf")
    labels = [" ".join(name.split()) for name in report.metadata.class_names] if report.metadata else []
    max_batch_size = get_max_batch_size(onnx_path, model.graph, report, engine, run.manifest.settings.imgsz)
    config = format_model_config(model_name, model, serving, max_batch_size, has_labels=bool(labels))
    shared_files = {_CONFIG_FILENAME: _join_lines([*config.required_lines, *config.recommended_lines])}
    if labels:
        shared_files[LABELS_FILENAME] = _join_lines(labels)
    content = run_directory.read_intact_artifact(run.folder, run.manifest, run.path.name)
    version_files = {serving.model_filename: serving.extract_model(content)}
    if report.metadata:
        version_files[_METADATA_FILENAME] = report.metadata.serialize_json()

    version_directory, notes = _write_next_version(
        repository / model_name, version_files, shared_files, _join_lines(config.required_lines)
    )
    return version_directory, [*serving.notes, *notes]


def _write_next_version(
    model_directory: Path, version_files: Mapping[str, bytes], shared_files: Mapping[str, bytes], minimal_config: bytes
) -> tuple[Path, list[str]]:
    """Write a version directory, with copies of `shared_files`, and update those files in `model_directory`.

    `minimal_config` lacks the recommended settings, as a config.pbtxt from release 0.2.0 does.
    """
    model_directory.mkdir(parents=True, exist_ok=True)
    notes = []
    with FileLock(model_directory / ".lock"):
        versions = _list_versions(model_directory)
        version_directory = model_directory / str(int(versions[-1].name) + 1 if versions else 1)
        outdated_filenames = []
        for filename, content in shared_files.items():
            path = model_directory / filename
            copies = [(version / filename).read_bytes() for version in versions if (version / filename).is_file()]
            current_content = path.read_bytes() if path.exists() else None
            if current_content == content:
                continue
            # A file that equals no version's copy has been edited. It is never overwritten.
            if current_content is None or current_content in copies:
                outdated_filenames.append(filename)
            elif copies[-1:] == [content]:
                continue
            elif filename == _CONFIG_FILENAME and copies[-1:] == [minimal_config]:
                notes.append(f"{path} has been edited and is kept. {version_directory / filename} has new settings.")
            else:
                raise UserError(
                    f"{path} has been edited or was not written by repvit-deploy, and this version needs different "
                    "content. Move it away, or pass another --triton-name."
                )
        _write_directory_atomically(version_directory, {**version_files, **shared_files})
        for filename in outdated_filenames:
            write_atomically(model_directory / filename, shared_files[filename])
    if versions and _CONFIG_FILENAME in outdated_filenames:
        notes.append(
            f"{model_directory / _CONFIG_FILENAME} changed. "
            "To serve an earlier version, restore the copy in that version's directory."
        )
    return version_directory, notes


def _list_versions(model_directory: Path) -> list[Path]:
    versions = [path for path in model_directory.iterdir() if path.name.isdecimal()]
    return sorted(versions, key=lambda path: int(path.name))


def _get_default_model_name(checkpoint_path: str) -> str:
    path = PurePosixPath(checkpoint_path)
    stem = path.name if checkpoint_path.startswith(HUB_PREFIX) else path.stem
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", stem).strip("_.-") or "model"


def _write_directory_atomically(directory: Path, files: Mapping[str, bytes]) -> None:
    """A server that polls the repository must never see a partial version."""
    staging_directory = Path(tempfile.mkdtemp(prefix=".partial-", dir=directory.parent))
    try:
        for filename, content in files.items():
            write_atomically(staging_directory / "version" / filename, content)
        (staging_directory / "version").rename(directory)
    finally:
        shutil.rmtree(staging_directory)


def _join_lines(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
