"""`--frame` and `--nms`: adding preprocessing and post-processing to a verified network, and verifying them."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from repvit_deploy.backends.base import Backend
from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.options.export import OnnxOptions
from repvit_deploy.core.spec import Letterbox, ModelSpec
from repvit_deploy.data.samples import create_sample_inputs, get_verification_shapes
from repvit_deploy.evaluation.equivalence.pre_post_processing import (
    append_postprocessing,
    extract_network,
    prepend_letterbox,
    verify_letterbox,
    verify_nms_at_lower_threshold,
)
from repvit_deploy.evaluation.equivalence.reference import FP32, Reference, Tolerance
from repvit_deploy.onnx_passes.letterbox import add_column_mapping, add_letterbox, name_network_output
from repvit_deploy.onnx_passes.nms import add_nms
from repvit_deploy.onnx_passes.queries import get_dimensions
from repvit_deploy.storage.manifest import Check
from repvit_deploy.tasks.decoders import create_decoder
from repvit_deploy.workflows.export.context import ExportContext

# One value that rounds the other way changes an INT8 network's outputs by about as much as INT8 itself does.
_SAME_NETWORK_TOLERANCE = Tolerance(FP32.default, 3, 1.0)
# Ultralytics pads to this multiple even for a smaller stride, and other padding gives other boxes.
_ULTRALYTICS_STRIDE = 32


def resolve_letterbox(spec: ModelSpec, options: OnnxOptions) -> Letterbox | None:
    """Return the letterbox for --frame. Raise `UserError` if the model does not support --frame or --nms."""
    if options.nms and not spec.is_detector:
        raise UserError("--nms is for models that give boxes: detect, segment, pose and OBB.")
    if options.frame and not spec.is_detector:
        raise UserError(
            "--frame is for models that give boxes: detect, segment, pose and OBB. "
            "--input uint8 takes bytes of the model's size."
        )
    decoder = create_decoder(spec)
    if options.nms and not decoder.supports_graph_nms:
        advice = "Use --head raw, or omit --nms." if decoder.has_pre_top_k_output else "Omit --nms."
        raise UserError(f"--nms is for the raw head, and this head gives final boxes by itself. {advice}")
    if options.frame is None:
        return None
    if spec.preprocessing.resize_method != "letterbox" or not decoder.supports_letterbox:
        raise UserError("--frame is for a model that takes letterboxed images and gives pixels. Use --input uint8.")
    return Letterbox.fit_image(options.frame, spec.imgsz).trim_padding(get_padding_stride(spec))


def get_padding_stride(spec: ModelSpec) -> int:
    """Return the multiple that the height and the width of a smaller input must have."""
    return math.lcm(spec.stride, math.gcd(_ULTRALYTICS_STRIDE, *spec.imgsz))


def get_exported_spec(context: ExportContext, options: OnnxOptions) -> ModelSpec:
    """Return the spec of the whole file, including preprocessing and post-processing."""
    spec = create_decoder(context.spec).get_exported_spec()
    if options.resolved_nms:
        spec = create_decoder(spec).get_spec_with_nms(options.resolved_nms)
    if context.letterbox:
        spec = replace(spec, imgsz=context.letterbox.image_size, stride=1, min_size=1, letterbox=context.letterbox)
    return spec


def add_backend_nms(model: ir.Model, spec: ModelSpec, backend: Backend) -> ir.Model:
    return add_nms(
        model,
        spec,
        static_shapes=not backend.supports_nms_operator,
        has_stable_top_k=backend.has_stable_top_k,
        has_inclusive_nms_threshold=backend.has_inclusive_nms_threshold,
    )


def add_pre_post_processing(network: ir.Model, spec: ModelSpec, backend: Backend) -> ir.Model:
    decoder = create_decoder(spec)
    model = name_network_output(network)
    if decoder.has_nms:
        model = add_backend_nms(model, spec, backend)
    if spec.letterbox is None:
        return model
    transform = decoder.create_letterbox_transform(tuple(get_dimensions(model.graph.outputs[0])))
    model = add_column_mapping(model, transform, preserve_zero_rows=decoder.has_nms)
    return add_letterbox(model, spec.letterbox)


def verify_pre_post_processing(
    context: ExportContext, backend: Backend, spec: ModelSpec, network_content: bytes, content: bytes, filename: str
) -> list[Check]:
    """Verify each step separately on the backend, so that the network's rounding error cannot hide a fault."""
    context.progress("Verifying the whole file")
    create_runner = partial(backend.create_runner, strict_precision=True)
    samples = create_sample_inputs(spec, context.dataset, get_verification_shapes(spec, context.dynamic_axes))
    embedded_network = extract_network(content, spec, create_runner)
    checks = []

    if spec.letterbox:

        def run_original(images: np.ndarray) -> Outputs:
            return context.reference.original(images)[: context.exported_output_count]

        letterbox = verify_letterbox(content, spec, create_runner)
        original = prepend_letterbox(letterbox, run_original)
        network_reference = Reference(
            create_decoder(create_decoder(context.spec).get_exported_spec()),
            samples,
            prepend_letterbox(letterbox, create_runner(network_content)),
            original,
            original,
        )
        stage = f"the letterbox of {filename}"
        checks.append(network_reference.verify_outputs(embedded_network, stage, _SAME_NETWORK_TOLERANCE))

    runner = create_runner(content)
    stage = f"{filename} on {runner.runtime}"
    reference = Reference.from_forward(create_decoder(spec), samples, append_postprocessing(embedded_network, spec))
    checks.append(reference.verify_outputs(runner, stage))
    return checks + verify_nms_at_lower_threshold(reference, content, create_runner, stage, FP32)
