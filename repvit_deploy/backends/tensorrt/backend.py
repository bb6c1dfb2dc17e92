"""TensorRT and TensorRT-RTX. Their ONNX files are simulated on onnxruntime, and compiled to engines with --trt."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from repvit_deploy.backends.base import (
    Backend,
    CompiledFileInfo,
    CompiledModel,
    Diagnostic,
    OnnxModel,
    RuleNames,
    TritonConfig,
)
from repvit_deploy.backends.conv_probe import CONV_INPUT_SHAPE, create_conv_model, verify_conv_output
from repvit_deploy.backends.cuda.gpu_info import find_gpu
from repvit_deploy.backends.installation import find_package_version
from repvit_deploy.backends.onnxruntime.backend import BACKEND as ORT_BACKEND
from repvit_deploy.backends.runner import Runner
from repvit_deploy.backends.tensorrt import library as libraries
from repvit_deploy.backends.tensorrt.engine_file import add_header, parse_header, strip_header
from repvit_deploy.backends.tensorrt.library import TENSORRT, TENSORRT_RTX, find_library, find_library_for_engine
from repvit_deploy.backends.tensorrt.runner import TensorRtRunner
from repvit_deploy.backends.tensorrt.validation import check_shape_bounds, check_ultralytics_header
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.files import compute_sha256
from repvit_deploy.core.options.export import ExportOptions
from repvit_deploy.core.spec import (
    Axis,
    Device,
    ModelSpec,
    Precision,
    ProgressCallback,
    ShapeBounds,
    compute_shape_bounds,
    ignore_progress,
)
from repvit_deploy.storage.manifest import Engine


class TensorRtBackend(Backend):
    name = "trt"
    runtime = ORT_BACKEND.runtime
    distribution_names = {
        TENSORRT: ("tensorrt", "tensorrt-cu13", "tensorrt-cu12"),
        TENSORRT_RTX: ("tensorrt-rtx", "tensorrt-rtx-cu13", "tensorrt-rtx-cu12"),
    }
    supported_precisions = ("fp32", "fp16", "int8")
    channel_alignment = 16  # of its INT8 kernels
    supports_hard_swish = False
    supports_nms_operator = False
    supports_uint8_operators = False
    is_simulated_on_cpu = True
    tuning_rule_sets = ((), *((*rules, "top-k") for rules in Backend.tuning_rule_sets))
    compiled_suffixes = (".engine", ".plan", ".trt")
    compiled_device = "cuda"
    compiled_format_name = "a TensorRT engine"

    def create_runner(
        self,
        model: OnnxModel,
        *,
        device: Device = "cpu",
        thread_count: int = 0,
        strict_precision: bool = False,
        profile_directory: Path | None = None,
    ) -> Runner:
        if device == "cuda":
            return ORT_BACKEND.create_runner(model, device=device)
        from repvit_deploy.backends.onnxruntime.runner import OrtRunner, create_session_options

        options = create_session_options(thread_count, profile_directory)
        # onnxruntime's integer kernels could saturate on full-range weights.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        return OrtRunner(model, options=options)

    def check_installation(self, options: ExportOptions | None = None) -> None:
        """An export needs the library only with --trt or --tune."""
        super().check_installation(options)
        if options is None:
            find_library()
            return
        if not options.compile_requested and not options.tune:
            return
        library = find_library()
        library.create_builder()
        if options.ultralytics_header:
            check_ultralytics_header(library, options.uint8_channel_order is not None, options.dynamic)
        if options.tune and (problem := library.runtime_problem):
            raise UserError(f"--tune times engines, and they cannot be run, because {problem}")

    def get_rewrite_rules(self, precision: Precision) -> RuleNames:
        return ("top-k",)  # the other rules have not been timed in an engine

    def quantize_model(self, calibrated: Any, config: Any) -> Any:
        from repvit_deploy.onnx_passes.quantization.shared_scales import quantize_with_shared_scales

        return quantize_with_shared_scales(calibrated, config)

    def supports_gpu(self, precision: str) -> bool:
        return True

    def find_gpu_problem(self) -> str | None:
        return ORT_BACKEND.find_gpu_problem()

    def get_triton_config(self, precision: Precision, engine: Engine | None = None) -> TritonConfig:
        if engine is not None:
            notes: tuple[str, ...] = ()
            if engine.library == TENSORRT_RTX:
                notes = ("Triton's TensorRT backend cannot load an engine of TensorRT-RTX's. Build it with TensorRT.",)
            return TritonConfig("tensorrt_plan", "model.plan", notes=notes, extract_model=strip_header)
        if precision == "int8":
            # onnxruntime's integer kernels differ from the simulation, and its TensorRT accelerator would build an
            # engine that nothing has verified.
            raise UserError(
                "Triton cannot serve an INT8 ONNX file for --target trt as it was verified. "
                "Add --trt to serve its engine, or export with --target ort."
            )
        return ORT_BACKEND.get_triton_config(precision)

    def get_diagnostics(self, torch_cuda_version: int | None) -> dict[str, Diagnostic]:
        return {"Building engines": _check_engine_build, "Running engines": _check_engine_run}

    def is_compilation_requested(self, options: ExportOptions) -> bool:
        return options.compile_requested

    def get_compiler_identity(self) -> str:
        versions = {
            library_name: [find_package_version(name) for name in self.distribution_names[library_name]]
            for library_name in libraries.list_installed_libraries()
        }
        gpu = None
        with suppress(UserError):  # `check_installation` reports a broken driver
            gpu = find_gpu()
        return repr((versions, gpu, os.environ.get("CUDA_VISIBLE_DEVICES")))

    def find_compiled_runtime_problem(self) -> str | None:
        return find_library().runtime_problem

    def get_shape_bounds(self, spec: ModelSpec, dynamic: tuple[Axis, ...], options: ExportOptions) -> ShapeBounds:
        if options.ultralytics_header:
            check_ultralytics_header(find_library(), spec.channel_order is not None, dynamic)
        bounds = compute_shape_bounds(spec, dynamic, options.min_shape, options.max_shape)
        check_shape_bounds(bounds, spec, dynamic)
        return bounds

    def check_onnx_support(self, onnx_content: bytes, input_shape: tuple[int, ...], progress: ProgressCallback) -> None:
        _build_static_engine(onnx_content, input_shape, progress)

    def compile_model(
        self,
        onnx_content: bytes,
        spec: ModelSpec,
        dynamic: tuple[Axis, ...],
        precision: Precision,
        options: ExportOptions,
        progress: ProgressCallback,
    ) -> CompiledModel:
        from repvit_deploy.backends.tensorrt.builder import build_engine
        from repvit_deploy.onnx_passes.editor import parse_model

        library = find_library()
        input_shapes = tuple(spec.get_input_shape(*shape) for shape in self.get_shape_bounds(spec, dynamic, options))
        progress(f"Building the engine with {library.name} {library.version}")
        content = build_engine(library, onnx_content, input_shapes, options.workspace, progress)
        if options.ultralytics_header:
            content = add_header(content, parse_model(onnx_content).metadata_props)
        report = Engine(
            library=library.name,
            version=library.version,
            gpu=library.gpu_name,
            onnx_sha256=compute_sha256(onnx_content),
            precision=precision,
            shapes=input_shapes,
            ultralytics_header=options.ultralytics_header,
            status="built, not run",
            not_run_reason=library.runtime_problem,
        )
        return CompiledModel(content, report)

    def create_compiled_runner(
        self,
        model: bytes | Path,
        report: Engine | None = None,
        *,
        thread_count: int = 0,
        strict_precision: bool = False,
        profile_directory: Path | None = None,
    ) -> TensorRtRunner:
        library = find_library_for_engine(report) if report else find_library()
        content = model if isinstance(model, bytes) else model.read_bytes()
        # A graph replay does not call the profiler.
        return TensorRtRunner(library, content, use_cuda_graph=profile_directory is None)

    def inspect_compiled_file(self, path: Path, report: Engine | None = None) -> CompiledFileInfo:
        content = path.read_bytes()
        runner = self.create_compiled_runner(content, report)
        return CompiledFileInfo(
            runtime=runner.runtime,
            input_name=runner.input_name,
            dtype=runner.get_dtype(runner.input_name).name,
            shape=runner.optimal_shape,
            dynamic=tuple(size == -1 for size in runner.declared_shape),
            metadata=parse_header(content),
        )


def _build_static_engine(onnx_content: bytes, input_shape: tuple[int, ...], progress: ProgressCallback) -> bytes:
    from repvit_deploy.backends.tensorrt.builder import build_engine

    return build_engine(find_library(), onnx_content, [input_shape] * 3, None, progress)


def _check_engine_build() -> str:
    _build_static_engine(create_conv_model(), CONV_INPUT_SHAPE, ignore_progress)
    library = find_library()
    return f"{library.name} {library.version}; a conv builds"


def _check_engine_run() -> str:
    library = find_library()
    if problem := library.runtime_problem:
        raise UserError(f"They are marked 'built, not run', because {problem}")
    engine = _build_static_engine(create_conv_model(), CONV_INPUT_SHAPE, ignore_progress)
    verify_conv_output(TensorRtRunner(library, engine))
    return f"A conv runs on the {library.gpu_name}"


BACKEND = TensorRtBackend()
