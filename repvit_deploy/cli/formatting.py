"""Formatting of numbers, lists and tables that several commands share."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from repvit_deploy.cli.terminal import Table
from repvit_deploy.core.errors import escape_newlines
from repvit_deploy.core.spec import format_count
from repvit_deploy.storage.manifest import Accuracy, Ratio
from repvit_deploy.storage.reports import MeasurementReport, Timing

_MIN_REPORTED_LOSS = 0.005  # in points; a smaller loss prints as 0.00


def format_speedup(ratio: Ratio) -> str:
    if ratio.low == ratio.high == 1:  # the baseline
        return "1.00x"
    suffix = ", inconclusive" if ratio.is_inconclusive else ""
    return f"{ratio.value:.2f}x ({ratio.low:.2f}-{ratio.high:.2f}{suffix})"


def format_names(names: Iterable[str], limit: int = 6) -> str:
    """Join the first `limit` distinct `names`, and count the rest."""
    distinct_names = list(dict.fromkeys(names))
    text = ", ".join(map(escape_newlines, distinct_names[:limit]))
    omitted_count = len(distinct_names) - limit
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def format_shape(shape: Iterable[int | str]) -> str:
    dimensions = [str(dimension) for dimension in shape]
    separator = "x" if all(dimension.isdigit() for dimension in dimensions) else " x "
    return separator.join(dimensions)


def format_milliseconds(milliseconds: float) -> str:
    return f"{milliseconds:.2f}" if milliseconds >= 1 else f"{milliseconds:.3f}"


def format_cuda_graph_use(timing: Timing) -> str:
    """Return whether the timed calls replayed a CUDA graph, or "" for a CPU row and for a report without the field."""
    if timing.cuda_graph is None:
        return ""
    return "yes" if timing.cuda_graph else "no"


def format_accuracy_change(accuracy: Accuracy, reference_name: str, candidate_name: str, noun: str = "image") -> str:
    """Return one line with the metric of both models, the score drift and the largest partial loss."""
    text = f"On {format_count(accuracy.image_count, noun)}"
    if accuracy.withheld_image_count:
        text += f" ({accuracy.withheld_image_count} withheld from the training split)"
    if accuracy.view_count > 1:
        text += f", in {accuracy.view_count} views each"
    text += f", {accuracy.metric}: {accuracy.reference:.2f} in {reference_name}, "
    text += f"{accuracy.value:.2f} in {candidate_name}"
    if accuracy.drop_interval:
        low, high = accuracy.drop_interval
        text += f" (95% interval of the loss: {low:.2f} to {high:.2f})"
    text += f"; scores drift {accuracy.score_drift:+.1f}%"
    if accuracy.losses:
        worst_part, worst_loss = max(accuracy.losses.items(), key=lambda item: item[1])
        if worst_loss >= _MIN_REPORTED_LOSS:
            text += f"; the worst part, {worst_part}, loses {worst_loss:.2f} points"
    return text


def format_conditions(report: MeasurementReport) -> str:
    """Return the hardware, thread count and versions. `core.report_files` recognizes Markdown reports by this line."""
    machine = report.machine
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    text = f"{machine.cpu}, {format_count(report.threads, 'thread')}; {versions}"
    return f"{machine.gpu}; {text}" if machine.gpu else text


def create_table_from_columns(columns: Mapping[str, Sequence[str]], text_headers: Collection[str]) -> Table:
    """Return a table of the `columns` that have a nonempty cell. Those in `text_headers` are left-aligned."""
    headers = [header for header, cells in columns.items() if any(cells)]
    rows = list(zip(*(columns[header] for header in headers), strict=True))
    return Table(headers, rows, [index for index, header in enumerate(headers) if header in text_headers])
