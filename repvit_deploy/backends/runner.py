"""The interface through which verification, timing and prediction execute a model."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import Device

Timer = Callable[[], float]  # runs the model once and returns the elapsed seconds
InputWriter = Callable[[np.ndarray], object]  # sets every element of an input array, and does not retain it
OutputCollector = Callable[[], Outputs]  # waits for one inference and returns its outputs
NodeTime = tuple[str, str, float]  # node name, operator, milliseconds
PROFILED_CALL_COUNT = 7
WARM_UP_RUN_COUNT = 3  # the first GPU runs allocate memory and select kernels, which graph capture forbids


class Runner(ABC):
    """A loaded model. A subclass sets `runtime` and implements `__call__`; the other methods are optional."""

    runtime: str
    device: Device = "cpu"
    uses_cuda_graph: bool | None = None  # whether the last call replayed a CUDA graph; None on a CPU
    is_asynchronous = False  # whether `submit_batch` returns while the inference is running

    @abstractmethod
    def __call__(self, images: np.ndarray) -> Outputs:
        """Run the model on `images`. The input and the outputs are in host memory."""

    def submit_batch(self, shape: tuple[int, ...], dtype: np.dtype, write_input: InputWriter) -> OutputCollector:
        """Start an inference on the array of `shape` and `dtype` that `write_input` fills, before this returns.

        If `is_asynchronous`, the array is pinned memory, a later batch can be submitted before this one is collected,
        and the outputs are never overwritten. Batches can be collected in any order, or not at all.
        """
        images = np.empty(shape, dtype)
        write_input(images)
        outputs = self(images)
        return lambda: outputs

    def close(self) -> None:  # noqa: B027
        """Free the memory that garbage collection would free late. The runner cannot be used afterwards."""

    def create_timer(self, images: np.ndarray) -> Timer:
        """Return a timer for one inference on `images`. On a GPU it excludes the copies to and from the host."""
        return create_wall_clock_timer(lambda: self(images))

    def limit_threads(self, thread_count: int) -> AbstractContextManager[None]:
        """Apply `thread_count` within the context, for a runtime whose thread count is process-wide."""
        return nullcontext()

    def measure_peak_memory_mib(self, images: np.ndarray) -> float | None:
        """Return the peak memory of one inference, or None if measuring it requires a fresh process."""
        return None

    def profile_nodes(self, images: np.ndarray) -> list[NodeTime]:
        """Return the node latencies of a few calls. The list is empty unless the runner was created for profiling."""
        return []

    def set_constant_inputs(self, image_input_name: str, constant_inputs: Mapping[str, np.ndarray]) -> None:
        """Feed the images to `image_input_name`, and `constant_inputs` to the model's other inputs."""
        raise UserError(f"The model has {len(constant_inputs) + 1} inputs, and the {self.runtime} runner supports one.")


def create_wall_clock_timer(function: Callable[[], object]) -> Timer:
    def measure_seconds() -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    return measure_seconds
