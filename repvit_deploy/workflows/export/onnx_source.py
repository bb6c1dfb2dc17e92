"""Selecting the ONNX file for an export without a checkpoint: a file of a run, or an external file."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from repvit_deploy.backends.base import Backend
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.files import compute_file_sha256
from repvit_deploy.core.options.base import format_flag_name
from repvit_deploy.core.options.export import ExportOptions
from repvit_deploy.core.spec import Axis, ModelSpec
from repvit_deploy.evaluation.equivalence.reference_outputs import ReferenceOutputs
from repvit_deploy.inference.metadata_reader import parse_embedded_metadata
from repvit_deploy.inference.model_file import ModelFile
from repvit_deploy.inference.model_inspection import inspect_model_file
from repvit_deploy.inference.run_artifacts import list_current_exports
from repvit_deploy.onnx_passes.editor import serialize_model
from repvit_deploy.storage import run_directory
from repvit_deploy.storage.manifest import Checkpoint, Manifest, OnnxReport, Settings
from repvit_deploy.tasks.decoders import create_decoder
from repvit_deploy.tasks.decoders.end_to_end import EndToEndDecoder
from repvit_deploy.workflows.source import Source

_DEFAULT_STRIDE = 32


@dataclass(frozen=True)
class OnnxSource:
    directory: Path  # the run that receives the results
    manifest: Manifest
    name: str  # in that run; an external file is copied there under this name
    content: bytes
    report: OnnxReport
    spec: ModelSpec
    reference_outputs: ReferenceOutputs | None
    baseline_errors: dict[str, float]  # of the file against `reference_outputs`, when it was exported
    is_in_run: bool


def open_onnx_source(source: Source, options: ExportOptions, backend: Backend) -> OnnxSource:
    if options.classes:
        raise UserError("--classes needs the checkpoint. Omit it: an ONNX file keeps the classes that it has.")
    if source.manifest is not None:
        return _open_run_file(source.path, source.manifest, list_current_exports(source.manifest), options, backend)
    path = source.path
    if (path.parent / run_directory.MANIFEST_FILENAME).is_file():
        manifest = run_directory.read_manifest(path.parent)
        if path.name in manifest.artifacts:
            run_directory.require_intact_artifact(path.parent, manifest, path.name)
        if path.name in list_current_exports(manifest):
            return _open_run_file(path.parent, manifest, [path.name], options, backend)
    return _open_external_file(path, options, backend)


def _open_run_file(
    directory: Path, manifest: Manifest, names: list[str], options: ExportOptions, backend: Backend
) -> OnnxSource:
    if options.out and options.out.resolve() != directory.resolve():
        raise UserError(f"Without the checkpoint, results are written to {directory} itself. Copy it, and omit -o.")
    name, report = _select_file(directory, manifest, names, options, backend)
    content = run_directory.read_intact_artifact(directory, manifest, name)
    spec = _resolve_spec(inspect_model_file(directory / name), options)

    reference_outputs = None
    baseline_errors = {}
    outputs_name = run_directory.get_reference_outputs_filename(name)
    if outputs_name in manifest.artifacts:
        archive = run_directory.read_intact_artifact(directory, manifest, outputs_name)
        reference_outputs = ReferenceOutputs.load_archive(archive, spec, str(directory / outputs_name))
        outputs_report = manifest.artifacts[outputs_name].answers
        baseline_errors = outputs_report.baseline_errors if outputs_report else {}
    return OnnxSource(directory, manifest, name, content, report, spec, reference_outputs, baseline_errors, True)


def _select_file(
    directory: Path, manifest: Manifest, names: list[str], options: ExportOptions, backend: Backend
) -> tuple[str, OnnxReport]:
    """Among the files that match `options`, prefer exact to lossy, and then newer to older."""
    reports = {}
    for name in reversed(names):
        report = manifest.artifacts[name].onnx
        if report:
            reports[name] = report
    if not reports:
        raise UserError(f"{directory} contains no ONNX file. Export one on the machine that has the checkpoint.")

    def get_preference_key(name: str) -> tuple[bool, ...]:
        report = reports[name]
        is_compiled = backend.is_compilation_requested(options)
        # If the compiled model is FP16 in any case, an FP16 file loses nothing, and has measured ranges.
        is_needlessly_fp16 = report.precision == "fp16" and not (is_compiled and options.resolved_precision == "fp16")
        is_for_other_target = is_compiled and report.target != backend.name
        return report.pruned is not None, report.precision == "int8", is_needlessly_fp16, is_for_other_target

    mismatches = {name: _find_mismatch(report, manifest.settings, options, backend) for name, report in reports.items()}
    matching_names = [name for name, mismatch in mismatches.items() if mismatch is None]
    if not matching_names:
        lines = [f"No ONNX file in {directory} matches the options:"]
        lines += [f"  {name} {mismatch}" for name, mismatch in mismatches.items()]
        lines.append(f"Export another on the machine that has the checkpoint, with --target {backend.name}.")
        raise UserError("\n".join(lines))
    name = min(matching_names, key=get_preference_key)
    return name, reports[name]


def _find_mismatch(report: OnnxReport, settings: Settings, options: ExportOptions, backend: Backend) -> str | None:
    """Return how the file that `report` describes conflicts with an option that the user provided, or None."""
    metadata = report.metadata
    nms = metadata.nms if metadata and metadata.nms and metadata.nms.in_graph else None
    frame = metadata.input.size if metadata and metadata.resize.in_graph else None
    file_options: dict[str, Any] = settings.model_dump(include=set(ExportOptions.model_fields)) | {
        "prune": report.pruned is not None,
        "nms": nms is not None,
        "frame": frame,
        "dynamic": report.dynamic,
        "opset": report.opset,
        "input": "uint8" if report.uint8_channel_order else "float",
        "tune": False,
        "conf": nms.conf if nms else None,
        "iou": nms.iou if nms else None,
        "max_det": nms.max_det if nms else None,
    }
    if options.uint8_channel_order:
        file_options["channel_order"] = report.uint8_channel_order
    is_compiled = backend.is_compilation_requested(options)
    is_converted_to_fp16 = is_compiled and (options.precision, report.precision) == ("fp16", "fp32")
    if not is_converted_to_fp16:
        file_options["precision"] = report.precision
    if not is_compiled:
        file_options["target"] = report.target

    for option, file_value in file_options.items():
        if getattr(options, option) not in (ExportOptions.model_fields[option].default, file_value):
            return f"was not made with this {format_flag_name(option)}"
    is_backend_specific = nms is not None or frame is not None or report.precision == "int8"
    if report.precision == "fp16" and not backend.supports_mixed_precision:
        is_backend_specific = True  # it was verified with some layers in FP32
    if is_compiled and is_backend_specific and report.target != backend.name:
        return f"was exported for --target {report.target}, with operators that --target {backend.name} cannot compile"
    return None


def _open_external_file(path: Path, options: ExportOptions, backend: Backend) -> OnnxSource:
    file = inspect_model_file(path)
    spec = _resolve_spec(file, options)
    sha256 = compute_file_sha256(path)
    model = ir.load(path, format="protobuf")
    ir.external_data.load_to_model(model)
    precision: Any = file.precision
    report = OnnxReport(
        target=file.target,
        precision=precision,
        dynamic=_get_dynamic_axes(file),
        uint8_channel_order=spec.channel_order,
        rules=(),
        opset=model.opset_imports[""],
        metadata=parse_embedded_metadata(model.metadata_props, str(path)),
    )
    settings = Settings(imgsz=spec.imgsz, batch=spec.batch, head="raw", fold_identity="none", graph_sha256=sha256)
    if file.pruned:  # `report` has no pruning details to match --prune against
        options = options.model_copy(update={"prune": False})
    mismatch = _find_mismatch(report, settings, options, backend)
    if mismatch:
        raise UserError(f"{path} {mismatch}. Export the checkpoint again, with --target {backend.name}.")

    directory = options.out or run_directory.find_default_run_directory(path.stem, sha256)
    relative_path = run_directory.get_relative_path(path, directory)
    checkpoint = Checkpoint(path=relative_path, sha256=sha256, weights=path.name, packages=[])
    manifest = Manifest(checkpoint=checkpoint, settings=settings, fuse=None, artifacts={})
    name = run_directory.get_onnx_filename(precision, file.pruned)
    return OnnxSource(directory, manifest, name, serialize_model(model), report, spec, None, {}, False)


def _get_dynamic_axes(file: ModelFile) -> tuple[Axis, ...]:
    axes: list[Axis] = []
    if file.dynamic[0]:
        axes.append("batch")
    if any(file.dynamic[1:3] if file.channels_last else file.dynamic[2:]):
        axes.append("size")
    return tuple(axes)


def _resolve_spec(file: ModelFile, options: ExportOptions) -> ModelSpec:
    """Return the spec of `file` at the shape that `options` request."""
    input_format = file.dtype, file.channels_last
    if file.other_inputs or len(file.shape) != 4 or input_format not in (("float32", False), ("uint8", True)):
        raise UserError(f"{file.name} must have one input, an image batch: float32 NCHW, or uint8 NHWC.")
    has_letterbox = file.spec is not None and file.spec.letterbox is not None
    resolved_file = file.resolve_shape(options.batch, None if has_letterbox else options.imgsz)
    if resolved_file is None:
        raise UserError(f"{file.name} takes only the shape {list(file.shape)}, not this --batch and --imgsz.")
    model = ir.load(file.path, format="protobuf")
    output_names = tuple(value.name or "" for value in model.graph.outputs)

    if resolved_file.spec is None:
        batch, height, width = resolved_file.batch_and_size
        stride = math.gcd(_DEFAULT_STRIDE, height, width)
        return ModelSpec(
            task="other",
            imgsz=(height, width),
            batch=batch,
            channels=resolved_file.shape[3 if file.channels_last else 1],
            stride=stride,
            min_size=min(2 * stride, height, width),
            channel_order="rgb" if file.channels_last else None,
            output_names=output_names,
        )
    spec = resolved_file.require_spec()
    if create_decoder(spec).has_nms and parse_embedded_metadata(model.metadata_props, file.name) is None:
        spec = replace(spec, head=EndToEndDecoder.name)  # another exporter's NMS does not expose the network's output
    return replace(spec, output_names=output_names, min_size=max(spec.min_size, spec.stride))
