"""The frames of the videos in `--data`: a bounded sample that favors motion."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
from PIL import Image

from repvit_deploy.core.errors import UserError, escape_newlines
from repvit_deploy.core.spec import ProgressCallback
from repvit_deploy.data.frame_store import FrameStore
from repvit_deploy.data.time_split import SampledFrame
from repvit_deploy.data.video_sampling import VideoSampler

MAX_FRAME_COUNT = 1200
MAX_DECODED_PIXELS = 2**33  # 4,100 frames of 1080p
_MAX_VIDEO_COUNT = 100
_MAX_FRAME_DIMENSION = 1280
_THUMBNAIL_SIZE = (96, 64)
_MOTION_LEVELS = 12  # averaging removes the noise of the sensor and the codec from a thumbnail
_STATIC_FRAME_INTERVAL = 4  # one in this many frames without motion is retained
_PROGRESS_INTERVAL = 200  # in frames


@dataclass
class VideoFrames:
    store: FrameStore = field(default_factory=FrameStore)
    frames: list[SampledFrame] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


# A command opens --data again for each model that it loads.
_open_samples: WeakValueDictionary[object, VideoFrames] = WeakValueDictionary()


def sample_videos(paths: list[Path], progress: ProgressCallback) -> VideoFrames:
    """Sample equally from each of `paths`. An unreadable video is skipped with a note, unless all are unreadable."""
    selected_paths = paths[:: math.ceil(len(paths) / _MAX_VIDEO_COUNT)]
    key = tuple(map(_get_file_identity, selected_paths))
    if sample := _open_samples.get(key):
        return sample
    sample = VideoFrames()
    if len(selected_paths) < len(paths):
        sample.notes.append(f"Used {len(selected_paths)} of the {len(paths)} videos, evenly spaced by name.")
    for path in selected_paths:
        try:
            _add_video(sample, path, len(selected_paths), progress)
        except UserError as error:
            sample.notes.append(str(error))
    if not sample.frames:
        raise UserError(" ".join(["--data has no readable video frame.", *sample.notes[-1:]]))
    _open_samples[key] = sample
    return sample


def _get_file_identity(path: Path) -> tuple[object, ...]:
    status = path.stat()
    return path, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _add_video(sample: VideoFrames, path: Path, video_count: int, progress: ProgressCallback) -> None:
    start_time = sample.frames[-1].timestamp if sample.frames else 0.0
    previous_thumbnail = None  # of the last retained frame, so that slow motion accumulates
    with VideoSampler(path) as video:
        frames = video.sample_frames(MAX_FRAME_COUNT // video_count, MAX_DECODED_PIXELS // video_count)
        for index, frame in enumerate(frames):
            if index % _PROGRESS_INTERVAL == 0:
                progress(f"Sampling frames of {escape_newlines(path.name)}, at {frame.timestamp:.0f} s")
            image = _convert_to_image(frame.convert_to_bgr())
            thumbnail = np.asarray(image.resize(_THUMBNAIL_SIZE, Image.Resampling.BOX), np.int16)
            has_motion = previous_thumbnail is None or np.abs(thumbnail - previous_thumbnail).max() > _MOTION_LEVELS
            if has_motion or index % _STATIC_FRAME_INTERVAL == 0:
                previous_thumbnail = thumbnail
                frame_path = Path(f"{path}.sample{index}.jpg")
                sample.store.add_image(frame_path, image)
                sample.frames.append(SampledFrame(frame_path, start_time + frame.timestamp, bool(has_motion)))
        sample.notes += video.notes


def _convert_to_image(bgr_pixels: np.ndarray) -> Image.Image:
    height, width = bgr_pixels.shape[:2]
    image = Image.frombuffer("RGB", (width, height), bgr_pixels, "raw", "BGR", 0, 1)
    image.thumbnail((_MAX_FRAME_DIMENSION, _MAX_FRAME_DIMENSION), Image.Resampling.BILINEAR, reducing_gap=1.0)
    return image
