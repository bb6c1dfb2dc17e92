"""The records that `predict` returns and writes as JSON. Coordinates are in image pixels, after EXIF rotation."""

import os
from pathlib import Path
from typing import Literal

from pydantic import Field

from repvit_deploy.core.records import Document, Record
from repvit_deploy.core.spec import Box, Size


class ClassScore(Record):
    class_id: int
    name: str
    score: float  # from 0 to 1


class Mask(Record):
    """COCO's compressed run-length encoding, over the whole image."""

    size: Size
    counts: str


class Detection(ClassScore):
    box: Box
    rotated_box: tuple[float, float, float, float, float] | None = None  # center, size, and angle in radians
    keypoints: list[list[float]] | None = None  # x, y and, if the model outputs one, a score
    mask: Mask | None = None


class OutputValues(Record):
    """The values of an output whose layout is unknown."""

    shape: tuple[int, ...]
    values: list[float] | None  # flattened; None for a large tensor


class Prediction(Record):
    """The decoded outputs for one image. The model's task determines which field is set."""

    detections: list[Detection] | None = None
    top_classes: list[ClassScore] | None = None
    outputs: dict[str, OutputValues] | None = None


class ImagePrediction(Prediction):
    image: str
    height: int
    width: int
    saved: str | None = None


class FramePrediction(Prediction):
    index: int  # in the source, so it skips the dropped frames
    timestamp: float  # in seconds since the first frame


class VideoPrediction(Record):
    video: str  # a path, a camera, or a URL without its credentials
    frames: list[FramePrediction] = []
    status: Literal["complete", "max_frames", "interrupted", "incomplete"] = "incomplete"
    error: str | None = None  # why the video is incomplete
    height: int | None = None
    width: int | None = None
    frame_rate: float | None = None  # of the source
    frame_count: int = 0  # of the frames that have a prediction
    dropped_frame_count: int = 0
    frames_per_second: float | None = None  # the measured speed
    class_counts: dict[str, int] = {}  # detections, or a classifier's top-1 frames, by class name
    saved: str | None = None


class PredictReport(Document):
    file: str
    task: str
    conf: float | None
    images: list[ImagePrediction]
    skipped: list[str]  # the files of an input directory that could not be decoded
    videos: list[VideoPrediction] = Field(default=[], exclude_if=lambda videos: not videos)
    notes: list[str] = []


def format_path(path: Path | str) -> str:
    """Return `path`, or a message that contains one, as valid Unicode, which JSON requires."""
    return os.fsencode(path).decode(errors="replace")
