"""`export`: a checkpoint to a verified ONNX file, and an ONNX file to an engine or a Triton repository."""

from dataclasses import replace
from typing import Any

from repvit_deploy.backends.base import Backend
from repvit_deploy.backends.registry import get_backend
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.locking import serialize_calls
from repvit_deploy.core.options.base import AnyPath
from repvit_deploy.core.options.export import ExportOptions
from repvit_deploy.core.spec import ProgressCallback, ignore_progress
from repvit_deploy.storage.build_cache import find_cached_run
from repvit_deploy.storage.checkpoint_source import resolve_checkpoint_source
from repvit_deploy.storage.transaction import Run
from repvit_deploy.workflows.export.cache_request import create_export_request, open_optional_dataset
from repvit_deploy.workflows.source import Source, resolve_source


@serialize_calls
def export_model(source: AnyPath | None = None, *, progress: ProgressCallback = ignore_progress, **options: Any) -> Run:
    """Export a checkpoint or a run (by default the last run). `options` are the fields of `ExportOptions`.

    An ONNX file, or a run whose checkpoint is unavailable, can still be compiled or added to a Triton repository.
    """
    export_options = ExportOptions.parse(options)
    backend = get_backend(export_options.resolved_target)
    resolved_source = resolve_source(source)
    repository = export_options.triton
    if repository and repository.is_file():
        raise UserError(f"{repository} is a file. --triton takes a directory.")

    is_deployment = backend.is_compilation_requested(export_options) or repository is not None
    if is_deployment and _is_onnx_only(resolved_source):
        run = _export_from_onnx(resolved_source, export_options, backend, progress)
    else:
        run = _export_from_checkpoint(resolved_source, export_options, backend, progress)
    if repository is None:
        return run

    from repvit_deploy.backends.triton import add_model_version

    version_directory, notes = add_model_version(repository, export_options.triton_name, run)
    return replace(run, triton_version=version_directory, notes=(*run.notes, *notes))


def _is_onnx_only(source: Source) -> bool:
    if source.kind == "run":
        return source.checkpoint_problem is not None
    return source.kind == "onnx"


def _export_from_checkpoint(
    source: Source, options: ExportOptions, backend: Backend, progress: ProgressCallback
) -> Run:
    options.require_data()
    checkpoint_source = resolve_checkpoint_source(source.name, options)
    dataset = open_optional_dataset(options.data, progress)
    cache_request = create_export_request(options, backend, dataset)
    if not options.tune:
        cached_run = find_cached_run(checkpoint_source, cache_request)
        if cached_run:
            return cached_run
    backend.check_installation(options)

    # Imported here, because a cached run must not wait for onnx and torch.
    from repvit_deploy.workflows.export.artifacts import ExportJob
    from repvit_deploy.workflows.export.stages import list_checkpoint_stages, run_stages

    job = ExportJob(options, backend, dataset, progress, cache_request)
    return run_stages(list_checkpoint_stages(), checkpoint_source, job)


def _export_from_onnx(source: Source, options: ExportOptions, backend: Backend, progress: ProgressCallback) -> Run:
    from repvit_deploy.workflows.export.artifacts import ExportJob
    from repvit_deploy.workflows.export.stages import list_onnx_stages, run_stages

    backend.check_installation(options)
    job = ExportJob(options, backend, open_optional_dataset(options.data, progress), progress)
    return run_stages(list_onnx_stages(), source, job)
