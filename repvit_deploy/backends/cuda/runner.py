"""The base of the GPU runners: streams, persistent buffers, overlapped uploads, CUDA graph replay and event timing."""

import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from repvit_deploy.backends.cuda import driver
from repvit_deploy.backends.cuda.driver import DeviceBuffer, call_driver, register_finalizer
from repvit_deploy.backends.cuda.transfers import PendingInference, TransferBuffers
from repvit_deploy.backends.runner import WARM_UP_RUN_COUNT, InputWriter, OutputCollector, Runner, Timer
from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.errors import UserError

Launch = Callable[[], object]  # enqueues one inference on the runner's stream
Result = TypeVar("Result")

_MAX_PENDING_COUNT = 2  # one batch runs while the next one is uploaded
_CU_STREAM_NON_BLOCKING = 1
_POISON_BYTE = 0x5A  # marks output memory that a launch did not write
_REPLAY_TOLERANCE = 0.01  # of the difference between the outputs for two inputs; it allows nondeterministic kernels
_NON_FINITE_SUBSTITUTE = 1e30
_CAPTURE_INPUT_SEED = 7919  # example inputs use small seeds


@dataclass
class IOBinding:
    input_buffer: DeviceBuffer
    output_buffers: list[DeviceBuffer]
    launch: Launch  # retained after a capture, because it can own memory that the graph uses
    replay: Launch | None = None

    def enqueue_inference(self) -> None:
        if self.replay is None:
            self.launch()
        else:
            self.replay()


def measure_gpu_peak_mib(function: Callable[[], object]) -> float:
    """Return the GPU memory that the result of `function` holds. The GPU runtimes retain their peak allocation."""
    free_bytes = driver.get_free_memory_bytes()
    _result = function()  # it must stay alive until the second query
    return (free_bytes - driver.get_free_memory_bytes()) / 2**20


class CudaRunner(Runner):
    """A subclass implements `bind_buffers`.

    With `use_cuda_graph`, the launch is captured for each input shape. If the capture fails, or its replay differs
    from a plain launch, the runner uses plain launches from then on.
    """

    device = "cuda"
    is_asynchronous = True

    def __init__(self, use_cuda_graph: bool = True) -> None:
        driver.require_gpu()
        self.stream = call_driver("cuStreamCreate", _CU_STREAM_NON_BLOCKING)
        self._upload_stream = call_driver("cuStreamCreate", _CU_STREAM_NON_BLOCKING)
        self.uses_cuda_graph = False
        self.is_graph_enabled = use_cuda_graph
        self._is_closed = False
        self._binding: IOBinding | None = None
        self._inferences: deque[PendingInference] = deque()  # the last user of each set of buffers, oldest first
        self._lock = threading.RLock()  # all callers share the buffers

    @abstractmethod
    def bind_buffers(self, images: np.ndarray, input_buffer: DeviceBuffer) -> IOBinding:
        """Allocate the outputs and prepare a launch that reads `input_buffer`, which has the shape of `images`."""

    def is_capturable(self) -> bool:
        """Return False if the current binding is known not to support graph capture."""
        return True

    def capture_graph(self, binding: IOBinding) -> Launch:
        """Capture `binding.launch` and return its replay. Any exception selects plain launches."""
        mode = driver.import_driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call_driver("cuStreamBeginCapture", self.stream, mode)
        try:
            binding.launch()
        finally:
            graph = register_finalizer(binding, "cuGraphDestroy", call_driver("cuStreamEndCapture", self.stream))
        executable = register_finalizer(binding, "cuGraphExecDestroy", call_driver("cuGraphInstantiate", graph, 0))
        return partial(call_driver, "cuGraphLaunch", executable, self.stream)

    def disable_cuda_graph(self) -> None:
        """Switch to plain launches. A subclass also resets the state that a failed capture leaves in its runtime."""
        self.is_graph_enabled = False

    def start_task(self, task: Callable[[], Result]) -> Callable[[], Result]:
        """Start `task`, which calls the runtime, after all earlier tasks. Return a function that waits for its result.

        A subclass whose runtime must be called from a single thread runs the tasks there.
        """
        result = task()
        return lambda: result

    def release_runtime(self) -> None:
        """Drop the runtime's objects, which hold GPU memory. No work is in progress."""

    def __call__(self, images: np.ndarray) -> Outputs:
        return self.submit_batch(images.shape, images.dtype, lambda array: np.copyto(array, images))()

    def submit_batch(self, shape: tuple[int, ...], dtype: np.dtype, write_input: InputWriter) -> OutputCollector:
        with self._lock:
            self.prepare_thread()
            binding = self._binding
            if binding is None or binding.input_buffer.shape != shape:
                del binding  # it would keep the old buffers allocated
                images = np.empty(shape, dtype)
                write_input(images)
                binding = self._get_binding(images)
                write_input = partial(np.copyto, src=images)
            buffers = self._acquire_buffers(binding)
            write_input(buffers.host_input)
            buffers.upload_input(self._upload_stream)
            inference = PendingInference(buffers, self.start_task(partial(self._enqueue_batch, binding, buffers)))
            self._inferences.append(inference)
            return inference.collect_outputs

    def close(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self.prepare_thread()
            self._release_binding()
            self._is_closed = True
            self.release_runtime()
            call_driver("cuStreamDestroy", self._upload_stream)
            call_driver("cuStreamDestroy", self.stream)

    def prepare_thread(self) -> None:
        """Make the CUDA context current in the calling thread, which holds the lock."""
        if self._is_closed:
            raise UserError(f"The model has been closed, and its {self.runtime} resources are released. Load it again.")
        driver.activate_context()

    def create_timer(self, images: np.ndarray) -> Timer:
        with self._lock:
            self.prepare_thread()
            binding = self._get_binding(images)
            self.start_task(partial(binding.input_buffer.write_array, images, self.stream))()
        start = register_finalizer(binding, "cuEventDestroy", call_driver("cuEventCreate", 0))
        end = register_finalizer(binding, "cuEventDestroy", call_driver("cuEventCreate", 0))

        def time_inference() -> float:
            call_driver("cuEventRecord", start, self.stream)
            binding.enqueue_inference()
            call_driver("cuEventRecord", end, self.stream)
            call_driver("cuEventSynchronize", end)
            return call_driver("cuEventElapsedTime", start, end) / 1000

        def measure_seconds() -> float:
            with self._lock:
                self.prepare_thread()
                return self.start_task(time_inference)()

        return measure_seconds

    def _acquire_buffers(self, binding: IOBinding) -> TransferBuffers:
        """Reuse the oldest buffers. Allocate more only for a caller that overlaps its batches."""
        inferences = self._inferences
        if inferences and (inferences[0].is_complete or len(inferences) == _MAX_PENDING_COUNT):
            return inferences.popleft().release_buffers()
        return TransferBuffers(binding.input_buffer, binding.output_buffers)

    def _enqueue_batch(self, binding: IOBinding, buffers: TransferBuffers) -> None:
        try:
            buffers.move_input(binding.input_buffer, self.stream)
            binding.enqueue_inference()
            buffers.download_outputs(binding.output_buffers, self.stream)
        except BaseException:  # the copies that were enqueued must end before `buffers` is reused or freed
            driver.import_driver().cuStreamSynchronize(self.stream)
            raise

    def _release_binding(self) -> None:
        """Free the buffers. A batch that has not been collected retains its outputs."""
        while self._inferences:
            self._inferences.popleft().release_buffers()
        self._binding = None

    def _get_binding(self, images: np.ndarray) -> IOBinding:
        if self._binding is None or self._binding.input_buffer.shape != images.shape:
            self._release_binding()
            self._binding = self.start_task(partial(self._create_binding, images))()
        return self._binding

    def _create_binding(self, images: np.ndarray) -> IOBinding:
        self.uses_cuda_graph = False
        binding = self._create_plain_binding(images)
        if not self.is_graph_enabled or not self.is_capturable():
            return binding
        replay = self._create_verified_replay(binding, images)
        if replay is None:
            del binding
            self.disable_cuda_graph()
            return self._create_plain_binding(images)
        binding.replay = replay
        self.uses_cuda_graph = True
        return binding

    def _create_plain_binding(self, images: np.ndarray) -> IOBinding:
        binding = self.bind_buffers(images, DeviceBuffer(images.shape, images.dtype))
        binding.input_buffer.write_array(images, self.stream)
        for _ in range(WARM_UP_RUN_COUNT):
            binding.launch()
        call_driver("cuStreamSynchronize", self.stream)
        return binding

    def _create_verified_replay(self, binding: IOBinding, images: np.ndarray) -> Launch | None:
        """Capture on a random input, and return the replay if it matches a plain launch on `images`.

        Work that a launch does on the host is not captured, so a replay can succeed and still return stale results.
        """
        expected_outputs = self._run_with_poisoned_outputs(binding, binding.launch, images)
        try:
            stale_outputs = self._run_with_poisoned_outputs(binding, binding.launch, _create_random_input(images))
            replay = self.capture_graph(binding)
            replayed_outputs = self._run_with_poisoned_outputs(binding, replay, images)
        except Exception:  # each runtime has its own exception types
            # A stream is unusable until its capture has ended. If none is in progress, the status code says so.
            driver.import_driver().cuStreamEndCapture(self.stream)
            call_driver("cuStreamSynchronize", self.stream)
            return None
        for replayed, expected, stale in zip(replayed_outputs, expected_outputs, stale_outputs, strict=True):
            tolerance = _REPLAY_TOLERANCE * _compute_max_difference(stale, expected)
            if _compute_max_difference(replayed, expected) > tolerance:
                return None
        return replay

    def _run_with_poisoned_outputs(self, binding: IOBinding, launch: Launch, images: np.ndarray) -> Outputs:
        for buffer in binding.output_buffers:
            buffer.fill_bytes(_POISON_BYTE, self.stream)
        binding.input_buffer.write_array(images, self.stream)
        launch()
        return self._read_outputs(binding)

    def _read_outputs(self, binding: IOBinding) -> Outputs:
        return [buffer.read_array(self.stream) for buffer in binding.output_buffers]


def _create_random_input(images: np.ndarray) -> np.ndarray:
    """Return an input with the shape and dtype of `images`, and other values."""
    values = np.random.default_rng(_CAPTURE_INPUT_SEED).random(images.shape, np.float32)
    return (values * (255 if images.dtype == np.uint8 else 1)).astype(images.dtype)


def _compute_max_difference(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.abs(_convert_to_finite(first) - _convert_to_finite(second)).max(initial=0))


def _convert_to_finite(values: np.ndarray) -> np.ndarray:
    limit = _NON_FINITE_SUBSTITUTE
    return np.nan_to_num(values.astype(np.float64), nan=limit, posinf=limit, neginf=-limit)
