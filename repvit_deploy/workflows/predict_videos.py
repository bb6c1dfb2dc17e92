"""The video inputs of `predict`. Results are written frame by frame, so memory does not grow with the length."""

import threading
import time
from collections.abc import Generator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import cast

from repvit_deploy.core.errors import UserError, escape_newlines
from repvit_deploy.core.interrupts import defer_termination
from repvit_deploy.core.options.predict import PredictOptions
from repvit_deploy.core.spec import ProgressCallback, format_count
from repvit_deploy.data.video_errors import IncompleteVideoError
from repvit_deploy.inference.frame_reader import FrameReader
from repvit_deploy.inference.predictor import Predictor
from repvit_deploy.inference.video_sources import Video, VideoFrame, open_video, read_video_frames
from repvit_deploy.storage.prediction_writer import PredictionWriter
from repvit_deploy.storage.predictions import FramePrediction, PredictReport, VideoPrediction, format_path
from repvit_deploy.tasks.prediction import Prediction
from repvit_deploy.workflows.predict_inputs import VideoInput

_MIN_PROGRESS_INTERVAL = 1.0  # in seconds
_MAX_PROGRESS_INTERVAL = 5.0


class VideoJob:
    """Appends the result of each video to `report`, and to `json_writer`."""

    def __init__(
        self,
        predictor: Predictor,
        report: PredictReport,
        options: PredictOptions,
        json_writer: PredictionWriter | None,
        retain_frames: bool | None,
        progress: ProgressCallback,
    ) -> None:
        self._predictor = predictor
        self._report = report
        self._options = options
        self._json_writer = json_writer
        self._retain_frames = retain_frames
        self._progress = progress

    def predict_videos(self, inputs: list[VideoInput]) -> None:
        """Raise `IncompleteVideoError` after the last of `inputs` if any of them could not be read to its end."""
        for video_input in inputs:
            if self._predict_video(video_input).status == "interrupted":
                break
        failures = [video for video in self._report.videos if video.error]
        if failures:
            raise IncompleteVideoError("\n".join(str(video.error) for video in failures), failures[0].frame_count)

    def _predict_video(self, video_input: VideoInput) -> VideoPrediction:
        result = VideoPrediction(video=format_path(video_input.name))
        self._report.videos.append(result)
        self._progress(f"Opening {escape_newlines(result.video)}")
        try:
            video = open_video(video_input.source, self._options.threads or 0, self._options.timeout)
        except UserError as error:
            result.error = format_path(str(error))
            return result
        result.frame_rate = float(video.frame_rate)

        with defer_termination() as interrupted:
            try:
                self._read_video(video, video_input.output_path, result, interrupted)
            except IncompleteVideoError as error:
                result.error = format_path(str(error))
            if self._json_writer:
                self._json_writer.write_summaries()
                if interrupted.is_set():  # the deferred signal can end the process
                    self._json_writer.close()
        return result

    def _read_video(
        self, video: Video, output_path: Path | None, result: VideoPrediction, interrupted: threading.Event
    ) -> None:
        options = self._options
        drop_frames = video.is_live and not options.all_frames
        frames = read_video_frames(video, self._predictor.pipeline, retain_pixels=output_path is not None)
        reader = FrameReader(frames, drop_frames, options.max_frames, interrupted)
        retain_frames = self._retain_frames
        if retain_frames is None:
            is_unbounded = video.is_live and options.max_frames is None
            retain_frames = self._json_writer is None and not is_unbounded
        expected_count = min(filter(None, (video.frame_count, options.max_frames)), default=None)
        meter = _ProgressMeter(result, expected_count, self._progress)
        with ExitStack() as stack:
            predictions = stack.enter_context(closing(self._predictor.predict_stream(reader)))
            if output_path:
                predictions = stack.enter_context(closing(self._save_video(predictions, video, output_path, result)))
            for prediction in predictions:
                self._record_frame(prediction, result, retain_frames)
                meter.update_progress()
        if reader.is_exhausted:
            result.status = "complete"
        else:
            result.status = "interrupted" if interrupted.is_set() else "max_frames"

    def _save_video(
        self, predictions: Generator[Prediction, None, None], video: Video, path: Path, result: VideoPrediction
    ) -> Generator[Prediction, None, None]:
        """Yield each of `predictions` after encoding it. However they end, the frames so far become a valid file."""
        from repvit_deploy.inference.video_writer import VideoWriter

        writer: VideoWriter | None = None
        try:
            for prediction in predictions:
                frame = cast(VideoFrame, prediction.frame)
                if writer is None:
                    thread_count = self._options.threads or 0
                    writer = VideoWriter(path, frame.size, video.frame_rate, video.sample_aspect_ratio, thread_count)
                writer.write_frame(prediction.draw_annotations(), frame.timestamp, frame.duration)
                yield prediction
        finally:
            if writer:
                writer.close()
                result.saved = format_path(path)

    def _record_frame(self, prediction: Prediction, result: VideoPrediction, retain_frames: bool) -> None:
        if result.frame_count == 0:
            result.height, result.width = prediction.image_size
        result.frame_count += 1
        result.dropped_frame_count = prediction.dropped_frame_count
        for name in prediction.names or [class_score.name for class_score in prediction.find_top_classes(1)]:
            result.class_counts[name] = result.class_counts.get(name, 0) + 1
        if self._json_writer or retain_frames:
            frame = cast(VideoFrame, prediction.frame)
            record = FramePrediction(**dict(prediction.to_record()), index=frame.index, timestamp=frame.timestamp)
            if self._json_writer:
                self._json_writer.write_frame(result, record)
            if retain_frames:
                result.frames.append(record)


class _ProgressMeter:
    """Measures the speed of `result`, and reports it at intervals that grow, which keeps a long log short."""

    def __init__(self, result: VideoPrediction, expected_count: int | None, progress: ProgressCallback) -> None:
        self._result = result
        self._expected_count = expected_count
        self._progress = progress
        self._start_time = time.perf_counter()
        self._next_report_seconds = _MIN_PROGRESS_INTERVAL

    def update_progress(self) -> None:
        result = self._result
        seconds = time.perf_counter() - self._start_time
        result.frames_per_second = result.frame_count / seconds
        if seconds < self._next_report_seconds:
            return
        self._next_report_seconds = seconds + min(max(seconds / 20, _MIN_PROGRESS_INTERVAL), _MAX_PROGRESS_INTERVAL)
        count = format_count(result.frame_count, "frame")
        if self._expected_count and self._expected_count >= result.frame_count:
            count = f"{result.frame_count} of {format_count(self._expected_count, 'frame')}"
        dropped = f", {result.dropped_frame_count} dropped" if result.dropped_frame_count else ""
        self._progress(f"{escape_newlines(result.video)}: {count}{dropped}, {result.frames_per_second:.1f} FPS")
