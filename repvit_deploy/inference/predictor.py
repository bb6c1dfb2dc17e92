"""`Predictor`: an exported model, loaded once, for use in an application. See docs/consuming.md."""

import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from typing_extensions import Self

from repvit_deploy.core.arrays import ForwardFunction
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.options.base import AnyPath
from repvit_deploy.core.options.predict import StreamOptions
from repvit_deploy.core.options.predictor import PredictorOptions
from repvit_deploy.core.spec import Device, ModelSpec, Size
from repvit_deploy.data.frames import Frame, load_frame
from repvit_deploy.data.images import PreprocessedImage, iterate_batches
from repvit_deploy.inference.filters import ClassSelection, resolve_class_ids, resolve_nms
from repvit_deploy.inference.frame_reader import FrameReader
from repvit_deploy.inference.loading import create_pipeline, resolve_model_file
from repvit_deploy.inference.model_file import ModelFile
from repvit_deploy.inference.pipeline import Pipeline, get_image_outputs
from repvit_deploy.inference.video_sources import VideoSource, create_frame_reader, is_video_source
from repvit_deploy.tasks.prediction import Prediction

AnyImage = np.ndarray | Image.Image | AnyPath | Frame


class Predictor:
    """Runs an exported file, or the newest export of a run directory. Any thread may call its methods.

    `conf`, `iou` and `max_det` default to the file's own. `classes` are the names or indices to report. `threads`
    defaults to all cores, and `device` to the CPU unless there is an engine. `imgsz` and `batch` set dynamic axes.
    """

    def __init__(
        self,
        model: AnyPath | ModelFile | Pipeline,
        *,
        threads: int | None = None,
        device: Device | None = None,
        conf: float | None = None,
        iou: float | None = None,
        max_det: int | None = None,
        classes: ClassSelection | None = None,
        imgsz: int | str | Size | None = None,
        batch: int | None = None,
    ) -> None:
        filters = {"conf": conf, "iou": iou, "max_det": max_det}
        options = PredictorOptions.parse(
            {"threads": threads, "device": device, "imgsz": imgsz, "batch": batch, **filters}
        )
        is_path = not isinstance(model, ModelFile | Pipeline)
        if not isinstance(model, ModelFile | Pipeline):
            model = resolve_model_file(Path(model), options.device)
        self.model_file = model if isinstance(model, ModelFile) else None
        pipeline = create_pipeline(model, options) if isinstance(model, ModelFile) else model
        nms, self.notes = resolve_nms(pipeline.decoder, options)
        if is_path:  # a command passes a `ModelFile`, and puts the notes in its report
            for note in self.notes:
                warnings.warn(note, stacklevel=2)
        pipeline.set_filters(nms, resolve_class_ids(pipeline.spec, classes))
        self.spec = pipeline.spec
        self.decoder = pipeline.decoder
        self.task = self.decoder.task
        self._thread_count = options.threads or 0
        self.pipeline = pipeline

    @classmethod
    def from_model_file(cls, model_file: ModelFile, thread_count: int = 0) -> Self:
        """A `thread_count` of 0 uses all cores."""
        return cls(model_file, threads=thread_count or None)

    @classmethod
    def from_function(cls, spec: ModelSpec, forward: ForwardFunction) -> Self:
        """Wrap a model that is not in a file, such as a checkpoint or an export that is being verified."""
        return cls(Pipeline(spec, forward))

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.spec.class_names

    @property
    def conf(self) -> float:
        return self.spec.nms.conf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the model once any running call has returned. Earlier predictions remain valid."""
        self.pipeline.close()

    def predict_image(self, image: AnyImage) -> Prediction:
        """Predict a height x width x 3 uint8 BGR array, a gray or BGRA array, a PIL image, or an image file."""
        return self.pipeline.predict_frames([load_frame(image, self.spec)])[0]

    def predict_batch(self, images: Iterable[AnyImage]) -> list[Prediction]:
        """Predict any number of `images`, of any sizes, in order. An array has them on its first axis."""
        _require_image_collection(images, "predict_batch")
        batches = _group_frames(self._load_frames(images), self.pipeline.max_batch_size)
        return [prediction for batch in self.pipeline.predict_batches(batches, lambda: True) for prediction in batch]

    def predict_stream(
        self,
        source: VideoSource | Iterable[AnyImage],
        *,
        max_frames: int | None = None,
        drop_frames: bool | None = None,
        timeout: float | None = None,
    ) -> Generator[Prediction, None, None]:
        """Yield the prediction of each frame of a video file, a URL, a camera index or an iterable, in order.

        A thread reads `source`, until the generator is closed. `drop_frames` skips the frames that arrive while the
        model is busy: by default, for a camera or a live URL. `timeout` limits each wait for a URL, in seconds.
        """
        options = StreamOptions.parse({"max_frames": max_frames, "drop_frames": drop_frames, "timeout": timeout})
        if not is_video_source(source):
            _require_image_collection(source, "predict_stream")
        if not isinstance(source, FrameReader):
            source = create_frame_reader(source, self.pipeline, self._thread_count, options)
        return self._predict_reader(source)

    def predict_for_evaluation(self, images: Iterable[PreprocessedImage]) -> Iterator[tuple[PreprocessedImage, Any]]:
        """Yield each of `images` with the prediction that `task` scores, in the pixels of the model's input."""
        for batch_images, batch in iterate_batches(images, self.spec):
            with self.pipeline.lock:
                outputs = self.pipeline.forward(batch)
                predictions = [
                    self.decoder.decode_for_evaluation(image, get_image_outputs(outputs, index, len(batch)))
                    for index, image in enumerate(batch_images)
                ]
            yield from zip(batch_images, predictions, strict=True)

    def _predict_reader(self, reader: FrameReader) -> Generator[Prediction, None, None]:
        with closing(reader.__iter__()) as frames:
            yield from self._predict_frames(frames, lambda: reader.can_read_ahead(self.pipeline.batch_size))

    def _load_frames(self, images: Iterable[AnyImage]) -> Iterator[Frame]:
        # A generator can refill one array for every frame, before the batch with the earlier frames has run.
        can_reuse_arrays = not isinstance(images, Sequence | np.ndarray)
        is_reading_ahead = self.pipeline.max_batch_size > 1 or self.pipeline.is_overlapped
        for index, image in enumerate(images):
            if can_reuse_arrays and is_reading_ahead and isinstance(image, np.ndarray):
                image = image.copy()
            frame = load_frame(image, self.spec)
            if frame.index is None:
                frame.index = index
            yield frame

    def _predict_frames(
        self, frames: Iterable[Frame], is_batch_ready: Callable[[], bool]
    ) -> Generator[Prediction, None, None]:
        batches = _group_frames(frames, self.pipeline.batch_size)
        for predictions in self.pipeline.predict_batches(batches, is_batch_ready):
            yield from predictions


def _require_image_collection(images: Any, method_name: str) -> None:
    """Reject a single image, whose rows or characters would otherwise be iterated as images."""
    is_array_image = isinstance(images, np.ndarray) and images.ndim < 4 and images.dtype != object
    if is_array_image and images.ndim == 3 and images.shape[2] > 4:  # a stack of gray images
        return
    if is_array_image or isinstance(images, str | os.PathLike) or not isinstance(images, Iterable):
        raise UserError(
            f"{method_name} expected an iterable of images, got one {type(images).__name__}. "
            "Pass a single image to predict_image."
        )


def _group_frames(frames: Iterable[Frame], batch_size: int) -> Iterator[list[Frame]]:
    """Yield lists of at most `batch_size` frames. If `frames` raises, the frames before the error come first."""
    batch: list[Frame] = []
    try:
        for frame in frames:
            batch.append(frame)
            if len(batch) == batch_size:
                yield batch
                batch = []
    except Exception:
        if batch:
            yield batch
        raise
    if batch:
        yield batch
