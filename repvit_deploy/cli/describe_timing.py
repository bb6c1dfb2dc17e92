"""The output of `bench`."""

from collections import defaultdict
from itertools import groupby, islice

from repvit_deploy.backends.registry import find_runtime_display_name
from repvit_deploy.cli.formatting import (
    create_table_from_columns,
    format_conditions,
    format_cuda_graph_use,
    format_milliseconds,
    format_shape,
    format_speedup,
)
from repvit_deploy.cli.terminal import Document, Table
from repvit_deploy.core.spec import format_count
from repvit_deploy.storage.reports import BenchReport, EndToEndTiming, FrameDescription, Timing

_MAX_PROFILE_ROWS = 8


def describe_benchmark(report: BenchReport, include_profiles: bool) -> Document:
    document: Document = [format_conditions(report)]
    for timings in group_timings(report):
        document += describe_timings(timings)
        if include_profiles:
            for timing in timings:
                document += describe_profile(timing)
    return [*document, *report.notes]


def group_timings(report: BenchReport) -> list[list[Timing]]:
    """Split the rows of `report` into the groups that were timed together: one for each shape of a sweep."""
    return [list(timings) for _, timings in groupby(report.rows, lambda timing: timing.group)]


def describe_timings(timings: list[Timing]) -> Document:
    columns: dict[str, list[str]] = {
        "Model": [_format_model_name(timing) for timing in timings],
        "Device": [timing.device or "" for timing in timings],
        "CUDA graph": [format_cuda_graph_use(timing) for timing in timings],
        "Median": [format_milliseconds(timing.median_ms) for timing in timings],
        "p90": [format_milliseconds(timing.p90_ms) for timing in timings],
        "p99": [format_milliseconds(timing.p99_ms) for timing in timings],
        "+copies": [format_milliseconds(timing.with_copies_ms) if timing.with_copies_ms else "" for timing in timings],
        "img/s": [f"{timing.images_per_second:.1f}" for timing in timings],
        "Speed-up (95%)": ["1.00x", *(format_speedup(timing.speedup) for timing in timings[1:])],
        "MiB": ["" if timing.peak_mib is None else f"{timing.peak_mib:.0f}" for timing in timings],
    }
    shapes = ", ".join(dict.fromkeys(format_shape(timing.shape) for timing in timings))
    document: Document = [
        f"Input {shapes}; milliseconds, from {len(timings[0].rounds_ms)} interleaved rounds",
        create_table_from_columns(columns, text_headers=("Model", "Device")),
    ]
    if timings[0].end_to_end:
        return [format_frames(timings[0].end_to_end.frames), *document, _create_stage_table(timings)]
    return document


def format_frames(frames: FrameDescription) -> str:
    size = format_shape(frames.size)
    if frames.data is None:
        return f"End to end, on {format_count(frames.count, 'synthetic frame')} of {size}"
    return f"End to end, on {format_count(frames.count, 'frame')} of {size} from {frames.data}"


def get_stage_latencies(end_to_end: EndToEndTiming) -> dict[str, float]:
    """Return the mean milliseconds of each stage, by its name in the output."""
    return {
        "Preprocessing": end_to_end.preprocess_ms,
        "Inference": end_to_end.inference_ms,
        "Post-processing": end_to_end.postprocess_ms,
    }


def format_detections_per_frame(end_to_end: EndToEndTiming) -> str:
    return "" if end_to_end.detections_per_frame is None else f"{end_to_end.detections_per_frame:.1f}"


def _create_stage_table(timings: list[Timing]) -> Table:
    columns: dict[str, list[str]] = defaultdict(list)
    for timing in timings:
        if timing.end_to_end:
            columns["Model"].append(_format_model_name(timing))
            columns["Mean"].append(format_milliseconds(timing.end_to_end.mean_ms))
            for stage_name, latency_ms in get_stage_latencies(timing.end_to_end).items():
                columns[stage_name].append(format_milliseconds(latency_ms))
            columns["Detections/frame"].append(format_detections_per_frame(timing.end_to_end))
    return create_table_from_columns(columns, text_headers=("Model",))


def _format_model_name(timing: Timing) -> str:
    runtime_name = find_runtime_display_name(timing.runtime)
    return f"{timing.name} on {runtime_name}" if runtime_name else timing.name


def describe_profile(timing: Timing) -> Document:
    """Return tables of the slowest operator types and layers, or nothing if `timing` has no profile."""
    document: Document = []
    if timing.profile is None:
        return document
    for title, durations_ms in (("Operators", timing.profile.operators), ("Layers", timing.profile.layers)):
        total_ms = sum(durations_ms.values())
        if total_ms:
            rows = [
                (name, f"{duration_ms:.3f}", f"{duration_ms / total_ms:.1%}")
                for name, duration_ms in islice(durations_ms.items(), _MAX_PROFILE_ROWS)
            ]
            document.append(Table((f"{title} of {timing.name}", "ms", "Share"), rows))
    return document
