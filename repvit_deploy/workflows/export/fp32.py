"""The verified FP32 ONNX model from which every exported file is derived."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import onnx
import onnx_ir as ir

from repvit_deploy.backends.registry import get_reference_backend
from repvit_deploy.backends.runner import Runner
from repvit_deploy.core.errors import UserError, summarize_error
from repvit_deploy.core.process import release_memory
from repvit_deploy.core.spec import MAX_DYNAMIC_BATCH, MAX_DYNAMIC_DIMENSION, Axis
from repvit_deploy.evaluation.equivalence.reference import FP32, require_passed
from repvit_deploy.frontend.graph.graph import Graph
from repvit_deploy.frontend.lowering.export_diagnostics import diagnose_export_failure
from repvit_deploy.frontend.lowering.onnx_lowering import NotExportableError, lower_to_onnx, simplify_onnx
from repvit_deploy.frontend.runners.cpu import TorchRunner
from repvit_deploy.onnx_passes.editor import extract_outputs, serialize_model
from repvit_deploy.onnx_passes.queries import get_name
from repvit_deploy.storage.manifest import Check
from repvit_deploy.workflows.export.context import ExportContext, VerifiedGraph

_FP32_BYTES = 4


@dataclass(frozen=True)
class _LoweredModel:
    original: ir.Model
    simplified: ir.Model
    runner: Runner  # of `simplified`


def require_within_limits(context: ExportContext, dynamic_axes: tuple[Axis, ...] = ()) -> None:
    spec = context.spec
    if "batch" in dynamic_axes and spec.batch > MAX_DYNAMIC_BATCH:
        raise UserError(f"--batch {spec.batch} is over the limit of {MAX_DYNAMIC_BATCH} for --dynamic batch.")
    if "size" in dynamic_axes and max(spec.imgsz) > MAX_DYNAMIC_DIMENSION:
        raise UserError(f"--imgsz {max(spec.imgsz)} is over the limit of {MAX_DYNAMIC_DIMENSION} for --dynamic size.")
    if _FP32_BYTES * context.parameter_count >= onnx.checker.MAXIMUM_PROTOBUF:
        raise UserError(f"The model's {context.parameter_count:,} weights are over the limit of 2 GiB for ONNX.")


def export_fp32_model(context: ExportContext, rules: Sequence[str]) -> tuple[ir.Model, list[Check]]:
    """Rewrite the graph with the optional `rules`, lower it, simplify it, and verify the result."""
    verified_graph = context.get_verified_graph(rules)
    folds = tuple(verified_graph.rewrite_result.folds)
    if folds not in context.fp32_models:
        context.fp32_models[folds] = _lower_and_verify(context, verified_graph)
    return context.fp32_models[folds]


def _lower_and_verify(context: ExportContext, verified_graph: VerifiedGraph) -> tuple[ir.Model, list[Check]]:
    reference = context.reference
    context.progress("Exporting, simplifying and verifying ONNX")
    release_memory()
    try:
        lowered = _lower_and_run(context, verified_graph.graph)
    except NotExportableError as error:
        raise _create_export_error(context, str(error)) from error

    check = reference.compare_outputs(lowered.runner, "simplified ONNX")
    if context.dynamic_axes and "output shapes" in check.parts:
        raise _create_export_error(context, "Its result keeps the size that it was traced at.")
    if not check.passed:
        unsimplified_runner = get_reference_backend().create_runner(serialize_model(lowered.original))
        reference.verify_outputs(unsimplified_runner, "the ONNX export")
        require_passed(check, FP32, "the simplification by onnxsim")
    output_names = [get_name(value) for value in lowered.simplified.graph.outputs[: context.exported_output_count]]
    return extract_outputs(lowered.simplified, output_names), [verified_graph.float64_check, check]


def _lower_and_run(context: ExportContext, graph: Graph) -> _LoweredModel:
    original = lower_to_onnx(graph, context.spec, context.dynamic_axes)
    simplified = simplify_onnx(original)
    try:
        runner = get_reference_backend().create_runner(serialize_model(simplified))
        if context.dynamic_axes:  # an operator may have kept the size that it was traced at
            batches_by_shape = {images.shape: images for images in context.reference.samples.batches}
            for images in batches_by_shape.values():
                runner(images)
    except Exception as error:  # onnxruntime has an exception type for each status
        raise NotExportableError(f"onnxruntime cannot run it: {summarize_error(error)}") from error
    return _LoweredModel(original, simplified, runner)


def _create_export_error(context: ExportContext, cause: str) -> UserError:
    return diagnose_export_failure(
        context.model,
        context.graph,
        context.dynamic_axes,
        context.reference.samples.batches[0],
        partial(_is_exportable, context),
        cause,
        context.progress,
    )


def _is_exportable(context: ExportContext, graph: Graph) -> bool:
    try:
        runner = _lower_and_run(context, graph).runner
    except NotExportableError:
        return False
    images = context.reference.samples.batches[-1]
    expected_shapes = [output.shape for output in TorchRunner(graph.build_module())(images)]
    return [output.shape for output in runner(images)] == expected_shapes
