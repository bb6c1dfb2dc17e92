"""The sources of `Predictor.predict_stream`, as generators of frames: files, URLs, cameras and iterables."""

import os
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from repvit_deploy.core.errors import UserError, escape_newlines
from repvit_deploy.core.image_ops import resize_bilinear
from repvit_deploy.core.installation import require_package
from repvit_deploy.core.options.base import AnyPath
from repvit_deploy.core.options.predict import StreamOptions
from repvit_deploy.core.spec import ModelSpec, Size
from repvit_deploy.core.urls import parse_url
from repvit_deploy.data.camera import Camera
from repvit_deploy.data.frames import Frame, load_frame
from repvit_deploy.data.images import is_center_cropped
from repvit_deploy.inference.frame_reader import FrameReader
from repvit_deploy.inference.pipeline import Pipeline

if TYPE_CHECKING:
    from repvit_deploy.data.video_decoding import VideoDecoder

Video: TypeAlias = "VideoDecoder | Camera"
VideoSource: TypeAlias = AnyPath | int


class VideoFrame(Frame):
    index: int
    timestamp: float
    duration: float  # in seconds


class _ResizedVideoFrame(VideoFrame):
    """Holds only the pixels that the model takes, and converts the full frame again on request.

    A queue of full frames costs a page fault for every 4 KiB, which takes longer than the conversion.
    """

    def __init__(self, frame: Frame, content_size: Size, load_pixels: Callable[[], np.ndarray]) -> None:
        self._size = frame.size
        self._content = frame.resize_pixels(content_size)
        self._load_pixels = cache(load_pixels)

    @property
    def size(self) -> Size:
        return self._size

    def get_pixels(self) -> np.ndarray:
        return self._load_pixels()

    def resize_pixels(self, size: Size) -> np.ndarray:
        return self._content if size == self._content.shape[:2] else resize_bilinear(self.get_pixels(), size)


def is_video_source(source: object) -> bool:
    return isinstance(source, str | os.PathLike | int | np.integer) and not isinstance(source, bool)


def parse_camera_index(source: VideoSource) -> int | None:
    """Return the camera that `source` selects: an integer, its digits unless a file has that name, or /dev/videoN."""
    if isinstance(source, int | np.integer):
        return int(source)
    if parse_url(source):
        return None
    path = Path(source)
    if isinstance(source, str) and source.isascii() and source.isdigit() and not path.exists():
        return int(source)
    if path.is_char_device() and path.resolve().match("/dev/video[0-9]*"):
        return int(path.resolve().name.removeprefix("video"))
    return None


def open_video(source: VideoSource, thread_count: int, timeout: float) -> Video:
    camera_index = parse_camera_index(source)
    if camera_index is not None:
        return Camera(camera_index)
    assert not isinstance(source, int)
    if not parse_url(source) and Path(source).is_dir():
        raise UserError(escape_newlines(f"{source} is a directory. Pass a video, or a list of image paths."))
    require_package("av", "Reading a video")
    from repvit_deploy.data.video_decoding import VideoDecoder

    return VideoDecoder(source, thread_count, timeout)


def create_frame_reader(
    source: VideoSource | Iterable[Any], pipeline: Pipeline, thread_count: int, options: StreamOptions
) -> FrameReader:
    if isinstance(source, Iterable) and not isinstance(source, str):
        return FrameReader(read_iterable_frames(source, pipeline.spec), bool(options.drop_frames), options.max_frames)
    video = open_video(source, thread_count, options.timeout)
    drop_frames = video.is_live if options.drop_frames is None else options.drop_frames
    return FrameReader(read_video_frames(video, pipeline), drop_frames, options.max_frames)


def read_video_frames(video: Video, pipeline: Pipeline, retain_pixels: bool = False) -> Generator[Frame, None, None]:
    """Yield the frames of `video`, and close it. `retain_pixels` is faster if every full frame will be read."""
    with closing(video):
        for decoded_frame in video:
            frame = _create_video_frame(decoded_frame.convert_to_bgr, pipeline, retain_pixels)
            frame.index = decoded_frame.index
            frame.timestamp = decoded_frame.timestamp
            frame.duration = decoded_frame.duration
            yield frame


def _create_video_frame(
    convert_to_bgr: Callable[[], np.ndarray], pipeline: Pipeline, retain_pixels: bool
) -> VideoFrame:
    spec = pipeline.spec

    def load_pixels() -> np.ndarray:
        return load_frame(convert_to_bgr(), spec).get_pixels()

    frame = VideoFrame(load_pixels())
    content_size = pipeline.get_letterbox(frame.size).content_size
    if retain_pixels or is_center_cropped(spec) or content_size == frame.size:
        return frame
    return _ResizedVideoFrame(frame, content_size, load_pixels)


def read_iterable_frames(images: Iterable[Any], spec: ModelSpec) -> Generator[Frame, None, None]:
    """Yield a copy of each of `images`, because a camera driver can refill one buffer for every frame."""
    for index, image in enumerate(images):
        frame = load_frame(image.copy() if isinstance(image, np.ndarray) else image, spec)
        if frame.index is None:
            frame.index = index
        yield frame
