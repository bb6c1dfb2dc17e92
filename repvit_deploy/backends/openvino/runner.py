"""OpenVINO on the CPU."""

from typing import Any

import numpy as np

from repvit_deploy.backends.base import OnnxModel
from repvit_deploy.backends.runner import PROFILED_CALL_COUNT, NodeTime, Runner
from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.installation import get_project_path


def import_openvino() -> Any:
    try:
        import openvino
    except ImportError as error:
        raise UserError(
            "OpenVINO is not installed. "
            f"In the repvit-deploy checkout, run: pip install '{get_project_path()}[openvino]'"
        ) from error
    return openvino


class OpenVinoRunner(Runner):
    """By default OpenVINO computes in BF16 on a CPU that supports it. `strict_precision` forces FP32."""

    runtime = "openvino"

    def __init__(
        self, model: OnnxModel, thread_count: int = 0, strict_precision: bool = False, enable_profiling: bool = False
    ) -> None:
        core = import_openvino().Core()
        config = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": thread_count,
            "ENABLE_CPU_PINNING": False,  # pinning would keep this thread on one core for the other benchmark cases
            "PERF_COUNT": enable_profiling,
        }
        if strict_precision:
            config["INFERENCE_PRECISION_HINT"] = "f32"
        self.request = core.compile_model(core.read_model(model=model), "CPU", config).create_infer_request()

    def __call__(self, images: np.ndarray) -> Outputs:
        return list(self.request.infer([images], share_inputs=True).to_tuple())

    def profile_nodes(self, images: np.ndarray) -> list[NodeTime]:
        for _ in range(PROFILED_CALL_COUNT):
            self(images)
        return [
            (node.node_name, node.node_type, 1000 * node.real_time.total_seconds())
            for node in self.request.profiling_info
        ]
