"""Encode annotated frames as an H.264 MP4 file with 4:2:0 chroma, which every browser plays."""

import math
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.files import annotate_write_errors, create_partial_path
from repvit_deploy.core.image_ops import load_opencv, resize_bilinear
from repvit_deploy.core.report_files import ANNOTATED_IMAGE_MARKER
from repvit_deploy.core.spec import Size

_MARKER = ANNOTATED_IMAGE_MARKER.decode()
_MIN_TIMESCALE = 90000  # in ticks per second
# The next preset takes a third longer. Without the color tags, players guess BT.709 for a large frame.
_ENCODER_OPTIONS = {
    "preset": "ultrafast",
    "crf": "23",
    "colorspace": "smpte170m",
    "color_primaries": "bt709",
    "color_trc": "bt709",
    "color_range": "tv",
}


def require_replaceable_video(path: Path) -> None:
    if path.exists() and not _has_marker(path):
        raise UserError(f"{path} is not a video that predict saved, and would be overwritten. Choose another --save.")


def _has_marker(path: Path) -> bool:
    try:
        with av.open(str(path.absolute()), format="mp4") as container:
            return container.metadata.get("comment") == _MARKER
    except (av.FFmpegError, OSError):
        return False


class VideoWriter:
    """Writes to a temporary file, which `close` renames to `path`. A `thread_count` of 0 uses all cores."""

    def __init__(
        self, path: Path, size: Size, frame_rate: Fraction, sample_aspect_ratio: Fraction, thread_count: int = 0
    ) -> None:
        self._path = path
        self._size = size
        self._temporary_path = create_partial_path(path.absolute())
        # A multiple of the frame rate represents a constant rate, such as 30000/1001, exactly.
        self._timescale = frame_rate.numerator * math.ceil(_MIN_TIMESCALE / frame_rate.numerator)
        self._duration_ticks = 1
        self._last_ticks = -1
        self._reformatter = VideoReformatter()
        self._encoder = self._create_encoder(frame_rate, sample_aspect_ratio, thread_count)
        with annotate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            options = {"movflags": "faststart"}  # a browser can play the file before it has the end
            self._container = av.open(str(self._temporary_path), "w", format="mp4", container_options=options)
        self._container.metadata["comment"] = _MARKER
        # H.264 with 4:2:0 chroma has only even sizes. The container declares an odd size, and players crop to it.
        self._stream = self._container.add_mux_stream(
            "h264", frame_rate, width=size[1], height=size[0], time_base=Fraction(1, self._timescale)
        )

    def _create_encoder(
        self, frame_rate: Fraction, sample_aspect_ratio: Fraction, thread_count: int
    ) -> av.VideoCodecContext:
        encoder = av.CodecContext.create("libx264", "w")
        encoder.height, encoder.width = (dimension + dimension % 2 for dimension in self._size)
        encoder.pix_fmt = "yuv420p"
        encoder.framerate = frame_rate
        encoder.time_base = Fraction(1, self._timescale)
        encoder.sample_aspect_ratio = sample_aspect_ratio
        encoder.thread_type = "FRAME"
        encoder.thread_count = thread_count
        encoder.options = dict(_ENCODER_OPTIONS)
        return encoder

    def write_frame(self, image: np.ndarray, timestamp: float, duration: float) -> None:
        """Encode the BGR `image` at `timestamp`. Both times are in seconds."""
        height, width = self._size
        if image.shape[:2] != self._size:  # a stream can change its resolution
            image = resize_bilinear(image, self._size)
        if height % 2 or width % 2:
            image = np.pad(image, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
        frame = self._convert_to_yuv(image)
        frame.pts = self._last_ticks = max(round(timestamp * self._timescale), self._last_ticks + 1)
        self._duration_ticks = max(round(duration * self._timescale), 1)
        self._encode_frame(frame)

    def close(self) -> None:
        try:
            self._encode_frame(None)
            with annotate_write_errors(self._path):
                self._container.close()
                self._temporary_path.replace(self._path)
        finally:
            self._temporary_path.unlink(missing_ok=True)

    def _convert_to_yuv(self, image: np.ndarray) -> av.VideoFrame:
        if cv2 := load_opencv():  # 0.2 ms at 720p, where FFmpeg takes 1.6 ms
            return av.VideoFrame.from_numpy_buffer(cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420), format="yuv420p")
        frame = av.VideoFrame.from_numpy_buffer(image, format="bgr24")
        return self._reformatter.reformat(frame, format="yuv420p", dst_colorspace=Colorspace.ITU601, threads=1)

    def _encode_frame(self, frame: av.VideoFrame | None) -> None:
        """Encode `frame`, or flush the encoder. The muxer reads only the last packet's duration."""
        with annotate_write_errors(self._path):
            for packet in self._encoder.encode(frame):
                packet.stream = self._stream
                packet.duration = self._duration_ticks
                self._container.mux(packet)
