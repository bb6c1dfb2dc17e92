"""`GpuPipeline` against the host's `Pipeline`. Each test runs on the fake driver, and with `-m gpu` on a real GPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest
from fakes import clear_hardware_caches, install_fake_cuda_driver

from repvit_deploy import Predictor, UserError
from repvit_deploy.backends.cuda.driver import DeviceBuffer, call_driver
from repvit_deploy.backends.cuda.runner import CudaRunner, IOBinding
from repvit_deploy.core.spec import ModelSpec, Nms, Preprocessing
from repvit_deploy.data.frames import Frame
from repvit_deploy.inference.gpu_pipeline import GpuPipeline

SPEC = ModelSpec(
    "detect", (16, 16), head="raw", class_count=2, preprocessing=Preprocessing("letterbox"), nms=Nms(conf=0.4)
)


@pytest.fixture(autouse=True, params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def cuda_driver(request, monkeypatch):
    clear_hardware_caches()
    if request.param == "fake":
        install_fake_cuda_driver(monkeypatch)
    yield
    clear_hardware_caches()


class ReshapeRunner(CudaRunner):
    """Reinterprets each image as a raw output, so that every pixel, also of the padding, affects the detections."""

    runtime = "reshape"
    submit_count = 0

    def bind_buffers(self, images, input_buffer):
        output_buffer = DeviceBuffer(run_on_host(images)[0].shape, images.dtype)
        arguments = output_buffer.address, input_buffer.address, input_buffer.byte_count, self.stream
        return IOBinding(input_buffer, [output_buffer], lambda: call_driver("cuMemcpyDtoDAsync", *arguments))

    def submit_batch(self, shape, dtype, write_input):
        self.submit_count += 1
        return super().submit_batch(shape, dtype, write_input)


def run_on_host(images):
    return [images.reshape(len(images), 6, -1).copy()]


def create_predictor(batch_size=1):
    return Predictor(GpuPipeline(replace(SPEC, batch=batch_size), ReshapeRunner(), "reshape"))


def create_frames(count):
    sizes = [(16, 16), (12, 32), (40, 10)]
    return [
        np.random.default_rng(seed).integers(256, size=(*sizes[seed % 3], 3), dtype=np.uint8) for seed in range(count)
    ]


def assert_matches_host(predictions, frames):
    host_predictor = Predictor.from_function(SPEC, run_on_host)
    for prediction, frame in zip(predictions, frames, strict=True):
        expected = host_predictor.predict_image(frame)
        assert len(expected) > 0
        for name in ("boxes", "scores", "class_ids", "image"):
            np.testing.assert_array_equal(getattr(prediction, name), getattr(expected, name))


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("method_name", ["predict_batch", "predict_stream"])
def test_overlapped_predictions_equal_the_host_predictions_in_order(method_name, batch_size):
    predictor = create_predictor(batch_size)
    frames = create_frames(14)
    assert_matches_host(list(getattr(predictor, method_name)(frames)), frames)
    assert predictor.pipeline.runner.uses_cuda_graph is True


@pytest.mark.parametrize("method_name", ["predict_batch", "predict_stream"])
def test_source_can_reuse_its_array(method_name):
    frames = create_frames(12)[::3]

    def refill_array():
        array = np.empty_like(frames[0])
        for frame in frames:
            array[...] = frame
            yield array

    assert_matches_host(list(getattr(create_predictor(), method_name)(refill_array())), frames)


def test_predict_batch_submits_the_next_frame_before_it_decodes_the_previous_one(monkeypatch):
    predictor = create_predictor()
    monkeypatch.setattr(predictor.pipeline, "decode_batch", lambda *_: [SimpleNamespace(count=runner.submit_count)])
    runner = predictor.pipeline.runner
    assert [result.count for result in predictor.predict_batch(create_frames(3))] == [2, 3, 3]


@pytest.mark.parametrize("drop_frames,expected_count", [(False, 2), (True, 1)])
def test_stream_submits_a_waiting_frame_early_unless_it_drops_frames(monkeypatch, drop_frames, expected_count):
    predictor = create_predictor()
    runner = predictor.pipeline.runner
    is_first_submitted, is_second_queued = Event(), Event()

    def generate_frames():
        yield create_frames(1)[0]
        assert is_first_submitted.wait(5)
        yield create_frames(1)[0]
        is_second_queued.set()

    def submit_and_wait(*arguments):
        is_first_submitted.set()
        assert is_second_queued.wait(5)
        return ReshapeRunner.submit_batch(runner, *arguments)

    monkeypatch.setattr(runner, "submit_batch", submit_and_wait)
    stream = predictor.predict_stream(generate_frames(), drop_frames=drop_frames)
    assert [runner.submit_count for _ in stream] == [expected_count, 2]


@pytest.mark.parametrize("is_ready,expected_counts", [(True, [2, 3, 3]), (False, [1, 2, 3])])
def test_next_batch_is_submitted_early_only_if_it_is_ready(is_ready, expected_counts):
    pipeline = create_predictor().pipeline
    results = pipeline.predict_batches([[Frame(frame)] for frame in create_frames(3)], lambda: is_ready)
    assert [pipeline.runner.submit_count for _ in results] == expected_counts


def test_stream_yields_a_prediction_before_its_source_has_another_frame():
    frames = create_frames(3)
    responses = SimpleQueue()

    def wait_for_each_prediction():
        for frame in frames:
            yield frame
            responses.get(timeout=5)

    predictions = []
    for prediction in create_predictor().predict_stream(wait_for_each_prediction()):
        predictions.append(prediction)
        responses.put(prediction)
    assert_matches_host(predictions, frames)


def test_invalid_frame_is_rejected_after_the_earlier_predictions():
    frames = create_frames(3)
    predictor = create_predictor()
    predictions = []
    with pytest.raises(UserError, match="uint8"):
        predictions.extend(predictor.predict_stream([*frames, np.zeros((8, 8, 3))]))
    assert_matches_host(predictions, frames)
    assert_matches_host(predictor.predict_batch(frames), frames)


def test_threads_and_interleaved_streams_get_their_own_predictions():
    predictor = create_predictor()
    frames = create_frames(24)
    suspended_stream = predictor.predict_stream(frames)
    first_prediction = next(suspended_stream)
    subsets = [frames[start::4] for start in range(4)]
    with ThreadPoolExecutor(4) as executor:
        batch_results = executor.map(predictor.predict_batch, subsets)
        assert_matches_host(executor.map(predictor.predict_image, frames), frames)
        for predictions, subset in zip(batch_results, subsets, strict=True):
            assert_matches_host(predictions, subset)
    assert_matches_host([first_prediction, *suspended_stream], frames)


def test_close_releases_the_runner_and_predictions_remain_valid():
    frames = create_frames(3)
    with create_predictor() as predictor:
        runner = predictor.pipeline.runner
        predictions = predictor.predict_batch(frames)
    with pytest.raises(UserError, match="closed"):
        runner(np.zeros((1, 3, 16, 16), np.float32))
    assert_matches_host(predictions, frames)
