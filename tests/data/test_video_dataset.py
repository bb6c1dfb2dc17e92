"""A video as --data: the sample is bounded, is split by time, and leaves no file behind."""

import tempfile

import av
import numpy as np
import pytest
from PIL import Image

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data import video_dataset
from repvit_deploy.data.dataset import open_dataset
from repvit_deploy.data.video_sampling import VideoSampler

SPEC = ModelSpec("detect", (32, 32))
FRAME_PIXELS = 2**18  # the minimum that a frame counts for


def write_video(path, frame_count, active_frames=None, frame_rate=10):
    """Write a gray scene, in which a red square moves during `active_frames`, by default all."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", frame_rate, options={"preset": "ultrafast", "g": "10"})
        stream.width, stream.height = 64, 48
        for index in range(frame_count):
            pixels = np.full((48, 64, 3), 100, np.uint8)
            if active_frames is None or index in active_frames:
                left = 5 * index % 48
                pixels[16:32, left : left + 16] = (255, 0, 0)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def get_timestamps(dataset, paths):
    timestamps = {frame.path: frame.timestamp for frame in dataset.video_frames.frames}
    return np.array([timestamps[path] for path in paths])


def count_red_frames(dataset, paths):
    return sum(int(pixels[..., 0].max() > 200) for _, pixels in dataset.load_images(paths, SPEC))


def test_training_withheld_and_held_out_frames_are_one_second_apart(tmp_path):
    dataset = open_dataset(write_video(tmp_path / "camera.mp4", 1100))
    split_index = len(dataset.calibration) - len(dataset.calibration) // 3
    parts = dataset.calibration[:split_index], dataset.calibration[split_index:], dataset.held_out
    training, withheld, held_out = (get_timestamps(dataset, paths) for paths in parts)
    assert min(len(training), len(withheld), len(held_out)) > 200
    for first, second in [(training, withheld), (training, held_out), (withheld, held_out)]:
        assert np.abs(first[:, None] - second).min() >= 1


def test_both_splits_have_objects_that_appear_only_briefly(tmp_path):
    dataset = open_dataset(write_video(tmp_path / "camera.mp4", 1000, active_frames=range(30, 130)))
    assert count_red_frames(dataset, dataset.held_out) >= 15
    assert count_red_frames(dataset, dataset.calibration) >= 15


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts", ".avi"])
def test_long_video_is_sampled_throughout_with_bounded_decoding(tmp_path, suffix):
    decoded_frames = []

    class CountingSampler(VideoSampler):
        def _decode_frames(self):
            for frame in super()._decode_frames():
                decoded_frames.append(frame.pts)
                yield frame

    with CountingSampler(write_video(tmp_path / f"camera{suffix}", 600, frame_rate=2)) as video:
        timestamps = [frame.timestamp for frame in video.sample_frames(40, 80 * FRAME_PIXELS)]
    assert len(decoded_frames) <= 80
    assert 35 <= len(timestamps) <= 40
    assert timestamps == sorted(set(timestamps)) and timestamps[0] < 10 and timestamps[-1] > 260


def test_long_video_without_timestamps_is_cut_with_note(tmp_path, monkeypatch):
    monkeypatch.setattr(video_dataset, "MAX_DECODED_PIXELS", 100 * FRAME_PIXELS)
    dataset = open_dataset(write_video(tmp_path / "camera.h264", 300))
    assert len(dataset.video_frames.frames) == 100
    assert any("only the first 10 s" in note for note in dataset.get_notes())


def test_frames_have_no_named_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    path = write_video(tmp_path / "camera.mp4", 100)
    dataset = open_dataset(path)
    assert count_red_frames(dataset, dataset.held_out) == len(dataset.held_out) > 0
    assert list(tmp_path.iterdir()) == [path]


def test_fingerprint_depends_on_content_and_not_on_name(tmp_path):
    first, copy = (open_dataset(write_video(tmp_path / name, 100)) for name in ("a.mp4", "b.mp4"))
    overwritten = open_dataset(write_video(tmp_path / "a.mp4", 100, active_frames=range(90)))
    assert first.compute_fingerprint() == copy.compute_fingerprint() != overwritten.compute_fingerprint()


def test_directory_uses_each_readable_video_despite_thumbnail(tmp_path):
    (tmp_path / "tuesday").mkdir()
    write_video(tmp_path / "monday.mp4", 100)
    write_video(tmp_path / "tuesday" / "camera.MKV", 100)
    (tmp_path / "corrupt.mp4").write_bytes(b"not a video")
    Image.new("RGB", (8, 8)).save(tmp_path / "thumbnail.jpg")
    dataset = open_dataset(tmp_path)
    assert {path.parent for path in dataset.held_out} == {tmp_path, tmp_path / "tuesday"}
    notes = " ".join(dataset.get_notes())
    assert "corrupt.mp4" in notes and "ignored its 1 image" in notes


def test_image_directory_ignores_video_with_note(tmp_path):
    write_video(tmp_path / "demo.mp4", 10)
    for index in range(20):
        Image.new("RGB", (8, 8)).save(tmp_path / f"{index}.jpg")
    dataset = open_dataset(tmp_path)
    assert len(dataset.calibration + dataset.held_out) == 20
    assert "demo.mp4" in dataset.get_notes()[0]


def test_truncated_video_is_used_with_note(tmp_path):
    path = write_video(tmp_path / "camera.mkv", 300)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert any("truncated" in note for note in open_dataset(path).get_notes())


def test_corrupt_video_and_single_frame_are_rejected(tmp_path):
    (tmp_path / "corrupt.mp4").write_bytes(b"not a video")
    with pytest.raises(UserError, match=r"no readable video frame.*corrupt\.mp4"):
        open_dataset(tmp_path / "corrupt.mp4")
    with pytest.raises(UserError, match="too short"):
        open_dataset(write_video(tmp_path / "short.mp4", 1))
