"""An ONNX file as the reference for its compiled model, when the checkpoint is unavailable."""

from functools import partial

from repvit_deploy.backends.registry import get_backend, get_reference_backend
from repvit_deploy.core.arrays import ForwardFunction
from repvit_deploy.core.spec import Precision, Shape
from repvit_deploy.data.dataset import DatasetSubset
from repvit_deploy.data.samples import create_sample_inputs, get_verification_shapes
from repvit_deploy.evaluation.accuracy.validator import MAX_VALIDATION_IMAGES, AccuracyValidator, create_fp16_validator
from repvit_deploy.evaluation.equivalence.pre_post_processing import (
    append_postprocessing,
    extract_network,
    has_pre_post_processing,
)
from repvit_deploy.evaluation.equivalence.reference import Reference
from repvit_deploy.evaluation.equivalence.reference_outputs import get_engine_tolerance
from repvit_deploy.inference.model_file import translate_runtime_errors
from repvit_deploy.onnx_passes.editor import parse_model, serialize_model
from repvit_deploy.storage.manifest import Check
from repvit_deploy.tasks.decoders import create_decoder
from repvit_deploy.workflows.export.artifacts import ExportJob, VerificationCriteria
from repvit_deploy.workflows.export.fp16 import convert_and_verify_fp16
from repvit_deploy.workflows.export.onnx_source import OnnxSource

_PARTS_AFTER_NMS = ("detected boxes", "detected scores", "detected extras", "choice of boxes")


class OnnxReference:
    """Implements `ReferenceModel`."""

    def __init__(self, source: OnnxSource, job: ExportJob) -> None:
        self.name = source.name
        self.spec = source.spec
        self.dynamic_axes = source.report.dynamic
        self._source = source
        self._job = job

        # A CPU runtime that the file was exported for need not be installed where it is compiled.
        backend = get_backend(source.report.target)
        if not backend.is_simulated_on_cpu:
            backend = get_reference_backend()
        with translate_runtime_errors(source.name):
            create_runner = partial(backend.create_runner, strict_precision=True)
            self._network = extract_network(source.content, source.spec, create_runner)
        self._forward = self._network
        if has_pre_post_processing(source.spec):
            self._forward = append_postprocessing(self._network, source.spec)

    def verify_source(self) -> list[Check]:
        return self._verify_network(self._network, self.name, self._source.report.precision)

    def verify_stored_outputs(self, forward: ForwardFunction, stage: str, precision: Precision) -> list[Check]:
        if has_pre_post_processing(self.spec):  # the stored outputs are the network's, which `forward` does not expose
            return []
        return self._verify_network(forward, stage, precision)

    def create_fp16_onnx(self) -> bytes | None:
        if self._source.report.precision != "fp32":
            return None
        job = self._job
        job.progress("Converting to FP16")
        model = parse_model(self._source.content)
        for index, node in enumerate(model.graph):  # other exporters leave nodes unnamed
            node.name = node.name or f"/{node.op_type}_{index}"
        reference = self._create_reference(get_verification_shapes(self.spec, self.dynamic_axes))
        validator = create_fp16_validator(self.spec, job.dataset, self._forward)
        return serialize_model(convert_and_verify_fp16(model, reference, validator, job.dataset, job.options).model)

    def create_criteria(self, onnx_content: bytes, precision: Precision, shapes: list[Shape]) -> VerificationCriteria:
        tolerance = None  # only the reference outputs say how far INT8 may deviate
        if precision != "int8" or self._source.reference_outputs is not None:
            tolerance = get_engine_tolerance(self._source.report.precision, precision)
        return VerificationCriteria(self._create_reference(shapes), tolerance, self._create_validator(precision))

    def _verify_network(self, network: ForwardFunction, stage: str, precision: Precision) -> list[Check]:
        outputs = self._source.reference_outputs
        if outputs is None:
            return []
        tolerance = get_engine_tolerance(self._source.report.precision, precision)
        reference = outputs.create_reference(self._source.baseline_errors)
        return [reference.verify_outputs(outputs.add_subsampling(network), stage, tolerance)]

    def _create_reference(self, shapes: list[Shape]) -> Reference:
        network_errors = self._source.baseline_errors
        baseline_errors = dict.fromkeys(_PARTS_AFTER_NMS, max(network_errors.values(), default=0)) | network_errors
        samples = create_sample_inputs(self.spec, self._job.dataset, shapes)
        return Reference.from_forward(create_decoder(self.spec), samples, self._forward, baseline_errors)

    def _create_validator(self, precision: Precision) -> AccuracyValidator | None:
        dataset = self._job.dataset
        if precision == "fp16":
            return create_fp16_validator(self.spec, dataset, self._forward)
        if precision == "fp32" or dataset is None:
            return None
        images = DatasetSubset(dataset, dataset.held_out[:MAX_VALIDATION_IMAGES], self.spec)
        return AccuracyValidator(self.spec, images, self._forward, dataset)
