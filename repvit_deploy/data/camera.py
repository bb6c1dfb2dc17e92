"""Capture frames from a local camera. OpenCV numbers the cameras on every operating system, and FFmpeg does not."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import count

import numpy as np

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.installation import require_package
from repvit_deploy.core.spec import format_count
from repvit_deploy.data.video_errors import IncompleteVideoError

_DEFAULT_FRAME_RATE = 30


@dataclass(frozen=True)
class CapturedFrame:
    index: int
    timestamp: float  # in seconds since the first frame
    duration: float
    _pixels: np.ndarray

    def convert_to_bgr(self) -> np.ndarray:
        return self._pixels


class Camera:
    """An iterable of the frames of camera `index`, with the attributes of a `VideoDecoder`."""

    is_live = True
    frame_count = None
    sample_aspect_ratio = Fraction(1)

    def __init__(self, index: int) -> None:
        if not 0 <= index < 2**31:
            raise UserError(f"A camera index starts at 0, and {index} is out of range.")
        require_package("cv2", "Reading a camera")
        import cv2

        self.name = f"camera {index}"
        self._capture = cv2.VideoCapture(index)
        if not self._capture.isOpened():
            raise UserError(f"Cannot open {self.name}: it is not connected, is in use, or denies access.")
        frame_rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.frame_rate = Fraction(frame_rate if frame_rate > 0 else _DEFAULT_FRAME_RATE).limit_denominator(1001)

    def close(self) -> None:
        self._capture.release()

    def __iter__(self) -> Iterator[CapturedFrame]:
        start_time = 0.0
        for index in count():
            has_frame, pixels = self._capture.read()
            if not has_frame:
                message = f"{self.name} stopped delivering frames. Read {format_count(index, 'frame')}."
                raise IncompleteVideoError(message, index)
            capture_time = time.perf_counter()
            if index == 0:
                start_time = capture_time
            yield CapturedFrame(index, capture_time - start_time, float(1 / self.frame_rate), pixels)
