"""`predict` on videos: the annotated video, the JSON, interrupts, and the files that must not be overwritten."""

import gc
import json
import signal
import weakref
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from helpers import read_files
from PIL import Image
from videos import create_frame, list_packet_offsets, serve_http, write_video

from repvit_deploy import Predictor, UserError, predict
from repvit_deploy.core import report_files
from repvit_deploy.data.video_errors import IncompleteVideoError
from repvit_deploy.demo.shapes import generate_scenes
from repvit_deploy.storage.predictions import PredictReport
from repvit_deploy.tasks.prediction import Prediction

MODEL_PATH = Path(__file__).parents[1] / "stored/run-3/run/model.onnx"


def read_video(path):
    """Return the frames of `path`, their timestamps, and its average frame rate."""
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
        rate = container.streams.video[0].average_rate
    return frames, [frame.time for frame in frames], Fraction(rate.numerator, rate.denominator)


def call_for_each_frame(monkeypatch, callback):
    """Call `callback(prediction)` before each frame is written as JSON."""
    to_record = Prediction.to_record

    def call_and_convert(prediction):
        callback(prediction)
        return to_record(prediction)

    monkeypatch.setattr(Prediction, "to_record", call_and_convert)


def test_saved_video_and_json_have_the_predictions_of_each_frame(cli):
    write_video("a.mkv", [np.ascontiguousarray(pixels[..., ::-1]) for pixels, _ in generate_scenes(6, 128, seed=9)])
    output = cli("predict", MODEL_PATH, "a.mkv", "--save", "out", "--json", "a.json", "--threads", 1)
    assert "a.mkv: 6 frames at" in output and "FPS" in output and "Saved out/a.mp4" in output
    (video,) = PredictReport.read(Path("a.json")).videos
    assert (video.status, video.frame_count, video.height, video.frame_rate) == ("complete", 6, 128, 30)
    assert video.frames == predict(MODEL_PATH, "a.mkv", threads=1).videos[0].frames
    assert sum(video.class_counts.values()) == sum(len(frame.detections) for frame in video.frames) > 0

    capture, predictor = cv2.VideoCapture("a.mkv"), Predictor(MODEL_PATH, threads=1)
    for frame, saved_frame in zip(video.frames, read_video("out/a.mp4")[0], strict=True):
        expected = predictor.predict_image(capture.read()[1])
        assert frame.detections == expected.to_record().detections
        saved_pixels = saved_frame.to_ndarray(format="bgr24").astype(int)
        annotated_error = np.abs(saved_pixels - expected.draw_annotations()).mean()
        assert annotated_error < 10 and (not expected or annotated_error < np.abs(saved_pixels - expected.image).mean())
    content = Path("out/a.mp4").read_bytes()
    assert b"avc1" in content and content.index(b"moov") < content.index(b"mdat")
    assert saved_frame.format.name == "yuv420p" and list(read_files("out")) == ["out/a.mp4"]


@pytest.mark.parametrize(
    "name,options",
    [
        ("a.mp4", {"rate": Fraction(30000, 1001)}),
        ("a.mkv", {"rate": Fraction(24000, 1001)}),
        ("a.avi", {"rate": Fraction(25, 2), "codec": "mjpeg", "frames": [create_frame(0, (49, 67))] * 5}),
        ("a.mp4", {"frames": 1}),
        ("a.mp4", {"frames": 5, "ticks": [0, 2, 3, 50, 54], "rate": 60, "codec": "mpeg4"}),
    ],
)
def test_saved_video_has_the_size_rate_and_frame_count_of_the_input(name, options):
    predict(MODEL_PATH, write_video(name, **options), save="out")
    expected_frames, expected_timestamps, expected_rate = read_video(name)
    frames, timestamps, rate = read_video("out/a.mp4")
    assert [(frame.height, frame.width) for frame in frames] == [
        (frame.height, frame.width) for frame in expected_frames
    ]
    assert rate == expected_rate and timestamps == pytest.approx(expected_timestamps, abs=6e-4)
    assert frames[0].format.name == "yuv420p"
    assert cv2.VideoCapture("out/a.mp4").read()[1].shape[:2] == (frames[0].height, frames[0].width)


def test_saved_video_is_upright_and_keeps_its_display_aspect_ratio():
    def configure_stream(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(90)

    video = predict(MODEL_PATH, write_video("a.mp4", 3, configure=configure_stream), save="out").videos[0]
    with av.open("out/a.mp4") as container:
        frame = next(container.decode(video=0))
        assert float(container.streams.video[0].sample_aspect_ratio) == 3 / 4
    assert (frame.height, frame.width, frame.rotation) == (video.height, video.width, 0) == (64, 48, 0)


def test_resolution_change_is_scaled_to_the_first_size():
    Path("a.h264").write_bytes(
        write_video("a.h264", 5).read_bytes() + write_video("b.h264", [create_frame(0, (96, 128))] * 5).read_bytes()
    )
    predict(MODEL_PATH, "a.h264", save="out")
    assert [frame.width for frame in read_video("out/a.mp4")[0]] == [64] * 10


def test_incomplete_video_fails_after_the_other_inputs_and_leaves_valid_files(cli):
    path = write_video("a.avi", codec="mjpeg")
    path.write_bytes(path.read_bytes()[: list_packet_offsets(path)[10]])
    Path("empty.mp4").touch()
    Image.fromarray(create_frame(0)).save("a.png")
    inputs = "empty.mp4", "a.avi", write_video("a.mkv", 4), "a.png"
    output = cli("predict", MODEL_PATH, *inputs, "--save", "out", "--json", "a.json", code=2)
    assert "Read 10 frames" in output and "Cannot open empty.mp4" in output and "; incomplete" in output
    report = PredictReport.read(Path("a.json"))
    summaries = [(video.status, len(video.frames), video.saved) for video in report.videos]
    assert summaries == [("incomplete", 0, None), ("incomplete", 10, "out/a.mp4"), ("complete", 4, "out/a-2.mp4")]
    assert len(read_video("out/a.mp4")[0]) == 10 and report.images[0].saved == "out/a.jpg"
    with pytest.raises(IncompleteVideoError) as error:
        predict(MODEL_PATH, "a.avi")
    assert len(error.value.report.videos[0].frames) == error.value.frame_count == 10

    files = read_files(".")
    cli("predict", MODEL_PATH, "empty.mp4", "--save", "out", "--json", "a.json", code=2)
    assert read_files(".") == files


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_leaves_a_valid_video_and_json(signal_number, cli, monkeypatch):
    def send_signal(prediction):
        if prediction.frame_index == 6:
            (video,) = json.loads(Path("a.json").read_text())["videos"]  # valid at any time
            assert (len(video["frames"]), video["status"]) == (6, "incomplete")
            signal.raise_signal(signal_number)

    call_for_each_frame(monkeypatch, send_signal)
    handler = signal.getsignal(signal_number)
    inputs = write_video("a.mp4"), write_video("b.mp4", 1)
    output = cli("predict", MODEL_PATH, *inputs, "--save", "out", "--json", "a.json", code=128 + signal_number)
    (video,) = PredictReport.read(Path("a.json")).videos
    assert (video.status, len(video.frames), len(read_video("out/a.mp4")[0])) == ("interrupted", 7, 7)
    assert "; interrupted" in output and signal.getsignal(signal_number) is handler


def test_frames_are_freed_without_the_garbage_collector(cli, monkeypatch):
    references, live_counts = [], []

    def count_live_images(prediction):
        references.append(weakref.ref(prediction.image))
        live_counts.append(sum(reference() is not None for reference in references))

    call_for_each_frame(monkeypatch, count_live_images)
    write_video("a.mp4", configure=lambda stream: stream.set_display_rotation(90))
    gc.disable()  # the CLI almost never collects
    try:
        cli("predict", MODEL_PATH, "a.mp4", "--save", "out", "--json", "a.json")
    finally:
        gc.enable()
    assert len(live_counts) == 30 and max(live_counts) <= 2


def test_max_frames_is_not_reported_as_complete():
    video = predict(MODEL_PATH, write_video("a.mp4"), max_frames=5, save="out", json="a.json").videos[0]
    assert (video.status, video.frame_count, len(read_video("out/a.mp4")[0])) == ("max_frames", 5, 5)
    assert video.frames == [] and len(PredictReport.read(Path("a.json")).videos[0].frames) == 5


def test_only_earlier_outputs_are_overwritten(cli):
    write_video("a.mp4", 2)
    write_video("a.mkv", 2)
    for _ in range(2):
        cli("predict", MODEL_PATH, "a.mp4", "--save", "out", "--json", "a.json")
    Path("link").symlink_to("out")
    files = read_files(".")
    for arguments, expected_message in [
        (["a.mp4", "--save", "."], "overwrite the input"),
        (["out/a.mp4", "--save", "link"], "overwrite the input"),
        ([Path("out/a.mp4").absolute().as_uri(), "--save", "out"], "overwrite the input"),
        (["a.mkv", "--save", "."], "not a video that predict saved"),
        (["a.mkv", "--json", "a.mkv"], "would overwrite an input"),
        (["a.mkv", "--save", "new", "--json", "new/a.mp4"], "would both write"),
    ]:
        assert expected_message in cli("predict", MODEL_PATH, *arguments, code=2)
    with pytest.raises(UserError, match="not one of our reports"):
        predict(MODEL_PATH, "a.mkv", json="a.mkv")
    assert read_files(".") == files


def test_json_larger_than_the_report_limit_is_replaceable(monkeypatch):
    monkeypatch.setattr(report_files, "MAX_REPORT_BYTES", 400)
    predict(MODEL_PATH, write_video("a.mp4", 9), json="a.json")
    assert Path("a.json").stat().st_size > 400
    predict(MODEL_PATH, "a.mp4", json="a.json", max_frames=1)
    assert json.loads(Path("a.json").read_text())["videos"][0]["frame_count"] == 1


def test_url_credentials_appear_in_no_output(cli):
    content = write_video("a.ts").read_bytes()
    with serve_http(content, declared_length=2 * len(content)) as host:
        url = f"http://admin:hunter2@{host}/clip.ts?token=hunter2"
        output = cli("predict", MODEL_PATH, url, "--save", "out", "--json", "out/a.json", code=2)
    output += cli("predict", url, MODEL_PATH, code=2)
    assert sorted(read_files("out")) == ["out/a.json", "out/clip.mp4"] and f"http://{host}/clip.ts" in output
    assert "hunter2" not in output + str([path.read_bytes() for path in Path("out").iterdir()])


def test_arrays_and_pil_images_give_the_result_of_their_file():
    pixels, _ = generate_scenes(1, 128, seed=9)[0]
    Image.fromarray(pixels).save("a.png")
    images = predict(MODEL_PATH, "a.png", pixels[..., ::-1], Image.fromarray(pixels), save="out").images
    assert images[0].detections and images[0].detections == images[1].detections == images[2].detections
    assert sorted(read_files("out")) == ["out/a.jpg", "out/image-1.jpg", "out/image-2.jpg"]
    name = images[0].detections[0].name
    assert {detection.name for detection in predict(MODEL_PATH, "a.png", classes=name).images[0].detections} == {name}
    with pytest.raises(UserError, match="Unpack a list"):
        predict(MODEL_PATH, ["a.png"])
