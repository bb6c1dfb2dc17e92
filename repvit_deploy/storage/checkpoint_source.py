"""Resolve SOURCE and the options to a checkpoint, its run directory and its settings, without importing torch."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from repvit_deploy.core.errors import UserError, create_missing_extra_error, summarize_error
from repvit_deploy.core.files import compute_file_sha256
from repvit_deploy.core.installation import has_torch, require_torch
from repvit_deploy.core.options.base import AnyPath, LoadOptions
from repvit_deploy.storage.checkpoint_file import is_model_config, require_checkpoint
from repvit_deploy.storage.manifest import Manifest, Settings
from repvit_deploy.storage.run_directory import (
    find_default_run_directory,
    get_relative_path,
    read_manifest,
    read_matching_manifest,
)
from repvit_deploy.storage.user_state import read_code_paths, read_last_run

HUB_PREFIX = "hf-hub:"
# Limits of the search for a moved checkpoint.
_MAX_SEARCHED_FILE_COUNT = 100_000
_MAX_HASHED_FILE_COUNT = 100
_SKIPPED_DIRECTORIES = ("images", "labels", "site-packages", "node_modules")


@dataclass(frozen=True)
class CheckpointSource:
    checkpoint_path: Path
    hub_name: str | None
    sha256: str
    run_directory: Path
    manifest: Manifest | None  # the existing manifest of `run_directory`
    is_local_run: bool  # whether this user created the run at `run_directory`
    options: LoadOptions  # with unset options taken from the run's settings
    inherited_settings: dict[str, Any]  # the settings that were taken

    @property
    def name(self) -> str:
        return self.hub_name or self.checkpoint_path.name

    @property
    def checkpoint_reference(self) -> str:
        """The value of `checkpoint.path` in the manifest."""
        return self.hub_name or get_relative_path(self.checkpoint_path, self.run_directory)


def resolve_checkpoint_source(
    source: AnyPath | None, provided_options: LoadOptions, allow_config: bool = False
) -> CheckpointSource:
    """Resolve a checkpoint, an hf-hub: name, a run directory, or None for the last run.

    With `allow_config`, `source` may also be a model YAML.
    """
    name = str(source if source is not None else read_last_run())
    require_torch(f"Loading the model of {name}")
    if allow_config and is_model_config(Path(name)):
        return CheckpointSource(Path(name), None, "", Path(), None, False, provided_options, {})

    options = provided_options
    source_run = None
    expected_sha256 = None
    if source is None or Path(name).is_dir():
        source_run = Path(name)
        source_manifest = read_manifest(source_run)
        expected_sha256 = source_manifest.checkpoint.sha256
        options = _inherit_run_options(source_run, source_manifest, options)
        options = _fill_unset_options(options, {"classes": source_manifest.settings.classes})
        name = _locate_run_checkpoint(source_run, source_manifest)

    hub_name = name if name.startswith(HUB_PREFIX) else None
    checkpoint_path = _download_checkpoint(hub_name) if hub_name else Path(name)
    require_checkpoint(checkpoint_path)
    sha256 = compute_file_sha256(checkpoint_path)
    if expected_sha256 not in (None, sha256):
        raise UserError(f"{checkpoint_path} has changed since it was fused into {source_run}. Fuse it again.")

    stem = hub_name.rpartition("/")[2] if hub_name else checkpoint_path.stem
    directory = options.out or source_run or find_default_run_directory(stem, sha256)
    options = _fill_unset_options(options, {"arch": hub_name})
    manifest = read_matching_manifest(directory, sha256)
    if manifest:
        options = _inherit_run_options(directory, manifest, options)
    return CheckpointSource(
        checkpoint_path=checkpoint_path,
        hub_name=hub_name,
        sha256=sha256,
        run_directory=directory,
        manifest=manifest,
        is_local_run=_is_local_run(directory, sha256),
        options=options,
        inherited_settings=_get_inherited_settings(provided_options, options, hub_name),
    )


def explain_unavailable_checkpoint(directory: Path, manifest: Manifest) -> str | None:
    """Return the reason why the run's checkpoint cannot be loaded, or None if it can. Its artifacts remain usable."""
    if manifest.fuse is None:
        return "it was made from an ONNX file"
    if not has_torch():
        return "torch is not installed"
    if manifest.checkpoint.path.startswith(HUB_PREFIX):
        return None if _is_local_run(directory, manifest.checkpoint.sha256) else "it was copied from another location"
    return None if _find_checkpoint(directory, manifest) else "its checkpoint was not found"


def apply_run_settings(options: LoadOptions, manifest: Manifest) -> LoadOptions:
    """Return `options` with each unset option taken from the settings of `manifest`.

    `classes` is an exception: a command that names the checkpoint gets all classes, whatever its run was made with.
    """
    names = LoadOptions.model_fields.keys() - {"classes"}
    return _fill_unset_options(options, manifest.settings.model_dump(include=names))


def is_hub_name(arch: str) -> bool:
    """Return True if timm downloads `arch` from Hugging Face. It accepts several spellings of the prefix."""
    return re.search("hf.hub:", arch, re.IGNORECASE) is not None


def _get_inherited_settings(provided: LoadOptions, resolved: LoadOptions, hub_name: str | None) -> dict[str, Any]:
    settings = {}
    for name in sorted(Settings.model_fields.keys() & LoadOptions.model_fields.keys()):
        value = getattr(resolved, name)
        if getattr(provided, name) is None and value not in (None, hub_name):
            settings[name] = value
    return settings


def _locate_run_checkpoint(directory: Path, manifest: Manifest) -> str:
    """Return the path or the hf-hub: name of the run's checkpoint."""
    reference = manifest.checkpoint.path
    if reference.startswith(HUB_PREFIX):
        _require_local_run(directory, manifest)
        return reference
    if path := _find_checkpoint(directory, manifest):
        return str(path)
    recorded_path = (directory.resolve() / reference).resolve()
    raise UserError(
        f"This needs the checkpoint of {directory}, and {recorded_path} does not exist.\n"
        f"Pass the checkpoint's current path, with -o {directory}."
    )


def _find_checkpoint(directory: Path, manifest: Manifest) -> Path | None:
    """Return the recorded path if it exists. Otherwise search its parent and the working directory by hash."""
    recorded_path = (directory.resolve() / manifest.checkpoint.path).resolve()
    if recorded_path.is_file():
        return recorded_path
    searched_paths = islice(chain(recorded_path.parent.glob("*"), _walk_files(Path.cwd())), _MAX_SEARCHED_FILE_COUNT)
    candidates = [path for path in searched_paths if path.suffix == recorded_path.suffix and path.is_file()]
    candidates.sort(key=lambda path: path.name != recorded_path.name)
    for path in candidates[:_MAX_HASHED_FILE_COUNT]:
        with suppress(OSError):
            if compute_file_sha256(path) == manifest.checkpoint.sha256:
                return path
    return None


def _walk_files(root: Path) -> Iterator[Path]:
    for directory, subdirectories, filenames in os.walk(root):
        subdirectories[:] = sorted(
            name for name in subdirectories if not name.startswith(".") and name not in _SKIPPED_DIRECTORIES
        )
        for filename in filenames:
            yield Path(directory, filename)


def _is_local_run(directory: Path, checkpoint_sha256: str) -> bool:
    return read_code_paths(directory, checkpoint_sha256) is not None


def _require_local_run(directory: Path, manifest: Manifest) -> None:
    if not _is_local_run(directory, manifest.checkpoint.sha256):
        raise UserError(
            f"{directory} was copied from another location, and its manifest would download a model. "
            "Pass the model's hf-hub: name explicitly."
        )


def _inherit_run_options(directory: Path, manifest: Manifest, options: LoadOptions) -> LoadOptions:
    """Return `options` with the run's settings and `--code` paths where they are unset."""
    if options.arch is None and is_hub_name(manifest.settings.arch or ""):
        _require_local_run(directory, manifest)
    code_paths = read_code_paths(directory, manifest.checkpoint.sha256)
    return _fill_unset_options(apply_run_settings(options, manifest), {"code": code_paths})


def _fill_unset_options(options: LoadOptions, values: dict[str, Any]) -> LoadOptions:
    return options.model_copy(update={name: value for name, value in values.items() if getattr(options, name) is None})


def _download_checkpoint(hub_name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise create_missing_extra_error("An hf-hub: name needs timm, which", "timm") from error
    try:
        repository, _, revision = hub_name.removeprefix(HUB_PREFIX).partition("@")
        return Path(hf_hub_download(repository, "model.safetensors", revision=revision or None))
    except Exception as error:
        raise UserError(f"{hub_name} could not be downloaded: {summarize_error(error)}") from error
