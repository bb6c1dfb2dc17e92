"""`--opset`: converting a model to the requested opset, or finding the nearest opset that works."""

import onnx
import onnx_ir as ir

from repvit_deploy.backends.base import Backend
from repvit_deploy.backends.registry import get_backend, get_reference_backend
from repvit_deploy.core.errors import UserError, summarize_error
from repvit_deploy.core.options.export import OnnxOptions
from repvit_deploy.core.spec import OPSET
from repvit_deploy.onnx_passes.decompositions import OpsetError
from repvit_deploy.onnx_passes.editor import get_min_ir_version, serialize_model
from repvit_deploy.onnx_passes.opset import convert_opset
from repvit_deploy.onnx_passes.quantization.calibrated_model import CalibratedModel, QuantizationConfig
from repvit_deploy.workflows.export.context import ExportContext
from repvit_deploy.workflows.export.fp32 import export_fp32_model

_PROBE_GRAPH = "probe (float[1] x) => (float[1] y) { y = Identity(x) }"


def require_installed_opset(opset: int | None) -> None:
    """Raise `UserError` if `opset` is newer than the installed onnx or onnxruntime supports."""
    if opset is None or opset <= OPSET:
        return
    max_opset = min(opset, onnx.defs.onnx_opset_version())
    while max_opset > OPSET and not _is_opset_loadable(max_opset):
        max_opset -= 1
    if opset > max_opset:
        raise UserError(f"--opset {opset} is too high: the installed onnx and onnxruntime support at most {max_opset}.")


def _is_opset_loadable(opset: int) -> bool:
    try:
        header = f'<ir_version: {get_min_ir_version(opset)}, opset_import: ["": {opset}]>'
        get_reference_backend().create_runner(onnx.parser.parse_model(header + _PROBE_GRAPH).SerializeToString())
    except Exception:  # onnxruntime has an exception type for each status
        return False
    return True


def require_opset_support(context: ExportContext, options: OnnxOptions, fp32_model: ir.Model | None = None) -> None:
    """Raise `UserError` if the network has no form in --opset. Call it before a long search.

    The operators of --nms, --frame and --dynamic have a form in every opset.
    """
    if options.opset is None:
        return
    backend = get_backend(options.resolved_target)
    model = fp32_model or export_fp32_model(context, backend.get_rewrite_rules(options.resolved_precision))[0]
    if options.resolved_precision == "int8":  # The ranges do not affect the operators, so one batch is enough.
        batches = context.reference.samples.batches[:1]
        calibrated_model = CalibratedModel(model, batches, get_reference_backend().create_runner)
        if calibrated_model.convs:
            model = backend.quantize_model(calibrated_model, QuantizationConfig())
    convert_to_requested_opset(model, options)


def convert_to_requested_opset(model: ir.Model, options: OnnxOptions) -> ir.Model:
    """Return `model` in --opset. Otherwise raise `UserError`, with the operator and the nearest opset that works."""
    opset = options.opset
    source_opset = model.opset_imports[""]
    if opset is None or opset == source_opset:
        return model
    require_installed_opset(opset)
    backend = get_backend(options.resolved_target)
    try:
        return _convert_and_load(model, opset, backend)
    except OpsetError as error:
        step = 1 if opset < source_opset else -1
        candidates = range(opset + step, source_opset, step)
        nearest_opset = next((other for other in candidates if _is_convertible(model, other, backend)), source_opset)
        raise UserError(
            f"The {options.resolved_precision.upper()} model cannot use --opset {opset}: {error}.\n"
            f"The {'lowest' if step == 1 else 'highest'} opset that works is {nearest_opset}."
        ) from error


def _convert_and_load(model: ir.Model, opset: int, backend: Backend) -> ir.Model:
    """A runtime may lack the kernel for one version of an operator, although the schema allows it."""
    converted_model = convert_opset(model, opset)
    try:
        backend.create_runner(serialize_model(converted_model), strict_precision=True)
    except Exception as error:  # each runtime has its own exception types
        raise OpsetError(f"{backend.runtime} cannot load it: {summarize_error(error).rstrip('.')}") from error
    return converted_model


def _is_convertible(model: ir.Model, opset: int, backend: Backend) -> bool:
    try:
        _convert_and_load(model, opset, backend)
    except OpsetError:
        return False
    return True
