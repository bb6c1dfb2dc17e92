"""The pipeline on a GPU: frames go straight into pinned memory, and the host prepares a batch while another runs."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from repvit_deploy.backends.runner import OutputCollector, Runner
from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data.frames import Frame
from repvit_deploy.data.input_buffer import InputBuffer
from repvit_deploy.inference.model_file import translate_runtime_errors
from repvit_deploy.inference.pipeline import FrameItem, Pipeline, set_stage_times
from repvit_deploy.tasks.prediction import Prediction


@dataclass(frozen=True)
class OffloadedModel:
    """A second form of a model, which does part of the host's work on the GPU. `spec` describes its input.

    With an `anchor_limit`, its raw output has only that many anchors, and an additional last output has their indices.
    """

    runner: Runner
    spec: ModelSpec
    anchor_limit: int | None = None


@dataclass(frozen=True)
class _SubmittedBatch:
    items: list[FrameItem]
    collect_outputs: OutputCollector
    has_anchor_selection: bool
    preprocess_seconds: float
    submit_seconds: float


class GpuPipeline(Pipeline):
    """`runner` runs the file itself. Predictions come from `offloaded_model` whenever it gives the same result."""

    is_overlapped = True

    def __init__(
        self, spec: ModelSpec, runner: Runner, model_name: str, offloaded_model: OffloadedModel | None = None
    ) -> None:
        def run_model(batch: np.ndarray) -> Outputs:
            with translate_runtime_errors(model_name):
                return runner(batch)

        super().__init__(spec, run_model)
        self.runner = runner
        self.offloaded_model = offloaded_model
        self._model_name = model_name
        self._has_exceeded_anchor_limit = False  # in the last batch, so the next one probably does too

    def close(self) -> None:
        super().close()
        self.runner.close()
        if self.offloaded_model:
            self.offloaded_model.runner.close()

    def predict_frames(self, frames: Sequence[Frame]) -> list[Prediction]:
        return self._collect_predictions(self._submit_frames(frames))

    def predict_batches(
        self, batches: Iterable[Sequence[Frame]], is_batch_ready: Callable[[], bool] = lambda: False
    ) -> Iterator[list[Prediction]]:
        """Submit each batch before collecting the previous one, unless waiting for its frames would delay that one."""
        iterator = iter(batches)
        pending_batch = None
        while True:
            try:
                frames = next(iterator, None)
                next_batch = None if frames is None else self._submit_frames(frames)
            except Exception:  # the frames before the invalid one have their predictions, as on a CPU
                if pending_batch:
                    yield self._collect_predictions(pending_batch)
                raise
            if pending_batch:
                yield self._collect_predictions(pending_batch)
            if next_batch is None:
                return
            pending_batch = next_batch
            if not is_batch_ready():
                yield self._collect_predictions(pending_batch)
                pending_batch = None

    def _submit_frames(self, frames: Sequence[Frame], allow_offloading: bool = True) -> _SubmittedBatch:
        start_time = time.perf_counter()
        model = self.offloaded_model
        if model is None or self._has_exceeded_anchor_limit or not allow_offloading:
            model = OffloadedModel(self.runner, self.spec)
        spec = model.spec
        items = [(frame, self.get_letterbox(frame.size)) for frame in frames]
        preprocess_seconds = 0.0

        def write_frames(array: np.ndarray) -> None:
            nonlocal preprocess_seconds
            write_start_time = time.perf_counter()
            buffer = InputBuffer(spec, array)
            for index, (frame, letterbox) in enumerate(items):
                buffer.write_frame(index, frame, letterbox)
            array[len(frames) :] = 0
            preprocess_seconds = time.perf_counter() - write_start_time

        shape = spec.get_input_shape(self.batch_size, spec.imgsz)
        with translate_runtime_errors(self._model_name):
            dtype = np.dtype(np.uint8 if spec.channel_order else np.float32)
            collect_outputs = model.runner.submit_batch(shape, dtype, write_frames)
        submit_seconds = time.perf_counter() - start_time - preprocess_seconds
        has_selection = model.anchor_limit is not None
        return _SubmittedBatch(items, collect_outputs, has_selection, preprocess_seconds, submit_seconds)

    def _collect_predictions(self, batch: _SubmittedBatch) -> list[Prediction]:
        start_time = time.perf_counter()
        with translate_runtime_errors(self._model_name):
            outputs = batch.collect_outputs()
        inference_time = time.perf_counter()
        # This is the time for which the host waited, so it excludes what was overlapped.
        inference_seconds = batch.submit_seconds + inference_time - start_time
        self._has_exceeded_anchor_limit = is_over_limit = self._is_over_anchor_limit(outputs, len(batch.items))
        if batch.has_anchor_selection:
            if is_over_limit:  # an anchor that was not selected could be a detection
                frames = [frame for frame, _ in batch.items]
                return self._collect_predictions(self._submit_frames(frames, allow_offloading=False))
            outputs = outputs[:-1]
        predictions = self.decode_batch(batch.items, outputs, self.batch_size)
        set_stage_times(predictions, batch.preprocess_seconds, inference_seconds, time.perf_counter() - inference_time)
        return predictions

    def _is_over_anchor_limit(self, outputs: Outputs, image_count: int) -> bool:
        """Return True if the confident anchors of an image would fill the selection of `offloaded_model`."""
        if self.offloaded_model is None or self.offloaded_model.anchor_limit is None:
            return False
        best_scores = outputs[0][:image_count, 4 : 4 + self.spec.class_count].max(axis=1)
        confident_counts = np.count_nonzero(best_scores > self.spec.nms.conf, axis=1)
        return bool(confident_counts.max() >= self.offloaded_model.anchor_limit)
