"""The output of `predict`."""

from collections import Counter
from pathlib import Path

from repvit_deploy.cli.formatting import format_names, format_shape
from repvit_deploy.cli.terminal import Document, Table
from repvit_deploy.core.errors import escape_newlines
from repvit_deploy.core.spec import format_count
from repvit_deploy.storage.predictions import Detection, ImagePrediction, OutputValues, PredictReport, VideoPrediction

_MAX_PRINTED_VALUES = 8
_STATUS_SUFFIXES = {
    "complete": "",
    "max_frames": "; stopped by --max-frames",
    "interrupted": "; interrupted",
    "incomplete": "; incomplete",
}


def describe_predictions(report: PredictReport, save_directory: Path | None) -> Document:
    """Return one line per image, a table of the detections of a single image, and a summary of each video."""
    document: Document = [
        f"{escape_newlines(prediction.image)}: {_format_prediction(prediction)}" for prediction in report.images
    ]
    if len(report.images) == 1 and report.images[0].detections:
        document.append(_create_detection_table(report.images[0].detections))
    if report.skipped:
        skipped_count = format_count(len(report.skipped), "unreadable image")
        document.append(f"Skipped {skipped_count}: {format_names(report.skipped)}")
    document += report.notes
    if save_directory and report.images:
        document.append(f"Saved {format_count(len(report.images), 'image')} in {escape_newlines(save_directory)}")
    for video in report.videos:
        if video.frame_count:
            document += _describe_video(video)
    return document


def _describe_video(video: VideoPrediction) -> Document:
    summary = f"{format_count(video.frame_count, 'frame')} at {video.frames_per_second:.1f} FPS"
    if video.dropped_frame_count:
        summary += f", {video.dropped_frame_count} dropped"
    document: Document = [f"{escape_newlines(video.video)}: {summary}{_STATUS_SUFFIXES[video.status]}"]
    if video.class_counts:
        rows = [
            (escape_newlines(name), str(count), f"{count / video.frame_count:.2f}")
            for name, count in Counter(video.class_counts).most_common()
        ]
        document.append(Table(("Class", "Count", "Per frame"), rows))
    if video.saved:
        document.append(f"Saved {escape_newlines(video.saved)}")
    return document


def _create_detection_table(detections: list[Detection]) -> Table:
    rows = []
    for detection in detections:
        coordinates = [f"{coordinate:.0f}" for coordinate in detection.box]
        rows.append((escape_newlines(detection.name), f"{detection.score:.2f}", *coordinates))
    return Table(("Class", "Score", "x1", "y1", "x2", "y2"), rows)


def _format_prediction(prediction: ImagePrediction) -> str:
    if prediction.detections is not None:
        if not prediction.detections:
            return "no detections"
        class_counts = Counter(escape_newlines(detection.name) for detection in prediction.detections)
        return ", ".join(f"{count} {class_name}" for class_name, count in class_counts.most_common())
    top_classes = ", ".join(
        f"{escape_newlines(class_score.name)} {class_score.score:.2f}" for class_score in prediction.top_classes or []
    )
    if prediction.outputs is None:
        return top_classes
    outputs = ", ".join(
        f"{escape_newlines(name)} [{_format_output_values(output)}]" for name, output in prediction.outputs.items()
    )
    return f"{outputs}; if these are class scores: {top_classes}" if top_classes else outputs


def _format_output_values(output: OutputValues) -> str:
    if output.values and len(output.values) <= _MAX_PRINTED_VALUES:
        return " ".join(f"{value:.4g}" for value in output.values)
    return f"{format_shape(output.shape)} values"
