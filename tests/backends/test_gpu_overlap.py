"""Overlapped batches on a real GPU. The kernel is slow, so that the host runs ahead and any buffer race shows."""

import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from repvit_deploy.backends.cuda import driver
from repvit_deploy.backends.cuda.driver import DeviceBuffer, call_driver
from repvit_deploy.backends.cuda.runner import CudaRunner, IOBinding
from repvit_deploy.backends.cuda.worker_thread import WorkerThread

pytestmark = pytest.mark.gpu

FRAME_SHAPE = (1, 720, 1280, 3)
CYCLES_PER_MILLISECOND = 1_500_000


def view_as_tensor(buffer):
    interface = {"shape": buffer.shape, "typestr": buffer.dtype.str, "data": (buffer.address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


class SlowRunner(CudaRunner):
    """Computes ~x - x, and reads x both before and after a delay."""

    runtime = "slow"

    def __init__(self, delay_ms=2, use_cuda_graph=True):
        super().__init__(use_cuda_graph)
        self.delay_cycles = delay_ms * CYCLES_PER_MILLISECOND

    def bind_buffers(self, images, input_buffer):
        output_buffer = DeviceBuffer(images.shape, images.dtype)
        input_tensor, output_tensor = view_as_tensor(input_buffer), view_as_tensor(output_buffer)
        stream = torch.cuda.ExternalStream(int(self.stream))
        delay_cycles = self.delay_cycles

        def launch_kernels():
            with torch.cuda.stream(stream):
                torch.bitwise_not(input_tensor, out=output_tensor)
                torch.cuda._sleep(delay_cycles)
                output_tensor.sub_(input_tensor)

        return IOBinding(input_buffer, [output_buffer], launch_kernels)


class ThreadedSlowRunner(SlowRunner):
    """Launches from a worker thread, as `OrtCudaRunner` does."""

    def __init__(self, **options):
        super().__init__(**options)
        self.worker = WorkerThread()

    def start_task(self, task):
        return self.worker.submit_task(task).result

    def release_runtime(self):
        self.worker.stop_thread()


def create_frames(count):
    return [np.random.default_rng(seed).integers(256, size=FRAME_SHAPE, dtype=np.uint8) for seed in range(count)]


def submit_frame(runner, frame):
    return runner.submit_batch(frame.shape, frame.dtype, lambda array: np.copyto(array, frame))


def assert_overlapped_outputs(runner, frames):
    collectors = [submit_frame(runner, frame) for frame in frames]
    outputs = [collect_outputs()[0] for collect_outputs in collectors]
    for index, (output, frame) in enumerate(zip(outputs, frames, strict=True)):
        assert np.array_equal(output, ~frame - frame), f"frame {index}"


def is_stream_busy(stream):
    (status,) = driver.import_driver().cuStreamQuery(stream)
    assert status.name in ("CUDA_SUCCESS", "CUDA_ERROR_NOT_READY")
    return status.name == "CUDA_ERROR_NOT_READY"


@pytest.mark.parametrize("runner_class", [SlowRunner, ThreadedSlowRunner])
@pytest.mark.parametrize("use_cuda_graph", [False, True])
@pytest.mark.parametrize("delay_ms", [0, 5])
def test_overlapped_frames_return_their_own_outputs(runner_class, use_cuda_graph, delay_ms):
    runner = runner_class(delay_ms=delay_ms, use_cuda_graph=use_cuda_graph)
    assert_overlapped_outputs(runner, create_frames(16))
    assert runner.uses_cuda_graph is use_cuda_graph
    runner.close()


@pytest.mark.parametrize("runner_class", [SlowRunner, ThreadedSlowRunner])
def test_threads_that_overlap_their_frames_get_their_own_outputs(runner_class):
    runner = runner_class()
    frames = create_frames(32)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda start: assert_overlapped_outputs(runner, frames[start::4]), range(4)))
    assert runner.uses_cuda_graph is True
    runner.close()


def test_next_upload_ends_while_the_previous_inference_runs():
    runner = SlowRunner(delay_ms=200)
    frames = create_frames(2)
    assert_overlapped_outputs(runner, frames)  # allocations can synchronize
    collect_first_outputs = submit_frame(runner, frames[0])
    call_driver("cuEventRecord", first_end := call_driver("cuEventCreate", 0), runner.stream)
    collect_second_outputs = submit_frame(runner, frames[1])
    call_driver("cuStreamSynchronize", runner._upload_stream)
    assert driver.import_driver().cuEventQuery(first_end)[0].name == "CUDA_ERROR_NOT_READY"
    assert np.array_equal(collect_first_outputs()[0], ~frames[0] - frames[0])
    assert is_stream_busy(runner.stream)  # collecting the first frame did not wait for the second
    assert np.array_equal(collect_second_outputs()[0], ~frames[1] - frames[1])
    call_driver("cuEventDestroy", first_end)
    runner.close()


def test_input_is_pinned_and_outputs_are_pageable():
    def is_pinned(array):
        return driver.import_driver().cuMemHostGetFlags(array.ctypes.data)[0].name == "CUDA_SUCCESS"

    runner = SlowRunner()
    runner(create_frames(1)[0])
    observations = []
    (output,) = runner.submit_batch(
        FRAME_SHAPE, np.dtype(np.uint8), lambda array: observations.append(is_pinned(array))
    )()
    assert observations == [True]
    assert not is_pinned(output)
    runner.close()


def test_host_and_gpu_memory_are_flat_over_frames_and_over_runners():
    frames = create_frames(3)

    def run_frames(runner_count, repeat_count):
        for _ in range(runner_count):
            runner = ThreadedSlowRunner(delay_ms=0)
            for _ in range(repeat_count):
                assert_overlapped_outputs(runner, frames)
            runner.close()
        gc.collect()
        return np.array([psutil.Process().memory_info().rss, -driver.get_free_memory_bytes()])

    initial_bytes = run_frames(3, 3)
    max_growth = 40 * frames[0].nbytes  # half of one frame per runner; malloc retains some freed memory
    assert (run_frames(80, 1) - initial_bytes < max_growth).all()
    assert (run_frames(1, 200) - initial_bytes < max_growth).all()
