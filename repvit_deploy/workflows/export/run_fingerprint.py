"""The settings that identify the model of a run, and whether they still match the user's model."""

from dataclasses import replace

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import DEFAULT_HEAD_OPTION, ignore_progress
from repvit_deploy.frontend.graph.counts import compute_graph_counts
from repvit_deploy.storage.checkpoint_source import CheckpointSource
from repvit_deploy.storage.manifest import Settings
from repvit_deploy.storage.migration import is_same_model
from repvit_deploy.tasks.decoders import create_decoder
from repvit_deploy.workflows.export.context import ExportContext, load_export_context


def get_run_settings(source: CheckpointSource, context: ExportContext) -> Settings:
    spec = context.spec
    is_nms_free = spec.is_yolo and create_decoder(spec).has_top_k
    return Settings(
        **source.options.model_dump(include={"arch", "weights", "normalize", "activation", "task"}),
        imgsz=spec.imgsz,
        batch=spec.batch,
        head="nms-free" if is_nms_free else DEFAULT_HEAD_OPTION,
        fold_identity=context.fold_identity,
        classes=spec.original_class_ids,
        graph_sha256=context.fingerprint,
    )


def is_run_current(source: CheckpointSource, context: ExportContext) -> bool:
    """Return True if the run's files were made from the graph, weights and settings of `context`."""
    if source.manifest is None:
        return False
    return is_same_model(source.manifest, get_run_settings(source, context), compute_graph_counts(context.graph.fx))


def list_outdated_graphs(source: CheckpointSource, context: ExportContext) -> list[str]:
    """Return the graph hashes in the run that came from earlier code. Without the checkpoint, nothing else shows it."""
    manifest = source.manifest
    if manifest is None:
        return []
    outdated_graphs = set(manifest.checkpoint.outdated_graphs)
    if _has_changed_code(source, context):
        all_settings = [manifest.settings, *(artifact.settings for artifact in manifest.artifacts.values())]
        outdated_graphs.update(settings.graph_sha256 for settings in all_settings if settings)
    return sorted(outdated_graphs - {context.fingerprint})


def _has_changed_code(source: CheckpointSource, context: ExportContext) -> bool:
    """Return True if the user's code no longer produces the run's graph from the run's settings."""
    assert source.manifest is not None
    if not (source.options.code or source.options.trust) or is_run_current(source, context):
        return False
    stored_values = source.manifest.settings.model_dump(exclude={"graph_sha256"})
    if stored_values == get_run_settings(source, context).model_dump(exclude={"graph_sha256"}):
        return True
    stored_source = replace(source, options=source.options.model_copy(update=stored_values | {"data": None}))
    try:
        return not is_run_current(stored_source, load_export_context(stored_source, ignore_progress))
    except UserError:
        return True


def is_run_current_at_stored_shape(source: CheckpointSource, context: ExportContext) -> bool:
    """Like `is_run_current`, for a `context` that may have been loaded at another batch size or image size."""
    if source.manifest is None:
        return False
    settings = source.manifest.settings
    if (settings.imgsz, settings.batch) != (context.spec.imgsz, context.spec.batch):
        options = source.options.model_copy(update={"imgsz": settings.imgsz, "batch": settings.batch, "data": None})
        source = replace(source, options=options)
        context = load_export_context(source, context.progress)
    return is_run_current(source, context)
