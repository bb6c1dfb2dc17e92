"""The model that the exports of a run are compared with: its checkpoint, at the training size."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from repvit_deploy.core.options.base import LoadOptions
from repvit_deploy.core.spec import DEFAULT_HEAD_OPTION, ProgressCallback, Size
from repvit_deploy.inference.run_artifacts import (
    find_first_export_size,
    get_artifact_settings,
    list_all_exports,
    list_exact_exports,
)
from repvit_deploy.storage.checkpoint_source import CheckpointSource, resolve_checkpoint_source
from repvit_deploy.storage.manifest import Manifest, Settings
from repvit_deploy.storage.run_directory import is_artifact_intact
from repvit_deploy.workflows.source import Source

if TYPE_CHECKING:
    from repvit_deploy.workflows.export.context import ExportContext


@dataclass(frozen=True)
class RunReference:
    """A stored file that is equivalent to the checkpoint, or else the loaded checkpoint."""

    checkpoint_source: CheckpointSource
    size_description: str
    filename: str | None = None
    context: "ExportContext | None" = None


def get_reference_size(manifest: Manifest, training_size: Size | None, requested_size: Size | None) -> tuple[Size, str]:
    """Return the size at which the checkpoint is the reference, and a description of it."""
    size = training_size or requested_size or find_first_export_size(manifest) or manifest.settings.imgsz
    size_text = f"{size[0]}x{size[1]}"
    if training_size:
        return size, f"its training size, {size_text}"
    if requested_size:
        return size, f"--imgsz {size_text}"
    return size, f"{size_text}, the run's first size (no training size is recorded; --imgsz sets it)"


def load_context(source: CheckpointSource, progress: ProgressCallback, **overrides: object) -> "ExportContext":
    """Load the checkpoint of `source`, with `overrides` in place of its options."""
    from repvit_deploy.workflows.export.context import load_export_context  # imports torch

    return load_export_context(replace(source, options=source.options.model_copy(update=overrides)), progress)


def select_run_reference(run: Source, options: LoadOptions, progress: ProgressCallback) -> RunReference:
    """Return the reference of `run`, whichever settings and classes it exported last.

    Its checkpoint must be available.
    """
    manifest = run.manifest
    assert manifest is not None
    source = resolve_checkpoint_source(run.name, options)
    source = replace(source, options=source.options.model_copy(update={"classes": options.classes}))
    context = None
    training_size = manifest.checkpoint.training_size
    if training_size is None:
        context = load_context(source, progress, imgsz=manifest.settings.imgsz)
        training_size = context.model.training_size
    size, size_description = get_reference_size(manifest, training_size, options.imgsz)

    exported_heads = {get_artifact_settings(manifest, name).head for name in list_all_exports(manifest)}
    head = options.head or (DEFAULT_HEAD_OPTION if DEFAULT_HEAD_OPTION in exported_heads else manifest.settings.head)
    filenames = [
        name for name in list_exact_exports(manifest, size, head) if _can_run_at_size(run, name, size, options.imgsz)
    ]
    if filenames and _is_current_without_loading(manifest, filenames[0], source, options):
        return RunReference(source, size_description, filenames[0])

    batch = get_artifact_settings(manifest, filenames[0]).batch if filenames else source.options.batch
    if context is None or (context.spec.imgsz, context.spec.batch, source.options.head) != (size, batch, head):
        context = load_context(source, progress, imgsz=size, batch=batch, head=head)
    for filename in filenames:
        if _is_built_from(manifest, filename, source, context):
            return RunReference(source, size_description, filename)
    return RunReference(source, size_description, context=context)


def _can_run_at_size(run: Source, filename: str, size: Size, requested_size: Size | None) -> bool:
    """Return False for a modified file, and for a dynamic file that will run at another `requested_size`."""
    assert run.manifest is not None
    report = run.manifest.artifacts[filename].onnx
    if report and "size" in report.dynamic and requested_size not in (None, size):
        return False
    return is_artifact_intact(run.path, run.manifest, filename)


def _is_current_without_loading(
    manifest: Manifest, filename: str, source: CheckpointSource, options: LoadOptions
) -> bool:
    """Return True if `filename` has the run's settings, and no user code or option can change the model."""
    has_new_settings = any(getattr(options, name, None) is not None for name in Settings.model_fields)
    has_user_code = bool(source.options.code) or source.options.trust
    return manifest.artifacts[filename].settings is None and not has_new_settings and not has_user_code


def _is_built_from(manifest: Manifest, filename: str, source: CheckpointSource, context: "ExportContext") -> bool:
    from repvit_deploy.workflows.export.run_fingerprint import is_run_current  # imports torch

    if get_artifact_settings(manifest, filename).graph_sha256 == context.fingerprint:
        return True
    # A migrated manifest has a surrogate for the hash.
    return manifest.artifacts[filename].settings is None and is_run_current(source, context)
