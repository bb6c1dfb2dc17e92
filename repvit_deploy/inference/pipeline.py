"""The one inference path: preprocess a batch, run the model, decode its outputs."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from repvit_deploy.core.arrays import ForwardFunction, Outputs
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import Letterbox, ModelSpec, Nms, Size
from repvit_deploy.data.frames import Frame
from repvit_deploy.data.images import compute_letterbox
from repvit_deploy.data.input_buffer import InputBuffer
from repvit_deploy.tasks.decoders import create_decoder
from repvit_deploy.tasks.prediction import Prediction, StageTimes

FrameItem = tuple[Frame, Letterbox]  # a frame, and its position in the model's input


class Pipeline:
    """A model with its decoder and its input buffer. One batch runs at a time, whichever thread calls."""

    is_overlapped = False  # whether `predict_batches` can read a batch before it has yielded the previous one

    def __init__(
        self, spec: ModelSpec, forward: ForwardFunction, has_dynamic_batch: bool = False, has_dynamic_size: bool = False
    ) -> None:
        self.spec = spec
        self.forward = forward
        self.decoder = create_decoder(spec)
        self.batch_size = spec.batch
        self.max_batch_size = spec.batch  # for frames that are all available, so that waiting adds no latency
        self.class_ids: Sequence[int] | None = None  # the classes to report; None for all
        self.lock = threading.Lock()  # guards the input buffer, and the runner's output buffers until they are decoded
        self._has_dynamic_batch = has_dynamic_batch
        self._has_dynamic_size = has_dynamic_size
        self._buffer: InputBuffer | None = None

    def set_filters(self, nms: Nms, class_ids: Sequence[int] | None) -> None:
        """Set which detections are reported. It is called before the first prediction."""
        self.spec = replace(self.spec, nms=nms)
        self.decoder = create_decoder(self.spec)
        self.class_ids = class_ids

    def get_letterbox(self, image_size: Size) -> Letterbox:
        """Return the position of an image in the model's input. A dynamic input is padded only to the stride."""
        letterbox = compute_letterbox(image_size, self.spec, self.spec.imgsz)
        if not self._has_dynamic_size or letterbox.content_size == letterbox.canvas_size:
            return letterbox
        height, width = letterbox.trim_padding(self.spec.stride).canvas_size
        return replace(letterbox, canvas_size=(max(height, self.spec.min_size), max(width, self.spec.min_size)))

    def predict_batches(
        self, batches: Iterable[Sequence[Frame]], is_batch_ready: Callable[[], bool] = lambda: False
    ) -> Iterator[list[Prediction]]:
        """`is_batch_ready` returns True if the next batch can be read before the current one is yielded."""
        for frames in batches:
            yield self.predict_frames(frames)

    def predict_frames(self, frames: Sequence[Frame]) -> list[Prediction]:
        """Predict at most `max_batch_size` frames. A result does not depend on the other frames."""
        items = [(frame, self.get_letterbox(frame.size)) for frame in frames]
        predictions = []
        with self.lock:
            for canvas_size, group in groupby(items, lambda item: item[1].canvas_size):
                predictions += self._run_batch(list(group), canvas_size)
        return predictions

    def decode_outputs(self, frame: Frame, letterbox: Letterbox, outputs: Outputs) -> Prediction:
        """Decode the `outputs` of one image. The result shares no memory with them."""
        return self.decoder.decode_prediction(frame, letterbox, outputs, self.class_ids)

    def decode_batch(self, items: Sequence[FrameItem], outputs: Outputs, batch_size: int) -> list[Prediction]:
        return [
            self.decode_outputs(frame, letterbox, get_image_outputs(outputs, index, batch_size))
            for index, (frame, letterbox) in enumerate(items)
        ]

    def close(self) -> None:
        """Release the model, once the running batch has finished."""
        with self.lock:
            self.forward = _reject_batch
            self._buffer = None

    def _run_batch(self, items: Sequence[FrameItem], canvas_size: Size) -> list[Prediction]:
        start_time = time.perf_counter()
        buffer = self._get_buffer(max(len(items), self.batch_size), canvas_size)
        for index, (frame, letterbox) in enumerate(items):
            buffer.write_frame(index, frame, letterbox)
        # In a fixed batch, the unused images hold earlier frames, whose outputs are ignored.
        batch = buffer.array[: len(items)] if self._has_dynamic_batch else buffer.array
        preprocess_time = time.perf_counter()
        outputs = self.forward(batch)
        inference_time = time.perf_counter()
        predictions = self.decode_batch(items, outputs, len(batch))
        set_stage_times(
            predictions,
            preprocess_time - start_time,
            inference_time - preprocess_time,
            time.perf_counter() - inference_time,
        )
        return predictions

    def _get_buffer(self, batch_size: int, size: Size) -> InputBuffer:
        shape = self.spec.get_input_shape(batch_size, size)
        if self._buffer is None or self._buffer.array[:batch_size].shape != shape:
            self._buffer = InputBuffer(self.spec, np.zeros(shape, np.uint8 if self.spec.channel_order else np.float32))
        return self._buffer


def set_stage_times(predictions: Sequence[Prediction], preprocess: float, inference: float, postprocess: float) -> None:
    """Divide the seconds of one batch among its `predictions`."""
    count = len(predictions)
    for prediction in predictions:
        prediction.timing = StageTimes(preprocess / count, inference / count, postprocess / count)


def _reject_batch(batch: np.ndarray) -> Outputs:
    raise UserError("The Predictor is closed. Use it inside its `with` block, or create another.")


def get_image_outputs(outputs: Outputs, index: int, batch_size: int) -> Outputs:
    """Return the outputs of image `index`. An output without a batch axis belongs to every image."""
    return [output[index] if output.shape[:1] == (batch_size,) else output for output in outputs]
