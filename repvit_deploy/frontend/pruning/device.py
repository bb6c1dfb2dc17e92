"""Select and configure the device that pruning computes on."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from repvit_deploy.backends.base import Backend
from repvit_deploy.core.arrays import ForwardFunction, Outputs
from repvit_deploy.frontend.graph.graph import Graph
from repvit_deploy.frontend.graph.mixed_precision import build_device_module
from repvit_deploy.frontend.runners import cuda_status


def select_training_device() -> str:
    return "cpu" if cuda_status.find_torch_cuda_problem() else cuda_status.DEVICE


def is_timed_on_gpu(backend: Backend) -> bool:
    return backend.compiled_device == "cuda" and select_training_device() != "cpu"


@contextmanager
def disable_tf32(device: str) -> Iterator[None]:
    """Compute FP32 convolutions and matrix products at full precision on `device`.

    TF32 has a relative error of 1e-3. That is as large as the ridge terms of the importance estimate and the refit,
    and it would make the measured accuracy differ from that of the exported file.
    """
    if device == "cpu":
        yield
        return
    matmul_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        # No benchmarking: every candidate has new shapes, for which cuDNN would time its kernels again.
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)


def create_forward_function(graph: Graph, device: str) -> ForwardFunction:
    """Return a function that runs `graph` on `device`, with its input and outputs in host memory."""
    module = build_device_module(graph, device, channels_last=True)

    @torch.no_grad()
    def run_module(images: np.ndarray) -> Outputs:
        inputs = torch.from_numpy(images).to(device, memory_format=torch.channels_last)
        return [output.cpu().numpy() for output in module(inputs)]

    return run_module
