"""OpenVINO, on a CPU."""

from pathlib import Path
from typing import Any

from repvit_deploy.backends.base import Backend, Diagnostic, OnnxModel, RuleNames, TritonConfig
from repvit_deploy.backends.conv_probe import create_conv_model, verify_conv_output
from repvit_deploy.backends.installation import find_package_version
from repvit_deploy.backends.onnxruntime.backend import TRITON_CPU_INSTANCE, TRITON_PLATFORM
from repvit_deploy.backends.openvino.runner import OpenVinoRunner, import_openvino
from repvit_deploy.backends.runner import Runner
from repvit_deploy.core.options.export import ExportOptions
from repvit_deploy.core.spec import Device, Precision
from repvit_deploy.storage.manifest import Engine

_TRITON_ACCELERATOR = 'optimization { execution_accelerators { cpu_execution_accelerator { name: "openvino" } } }'


class OpenVinoBackend(Backend):
    name = "openvino"
    runtime = OpenVinoRunner.runtime
    display_name = "OpenVINO"
    supported_precisions = ("fp32", "fp16", "int8")
    has_stable_top_k = False
    has_inclusive_nms_threshold = True

    def create_runner(
        self,
        model: OnnxModel,
        *,
        device: Device = "cpu",
        thread_count: int = 0,
        strict_precision: bool = False,
        profile_directory: Path | None = None,
    ) -> Runner:
        return OpenVinoRunner(model, thread_count, strict_precision, enable_profiling=profile_directory is not None)

    def check_installation(self, options: ExportOptions | None = None) -> None:
        super().check_installation(options)
        import_openvino()

    def get_rewrite_rules(self, precision: Precision) -> RuleNames:
        return ("split", "upsample")

    def quantize_model(self, calibrated: Any, config: Any) -> Any:
        from repvit_deploy.onnx_passes.quantization.conv_inputs import quantize_conv_inputs

        return quantize_conv_inputs(calibrated, config)

    def get_triton_config(self, precision: Precision, engine: Engine | None = None) -> TritonConfig:
        """Use OpenVINO as the accelerator of Triton's onnxruntime backend.

        Triton's own OpenVINO backend fixes the batch at `max_batch_size`, and has no setting that disables BF16.
        """
        settings = (TRITON_CPU_INSTANCE, _TRITON_ACCELERATOR)
        if precision == "int8":  # its Q/DQ placement and its accuracy hold only on OpenVINO
            return TritonConfig(TRITON_PLATFORM, "model.onnx", required_settings=settings)
        return TritonConfig(TRITON_PLATFORM, "model.onnx", recommended_settings=settings)

    def get_diagnostics(self, torch_cuda_version: int | None) -> dict[str, Diagnostic]:
        return {"OpenVINO": _check_runtime}


def _check_runtime() -> str:
    verify_conv_output(OpenVinoRunner(create_conv_model(), strict_precision=True))
    return find_package_version("openvino") or import_openvino().__version__


BACKEND = OpenVinoBackend()
