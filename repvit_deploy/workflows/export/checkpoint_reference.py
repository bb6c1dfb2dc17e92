"""The checkpoint as the reference for exported files: directly, or through outputs that the run stores."""

from dataclasses import dataclass
from functools import partial

from repvit_deploy.backends.registry import get_backend
from repvit_deploy.core.arrays import ForwardFunction
from repvit_deploy.core.options.export import ExportOptions
from repvit_deploy.core.spec import Axis, ModelSpec, Precision, Shape
from repvit_deploy.data.samples import create_sample_inputs
from repvit_deploy.evaluation.equivalence.pre_post_processing import (
    PrePostProcessing,
    append_postprocessing,
    extract_network,
    has_pre_post_processing,
    prepend_letterbox,
    verify_letterbox,
)
from repvit_deploy.evaluation.equivalence.reference import TOLERANCES
from repvit_deploy.evaluation.equivalence.reference_outputs import ReferenceOutputs
from repvit_deploy.storage.manifest import Check
from repvit_deploy.storage.transaction import VerifiedArtifact
from repvit_deploy.tasks.decoders import create_decoder
from repvit_deploy.workflows.export.artifacts import VerificationCriteria
from repvit_deploy.workflows.export.context import ExportContext
from repvit_deploy.workflows.export.onnx_export import export_onnx_file
from repvit_deploy.workflows.export.pre_post_processing import get_exported_spec
from repvit_deploy.workflows.export.precision import create_validator


@dataclass(frozen=True)
class CheckpointReference:
    """Implements `ReferenceModel`."""

    context: ExportContext
    options: ExportOptions
    name: None = None

    @property
    def spec(self) -> ModelSpec:
        return get_exported_spec(self.context, self.options)

    @property
    def dynamic_axes(self) -> tuple[Axis, ...]:
        return self.context.dynamic_axes

    def create_fp16_onnx(self) -> bytes:
        return export_onnx_file(self.context, self.options.model_copy(update={"precision": "fp16"})).content

    def create_criteria(self, onnx_content: bytes, precision: Precision, shapes: list[Shape]) -> VerificationCriteria:
        context = self.context
        spec = self.spec
        options = self.options.model_copy(update={"precision": precision})
        processing = None
        if has_pre_post_processing(spec):
            letterbox = verify_letterbox(onnx_content, spec, get_backend(options.resolved_target).create_runner)

            def wrap_network(network: ForwardFunction) -> ForwardFunction:
                return append_postprocessing(prepend_letterbox(letterbox, network), spec)

            processing = PrePostProcessing(spec, wrap_network)
            samples = create_sample_inputs(spec, context.dataset, shapes)
            reference = context.reference.wrap_model(create_decoder(spec), samples, wrap_network)
        else:
            reference = context.create_reference(shapes)
        validator = create_validator(context, options, context.reference.original, processing)
        return VerificationCriteria(reference, TOLERANCES.get(precision), validator)

    def verify_stored_outputs(self, forward: ForwardFunction, stage: str, precision: Precision) -> list[Check]:
        return []


def record_reference_outputs(context: ExportContext, options: ExportOptions, onnx_content: bytes) -> VerifiedArtifact:
    """Record the checkpoint's outputs on a few images, with the errors of `onnx_content` against them."""
    spec = get_exported_spec(context, options)
    create_runner = partial(get_backend(options.resolved_target).create_runner, strict_precision=True)
    forward = prepend_letterbox(verify_letterbox(onnx_content, spec, create_runner), _get_recording_forward(context))
    outputs = ReferenceOutputs.record_outputs(forward, spec, context.dataset if options.keep_images else None)
    return outputs.create_artifact(extract_network(onnx_content, spec, create_runner))


def _get_recording_forward(context: ExportContext) -> ForwardFunction:
    """Only the outputs of the first images are stored, so a large batch runs at a small batch size if it can."""
    small_context = context.small_batch_context
    has_batch_axes = all(output.shape[:1] == (context.spec.batch,) for output in context.reference.expected_outputs[0])
    if small_context is None or not has_batch_axes:
        return context.reference.original
    return lambda images: small_context.reference.original(images[: small_context.spec.batch])
