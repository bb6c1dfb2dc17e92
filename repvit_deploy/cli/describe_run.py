"""The output of `fuse` and `export`."""

from collections.abc import Sequence
from pathlib import Path

from repvit_deploy.backends.base import Backend
from repvit_deploy.backends.registry import find_backend_for_file
from repvit_deploy.cli.describe_file import describe_metadata
from repvit_deploy.cli.describe_folds import describe_fusion
from repvit_deploy.cli.describe_pruning import describe_pruned_model, describe_pruning_search
from repvit_deploy.cli.formatting import format_accuracy_change, format_names, format_shape, format_speedup
from repvit_deploy.cli.terminal import Document, Table
from repvit_deploy.core.options.base import format_flag_name
from repvit_deploy.core.spec import format_count
from repvit_deploy.storage.manifest import (
    Artifact,
    Check,
    Engine,
    Manifest,
    NmsRequirements,
    OnnxReport,
    Ratio,
    ReferenceOutputsReport,
    ResizeAccuracy,
)
from repvit_deploy.storage.run_directory import PRUNING_PLOT_FILENAME
from repvit_deploy.storage.transaction import Run

_ASSUMPTION_LABELS = {
    "warning": "Warning",
    "head": "Head",
    "model": "Not recognized",
    "code": "From --code",
    "normalization": "Normalization",
}


def describe_fused_run(run: Run, verbose: bool) -> Document:
    assert run.manifest.fuse is not None
    return [
        *describe_source(run),
        *describe_fusion(run.manifest.fuse, verbose),
        *_describe_artifacts(run, verbose),
        *run.notes,
    ]


def describe_exported_run(run: Run, verbose: bool) -> Document:
    document = describe_source(run)
    fuse_report = run.manifest.fuse
    if fuse_report and verbose:
        document += describe_fusion(fuse_report, verbose)
    elif fuse_report:
        batch_norms = f"{fuse_report.fused.batch_norm_count} of {fuse_report.unused_removed.batch_norm_count} BN left"
        document.append(f"Fused: {len(fuse_report.folds)} folds, {batch_norms}.")
    onnx_filename = next(filename for filename in run.files if run.manifest.artifacts[filename].onnx)
    document += _describe_checks(f"{onnx_filename} on this machine", run.local_checks, verbose)
    document += _describe_artifacts(run, verbose)
    onnx_report = run.manifest.artifacts[onnx_filename].onnx
    if onnx_report and onnx_report.metadata:
        document += describe_metadata(onnx_report.metadata)
    document += run.notes
    if run.triton_version:
        document.append(f"Added {run.triton_version} to the Triton repository")
    return [*document, f"Ship {run.path}"]


def describe_source(run: Run) -> Document:
    """Return the run directory, the weights, and the settings that were inherited or inferred."""
    checkpoint = run.manifest.checkpoint
    settings = run.manifest.settings
    shape = f"batch {settings.batch} at {settings.imgsz[0]}x{settings.imgsz[1]}"
    document: Document = [f"Run: {run.folder}"]
    if run.manifest.fuse is None:
        return [*document, f"From {checkpoint.weights}; {shape}"]
    packages = ", ".join(checkpoint.packages) if checkpoint.packages else "torch"
    document.append(f"Weights: {checkpoint.weights}; {shape}; classes from {packages}")
    if run.inherited_settings:
        flags = " ".join(_format_flag(name, value) for name, value in run.inherited_settings.items())
        document.append(f"Kept from the run: {flags}")
    for name, assumption in run.manifest.assumptions.items():
        label = _ASSUMPTION_LABELS.get(name, f"Assumed {name}")
        document.append(f"{label}: {assumption}")
    return document


def _format_flag(option_name: str, value: object) -> str:
    """Return the option as it is written on the command line."""
    separator = "x" if option_name == "imgsz" else ","
    argument = separator.join(map(str, value)) if isinstance(value, tuple) else str(value)
    return f"{format_flag_name(option_name)} {argument}"


def describe_renamed_files(run: Run) -> Document:
    return [
        f"Kept the earlier {filename} as {run.folder / new_filename}"
        for filename, new_filename in run.renamed_files.items()
    ]


def _describe_artifacts(run: Run, verbose: bool) -> Document:
    document = describe_renamed_files(run)
    reference_output_lines = []
    for filename in run.files:
        artifact = run.manifest.artifacts[filename]
        if artifact.answers:
            reference_output_lines.append(_format_reference_outputs(artifact.answers))
            continue
        is_int8 = any(report and report.precision == "int8" for report in (artifact.onnx, artifact.engine))
        verified_name = f"{filename}, all but its INT8 rounding" if is_int8 else filename
        document += _describe_checks(verified_name, artifact.checks, verbose)
        document += _describe_artifact_details(filename, artifact)
        if artifact.onnx and artifact.onnx.resize_accuracy:
            document += _describe_resize_accuracy(artifact.onnx.resize_accuracy, run.manifest)
        status = "Wrote" if filename in run.written else "Up to date:"
        document.append(f"{status} {run.folder / filename}")
    if PRUNING_PLOT_FILENAME in run.written:
        document.insert(-1, f"Wrote {run.folder / PRUNING_PLOT_FILENAME}")
    return [*document, *reference_output_lines]


def _format_reference_outputs(report: ReferenceOutputsReport) -> str:
    inputs = "two of your images" if report.has_real_images else "two generated images, and none of your images"
    return f"To verify its files on another machine, the run stores the reference outputs for {inputs}."


def _describe_checks(verified_name: str, checks: Sequence[Check], verbose: bool) -> Document:
    """Return a line with the largest error of `checks`. With `verbose`, a table of all errors precedes it."""
    results = [(check, part_name, deviation) for check in checks for part_name, deviation in check.parts.items()]
    if not results:
        return []
    # Among equal errors, report that of the last check.
    worst_check, _, worst_deviation = max(reversed(results), key=lambda result: result[2].error)
    summary = (
        f"Verified {verified_name}: relative error {worst_deviation.error:.1e} on {worst_check.inputs}; "
        f"{worst_deviation.tolerance:.1e} is allowed."
    )
    if not verbose:
        return [summary]
    rows = [
        (check.stage, check.inputs, part_name, f"{deviation.error:.1e}", f"{deviation.tolerance:.1e}")
        for check, part_name, deviation in results
    ]
    return [Table(("Check", "On", "Part", "Relative error", "Allowed"), rows, text_columns=(0, 1, 2)), summary]


def _describe_artifact_details(filename: str, artifact: Artifact) -> Sequence[str | Table]:
    if artifact.pruning:
        return describe_pruning_search(artifact.pruning)
    if artifact.engine:
        backend = find_backend_for_file(Path(filename))
        return _describe_engine(artifact.engine, backend.compiled_noun if backend else Backend.compiled_noun)
    if artifact.onnx:
        return _describe_onnx_export(artifact.onnx)
    return []


def _describe_engine(engine: Engine, noun: str) -> list[str]:
    lines = []
    if engine.accuracy:
        lines.append(format_accuracy_change(engine.accuracy, "the checkpoint", f"the {noun}"))
    if engine.speedup:
        lines.append(_format_int8_speedup(engine.speedup, "the FP16 engine"))
    status = f"{noun[0].upper()}{noun[1:]} ({engine.library} {engine.version}) {engine.status}"
    if engine.not_run_reason:
        lines.append(f"{status}: {engine.not_run_reason}")
    else:
        lines.append(f"{status} on the {engine.gpu or 'CPU'}.")
    return lines


def _describe_onnx_export(report: OnnxReport) -> list[str]:
    lines = [f"Tuning, rules [{', '.join(trial.rules)}]: {format_speedup(trial.speedup)}" for trial in report.tuning]
    if report.tuning:
        lines.append(f"Kept rules [{', '.join(report.rules)}]")
    if report.nms_requirements:
        lines.append(_format_nms_requirements(report.nms_requirements))
    if report.float_layers:
        lines.append(f"Kept out of {report.precision.upper()}: {format_names(report.float_layers)}")
    if report.pruned:
        lines += describe_pruned_model(report.pruned)
    if report.fp16:
        lines.append(format_accuracy_change(report.fp16, "FP32", "FP16"))
    int8_report = report.int8
    if int8_report:
        if not report.pruned:
            lines.append(format_accuracy_change(int8_report.accuracy, "FP32", "INT8", "held-out image"))
        if int8_report.hard_swish_layers:
            lines.append(f"Activations replaced by a fitted hard swish in {len(int8_report.hard_swish_layers)} layers")
        if int8_report.speedup:
            lines.append(_format_int8_speedup(int8_report.speedup, "the float model"))
    return lines


def _describe_resize_accuracy(accuracy: ResizeAccuracy, manifest: Manifest) -> list[str]:
    size_name = "its training size" if manifest.checkpoint.training_size else "the run's first size"
    reference = f"the checkpoint at {size_name}, {format_shape(accuracy.reference_size)}"
    size = format_shape(manifest.settings.imgsz)
    if accuracy.problem:
        return [f"Not measured: the accuracy at {size} against {reference}: {accuracy.problem}"]
    changes = "; ".join(
        f"{name} {metric.baseline:.2f} to {metric.candidate:.2f}" for name, metric in accuracy.metrics.items()
    )
    images = format_count(accuracy.image_count, "image")
    lines = [f"Accuracy on {images}, from {reference}, to this file at {size}: {changes}"]
    if accuracy.violations:
        lines.append(f"Warning: at {size}, this file exceeds --max-drop. It {format_names(accuracy.violations, 3)}.")
    return lines


def _format_nms_requirements(requirements: NmsRequirements) -> str:
    images = format_count(requirements.image_count, "image" if requirements.has_real_images else "seeded image")
    candidates = format_count(requirements.candidates, "candidate")
    text = f"On {images}, NMS needed at most {candidates} and {format_count(requirements.rounds, 'round')}."
    return text if requirements.has_real_images else f"{text} --data checks the limits on your images."


def _format_int8_speedup(speedup: Ratio, baseline_name: str) -> str:
    if speedup.is_inconclusive:
        return f"The speed-up of INT8 over {baseline_name} on this machine is {format_speedup(speedup)}"
    comparison = "faster" if speedup.low > 1 else "SLOWER"
    return f"INT8 is {comparison} than {baseline_name} on this machine: {format_speedup(speedup)}"
