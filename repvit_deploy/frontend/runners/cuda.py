"""PyTorch on the GPU. `run_on_device` takes and returns tensors, so that a caller can keep them in GPU memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from repvit_deploy.backends.runner import WARM_UP_RUN_COUNT, Runner, Timer
from repvit_deploy.core.arrays import Outputs
from repvit_deploy.frontend.runners import cuda_status

type Launch = Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class _Binding:
    input_buffer: Tensor
    launch: Launch


class TorchCudaRunner(Runner):
    runtime = "torch"
    device = "cuda"

    def __init__(self, module: nn.Module, use_cuda_graph: bool = False, use_torch_compile: bool = False) -> None:
        cuda_status.require_cuda()
        self.stream = torch.cuda.Stream()
        self.uses_cuda_graph = use_cuda_graph
        self._binding: _Binding | None = None
        module = module.to(cuda_status.DEVICE)
        self.module = torch.compile(module, dynamic=False) if use_torch_compile else module

    def __call__(self, images: np.ndarray) -> Outputs:
        return [output.cpu().numpy() for output in self.run_on_device(torch.from_numpy(images))]

    def run_on_device(self, images: Tensor) -> Sequence[Tensor]:
        """Return GPU tensors, ordered with the caller's current stream. The next call can overwrite them."""
        caller_stream = torch.cuda.current_stream()
        self.stream.wait_stream(caller_stream)
        with torch.cuda.stream(self.stream), torch.no_grad():
            binding = self._get_binding(images)
            binding.input_buffer.copy_(images)
            outputs = binding.launch()
        caller_stream.wait_stream(self.stream)
        return outputs

    def create_timer(self, images: np.ndarray) -> Timer:
        self(images)
        binding = self._binding
        assert binding is not None
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)

        def measure_seconds() -> float:
            with torch.cuda.stream(self.stream), torch.no_grad():
                start.record()
                binding.launch()
                end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1000

        return measure_seconds

    def _run_module(self, images: Tensor) -> Sequence[Tensor]:
        # Engines are built without TF32, and FP32 must mean the same here.
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            return self.module(images)

    def _get_binding(self, images: Tensor) -> _Binding:
        if self._binding is not None and self._binding.input_buffer.shape == images.shape:
            return self._binding
        self.stream.synchronize()
        input_buffer = torch.zeros(images.shape, dtype=images.dtype, device=cuda_status.DEVICE)
        launch: Launch = partial(self._run_module, input_buffer)
        for _ in range(WARM_UP_RUN_COUNT):
            launch()
        self.stream.synchronize()
        if self.uses_cuda_graph:
            launch = self._capture_graph(launch)
        self._binding = _Binding(input_buffer, launch)
        return self._binding

    def _capture_graph(self, launch: Launch) -> Launch:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self.stream):
            outputs = launch()

        def replay_graph() -> Sequence[Tensor]:
            graph.replay()
            return outputs

        return replay_graph
