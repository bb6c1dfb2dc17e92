"""onnxruntime, on a CPU or a GPU. It is also the reference backend."""

from functools import partial
from pathlib import Path
from typing import Any

from repvit_deploy.backends.base import Backend, Diagnostic, OnnxModel, RuleNames, TritonConfig
from repvit_deploy.backends.runner import Runner
from repvit_deploy.core.spec import Device, Precision
from repvit_deploy.storage.manifest import Engine

UNINSTALL_COMMAND = "pip uninstall -y onnxruntime onnxruntime-gpu"
TRITON_PLATFORM = "onnxruntime_onnx"
TRITON_CPU_INSTANCE = "instance_group { kind: KIND_CPU }"
_TRITON_DISABLE_TF32 = (
    "optimization { execution_accelerators { gpu_execution_accelerator "
    '{ name: "cuda" parameters { key: "use_tf32" value: "0" } } } }'
)


class OrtBackend(Backend):
    name = "ort"
    runtime = "onnxruntime"
    distribution_names = {"onnxruntime": ("onnxruntime-gpu", "onnxruntime")}
    supported_precisions = ("fp32", "fp16", "int8")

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
            from repvit_deploy.backends.onnxruntime.cuda_runner import OrtCudaRunner

            return OrtCudaRunner(model)
        from repvit_deploy.backends.onnxruntime.runner import OrtRunner

        return OrtRunner(model, thread_count, profile_directory)

    def get_rewrite_rules(self, precision: Precision) -> RuleNames:
        if precision == "int8":
            return ("split", "upsample")
        return ("split", "upsample", "concat")

    def quantize_model(self, calibrated: Any, config: Any) -> Any:
        from repvit_deploy.onnx_passes.quantization.integer_chain import quantize_integer_chain

        return quantize_integer_chain(calibrated, config)

    def supports_gpu(self, precision: str) -> bool:
        return precision != "int8"  # the CUDA provider has no integer convolution

    def find_gpu_problem(self) -> str | None:
        from repvit_deploy.backends.onnxruntime.cuda_provider import find_cuda_provider_problem

        return find_cuda_provider_problem()

    def get_triton_config(self, precision: Precision, engine: Engine | None = None) -> TritonConfig:
        if self.supports_gpu(precision):
            return TritonConfig(TRITON_PLATFORM, "model.onnx", recommended_settings=(_TRITON_DISABLE_TF32,))
        return TritonConfig(TRITON_PLATFORM, "model.onnx", required_settings=(TRITON_CPU_INSTANCE,))

    def get_diagnostics(self, torch_cuda_version: int | None) -> dict[str, Diagnostic]:
        from repvit_deploy.backends.onnxruntime.diagnostics import check_cpu_provider, check_cuda_provider

        return {
            "onnxruntime": check_cpu_provider,
            "onnxruntime on the GPU": partial(check_cuda_provider, torch_cuda_version),
        }


BACKEND = OrtBackend()
