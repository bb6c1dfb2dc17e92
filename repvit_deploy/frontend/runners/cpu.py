"""PyTorch on the CPU."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from repvit_deploy.backends.runner import Runner
from repvit_deploy.core.arrays import Outputs
from repvit_deploy.frontend.graph.float64 import Float64Mode, PerturbedFloat64Mode


class TorchRunner(Runner):
    runtime = "torch"

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, images: np.ndarray) -> Outputs:
        with torch.no_grad():
            outputs = self.module(torch.tensor(images))  # a copy, because a forward pass can modify its input
        if not isinstance(outputs, tuple | list):
            outputs = [outputs]
        return [output.numpy() for output in outputs]

    @contextmanager
    def limit_threads(self, thread_count: int) -> Iterator[None]:
        previous_thread_count = torch.get_num_threads()
        torch.set_num_threads(thread_count)
        try:
            yield
        finally:
            torch.set_num_threads(previous_thread_count)

    def measure_peak_memory_mib(self, images: np.ndarray) -> float:
        """Return the size of the weights plus the peak size of the live intermediate tensors."""
        tracker = _PeakMemoryTracker()
        with tracker:
            self(images)
        weight_bytes = sum(weight.nbytes for weight in (*self.module.parameters(), *self.module.buffers()))
        return (tracker.peak_bytes + weight_bytes) / 2**20


class Float64Runner(TorchRunner):
    def __init__(self, module: nn.Module, add_jitter: bool = False) -> None:
        super().__init__(module)
        self._mode_class = PerturbedFloat64Mode if add_jitter else Float64Mode

    def __call__(self, images: np.ndarray) -> Outputs:
        with self._mode_class():
            return super().__call__(images)


class _PeakMemoryTracker(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = 0
        self._live_storage_bytes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            self._live_storage_bytes[storage] = storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, sum(self._live_storage_bytes.values()))
        return result
