"""The output of `compare`."""

import re

from repvit_deploy.cli.formatting import (
    create_table_from_columns,
    format_conditions,
    format_milliseconds,
    format_names,
    format_shape,
    format_speedup,
)
from repvit_deploy.cli.terminal import Document, Table
from repvit_deploy.core.errors import escape_newlines
from repvit_deploy.core.spec import format_count
from repvit_deploy.storage.reports import CompareReport, ComparisonRow

_METRIC_HEADERS = {"mAP50-95": "mAP 50-95", "top-1": "Top-1, %", "agreement": "Agreement, %"}
_MAX_CLASS_ROWS = 100


def describe_comparison(report: CompareReport) -> Document:
    rows = report.models
    shapes = list(dict.fromkeys(format_shape(row.shape) for row in rows if row.shape))
    columns = {"Model": [escape_newlines(row.name) for row in rows]}
    if len({row.runtime for row in rows if row.runtime}) > 1:
        columns["Runtime"] = [row.runtime or "" for row in rows]
    if len(shapes) > 1:
        columns["Input"] = [format_shape(row.shape) for row in rows]
    columns |= {
        "Params, M": [_format_number(row.parameters, ".3f", unit=1e6) for row in rows],
        "GFLOPs": [_format_number(row.gflops, ".2f") for row in rows],
        "File, MB": [_format_number(row.file_bytes, ".2f", unit=1e6) for row in rows],
    }
    for name in list_metric_names(report):
        values = [row.metrics[name].candidate if name in row.metrics else None for row in rows]
        columns[_get_metric_header(name)] = [_format_number(value, ".1f") for value in values]
    columns |= {
        "Points lost": [_format_drop(row, is_reference=row is get_reference_row(report)) for row in rows],
        "Train mode, ms": [_format_number(row.train_mode_ms, ".2f") for row in rows],
        "Fused, ms": [_format_number(row.fused_ms, ".2f") for row in rows],
        "Exported, ms (95%)": [_format_exported_latency(row) for row in rows],
        "Speed-up (95%)": [format_speedup(row.exported_speedup) if row.exported_speedup else "" for row in rows],
    }
    return [
        f"{format_conditions(report)}; input {', '.join(shapes)}",
        create_table_from_columns(columns, text_headers=("Model", "Runtime", "Input")),
        *_describe_classes(report),
        *(f"{escape_newlines(row.name)} {format_names(row.violations)}." for row in rows if row.violations),
        *report.notes,
        _format_fastest_model(report),
    ]


def list_metric_names(report: CompareReport) -> list[str]:
    return list(dict.fromkeys(name for row in report.models for name in row.metrics))


def get_reference_row(report: CompareReport) -> ComparisonRow | None:
    return next((row for row in report.models if row.drop is not None), None)


def _get_metric_header(name: str) -> str:
    return _METRIC_HEADERS.get(name) or (name if name.startswith("mAP") else name[:1].upper() + name[1:])


def _describe_classes(report: CompareReport) -> Document:
    """Return a table with a row for each class and metric, and a column for each model."""
    rows = [row for row in report.models if row.classes]
    if not rows:
        return []
    results_by_model = [{result.name: result for result in row.classes} for row in rows]
    sample_counts = {result.name: result.samples for row in reversed(rows) for result in row.classes}
    max_drops = dict.fromkeys(sample_counts, 0.0)
    for result in (result for row in rows for result in row.classes):
        max_drops[result.name] = max([max_drops[result.name], *(metric.drop for metric in result.metrics.values())])
    shown_classes = set(sorted(max_drops, key=lambda name: -max_drops[name])[:_MAX_CLASS_ROWS])

    metric_names = list(dict.fromkeys(name for row in rows for result in row.classes for name in result.metrics))
    # The JSON and CSV reports have the others: precision, recall and mAP50.
    metric_names = [name for name in metric_names if name == report.metric or name.endswith("50-95")] or metric_names
    table_rows = []
    for class_name in filter(shown_classes.__contains__, sample_counts):
        for metric_name in metric_names:
            values = []
            for results in results_by_model:
                metric = results[class_name].metrics.get(metric_name) if class_name in results else None
                values.append(_format_number(metric.candidate if metric else None, ".1f"))
            table_rows.append((escape_newlines(class_name), metric_name, str(sample_counts[class_name]), *values))
    headers = ("Class", "Metric", "Samples", *(escape_newlines(row.name) for row in rows))
    document: Document = [Table(headers, table_rows, text_columns=(0, 1))]
    if len(sample_counts) > _MAX_CLASS_ROWS:
        document.append(
            f"Shown: the {_MAX_CLASS_ROWS} of {len(sample_counts)} classes that lose most. --json and --csv have all."
        )
    return document


def _format_drop(row: ComparisonRow, is_reference: bool) -> str:
    drop = _format_number(row.drop, ".2f")
    if row.drop_interval is None or is_reference:
        return drop
    low, high = (_format_number(bound, ".2f") for bound in row.drop_interval)
    return f"{drop} ({low} to {high})"


def _format_number(value: float | None, format_spec: str, unit: float = 1) -> str:
    if value is None:
        return ""
    return re.sub(r"^-(?=[0.]+$)", "", format(value / unit, format_spec))  # "-0.00" becomes "0.00"


def _format_exported_latency(row: ComparisonRow) -> str:
    if row.exported_ms is None or row.exported_interval_ms is None:
        return _format_number(row.exported_ms, ".2f")
    low, high = map(format_milliseconds, row.exported_interval_ms)
    return f"{format_milliseconds(row.exported_ms)} ({low}-{high})"


def _format_fastest_model(report: CompareReport) -> str:
    reference_row = get_reference_row(report)
    if reference_row is None:
        return "With --data and a trained model, compare also names the fastest model within --max-drop."
    budget = f"{report.max_drop:g} {'point' if report.max_drop == 1 else 'points'}"
    metric = f"{report.metric} on {format_count(report.images or 0, 'image')}"
    text = f"Fastest within {budget} of {escape_newlines(reference_row.name)} ({metric}): "
    if report.fastest is None:
        return f"{text}none"
    return text + escape_newlines(report.fastest)
