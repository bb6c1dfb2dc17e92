"""Converting the FP32 ONNX model to the requested precision, within the accuracy budget."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import onnx_ir as ir

from repvit_deploy.backends.registry import get_backend, get_reference_backend
from repvit_deploy.core.arrays import ForwardFunction
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.options.export import OnnxOptions
from repvit_deploy.core.spec import Precision
from repvit_deploy.data.dataset import DatasetSubset
from repvit_deploy.data.images import iterate_batches
from repvit_deploy.evaluation.accuracy.held_out import create_selection_validator, require_enough_samples
from repvit_deploy.evaluation.accuracy.image_selection import select_images
from repvit_deploy.evaluation.accuracy.validator import AccuracyValidator, create_fp16_validator
from repvit_deploy.evaluation.equivalence.pre_post_processing import PrePostProcessing
from repvit_deploy.evaluation.latency.benchmark import measure_speedups
from repvit_deploy.evaluation.latency.machine import resolve_thread_count
from repvit_deploy.onnx_passes.editor import serialize_model
from repvit_deploy.onnx_passes.quantization.calibrated_model import CalibratedModel
from repvit_deploy.onnx_passes.queries import get_layer_name
from repvit_deploy.storage.manifest import Check, Int8Report, Ratio
from repvit_deploy.workflows.export.context import ExportContext
from repvit_deploy.workflows.export.fp16 import convert_and_verify_fp16
from repvit_deploy.workflows.export.int8_search import Int8Search

_SENSITIVITY_IMAGE_COUNT = 6
_TIMING_SECONDS = 1.0


@dataclass(frozen=True)
class ConvertedModel:
    model: ir.Model
    checks: list[Check] = field(default_factory=list)
    float_nodes: frozenset[str] = frozenset()  # excluded from FP16 for their range, or from INT8 for accuracy
    validator: AccuracyValidator | None = None  # for the file that is made from `model`
    int8_report: Int8Report | None = None


def convert_precision(context: ExportContext, options: OnnxOptions, model: ir.Model) -> Iterator[ConvertedModel]:
    """Yield the fastest model within --max-drop, and then any slower, more accurate ones."""
    return _CONVERTERS[options.resolved_precision](context, options, model)


def measure_cpu_speedup(context: ExportContext, options: OnnxOptions, baseline: bytes, candidate: bytes) -> Ratio:
    backend = get_backend(options.resolved_target)
    thread_count = resolve_thread_count(options.threads)
    runners = [
        backend.create_deployed_runner(baseline, "fp32", thread_count),
        backend.create_deployed_runner(candidate, options.resolved_precision, thread_count),
    ]
    return measure_speedups(runners, context.reference.samples.batches[0], _TIMING_SECONDS)[1]


def create_validator(
    context: ExportContext,
    options: OnnxOptions,
    fp32_forward: ForwardFunction,
    processing: PrePostProcessing | None = None,
) -> AccuracyValidator | None:
    """Return the accuracy validator for the precision of `options`. An exact FP32 model needs none."""
    if context.is_pruned or context.shared_budget or options.resolved_precision == "int8":
        return create_held_out_validator(context, options, fp32_forward, processing)[1]
    if options.resolved_precision != "fp16":
        return None
    if processing:
        return create_fp16_validator(processing.spec, context.dataset, processing.wrap_network(fp32_forward))
    return create_fp16_validator(context.spec, context.dataset, fp32_forward)


def create_held_out_validator(
    context: ExportContext,
    options: OnnxOptions,
    fp32_forward: ForwardFunction,
    processing: PrePostProcessing | None = None,
) -> tuple[DatasetSubset, AccuracyValidator]:
    """Return the calibration images, and a validator on other images.

    Pruning and precision share one budget, so the reference of a pruned model is the checkpoint.
    """
    dataset = context.dataset
    assert dataset is not None
    if budget := context.shared_budget:
        validator = budget.create_validator(processing.spec if processing else context.spec)
        return budget.select_images(context.spec).calibration, validator
    context.progress("Selecting the calibration and validation images")
    if context.unpruned_context:
        fp32_forward = context.unpruned_context.reference.original
    selection = select_images(context.spec, dataset, fp32_forward, options.calibration_images, options.max_drop)
    if processing:
        reference = processing.wrap_network(fp32_forward)
        validator = create_selection_validator(processing.spec, dataset, selection, reference, context.is_pruned)
    else:
        validator = create_selection_validator(context.spec, dataset, selection, fp32_forward, context.is_pruned)
        require_enough_samples(validator, selection, options.max_drop)
    return selection.calibration, validator


def _generate_fp32_models(context: ExportContext, options: OnnxOptions, model: ir.Model) -> Iterator[ConvertedModel]:
    yield ConvertedModel(model, validator=create_validator(context, options, context.reference.original))


def _generate_fp16_models(context: ExportContext, options: OnnxOptions, model: ir.Model) -> Iterator[ConvertedModel]:
    context.progress("Converting to FP16, and verifying it")
    fp32_runner = get_reference_backend().create_runner(serialize_model(model))
    validator = create_fp16_validator(context.spec, context.dataset, fp32_runner)
    result = convert_and_verify_fp16(model, context.reference, validator, context.dataset, options)
    if context.is_pruned or context.shared_budget:
        _, validator = create_held_out_validator(context, options, fp32_runner)
    yield ConvertedModel(result.model, [result.check], result.out_of_range_nodes, validator)


def _generate_int8_models(context: ExportContext, options: OnnxOptions, model: ir.Model) -> Iterator[ConvertedModel]:
    spec = context.spec
    backend = get_backend(options.resolved_target)
    create_reference_runner = get_reference_backend().create_runner
    fp32_content = serialize_model(model)
    fp32_runner = create_reference_runner(fp32_content)
    calibration_images, validator = create_held_out_validator(context, options, fp32_runner)

    calibrated_model = context.calibrated_models.get(model)
    if calibrated_model is None:
        context.progress(f"Measuring ranges on {len(calibration_images.paths)} images")
        batches = (batch for _, batch in iterate_batches(calibration_images, spec))
        calibrated_model = context.calibrated_models[model] = CalibratedModel(model, batches, create_reference_runner)
    if not calibrated_model.convs:
        raise UserError("--precision int8 needs a 2-D convolution to quantize, and the model has none.")
    search = Int8Search(
        calibrated_model,
        backend.quantize_model,
        backend.create_runner,
        partial(backend.create_runner, strict_precision=True),
        validator,
        AccuracyValidator(spec, list(islice(calibration_images, _SENSITIVITY_IMAGE_COUNT)), fp32_runner),
        options.max_drop,
        context.progress,
    )
    if context.shared_budget:
        search.raise_if_expired = context.shared_budget.raise_if_expired
    for candidate in search.iterate_accepted_candidates(backend.supports_hard_swish):
        speedup = None
        if not backend.is_simulated_on_cpu and not context.shared_budget:  # `optimize` times all its files together
            context.progress("Timing INT8 against FP32")
            speedup = measure_cpu_speedup(context, options, fp32_content, serialize_model(candidate.model))
        report = Int8Report(
            accuracy=candidate.accuracy,
            calibration_image_count=len(calibration_images.paths),
            hard_swish_layers=sorted({get_layer_name(name) for name in candidate.config.hard_swish_convs}),
            speedup=speedup,
        )
        yield ConvertedModel(candidate.model, [], candidate.config.float_convs, validator, report)


_CONVERTERS: dict[Precision, Callable[[ExportContext, OnnxOptions, ir.Model], Iterator[ConvertedModel]]] = {
    "fp32": _generate_fp32_models,
    "fp16": _generate_fp16_models,
    "int8": _generate_int8_models,
}
