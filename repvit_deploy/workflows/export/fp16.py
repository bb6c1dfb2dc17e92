"""FP16 conversion from measured ranges, verified with the rounding that a GPU applies."""

from dataclasses import dataclass
from itertools import chain, islice

import onnx_ir as ir

from repvit_deploy.backends.registry import get_backend, get_reference_backend
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.options.export import OnnxOptions
from repvit_deploy.data.dataset import Dataset
from repvit_deploy.data.images import iterate_batches
from repvit_deploy.evaluation.accuracy.validator import AccuracyValidator, require_within_budget
from repvit_deploy.evaluation.equivalence.reference import FP16, Reference
from repvit_deploy.onnx_passes.calibration import collect_tensor_statistics
from repvit_deploy.onnx_passes.editor import serialize_model
from repvit_deploy.onnx_passes.fp16 import convert_to_fp16, find_fp32_nodes, simulate_fp16_rounding
from repvit_deploy.onnx_passes.queries import get_layer_name, get_name
from repvit_deploy.storage.manifest import Check


@dataclass(frozen=True)
class Fp16Model:
    model: ir.Model
    check: Check
    out_of_range_nodes: frozenset[str]  # these remain FP32


def convert_and_verify_fp16(
    model: ir.Model, reference: Reference, validator: AccuracyValidator, dataset: Dataset | None, options: OnnxOptions
) -> Fp16Model:
    """Ranges are measured on the calibration images, and on the images of `reference` and `validator`."""
    spec = reference.decoder.spec
    create_runner = get_reference_backend().create_runner
    images = iter(validator.images)
    if dataset:
        calibration_images = dataset.load_preprocessed_images(dataset.calibration, spec)
        images = chain(images, islice(calibration_images, options.calibration_images))
    batches = chain(reference.samples.batches, (batch for _, batch in iterate_batches(images, spec)))
    statistics = collect_tensor_statistics(model, batches, create_runner)
    backend = get_backend(options.resolved_target)
    fp32_nodes, out_of_range_nodes = find_fp32_nodes(model, statistics, backend.supports_mixed_precision)
    if out_of_range_nodes and not backend.supports_mixed_precision:
        layer_names = ", ".join(sorted({get_layer_name(name) for name in out_of_range_nodes}))
        raise UserError(
            f"--target {backend.name} cannot keep single layers in FP32, and these have values outside the range of "
            f"FP16: {layer_names}. Use --precision fp32."
        )
    if spec.letterbox:
        fp32_nodes.update(get_name(node) for node in model.graph if get_layer_name(get_name(node)) == "letterbox")

    fp16_model = convert_to_fp16(model, fp32_nodes)
    runner = create_runner(serialize_model(simulate_fp16_rounding(fp16_model)))
    check = reference.verify_outputs(runner, "FP16 ONNX, rounded at every node", FP16)
    require_within_budget(validator, runner, "FP16", options.max_drop)
    return Fp16Model(fp16_model, check, frozenset(out_of_range_nodes))
