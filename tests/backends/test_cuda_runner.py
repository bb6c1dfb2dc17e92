"""The shared `CudaRunner`. Each test runs on the fake driver, and with `-m gpu` on a real GPU."""

import gc
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fakes import clear_hardware_caches, install_fake_cuda_driver

from repvit_deploy import UserError
from repvit_deploy.backends.cuda import driver
from repvit_deploy.backends.cuda.driver import DeviceBuffer, call_driver
from repvit_deploy.backends.cuda.runner import CudaRunner, IOBinding


@pytest.fixture(autouse=True, params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def cuda_driver(request, monkeypatch):
    clear_hardware_caches()
    yield install_fake_cuda_driver(monkeypatch) if request.param == "fake" else None
    clear_hardware_caches()


class CopyRunner(CudaRunner):
    """Computes the identity with two device-to-device copies."""

    runtime = "copy"
    launch_count = 0

    def bind_buffers(self, images, input_buffer):
        staging_buffer = DeviceBuffer(images.shape, images.dtype)
        output_buffer = DeviceBuffer(images.shape, images.dtype)

        def launch_copies():
            self.launch_count += 1
            self.stage_input(staging_buffer, input_buffer)
            self.copy_buffer(output_buffer, staging_buffer)

        return IOBinding(input_buffer, [output_buffer], launch_copies)

    def stage_input(self, staging_buffer, input_buffer):
        self.copy_buffer(staging_buffer, input_buffer)

    def copy_buffer(self, destination, source):
        call_driver("cuMemcpyDtoDAsync", destination.address, source.address, source.byte_count, self.stream)

    def is_capturing(self):
        return bool(int(call_driver("cuStreamIsCapturing", self.stream)))


class SynchronizingRunner(CopyRunner):
    def stage_input(self, staging_buffer, input_buffer):
        super().stage_input(staging_buffer, input_buffer)
        call_driver("cuStreamSynchronize", self.stream)


class RaisingRunner(CopyRunner):
    def stage_input(self, staging_buffer, input_buffer):
        if self.is_capturing():
            raise RuntimeError("This runtime does not support capture.")
        super().stage_input(staging_buffer, input_buffer)


class StaleReplayRunner(CopyRunner):
    """Its graph lacks the first copy, so a replay returns the input of the last plain launch."""

    def stage_input(self, staging_buffer, input_buffer):
        if not self.is_capturing():
            super().stage_input(staging_buffer, input_buffer)


class UnwrittenOutputRunner(CopyRunner):
    """Its graph writes the staging buffer and not the output."""

    def bind_buffers(self, images, input_buffer):
        binding = super().bind_buffers(images, input_buffer)
        self.output_buffer = binding.output_buffers[0]
        return binding

    def copy_buffer(self, destination, source):
        if not (self.is_capturing() and destination is self.output_buffer):
            super().copy_buffer(destination, source)


def create_input(seed, shape=(1, 3, 8, 8), dtype=np.float32):
    return (255 * np.random.default_rng(seed).random(shape)).astype(dtype)


def assert_returns_each_input(runner, shape=(1, 3, 8, 8), dtype=np.float32):
    inputs = [create_input(seed, shape, dtype) for seed in range(3)]
    outputs = [runner(images)[0] for images in inputs]
    np.testing.assert_array_equal(outputs, inputs)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_graph_replay_follows_each_new_input(dtype):
    runner = CopyRunner()
    runner(create_input(9, dtype=dtype))
    launch_count = runner.launch_count
    assert_returns_each_input(runner, dtype=dtype)
    assert runner.uses_cuda_graph is True
    assert runner.launch_count == launch_count


def test_runner_without_graph_launches_for_each_call():
    runner = CopyRunner(use_cuda_graph=False)
    runner(create_input(9))
    launch_count = runner.launch_count
    assert_returns_each_input(runner)
    assert runner.uses_cuda_graph is False
    assert runner.launch_count == launch_count + 3


@pytest.mark.parametrize("runner_class", [SynchronizingRunner, RaisingRunner, StaleReplayRunner, UnwrittenOutputRunner])
def test_unusable_graph_falls_back_to_plain_launches(runner_class):
    runner = runner_class()
    assert_returns_each_input(runner)
    assert runner.uses_cuda_graph is False
    assert not runner.is_capturing()
    assert 0 < runner.create_timer(create_input(0))() < math.inf
    other_runner = CopyRunner()
    assert_returns_each_input(other_runner)
    assert other_runner.uses_cuda_graph is True


def test_new_shape_is_bound_and_captured_again():
    runner = CopyRunner()
    for shape in [(1, 3, 8, 8), (4, 3, 16, 8), (1, 3, 8, 8)]:
        assert_returns_each_input(runner, shape)
        assert runner.uses_cuda_graph is True


def test_timer_launches_once_for_each_measurement():
    runner = CopyRunner(use_cuda_graph=False)
    timer = runner.create_timer(create_input(0))
    launch_count = runner.launch_count
    assert all(0 < timer() < math.inf for _ in range(4))
    assert runner.launch_count == launch_count + 4


def test_runner_works_from_other_threads():
    runner = CopyRunner()
    timer = runner.create_timer(create_input(0))
    with ThreadPoolExecutor(1) as executor:  # a new thread has no current context
        assert executor.submit(timer).result() > 0
    inputs = [create_input(seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as executor:
        outputs = [output for (output,) in executor.map(runner, inputs)]
    np.testing.assert_array_equal(outputs, inputs)


def submit_input(runner, images):
    return runner.submit_batch(images.shape, images.dtype, lambda array: np.copyto(array, images))


@pytest.mark.parametrize("use_cuda_graph", [False, True])
@pytest.mark.parametrize("pending_count", [2, 3, 12])
def test_overlapped_batches_return_their_own_outputs(use_cuda_graph, pending_count):
    runner = CopyRunner(use_cuda_graph)
    inputs = [create_input(seed) for seed in range(12)]
    collectors, outputs = [], []
    for images in inputs:
        collectors.append(submit_input(runner, images))
        if len(collectors) == pending_count:
            outputs += collectors.pop(0)()
    for collect_outputs in collectors:
        outputs += collect_outputs()
    np.testing.assert_array_equal(outputs, inputs)
    assert runner.uses_cuda_graph is use_cuda_graph


def test_pending_batch_survives_an_abandoned_batch_a_timer_a_new_shape_and_close():
    runner = CopyRunner()
    inputs = [create_input(0), create_input(1), create_input(2, (2, 3, 4, 4))]
    collectors = [submit_input(runner, inputs[0])]
    submit_input(runner, create_input(8))
    collectors.append(submit_input(runner, inputs[1]))
    runner.create_timer(create_input(9))()
    collectors.append(submit_input(runner, inputs[2]))
    runner.close()
    for collect_outputs, images in reversed(list(zip(collectors, inputs, strict=True))):
        np.testing.assert_array_equal(collect_outputs()[0], images)


def test_batch_can_be_collected_in_a_new_thread():
    collect_outputs = submit_input(runner := CopyRunner(), create_input(0))
    with ThreadPoolExecutor(1) as executor:
        np.testing.assert_array_equal(executor.submit(collect_outputs).result()[0], create_input(0))
        executor.submit(runner.close).result()


def test_failing_input_writer_affects_no_other_batch():
    def raise_value_error(array):
        array[...] = 0
        raise ValueError("invalid frame")

    runner = CopyRunner()
    collectors = [submit_input(runner, create_input(seed)) for seed in range(2)]
    with pytest.raises(ValueError, match="invalid frame"):
        runner.submit_batch((1, 3, 8, 8), np.dtype(np.float32), raise_value_error)
    assert_returns_each_input(runner)
    np.testing.assert_array_equal([collect()[0] for collect in collectors], [create_input(0), create_input(1)])


def test_closed_runner_rejects_calls_and_timers():
    runner = CopyRunner()
    timer = runner.create_timer(create_input(0))
    runner.close()
    runner.close()
    for function in (timer, lambda: runner(create_input(0))):
        with pytest.raises(UserError, match="closed"):
            function()


@pytest.mark.parametrize("release_method", ["close", "garbage collection in another thread"])
def test_memory_is_freed(cuda_driver, release_method):
    """The shape is large, because a real driver allocates in blocks of 2 MiB."""
    images = np.zeros((1, 1024, 8192 if cuda_driver is None else 1), np.uint8)

    def measure_used_bytes():
        if cuda_driver is None:
            return -driver.get_free_memory_bytes()
        return sum(map(len, cuda_driver.allocations.values()))

    def create_busy_runner():
        runner = CopyRunner()
        for _ in range(3):
            submit_input(runner, images)
        return runner

    create_busy_runner().close()  # the driver's own first allocations are permanent
    gc.collect()
    initial_bytes = measure_used_bytes()
    runners = [create_busy_runner()]
    assert measure_used_bytes() - initial_bytes >= 4 * images.nbytes
    if release_method == "close":
        runners[0].close()
    else:
        with ThreadPoolExecutor(1) as executor:
            executor.submit(lambda: (runners.clear(), gc.collect())).result()
    assert measure_used_bytes() - initial_bytes < images.nbytes
