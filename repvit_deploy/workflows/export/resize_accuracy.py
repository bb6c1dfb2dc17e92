"""The stage that measures what an export at another --imgsz loses against the checkpoint at its training size."""

import tempfile
from dataclasses import replace
from pathlib import Path

from repvit_deploy.core.errors import DeployError
from repvit_deploy.core.spec import Size
from repvit_deploy.evaluation.accuracy.model_comparison import compare_accuracy, find_incompatibility
from repvit_deploy.evaluation.latency.machine import resolve_thread_count
from repvit_deploy.inference.model_inspection import inspect_model_file
from repvit_deploy.inference.run_artifacts import find_first_export_size
from repvit_deploy.storage.checkpoint_source import CheckpointSource
from repvit_deploy.storage.manifest import ResizeAccuracy
from repvit_deploy.storage.run_directory import get_onnx_filename
from repvit_deploy.workflows.export.artifacts import ExportJob, OnnxArtifact
from repvit_deploy.workflows.export.onnx_export import export_temporary_onnx
from repvit_deploy.workflows.run_reference import load_context


def add_resize_accuracy(artifact: OnnxArtifact, job: ExportJob) -> OnnxArtifact:
    """Add the measurement to the ONNX file's report. The user requested the size, so a loss is not an error."""
    origin = artifact.origin
    assert origin is not None
    reference_size = origin.training_size
    if reference_size is None and origin.source.manifest:
        reference_size = find_first_export_size(origin.source.manifest)
    if job.dataset is None or reference_size is None or reference_size == origin.size:
        return artifact

    filename = get_onnx_filename(artifact.precision, artifact.is_pruned)
    run_file = next(file for file in artifact.files if file.name == filename)
    onnx_file = origin.onnx_file
    assert onnx_file.onnx is not None
    if onnx_file.onnx.resize_accuracy:
        return artifact
    try:
        accuracy = _measure_accuracy(filename, artifact.content, origin.source, reference_size, job)
    except DeployError as error:  # the file is verified, whether or not this measurement is possible
        accuracy = ResizeAccuracy(reference_size=reference_size, problem=str(error))
    report = onnx_file.onnx.model_copy(update={"resize_accuracy": accuracy})
    measured_file = replace(run_file, artifact=replace(onnx_file, onnx=report))
    return replace(artifact, files=tuple(measured_file if file is run_file else file for file in artifact.files))


def _measure_accuracy(
    filename: str, content: bytes, source: CheckpointSource, reference_size: Size, job: ExportJob
) -> ResizeAccuracy:
    assert job.dataset is not None
    job.progress(f"Exporting the checkpoint at {reference_size[0]}x{reference_size[1]}, as the accuracy reference")
    context = load_context(source, job.progress, imgsz=reference_size)
    with tempfile.TemporaryDirectory() as directory:
        reference_file = export_temporary_onnx(context, source.name, Path(directory))
        path = Path(directory, filename)
        path.write_bytes(content)
        model_file = inspect_model_file(path, "cpu", filename)
        if problem := find_incompatibility(reference_file, model_file):
            return ResizeAccuracy(reference_size=reference_size, problem=f"{problem}.")
        thread_count = resolve_thread_count(job.options.threads)
        model_files = [reference_file, model_file]
        comparison = compare_accuracy(model_files, job.dataset, thread_count, job.progress, job.options.max_drop)
    result = comparison.results[1]
    return ResizeAccuracy(
        reference_size=reference_size,
        metric=comparison.metric,
        image_count=comparison.image_count,
        metrics=result.metrics,
        classes=result.classes,
        violations=result.violations,
    )
