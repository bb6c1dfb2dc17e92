"""`VideoDecoder`: intact files are complete, damaged files are not, and URLs leak no credentials."""

import logging
import traceback
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from videos import list_packet_offsets, read_frame_index, serve_http, serve_rtsp, write_video

from repvit_deploy import UserError
from repvit_deploy.core.urls import parse_url, redact_url
from repvit_deploy.data.video_decoding import VideoDecoder
from repvit_deploy.data.video_errors import IncompleteVideoError

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

FASTSTART = {"movflags": "faststart"}
CONTAINERS = {
    "a.mp4": {"options": FASTSTART},
    "fragmented.mp4": {"options": {"movflags": "frag_keyframe+empty_moov"}},
    "a.mov": {"options": FASTSTART, "codec": "mjpeg"},
    "a.mkv": {},
    "live.mkv": {"options": {"live": "1"}},
    "a.webm": {"codec": "libvpx"},
    "mjpeg.avi": {"codec": "mjpeg"},
    "h264.avi": {},
    "raw.avi": {"codec": "rawvideo"},
    "a.ts": {},
    "a.m2ts": {},
    "a.flv": {},
    "a.wmv": {"codec": "wmv2"},
    "a.h264": {},
}


def read_indices(source, indices=None, **options):
    """Append the index that each frame shows to `indices`, which keeps them if the decoder raises."""
    indices = [] if indices is None else indices
    with VideoDecoder(source, **options) as video:
        for frame in video:
            indices.append(read_frame_index(frame.convert_to_bgr()))
    return indices


@pytest.mark.parametrize("name", CONTAINERS)
def test_intact_file_yields_every_frame_with_its_timestamp(name):
    with VideoDecoder(write_video(name, rate=25, **CONTAINERS[name])) as video:
        frames = list(video)
    assert video.frame_rate == 25 and not video.is_live
    assert [read_frame_index(frame.convert_to_bgr()) for frame in frames] == list(range(30))
    assert [frame.timestamp for frame in frames] == pytest.approx([index / 25 for index in range(30)])


@pytest.mark.parametrize("thread_count", [1, 4])
@pytest.mark.parametrize("name", CONTAINERS)
def test_truncated_file_raises_after_its_readable_frames(name, thread_count):
    path = write_video(name, **CONTAINERS[name])
    offsets = list_packet_offsets(path)
    path.write_bytes(path.read_bytes()[: offsets[len(offsets) * 5 // 6] + 101])
    indices = []
    with pytest.raises(IncompleteVideoError, match="truncated") as error:
        read_indices(path, indices, thread_count=thread_count)
    assert indices[:20] == list(range(20)) and len(indices) < 30
    assert error.value.frame_count == len(indices) and f"Read {len(indices)} frames" in str(error.value)


@pytest.mark.parametrize("name", ["a.mp4", "fragmented.mp4", "a.mkv", "live.mkv", "mjpeg.avi"])
def test_truncation_between_packets_is_detected(name):
    path = write_video(name, **CONTAINERS[name])
    path.write_bytes(path.read_bytes()[: list_packet_offsets(path)[-1]])
    with pytest.raises(IncompleteVideoError, match="Read 29 frames"):
        read_indices(path)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm", "mjpeg.avi", "a.ts"])
def test_corrupt_region_is_reported_and_later_frames_are_read(name):
    path = write_video(name, **CONTAINERS[name])
    content = bytearray(path.read_bytes())
    start, end = list_packet_offsets(path)[12:15:2]
    content[start:end] = bytes(end - start)
    path.write_bytes(content)
    indices = []
    with pytest.raises(IncompleteVideoError, match="corrupt"):
        read_indices(path, indices)
    assert indices[:10] == list(range(10))
    if path.suffix not in (".mkv", ".webm"):  # Matroska resumes only at the next cluster
        assert indices[-5:] == list(range(25, 30))


def test_edit_list_hides_frames_without_an_error():
    path = write_video("a.mp4", ticks=range(-13, 17))
    assert read_indices(path) == list(range(13, 30))
    content = bytearray(path.read_bytes())
    duration_offset = content.index(b"elst") + 12
    duration = int.from_bytes(content[duration_offset : duration_offset + 4])
    content[duration_offset : duration_offset + 4] = (duration * 4 // 17).to_bytes(4)
    path.write_bytes(content)
    assert read_indices(path) == list(range(13, 17))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts", "a.asf"])
def test_audio_longer_than_the_video_is_not_a_truncation(name):
    assert read_indices(write_video(name, codec="mpeg4", audio_seconds=4)) == list(range(30))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_trailer_after_the_container_is_ignored(name):
    path = write_video(name, codec="mjpeg")
    path.write_bytes(path.read_bytes() + b"trailer of a camera" + bytes(100))
    assert read_indices(path) == list(range(30))


def test_recording_that_starts_between_keyframes_is_complete():
    path = write_video("a.ts")
    path.write_bytes(path.read_bytes()[list_packet_offsets(path)[4] :])
    assert read_indices(path) == list(range(10, 30))


def test_timestamps_increase_across_concatenated_recordings():
    path = write_video("a.ts")
    path.write_bytes(2 * path.read_bytes())
    with VideoDecoder(path) as video:
        assert [frame.timestamp for frame in video] == pytest.approx([index / 30 for index in range(60)])


@pytest.mark.parametrize("content", [b"", b"not a video"])
def test_file_without_a_video_is_rejected(content):
    Path("a.mp4").write_bytes(content)
    with pytest.raises(UserError, match=r"Cannot open a\.mp4: it is truncated, corrupt or not a video"):
        VideoDecoder("a.mp4")


@pytest.mark.parametrize("name", ["12:30 é%d.mp4", "concat:a.mp4", "-a\udcff.mp4"])
def test_file_name_is_never_read_as_a_protocol(name):
    assert read_indices(write_video(name, 3)) == [0, 1, 2]


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_frames_are_opencv_pixels_in_the_display_orientation(degrees, is_mirrored):
    expected = np.rot90(cv2.VideoCapture(write_video("a.mp4", 3)).read()[1], degrees // 90)
    path = write_video("b.mp4", 3, configure=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored))
    with VideoDecoder(path) as video:
        frame = next(iter(video))
    assert frame.size == expected.shape[:2]
    np.testing.assert_array_equal(frame.convert_to_bgr(), expected[:, ::-1] if is_mirrored else expected)


@pytest.mark.parametrize("colorspace,color_range", [(1, 1), (1, 2), (6, 1), (6, 2)])  # BT.709 or 601; limited or full
def test_color_tags_select_the_conversion(colorspace, color_range):
    frame = av.VideoFrame.from_ndarray(np.tile(np.uint8([30, 200, 60]), (48, 64, 1)), format="bgr24")
    frame = frame.reformat(format="yuv420p", dst_colorspace=colorspace, dst_color_range=color_range)
    with av.open("a.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, width=64, height=48)
        stream.codec_context.colorspace, stream.codec_context.color_range = colorspace, color_range
        container.mux(stream.encode(frame) + stream.encode())
    with VideoDecoder("a.mp4") as video:
        assert next(iter(video)).convert_to_bgr()[20, 20].tolist() == pytest.approx([30, 200, 60], abs=4)


@pytest.mark.parametrize(
    "url,expected",
    [
        ("rtsp://admin:secret@camera:554/live/1?token=secret#secret", "rtsp://camera:554/live/1"),
        ("RTSP://admin:sec@ret@[::1]/a", "rtsp://[::1]/a"),
        ("rtsp://admin:sec/r#et@camera/a", "rtsp://***"),
        ("http://camera?user=a@b&token=secret", "http://***"),
        ("http://camera/a.mp4;jsessionid=secret", "http://camera/a.mp4"),
        ("rtsp://camera/user=admin&password=secret&channel=1.sdp", "rtsp://camera/***"),
        ("rtmp://server/live/secret", "rtmp://server/***"),
        (Path("rtsp://admin:secret@camera/a"), "rtsp://camera/a"),
    ],
)
def test_redacted_url_has_no_credentials(url, expected):
    assert redact_url(parse_url(url)) == expected


@pytest.mark.parametrize(
    "server_options,expected_message",
    [
        ({"content": b"", "status": 401}, "Cannot open .*401"),
        ({"content": b"", "stalls": True}, "Cannot open .*timeout of 0.3 s"),
        ({"content": b"<html>" * 99}, "Cannot open"),
        ({"declared_length": 10**6}, r"could not be read to its end.* Read \d\d frames"),
        ({"declared_length": 10**6, "stalls": True}, r"timeout of 0.3 s. Read \d\d frames"),
    ],
)
def test_network_failure_is_reported_without_credentials(server_options, expected_message, capfd):
    path = write_video("a.mp4", options=FASTSTART)
    server_options = {"content": path.read_bytes()[: list_packet_offsets(path)[25]]} | server_options
    handler = logging.FileHandler("ffmpeg.log")
    logging.getLogger("libav").addHandler(handler)
    logging.getLogger("libav").setLevel(1)
    av.logging.set_level(av.logging.DEBUG)
    requests = []
    try:
        with serve_http(**server_options, requests=requests) as host:
            url = f"http://admin:hunter2@{host}/a.mp4?token=hunter2"
            with pytest.raises(UserError, match=expected_message) as error:
                read_indices(url, timeout=0.3)
    finally:
        av.logging.set_level(None)
        logging.getLogger("libav").removeHandler(handler)
        handler.close()
    assert "token=hunter2" in requests[0] and f"http://{host}/a.mp4" in str(error.value)
    assert error.value.__context__ is None and error.value.__cause__ is None
    outputs = [*traceback.format_exception(error.value), *capfd.readouterr(), Path("ffmpeg.log").read_text()]
    assert "hunter2" not in "".join(outputs)


def test_truncated_file_on_a_server_is_detected_by_its_duration():
    content = write_video("a.mkv", rate=5).read_bytes()[:9000]
    with serve_http(content, declared_length=len(content)) as host, pytest.raises(UserError, match=r"of 6\.0 s"):
        read_indices(f"http://{host}/a.mkv")


@pytest.mark.parametrize(
    "name,has_length,is_live", [("a.ts", False, True), ("a.ts", True, False), ("a.mp4", False, False)]
)
def test_url_is_live_unless_it_has_a_length(name, has_length, is_live):
    content = write_video(name, **CONTAINERS[name]).read_bytes()
    with (
        serve_http(content, declared_length=has_length and len(content)) as host,
        VideoDecoder(f"http://{host}/{name}") as video,
    ):
        assert (video.is_live, len(list(video))) == (is_live, 30)


def test_rtsp_stream_is_live_and_times_out():
    indices = []
    with (
        serve_rtsp(60) as host,
        VideoDecoder(f"rtsp://admin:hunter2@{host}/live", timeout=0.5) as video,
        pytest.raises(IncompleteVideoError, match=f"rtsp://{host}/live .*timeout of 0.5 s"),
    ):
        indices.extend(read_frame_index(frame.convert_to_bgr()) for frame in video)
    assert video.is_live and video.frame_rate == Fraction(30)
    assert indices[:58] == [index % 30 for index in range(58)]
