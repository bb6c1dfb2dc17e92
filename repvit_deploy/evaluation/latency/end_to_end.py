"""Time `Predictor` from frames in memory to predictions.

The latency depends on the frame, so every model gets the same frames in a round, and the rounds cycle through them.
"""

import gc
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import numpy as np

from repvit_deploy.core.image_ops import load_opencv
from repvit_deploy.core.records import Record
from repvit_deploy.core.spec import ProgressCallback, format_count, ignore_progress
from repvit_deploy.evaluation.latency.frame_set import FrameSet, compute_resized_size
from repvit_deploy.evaluation.latency.sampling import MIN_ROUND_COUNT, Rounds, generate_interleaved_rounds
from repvit_deploy.inference.model_file import ModelFile
from repvit_deploy.inference.predictor import Predictor
from repvit_deploy.storage.reports import EndToEndTiming

_MIN_CYCLE_COUNT = 3  # the fewest in which the median latency of a frame tolerates an outlier
_MAX_SECONDS_FOR_MIN_CYCLES = 5.0  # a slow model gets fewer cycles, since an interruption changes its latency less


class StageFractions(Record):
    """How one process divides the mean latency of a model."""

    preprocess: float
    inference: float
    postprocess: float
    detections_per_frame: float | None  # None for a model that detects no objects


class _CallSeconds(NamedTuple):
    total: float
    preprocess: float
    inference: float
    postprocess: float


class _PredictorTimer:
    """A `Timer` for one batch of frames, which also records the stages of each call."""

    def __init__(self, model_file: ModelFile, frame_set: FrameSet, thread_count: int) -> None:
        spec = model_file.require_spec()
        self._predictor = Predictor.from_model_file(model_file, thread_count)
        self._frames = frame_set.load_frames(spec.channels)
        self._batch_size = spec.batch
        self._is_detector = spec.is_detector
        self.cycle_length = compute_cycle_length(len(self._frames), spec.batch)
        self.rounds: list[list[_CallSeconds]] = []
        self._calls: list[_CallSeconds] = []
        self._detection_counts: dict[int, int] = {}  # by round index

    def __call__(self) -> float:
        round_index = len(self.rounds)
        first_index = round_index * self._batch_size
        batch = [self._frames[(first_index + offset) % len(self._frames)] for offset in range(self._batch_size)]
        start_time = time.perf_counter()
        predictions = self._predictor.predict_batch(batch)
        masks_start_time = time.perf_counter()
        for prediction in predictions:
            prediction.masks  # noqa: B018 - masks are decoded on first access
        end_time = time.perf_counter()
        timings = [prediction.timing for prediction in predictions]
        self._calls.append(
            _CallSeconds(
                total=end_time - start_time,
                preprocess=sum(timing.preprocess for timing in timings),
                inference=sum(timing.inference for timing in timings),
                postprocess=sum(timing.postprocess for timing in timings) + end_time - masks_start_time,
            )
        )
        if self._is_detector:
            self._detection_counts[round_index] = sum(len(prediction.scores) for prediction in predictions)
        return end_time - start_time

    def finish_round(self, call_count: int) -> None:
        """Retain the last `call_count` calls, which follow the warm-up, and advance to the next batch."""
        self.rounds.append(self._calls[-call_count:])
        self._calls = []

    def get_total_rounds(self) -> Rounds:
        return [[call.total for call in calls] for calls in self.rounds]

    def compute_stage_fractions(self) -> StageFractions:
        """Divide the median call of each batch. The medians of the separate stages would not add up to its time."""
        median_calls = []
        for index in range(self.cycle_length):
            calls = sorted(chain.from_iterable(self.rounds[index :: self.cycle_length]))  # by `total`
            median_calls += [calls[(len(calls) - 1) // 2], calls[len(calls) // 2]]
        means = _CallSeconds(*np.mean(median_calls, axis=0))
        detections_per_frame = sum(self._detection_counts.values()) / (len(self.rounds) * self._batch_size)
        return StageFractions(
            preprocess=means.preprocess / means.total,
            inference=means.inference / means.total,
            postprocess=means.postprocess / means.total,
            detections_per_frame=detections_per_frame if self._is_detector else None,
        )


def sample_end_to_end(
    model_files: Sequence[ModelFile],
    frame_set: FrameSet,
    thread_count: int,
    seconds: float,
    progress: ProgressCallback = ignore_progress,
    min_round_count: int = MIN_ROUND_COUNT,
) -> tuple[list[Rounds], list[StageFractions]]:
    """Time `model_files` in interleaved rounds for at least `seconds`. Every frame is timed equally often."""
    progress("Warming up")
    timers = [_PredictorTimer(model_file, frame_set, thread_count) for model_file in model_files]
    cycle_length = math.lcm(*(timer.cycle_length for timer in timers))
    frame_count = format_count(frame_set.description.count, "frame")
    progress(f"Timing {len(timers)} end to end on {frame_count} for at least {seconds:g} s")
    gc.collect()
    with _limit_opencv_threads(thread_count):
        start_time = time.perf_counter()
        for round_count, durations in enumerate(generate_interleaved_rounds(timers), start=1):
            for timer, calls in zip(timers, durations, strict=True):
                timer.finish_round(len(calls))
            if round_count < min_round_count or round_count % 2 or round_count % cycle_length:
                continue
            has_enough_cycles = round_count >= _MIN_CYCLE_COUNT * cycle_length
            min_seconds = seconds if has_enough_cycles else max(seconds, _MAX_SECONDS_FOR_MIN_CYCLES)
            if time.perf_counter() - start_time >= min_seconds:
                break
    return [timer.get_total_rounds() for timer in timers], [timer.compute_stage_fractions() for timer in timers]


@contextmanager
def _limit_opencv_threads(thread_count: int) -> Iterator[None]:
    """Apply `thread_count` to OpenCV within the context. By default it resizes on every core."""
    cv2 = load_opencv()
    if cv2 is None:
        yield
        return
    previous_thread_count = cv2.getNumThreads()
    cv2.setNumThreads(thread_count)
    try:
        yield
    finally:
        cv2.setNumThreads(previous_thread_count)


def compute_cycle_length(frame_count: int, batch_size: int) -> int:
    """Return the number of rounds after which the batches repeat."""
    return frame_count // math.gcd(frame_count, batch_size)


def compute_mean_latency(rounds: Rounds, cycle_length: int) -> float:
    """Return the mean over the batches of each batch's median.

    A median over all calls would ignore a slowdown on the crowded frames, and a mean would include the outliers.
    """
    return float(np.mean(_compute_batch_medians(rounds, cycle_length)))


def scale_to_mean_latency(rounds: Rounds, cycle_length: int) -> Rounds:
    """Scale the calls of each batch so that their median is the mean latency. Only noise and drift remain."""
    medians = _compute_batch_medians(rounds, cycle_length)
    scales = (np.mean(medians) / medians).tolist()
    return [[seconds * scales[index % cycle_length] for seconds in calls] for index, calls in enumerate(rounds)]


def _compute_batch_medians(rounds: Rounds, cycle_length: int) -> np.ndarray:
    batch_count = min(cycle_length, len(rounds))
    return np.array([np.median(np.concatenate(rounds[index::cycle_length])) for index in range(batch_count)])


def create_end_to_end_timing(
    model_file: ModelFile, frame_set: FrameSet, mean_seconds: float, fractions: Sequence[StageFractions]
) -> EndToEndTiming:
    """Divide `mean_seconds` among the stages. `fractions` has one element for each process."""
    mean_ms = 1000 * mean_seconds
    return EndToEndTiming(
        frames=frame_set.description,
        resized_size=compute_resized_size(model_file.require_spec(), frame_set.description.size),
        mean_ms=mean_ms,
        preprocess_ms=mean_ms * float(np.mean([fraction.preprocess for fraction in fractions])),
        inference_ms=mean_ms * float(np.mean([fraction.inference for fraction in fractions])),
        postprocess_ms=mean_ms * float(np.mean([fraction.postprocess for fraction in fractions])),
        detections_per_frame=fractions[0].detections_per_frame,
    )
