"""Decode a video file or a stream URL with FFmpeg. An incomplete video raises an error after its last frame."""

import errno
import time
from collections.abc import Iterator
from contextlib import nullcontext
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from typing_extensions import Self

from repvit_deploy.core.errors import UserError, escape_newlines
from repvit_deploy.core.options.base import AnyPath
from repvit_deploy.core.options.predict import DEFAULT_TIMEOUT
from repvit_deploy.core.spec import format_count
from repvit_deploy.core.urls import parse_url, redact_url
from repvit_deploy.data.video_containers import STRUCTURE_CHECKS, has_valid_structure
from repvit_deploy.data.video_errors import IncompleteVideoError
from repvit_deploy.data.video_frames import DecodedFrame, FrameConverter

_DEFAULT_FRAME_RATE = Fraction(30)
_FORMATS_WITH_DURATION = ("matroska", "flv", "asf", "avi")  # the others estimate it, or have an exact index
_DURATION_TOLERANCE = 1.0  # in seconds
_TS_FLAG_LEAD = 2  # in packets: FFmpeg's parser flags a packet this far before the gap
_TIMESTAMP_ROUNDING = Fraction(1, 1000)  # Matroska and FLV store milliseconds


class VideoDecoder:
    """An iterable of the frames of `source`, a path or a URL. A `thread_count` of 0 uses all cores.

    The errors of PyAV contain the URL, so each is replaced outside its `except` block, which leaves no `__context__`.
    """

    def __init__(self, source: AnyPath, thread_count: int = 0, timeout: float = DEFAULT_TIMEOUT) -> None:
        url = parse_url(source)
        self._path = None if url else Path(source)
        self._timeout = timeout
        self.name = redact_url(url) if url else str(source)
        self._container = self._open_container(url)
        self._format_name = self._container.format.name.split(",")[0]
        self._stream = self._select_stream()
        self._stream.codec_context.thread_count = thread_count
        self._has_size = (self._container.size or 0) > 0
        self.is_live = self._path is None and not self._is_finite()
        # Frame threads delay each frame by one frame interval for each thread.
        self._stream.codec_context.thread_type = "SLICE" if self.is_live else "AUTO"
        self.frame_rate = self._get_frame_rate()
        self.frame_count = self._estimate_frame_count()
        # Of the upright frames, once the first has been read.
        self.sample_aspect_ratio = _convert_to_fraction(self._stream.sample_aspect_ratio) or Fraction(1)
        self._packet_count = 0
        self._error_count = 0
        self._end_time = 0.0  # of the last packet of any stream
        self._read_failure: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._suppress_log():
            self._container.close()

    def __iter__(self) -> Iterator[DecodedFrame]:
        clock = _FrameClock(self.frame_rate, _convert_to_fraction(self._stream.time_base))
        converter = None
        frame_count = 0
        for frame in self._decode_frames():
            if converter is None:
                converter = FrameConverter(frame)
                if converter.is_transposed:
                    self.sample_aspect_ratio = 1 / self.sample_aspect_ratio
            # AVI stores no presentation timestamps, and FFmpeg's guesses are out of order if there are B-frames.
            ticks = frame.dts if self._format_name == "avi" else frame.pts
            timestamp, duration = clock.compute_interval(ticks, frame.duration)
            yield DecodedFrame(frame_count, float(timestamp), float(duration), frame, converter)
            frame_count += 1
        if defect := self._find_defect(frame_count):
            message = f"{self.name} {defect}. Read {format_count(frame_count, 'frame')}."
            raise IncompleteVideoError(escape_newlines(message), frame_count)

    def _suppress_log(self) -> Any:
        """FFmpeg logs URLs. PyAV discards the log, unless the application has called `av.logging.set_level`."""
        return nullcontext() if self._path else av.logging.Capture()

    def _open_container(self, url: str | None) -> av.container.InputContainer:
        try:
            if self._path:
                return av.open(str(self._path.absolute()))  # FFmpeg reads the relative path `a:b.mp4` as a URL
            with self._suppress_log():
                # RTSP over UDP loses packets whenever the decoder is late.
                options = {"rtsp_flags": "prefer_tcp"} if self.name.startswith("rtsp") else {}
                return av.open(str(url), container_options=options, timeout=self._timeout)
        except (av.FFmpegError, OSError) as error:
            reason = self._describe_error(error)
            if self._path and isinstance(error, av.InvalidDataError | EOFError):
                reason = "it is truncated, corrupt or not a video. Read 0 frames"
        raise UserError(escape_newlines(f"Cannot open {self.name}: {reason}."))

    def _describe_error(self, error: av.FFmpegError | OSError) -> str:
        if isinstance(error, av.ExitError):
            return self._describe_timeout()
        return str(error.strerror)

    def _describe_timeout(self) -> str:
        return f"no data within the timeout of {self._timeout:g} s"

    def _select_stream(self) -> av.VideoStream:
        for stream in self._container.streams.video:
            is_cover_image = stream.disposition & av.stream.Disposition.attached_pic
            if stream.codec_context is not None and not is_cover_image:
                return stream
        self.close()
        raise UserError(escape_newlines(f"{self.name} has no video stream in a supported codec."))

    def _is_finite(self) -> bool:
        """Return True for a file on a web server, which waits for a slow reader."""
        if not self.name.startswith(("http", "file", "ftp")):
            return False
        return (
            self._has_size or self._format_name == "hls" or bool(self._stream.frames or self._get_declared_duration())
        )

    def _get_frame_rate(self) -> Fraction:
        stream = self._stream
        # Without timestamps, as in a raw H.264 file, `average_rate` is FFmpeg's default and not the codec's rate.
        rate = stream.guessed_rate if stream.start_time is None or self._format_name == "avi" else stream.average_rate
        return _convert_to_fraction(rate or stream.guessed_rate) or _DEFAULT_FRAME_RATE

    def _estimate_frame_count(self) -> int | None:
        if self.is_live:
            return None
        if self._stream.duration:
            return round(self._stream.duration * _convert_to_fraction(self._stream.time_base) * self.frame_rate) or None
        return round((self._container.duration or 0) / av.time_base * self.frame_rate) or None

    def _get_declared_duration(self) -> float:
        if self._format_name not in _FORMATS_WITH_DURATION:
            return 0
        if self._format_name == "avi":  # FFmpeg shortens the duration of a truncated file
            return float(self._stream.frames * _convert_to_fraction(self._stream.time_base))
        return (self._container.duration or 0) / av.time_base

    def _read_packets(self) -> Iterator[av.Packet]:
        """Yield the packets of the video stream, then an empty one that flushes the decoder."""
        packets = self._container.demux()
        while True:
            start_time = time.monotonic()
            try:
                with self._suppress_log():
                    packet = next(packets, None)
            except (av.FFmpegError, OSError) as error:
                # An HTTP response without a length ends when the server closes it, which FFmpeg reports as EIO.
                if self._path or self._has_size or error.errno != errno.EIO:
                    self._read_failure = self._describe_error(error)
                break
            # Some demuxers report a timeout as the end of the file.
            if self._path is None and time.monotonic() - start_time >= self._timeout:
                self._read_failure = self._describe_timeout()
                break
            if packet is None or (packet.size == 0 and packet.dts is None):
                break
            if packet.pts is not None:
                self._end_time = max(self._end_time, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
            if packet.stream_index == self._stream.index:
                self._packet_count += 1
                if packet.size:
                    yield packet
        yield av.Packet()

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        """Yield every frame that can be decoded, also after a corrupt one."""
        has_keyframe = False
        gap_index = None
        for index, packet in enumerate(self._read_packets()):
            has_keyframe = has_keyframe or packet.is_keyframe
            # MPEG-TS flags a gap in its continuity counter. Before a keyframe, that joins two intact recordings.
            if packet.is_keyframe and gap_index is not None and index - gap_index <= _TS_FLAG_LEAD:
                gap_index = None
                self._error_count -= 1
            is_gap = packet.is_corrupt and self._format_name == "mpegts"
            # A cut-off packet is not decoded: its error would discard the frames that other decoder threads hold.
            frames, has_error = ([], True) if packet.is_corrupt and not is_gap else self._decode_packet(packet)
            if has_keyframe:  # the recording of a stream can start between two keyframes
                self._error_count += has_error + is_gap
                if is_gap:
                    gap_index = index
            yield from frames

    def _decode_packet(self, packet: av.Packet) -> tuple[list[av.VideoFrame], bool]:
        """Return the frames that are ready after `packet`, and whether there was an error."""
        try:
            frames = self._stream.codec_context.decode(packet)
        except av.FFmpegError:
            return [], True
        return frames, any(frame.is_corrupt for frame in frames)

    def _find_defect(self, frame_count: int) -> str | None:
        """Return why the video is incomplete, as the predicate of a sentence, or None if it is complete."""
        if self._read_failure:
            return f"could not be read to its end: {self._read_failure}"
        if frame_count == 0:
            return "has no frame that can be decoded"
        if self.is_live:  # packet loss is normal, and there is no declared length
            return None
        # Unlike the frame count in the header, the index accounts for an edit list.
        indexed_count = len(self._stream.index_entries)
        if self._packet_count < indexed_count:
            return f"is truncated or corrupt: its index lists {format_count(indexed_count, 'frame')}"
        if self._path and self._path.is_file() and self._format_name in STRUCTURE_CHECKS:
            if not has_valid_structure(self._path, self._format_name):
                return "is truncated or corrupt: its container has an incomplete element"
        elif self._end_time < self._get_declared_duration() - _DURATION_TOLERANCE:
            return f"is truncated: it ends at {self._end_time:.1f} s of {self._get_declared_duration():.1f} s"
        if self._error_count:
            return f"is truncated or corrupt: decoding failed for {format_count(self._error_count, 'packet')}"
        return None


class _FrameClock:
    """Converts the timestamps of a stream to seconds that start at 0 and increase strictly."""

    def __init__(self, frame_rate: Fraction, time_base: Fraction) -> None:
        self._frame_interval = 1 / frame_rate
        self._time_base = time_base
        self._first_ticks: int | None = None
        self._timestamp = Fraction(-1)
        self._end_time = Fraction(0)

    def compute_interval(self, ticks: int | None, duration_ticks: int | None) -> tuple[Fraction, Fraction]:
        """Return the timestamp and the duration of the next frame. Both arguments are in units of `time_base`."""
        timestamp = self._end_time
        if ticks is not None:
            if self._first_ticks is None:
                self._first_ticks = ticks
            stored_timestamp = self._restore_precision((ticks - self._first_ticks) * self._time_base)
            if stored_timestamp > self._timestamp:  # concatenated recordings restart their timestamps
                timestamp = stored_timestamp
        duration = self._restore_precision(max(duration_ticks or 0, 0) * self._time_base) or self._frame_interval
        self._timestamp, self._end_time = timestamp, timestamp + duration
        return timestamp, duration

    def _restore_precision(self, seconds: Fraction) -> Fraction:
        """Undo the rounding of a multiple of the frame interval to milliseconds."""
        if self._time_base != _TIMESTAMP_ROUNDING:
            return seconds
        multiple = round(seconds / self._frame_interval) * self._frame_interval
        return multiple if abs(multiple - seconds) <= _TIMESTAMP_ROUNDING else seconds


def _convert_to_fraction(rational: Any) -> Fraction:
    """Convert an FFmpeg rational, which is None or has a zero term if it is unknown. Return 0 for that."""
    if rational is None or not rational.denominator:
        return Fraction(0)
    return Fraction(rational.numerator, rational.denominator)
