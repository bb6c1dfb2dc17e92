"""Building the ONNX file for a backend and a precision, and verifying the bytes that are written."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

from repvit_deploy.backends.registry import get_backend
from repvit_deploy.core.files import write_atomically
from repvit_deploy.core.metadata import ModelMetadata
from repvit_deploy.core.options.export import OnnxOptions
from repvit_deploy.core.spec import Device, ModelSpec
from repvit_deploy.evaluation.accuracy.validator import require_within_budget
from repvit_deploy.evaluation.equivalence.pre_post_processing import has_pre_post_processing
from repvit_deploy.evaluation.equivalence.reference import TOLERANCES
from repvit_deploy.inference.model_file import ModelFile
from repvit_deploy.inference.model_inspection import inspect_model_file
from repvit_deploy.onnx_passes.dynamic_shapes import add_input_shape_check
from repvit_deploy.onnx_passes.editor import serialize_model
from repvit_deploy.onnx_passes.finalize import finalize_model
from repvit_deploy.onnx_passes.letterbox import convert_input_to_float
from repvit_deploy.onnx_passes.queries import get_layer_name
from repvit_deploy.storage.manifest import Accuracy, Check, OnnxReport, PrunedModelReport
from repvit_deploy.storage.run_directory import get_onnx_filename
from repvit_deploy.storage.transaction import VerifiedArtifact
from repvit_deploy.workflows.export.context import ExportContext
from repvit_deploy.workflows.export.fp32 import export_fp32_model, require_within_limits
from repvit_deploy.workflows.export.metadata import create_metadata, create_metadata_properties
from repvit_deploy.workflows.export.nms_limits import resolve_nms_limits
from repvit_deploy.workflows.export.opset import convert_to_requested_opset, require_opset_support
from repvit_deploy.workflows.export.pre_post_processing import (
    add_pre_post_processing,
    get_exported_spec,
    verify_pre_post_processing,
)
from repvit_deploy.workflows.export.precision import ConvertedModel, convert_precision, measure_cpu_speedup


def export_onnx_file(
    context: ExportContext, options: OnnxOptions, rules: Sequence[str] | None = None
) -> VerifiedArtifact:
    return next(generate_onnx_candidates(context, options, rules))


def generate_onnx_candidates(
    context: ExportContext, options: OnnxOptions, rules: Sequence[str] | None = None
) -> Iterator[VerifiedArtifact]:
    """Yield the fastest file, and then any more accurate ones. `rules` default to the backend's optional rules."""
    if rules is None:
        rules = get_backend(options.resolved_target).get_rewrite_rules(options.resolved_precision)
    fp32_model, fp32_checks = export_fp32_model(context, rules)
    if options.resolved_precision == "int8":  # before the search
        require_opset_support(context, options, fp32_model)
    for converted in convert_precision(context, options, fp32_model):
        yield _build_verified_file(context, options, rules, converted, [*fp32_checks, *converted.checks])


def export_temporary_onnx(
    context: ExportContext, name: str, directory: Path, target: str | None = None, device: Device = "cpu"
) -> ModelFile:
    """Write the verified file of a default `export` below `directory`. Reports show it as `name`."""
    require_within_limits(context)
    path = Path(tempfile.mkdtemp(dir=directory)) / get_onnx_filename("fp32")
    write_atomically(path, export_onnx_file(context, OnnxOptions(target=target)).content)
    return inspect_model_file(path, device, name)


def _build_verified_file(
    context: ExportContext,
    options: OnnxOptions,
    rules: Sequence[str],
    converted: ConvertedModel,
    previous_checks: list[Check],
) -> VerifiedArtifact:
    precision = options.resolved_precision
    backend = get_backend(options.resolved_target)
    spec = get_exported_spec(context, options)
    filename = get_onnx_filename(precision, context.is_pruned)
    checks = list(previous_checks)

    if has_pre_post_processing(spec):
        content = serialize_model(convert_to_requested_opset(converted.model, options))
        subject = f"the network of {filename}"
    else:
        content, metadata = _serialize_with_metadata(converted.model, spec, context, options)
        subject = filename
    runner = backend.create_runner(content, strict_precision=precision in TOLERANCES)
    stage = f"{subject} on {runner.runtime}"
    if precision in TOLERANCES:
        checks.append(context.reference.verify_outputs(runner, stage, TOLERANCES[precision]))
    else:
        context.reference.require_finite_outputs(runner, stage)

    accuracy = None
    pruned_report = None
    if converted.validator:
        accuracy = require_within_budget(converted.validator, runner, stage, options.max_drop)
        if context.unpruned_context:
            pruned_report = _create_pruned_report(context.unpruned_context, options, content, accuracy)

    nms_requirements = None
    if has_pre_post_processing(spec):
        spec, nms_requirements = resolve_nms_limits(spec, context, runner, backend)
        network = converted.model
        if spec.letterbox and not backend.supports_uint8_operators:
            network = convert_input_to_float(network)
        content, metadata = _serialize_with_metadata(
            add_pre_post_processing(network, spec, backend), spec, context, options
        )
        network_content = serialize_model(convert_to_requested_opset(network, options))
        checks += verify_pre_post_processing(context, backend, spec, network_content, content, filename)

    report = OnnxReport(
        target=backend.name,
        precision=precision,
        dynamic=context.dynamic_axes,
        uint8_channel_order=context.spec.channel_order,
        rules=tuple(rules),
        opset=metadata.opset,
        float_layers=sorted({get_layer_name(name) for name in converted.float_nodes}),
        int8=converted.int8_report,
        fp16=accuracy if precision == "fp16" and not context.is_pruned else None,
        pruned=pruned_report,
        checkpoint_accuracy=accuracy if context.shared_budget else None,
        nms_requirements=nms_requirements,
        metadata=metadata,
    )
    return VerifiedArtifact(content, checks, onnx=report)


def _serialize_with_metadata(
    model: ir.Model, spec: ModelSpec, context: ExportContext, options: OnnxOptions
) -> tuple[bytes, ModelMetadata]:
    metadata = create_metadata(model, spec, context, options)
    if context.dynamic_axes:
        model = add_input_shape_check(model, spec, context.dynamic_axes)
    model = convert_to_requested_opset(model, options)
    metadata = metadata.model_copy(update={"opset": model.opset_imports[""]})
    return finalize_model(model, spec.output_names, create_metadata_properties(metadata, context)), metadata


def _create_pruned_report(
    unpruned_context: ExportContext, options: OnnxOptions, content: bytes, accuracy: Accuracy
) -> PrunedModelReport:
    backend = get_backend(options.resolved_target)
    if backend.is_simulated_on_cpu or unpruned_context.shared_budget:  # `optimize` times all its files together
        return PrunedModelReport(accuracy=accuracy, speedup=None)
    unpruned_model, _ = export_fp32_model(unpruned_context, backend.get_rewrite_rules("fp32"))
    unpruned_context.progress("Timing the pruned model against the exact one")
    speedup = measure_cpu_speedup(unpruned_context, options, serialize_model(unpruned_model), content)
    return PrunedModelReport(accuracy=accuracy, speedup=speedup)
