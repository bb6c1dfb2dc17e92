"""Sample frames from the whole length of a video, while decoding a bounded number of pixels."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import av

from repvit_deploy.core.errors import escape_newlines
from repvit_deploy.data.video_decoding import IncompleteVideoError, VideoDecoder
from repvit_deploy.data.video_frames import DecodedFrame, FrameConverter

_MAX_SAMPLE_RATE = 10  # in frames per second
_MIN_CLIP_INTERVAL = 10.0  # in seconds: the usual maximum between two keyframes
_MIN_CLIP_FRAME_COUNT = 8
_MIN_FRAME_PIXELS = 2**18  # a smaller frame costs about as much to decode
_THREAD_COUNT = 2  # after a seek, each thread decodes a frame before the first is returned


class VideoSampler(VideoDecoder):
    def __init__(self, path: Path) -> None:
        super().__init__(path, _THREAD_COUNT)
        self.notes: list[str] = []

    def sample_frames(self, max_sample_count: int, max_decoded_pixels: int) -> Iterator[DecodedFrame]:
        """Yield evenly spaced frames. A video of more than `max_decoded_pixels` is read as evenly spaced clips."""
        codec = self._stream.codec_context
        max_decoded_count = max(max_decoded_pixels // max(codec.width * codec.height, _MIN_FRAME_PIXELS), 1)
        frame_count = self.frame_count or self._count_frames(max_decoded_count)
        is_seekable = self.frame_count is not None and self._stream.start_time is not None
        if frame_count > max_decoded_count and is_seekable:
            frames = self._read_clips(float(frame_count / self.frame_rate), max_decoded_count)
        else:
            frames = self._read_first_frames(max_decoded_count)
        step = max(min(frame_count, max_decoded_count) / max_sample_count, round(self.frame_rate / _MAX_SAMPLE_RATE), 1)
        sample_count = 0
        for index, frame in enumerate(frames):
            if index >= sample_count * step and sample_count < max_sample_count:
                sample_count += 1
                yield frame

    def _count_frames(self, max_count: int) -> int:
        """Count the packets of a video that does not record its length."""
        with VideoSampler(Path(self.name)) as video:
            return sum(1 for _ in islice(video._read_packets(), max_count))

    def _read_first_frames(self, max_count: int) -> Iterator[DecodedFrame]:
        try:
            for frame in self:
                if frame.index == max_count:
                    self.notes.append(
                        f"Used only the first {frame.timestamp:.0f} s of {escape_newlines(self.name)}, which has no "
                        "timestamps to seek by. Convert it to MP4 to use all of it."
                    )
                    return
                yield frame
        except IncompleteVideoError as error:
            if error.frame_count == 0:
                raise
            self.notes.append(str(error))

    def _read_clips(self, duration: float, max_count: int) -> Iterator[DecodedFrame]:
        clip_count = max(min(math.ceil(duration / _MIN_CLIP_INTERVAL), max_count // _MIN_CLIP_FRAME_COUNT), 1)
        last_timestamp = -math.inf
        for clip_index in range(clip_count):
            for frame in islice(self._read_from(duration * clip_index / clip_count), max_count // clip_count):
                if frame.timestamp > last_timestamp:  # two seeks can reach the same keyframe
                    last_timestamp = frame.timestamp
                    yield frame

    def _read_from(self, timestamp: float) -> Iterator[DecodedFrame]:
        """Yield the frames from the last keyframe at or before `timestamp`, or none if that part is unreadable."""
        start_ticks = self._stream.start_time or 0
        seconds_per_tick = float(self._stream.time_base or 1)
        converter = None
        with suppress(av.FFmpegError):
            self._container.seek(start_ticks + int(timestamp / seconds_per_tick), stream=self._stream)
            for frame in self._decode_frames():
                converter = converter or FrameConverter(frame)
                if frame.pts is not None:
                    seconds = (frame.pts - start_ticks) * seconds_per_tick
                    index = round(seconds * self.frame_rate)
                    yield DecodedFrame(index, seconds, float(1 / self.frame_rate), frame, converter)
