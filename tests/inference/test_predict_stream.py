"""`Predictor.predict_stream`: order, backpressure, dropped frames, errors, and the reader thread's lifetime."""

import threading
import time
from itertools import count

import cv2
import numpy as np
import pytest
from videos import create_frame, list_packet_offsets, read_frame_index, serve_http, write_video

from repvit_deploy import Predictor, UserError
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data.video_decoding import VideoDecoder
from repvit_deploy.data.video_errors import IncompleteVideoError


def create_predictor(batch=1):
    """The model outputs the index that `create_frame` drew."""

    def read_indices(images):
        return [np.float32([[read_frame_index(255 * image.transpose(1, 2, 0))] for image in images])]

    return Predictor.from_function(ModelSpec("other", (48, 64), batch=batch), read_indices)


def get_shown_index(prediction):
    return int(prediction.outputs["output0"][0])


def has_reader_thread():
    return any("frame reader" in thread.name for thread in threading.enumerate())


def wait_until(predicate):
    deadline = time.monotonic() + 30
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class FakeCapture:
    """A `cv2.VideoCapture` of camera 0, which fails after 30 frames."""

    instances = []

    def __init__(self, camera_index):
        self.is_open = camera_index == 0
        self.frames = map(create_frame, range(30))
        self.instances.append(self)

    def isOpened(self):
        return self.is_open

    def get(self, _):
        return -1.0

    def read(self):
        frame = next(self.frames, None)
        return frame is not None, frame

    def release(self):
        self.is_open = False


@pytest.mark.parametrize("batch", [1, 4])
def test_file_loses_no_frame_with_a_slow_consumer(batch):
    predictions = []
    for prediction in create_predictor(batch).predict_stream(write_video("a.mp4")):
        time.sleep(0.003)
        predictions.append(prediction)
    assert [get_shown_index(prediction) for prediction in predictions] == list(range(30))
    assert [read_frame_index(prediction.image) for prediction in predictions] == list(range(30))
    assert (predictions[-1].frame_index, predictions[-1].dropped_frame_count) == (29, 0)
    assert predictions[-1].timestamp == pytest.approx(29 / 30)


def test_truncated_file_raises_after_a_partial_batch():
    path = write_video("a.avi", codec="mjpeg")
    path.write_bytes(path.read_bytes()[: list_packet_offsets(path)[10]])
    indices = []
    with pytest.raises(IncompleteVideoError, match="Read 10 frames"):
        indices.extend(map(get_shown_index, create_predictor(batch=4).predict_stream(str(path))))
    assert indices == list(range(10))


def test_source_is_read_ahead_by_a_bounded_count_until_the_stream_is_closed():
    read_indices = []

    def generate_frames():
        for index in count():
            read_indices.append(index)
            yield create_frame(0)

    stream = create_predictor().predict_stream(generate_frames())
    next(stream)
    wait_until(lambda: len(read_indices) >= 4)
    time.sleep(0.05)
    assert has_reader_thread()
    stream.close()
    assert len(read_indices) <= 5 and not has_reader_thread()


def test_model_error_stops_the_thread():
    predictor = Predictor.from_function(ModelSpec("other", (48, 64)), lambda images: 1 / 0)
    with pytest.raises(ZeroDivisionError) as error:  # the traceback retains the generators
        next(predictor.predict_stream(write_video("a.mp4")))
    assert error.traceback and not has_reader_thread()


def test_source_exception_follows_the_frames_before_it():
    def generate_frames():
        yield from map(create_frame, range(3))
        raise LookupError("unplugged")

    indices = []
    with pytest.raises(LookupError, match="unplugged"):
        indices.extend(map(get_shown_index, create_predictor().predict_stream(generate_frames())))
    assert indices == [0, 1, 2]


def test_iterable_may_reuse_one_buffer():
    def generate_frames():
        buffer = create_frame(0)
        for index in range(20):
            buffer[:] = create_frame(index)
            yield buffer

    predictions = list(create_predictor().predict_stream(generate_frames()))
    assert [get_shown_index(prediction) for prediction in predictions] == list(range(20))
    assert [read_frame_index(prediction.image) for prediction in predictions] == list(range(20))


def test_live_url_drops_stale_frames_and_counts_them():
    with serve_http(write_video("a.ts").read_bytes()) as host:
        stream = create_predictor().predict_stream(f"http://{host}/live")
        first_prediction = next(stream)
        wait_until(lambda: not has_reader_thread())
        predictions = [first_prediction, *stream]
        all_predictions = list(create_predictor().predict_stream(f"http://{host}/live", drop_frames=False))
    assert len(predictions) <= 2 and len(all_predictions) == 30
    assert get_shown_index(predictions[-1]) == predictions[-1].frame_index == 29
    assert predictions[-1].dropped_frame_count == 30 - len(predictions)


@pytest.mark.parametrize("source", [0, "0"])
def test_camera_is_released_and_its_failure_is_an_error(source, monkeypatch):
    monkeypatch.setattr(cv2, "VideoCapture", FakeCapture)
    predictor = create_predictor()
    predictions = predictor.predict_stream(source, max_frames=3, drop_frames=False)
    assert list(map(get_shown_index, predictions)) == [0, 1, 2] and not FakeCapture.instances[-1].is_open
    with pytest.raises(IncompleteVideoError, match=r"camera 0 stopped delivering frames\. Read 30 frames"):
        list(predictor.predict_stream(source))
    with pytest.raises(UserError, match="Cannot open camera 1"):
        predictor.predict_stream(1)


@pytest.mark.parametrize(
    "source,options,expected_message",
    [
        ("missing.mp4", {}, "Cannot open missing.mp4: No such file"),
        (".", {}, "is a directory"),
        (create_frame(0), {}, "expected an iterable of images"),
        ([create_frame(0), None], {}, "The image is None"),
        ([], {"max_frames": 0}, "at least 1"),
    ],
)
def test_invalid_source_is_rejected(source, options, expected_message):
    with pytest.raises(UserError, match=expected_message):
        list(create_predictor().predict_stream(source, **options))


def test_resized_video_frame_gives_the_same_input_and_full_image_as_an_array():
    predictor = Predictor.from_function(ModelSpec("other", (24, 32)), lambda images: [images.copy()])
    path = write_video("a.mp4", 8)
    with VideoDecoder(path) as video:
        frames = [frame.convert_to_bgr() for frame in video]

    predictions = list(predictor.predict_stream(path))  # the video is closed before any image is read

    for prediction, frame in zip(predictions, frames, strict=True):
        assert prediction.image_size == frame.shape[:2] != (24, 32)
        np.testing.assert_array_equal(prediction.image, frame)
        np.testing.assert_array_equal(prediction.outputs["output0"], predictor.predict_image(frame).outputs["output0"])
