"""Add artifacts to a run directory. A displaced artifact is archived under a descriptive name, never deleted."""

import os
import re
import shutil
import threading
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock

from repvit_deploy.core.directories import DirectoryFiles, stage_directory
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.files import PARTIAL_SUFFIX, stage_file
from repvit_deploy.core.interrupts import defer_interrupts
from repvit_deploy.core.spec import DEFAULT_HEAD_OPTION, OPSET
from repvit_deploy.storage.manifest import Artifact, Manifest, OnnxReport, Settings
from repvit_deploy.storage.migration import is_same_model
from repvit_deploy.storage.run_directory import (
    FUSED_FILENAME,
    MANIFEST_FILENAME,
    is_artifact_intact,
    is_canonical_filename,
    read_matching_manifest,
)

ArtifactContent = bytes | DirectoryFiles


def require_replaceable_artifacts(directory: Path, manifest: Manifest | None, names: Iterable[str]) -> None:
    """Raise UserError if a file in `names` exists and is not an unmodified artifact of `manifest`."""
    for name in names:
        path = directory / name
        if not os.path.lexists(path):
            continue
        if manifest is None or name not in manifest.artifacts:
            problem = f"is a {'directory' if path.is_dir() else 'file'} that repvit-deploy did not write"
        elif not is_artifact_intact(directory, manifest, name):
            problem = "has changed since it was verified"
        else:
            continue
        raise UserError(f"{path} {problem}, so it is not replaced. Move or delete it, or choose another -o.")


def commit_artifacts(
    directory: Path, update: Manifest, contents: Mapping[str, ArtifactContent]
) -> tuple[Manifest, dict[str, str]]:
    """Write `contents` to `directory`, and merge `update` into its manifest.

    Return the merged manifest, and the archive name of each displaced file.
    """
    read_matching_manifest(directory, update.checkpoint.sha256)  # reject a wrong directory before creating the lock
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / ".lock"), ExitStack() as stack:
        _remove_partial_files(directory)
        previous = read_matching_manifest(directory, update.checkpoint.sha256)
        retained, archive_names = _merge_artifacts(directory, previous, update, contents) if previous else ({}, {})
        require_replaceable_artifacts(directory, previous, [*contents, *archive_names, *archive_names.values()])
        manifest = update.model_copy(update={"artifacts": retained | update.artifacts})
        # Stage every file before the first rename, so that a full disk leaves the run unchanged.
        staged_paths: dict[Path, Path] = {}
        for name, content in {**contents, MANIFEST_FILENAME: manifest.serialize_json()}.items():
            staged_paths |= _stage_content(stack, directory / name, content, is_displaced=name in archive_names)
        with defer_interrupts(threading.Event()):
            for name, archive_name in archive_names.items():
                (directory / name).replace(directory / archive_name)
            for path, staged_path in staged_paths.items():
                staged_path.replace(path)
    return manifest, archive_names


def _remove_partial_files(directory: Path) -> None:
    """Remove what a killed process staged."""
    for path in directory.glob(f".*{PARTIAL_SUFFIX}"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _stage_content(stack: ExitStack, path: Path, content: ArtifactContent, is_displaced: bool) -> dict[Path, Path]:
    """Stage `content` until `stack` closes. Return the staged path for each destination."""
    if isinstance(content, bytes):
        return {path: stack.enter_context(stage_file(path, content))}
    staged_directory = stack.enter_context(stage_directory(path, content))
    if is_displaced or not path.is_dir():
        return {path: staged_directory}
    # A rebuild replaces only the model's own files, so that any file that the user has added remains.
    return {path / name: staged_directory / name for name in content}


def _merge_artifacts(
    directory: Path, previous: Manifest, update: Manifest, written_names: Collection[str]
) -> tuple[dict[str, Artifact], dict[str, str]]:
    """Return the retained artifacts of `previous`, oldest first, and the archive names of the displaced ones."""
    run_settings = previous.settings
    if update.fuse and is_same_model(previous, update.settings, update.fuse.unused_removed):
        run_settings = update.settings
    retained = {}
    archive_names = {}
    for name, artifact in previous.artifacts.items():
        if name in update.artifacts and name not in written_names:
            continue  # up to date: `update` lists it again, as the newest
        settings = artifact.settings or run_settings
        has_current_settings = settings == update.settings
        primary_name = _get_primary_name(name, previous)
        is_displaced = primary_name in written_names
        if is_displaced and has_current_settings:
            is_displaced = not _is_rebuild(primary_name, previous, update)
        if name in written_names and not is_displaced:
            continue
        if is_displaced or (is_canonical_filename(name) and not has_current_settings):
            if not os.path.lexists(directory / name):
                continue
            archive_names[name] = _create_archive_name(name, previous, settings)
        own_settings = None if has_current_settings else settings
        retained[archive_names.get(name, name)] = artifact.model_copy(update={"settings": own_settings})
    return retained, archive_names


def _get_primary_name(name: str, manifest: Manifest) -> str:
    """Return the artifact that the sidecar file `name` belongs to, or `name` itself if it is not a sidecar."""
    stem = name.rpartition(".")[0]
    return stem if stem in manifest.artifacts else name


def _is_rebuild(name: str, previous: Manifest, update: Manifest) -> bool:
    """Return True if the new artifact `name` has the content or the inputs of the previous one, which it replaces."""
    old, new = previous.artifacts[name], update.artifacts[name]
    return name == FUSED_FILENAME or old.sha256 == new.sha256 or old.build_key == new.build_key


def _create_archive_name(name: str, manifest: Manifest, settings: Settings) -> str:
    """Return a name such as model.int8.openvino.320x320.3f70724b.onnx. A sidecar follows its primary artifact."""
    stem, _, suffix = name.rpartition(".")
    if _get_primary_name(name, manifest) != name:
        return f"{_create_archive_name(stem, manifest, settings)}.{suffix}"
    artifact = manifest.artifacts[name]
    parts = [stem]
    if artifact.onnx:
        # The target is an arbitrary string from the manifest, and must not add a path separator.
        parts.append(re.sub(r"[^a-z0-9_-]", "-", artifact.onnx.target.lower()) or "-")
    parts.append("{}x{}".format(*settings.imgsz))
    if settings.batch > 1:
        parts.append(f"batch{settings.batch}")
    if settings.head != DEFAULT_HEAD_OPTION:
        parts.append(settings.head)
    if artifact.onnx:
        parts += _describe_onnx_options(artifact.onnx)
    return ".".join([*parts, artifact.sha256[:8], suffix])


def _describe_onnx_options(report: OnnxReport) -> list[str]:
    parts = []
    if report.dynamic:
        parts.append("-".join(["dynamic", *report.dynamic]))
    if report.uint8_channel_order:
        parts.append(f"uint8-{report.uint8_channel_order}")
    metadata = report.metadata
    if metadata and metadata.resize.in_graph:
        parts.append("frame{}x{}".format(*metadata.input.size))
    if metadata and metadata.nms and metadata.nms.in_graph:
        parts.append("nms")
    if report.opset != OPSET:
        parts.append(f"opset{report.opset}")
    return parts
