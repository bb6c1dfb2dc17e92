"""Measure the coefficients of the cost model on the target, by timing chains of identical convolutions."""

from dataclasses import dataclass

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn

from repvit_deploy.backends.runner import Runner
from repvit_deploy.core.spec import OPSET, ignore_progress
from repvit_deploy.evaluation.latency.benchmark import BenchmarkCase, run_benchmark
from repvit_deploy.frontend.pruning.cost_model import CostCoefficients
from repvit_deploy.frontend.pruning.device import is_timed_on_gpu
from repvit_deploy.frontend.pruning.request import PruningRequest
from repvit_deploy.frontend.runners.cuda import TorchCudaRunner

_CHAIN_LENGTH = 16
_MEASUREMENT_SECONDS = 0.5
_ONNX_IR_VERSION = 8


@dataclass(frozen=True)
class _Probe:
    channel_count: int
    size: int
    kernel_size: int
    is_depthwise: bool = False

    @property
    def group_count(self) -> int:
        return self.channel_count if self.is_depthwise else 1

    @property
    def weight_shape(self) -> tuple[int, int, int, int]:
        return self.channel_count, self.channel_count // self.group_count, self.kernel_size, self.kernel_size

    def count_work(self) -> list[int]:
        """Return the launches, output elements, dense FLOPs and depthwise FLOPs of one convolution."""
        element_count = self.channel_count * self.size**2
        flops = 2 * element_count * self.weight_shape[1] * self.kernel_size**2
        return [1, element_count, 0, flops] if self.is_depthwise else [1, element_count, flops, 0]


# Each is dominated by one kind of work. A GPU needs larger ones before anything but the launches counts.
_CPU_PROBES = (_Probe(16, 8, 1), _Probe(16, 64, 1), _Probe(64, 16, 3), _Probe(32, 32, 3, True))
_GPU_PROBES = (_Probe(16, 8, 1), _Probe(16, 384, 1), _Probe(256, 64, 3), _Probe(128, 128, 3, True))


def measure_cost_coefficients(request: PruningRequest, batch_size: int, channel_alignment: int) -> CostCoefficients:
    probes = _GPU_PROBES if is_timed_on_gpu(request.backend) else _CPU_PROBES
    cases = []
    for probe in probes:
        images = np.zeros((1, probe.channel_count, probe.size, probe.size), np.float32)
        cases.append(BenchmarkCase("", "fp32", _create_probe_runner(probe, request), images))
    timings = run_benchmark(cases, request.thread_count, _MEASUREMENT_SECONDS, ignore_progress)
    work = np.array([probe.count_work() for probe in probes], float)
    return fit_cost_coefficients(work, np.array([row.median_ms for row in timings]), batch_size, channel_alignment)


def fit_cost_coefficients(
    work: np.ndarray, latencies: np.ndarray, batch_size: int, channel_alignment: int
) -> CostCoefficients:
    """Solve `work @ unit_times = latencies`. If noise makes a unit time negative, return the default coefficients."""
    launch_time, element_time, flop_time, depthwise_time = np.linalg.solve(work, latencies)
    if min(launch_time, flop_time) <= 0:
        return CostCoefficients(channel_alignment)
    return CostCoefficients(
        channel_alignment,
        launch_cost=float(launch_time / flop_time / batch_size),
        output_cost=float(max(element_time / flop_time, 0)),
        depthwise_factor=float(max(depthwise_time / flop_time, 1)),
    )


def _create_probe_runner(probe: _Probe, request: PruningRequest) -> Runner:
    if not is_timed_on_gpu(request.backend):
        return request.backend.create_deployed_runner(_create_onnx_chain(probe), "fp32", request.thread_count)
    return TorchCudaRunner(_HalfChain(probe), use_cuda_graph=True)


def _create_onnx_chain(probe: _Probe) -> bytes:
    generator = np.random.default_rng(0)
    pads = [probe.kernel_size // 2] * 4
    nodes = []
    constants = []
    for index in range(_CHAIN_LENGTH):
        weight = generator.standard_normal(probe.weight_shape, np.float32)
        constants.append(numpy_helper.from_array(weight, f"w{index}"))
        inputs = [f"x{index}", f"w{index}"]
        nodes.append(
            helper.make_node(
                "Conv", inputs, [f"y{index}"], group=probe.group_count, pads=pads, kernel_shape=weight.shape[2:]
            )
        )
        nodes.append(helper.make_node("Relu", [f"y{index}"], [f"x{index + 1}"]))
    shape = 1, probe.channel_count, probe.size, probe.size
    first, last = (helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, shape) for n in (0, _CHAIN_LENGTH))
    graph = helper.make_graph(nodes, "chain", [first], [last], constants)
    model = helper.make_model(graph, ir_version=_ONNX_IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)])
    return model.SerializeToString()


class _HalfChain(nn.Module):
    def __init__(self, probe: _Probe) -> None:
        super().__init__()
        count = probe.channel_count
        conv = nn.Conv2d(count, count, probe.kernel_size, padding=probe.kernel_size // 2, groups=probe.group_count)
        self.conv = conv.to(torch.float16, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        values = images.to(torch.float16, memory_format=torch.channels_last)
        for _ in range(_CHAIN_LENGTH):
            values = self.conv(values).relu()
        return [values]
