"""Render reports as Markdown, JUnit XML, CSV, plots and HTML. Each format escapes the names that users provide.

`core.report_files` recognizes existing reports by their leading bytes, so those are a stored format.
"""

import csv
import io
import re
from importlib.resources import files
from xml.etree import ElementTree

from repvit_deploy.cli.describe_folds import describe_fusion
from repvit_deploy.cli.describe_gate import list_check_results
from repvit_deploy.cli.describe_timing import describe_profile, describe_timings, group_timings
from repvit_deploy.cli.formatting import format_conditions, format_names
from repvit_deploy.cli.terminal import Document, Table, replace_control_characters
from repvit_deploy.core.errors import UserError
from repvit_deploy.storage.plots import PlotPoint, render_accuracy_plot
from repvit_deploy.storage.reports import BenchReport, CompareReport, ComparisonRow, GateReport, Timing

_HISTOGRAM_BIN_COUNT = 80
_JUNIT_ELEMENTS = {"fail": "failure", "undecided": "error"}
_CSV_FIELDS = (
    "parameters",
    "gflops",
    "map50",
    "map50_95",
    "train_mode_ms",
    "fused_ms",
    "exported_ms",
    "file_bytes",
    "accuracy",
    "drop",
)


def render_markdown(document: Document) -> bytes:
    blocks = [
        _escape_markdown(element) if isinstance(element, str) else _render_markdown_table(element)
        for element in document
    ]
    return ("\n\n".join(blocks) + "\n").encode()


def _escape_markdown(text: str) -> str:
    single_line = replace_control_characters(" ".join(text.split()))
    escaped_text = re.sub(r"[\\`*_\[\]<>|~&$#!]", r"\\\g<0>", single_line)
    # A zero-width space prevents automatic links and mentions.
    return re.sub(r"@|://|www\.", lambda match: f"{match[0][0]}&#8203;{match[0][1:]}", escaped_text)


def _render_markdown_table(table: Table) -> str:
    delimiter_row = ["---" if index in table.text_columns else "---:" for index in range(len(table.headers))]
    rows = [map(_escape_markdown, table.headers), delimiter_row, *(map(_escape_markdown, row) for row in table.rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def render_junit(report: GateReport) -> bytes:
    """Return one test case for each check. An undecided check is a JUnit error."""
    results = list_check_results(report)
    verdicts = [result.verdict for result in results]
    suite_attributes = {
        "name": "repvit-deploy gate",
        "tests": str(len(results)),
        "time": f"{report.seconds:.1f}",
        "failures": str(verdicts.count("fail")),
        "errors": str(verdicts.count("undecided")),
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", suite_attributes)
    class_name = replace_control_characters(report.candidate.name)
    for result in results:
        test_case = ElementTree.SubElement(suite, "testcase", name=result.name, classname=class_name)
        message = f"{result.verdict}: {result.summary}"
        if result.verdict == "pass":
            element = ElementTree.SubElement(test_case, "system-out")
        else:
            element = ElementTree.SubElement(test_case, _JUNIT_ELEMENTS[result.verdict], message=message)
        element.text = message
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)


def render_csv(report: CompareReport) -> bytes:
    """Return a row for each model: its measured fields, their differences from the first model, and its accuracy."""
    fields = [field for field in _CSV_FIELDS if any(getattr(row, field) is not None for row in report.models)]
    baseline_values = [getattr(report.models[0], field) for field in fields]
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    difference_fields = [f"{field}_difference" for field in fields]
    accuracy_values = [_collect_accuracy_values(row) for row in report.models]
    accuracy_fields = list(
        dict.fromkeys(field for values in accuracy_values for field in values if field not in fields)
    )
    violation_fields = ["violations"] if report.metric else []
    interval_fields = ["exported_ms_low", "exported_ms_high"]
    writer.writerow(["name", *fields, *difference_fields, *interval_fields, *accuracy_fields, *violation_fields])
    for row, row_accuracy in zip(report.models, accuracy_values, strict=True):
        values = [getattr(row, field) for field in fields]
        differences = [
            None if value is None or baseline_value is None else value - baseline_value
            for value, baseline_value in zip(values, baseline_values, strict=True)
        ]
        numbers = [*values, *differences, *(row.exported_interval_ms or (None, None))]
        numbers += [row_accuracy.get(field) for field in accuracy_fields]
        cells = [_escape_csv(row.name), *("" if number is None else round(number, 4) for number in numbers)]
        if violation_fields:
            cells.append(_escape_csv("; ".join(row.violations)))
        writer.writerow(cells)
    return buffer.getvalue().encode("utf-8-sig")  # Excel needs the BOM to read UTF-8


def _collect_accuracy_values(row: ComparisonRow) -> dict[str, float]:
    """Return the metrics of `row` by column name, such as mask_map50_95, and map50_95[dog] for a class."""
    values = {_get_csv_field(name): metric.candidate for name, metric in row.metrics.items()}
    if row.drop_interval:
        values["drop_low"], values["drop_high"] = row.drop_interval
    for result in row.classes:
        for name, metric in result.metrics.items():
            values[f"{_get_csv_field(name)}[{replace_control_characters(result.name)}]"] = metric.candidate
    return values


def _get_csv_field(metric_name: str) -> str:
    return re.sub(r"\W+", "_", metric_name.lower())


def _escape_csv(text: str) -> str:
    """Prevent a spreadsheet from evaluating `text` as a formula."""
    text = replace_control_characters(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def render_plot(report: CompareReport, file_format: str) -> bytes:
    """Plot accuracy against latency. `file_format` is svg, png or pdf."""
    points = []
    omitted_names = []
    for row in report.models:
        accuracy = row.map50_95 if row.accuracy is None else row.accuracy
        if accuracy is None or row.exported_ms is None:
            omitted_names.append(row.name)
            continue
        name = replace_control_characters(row.name)
        points.append(PlotPoint(name, row.exported_ms, accuracy, not row.violations, row.exported_interval_ms))
    if not points:
        raise UserError("--plot has no data: none of the models has both an accuracy and a latency.")
    title_lines = []
    if not all(point.is_filled for point in points):
        title_lines.append(f"Hollow: over --max-drop {report.max_drop:g}.")
    if omitted_names:
        title_lines.append(f"Not measured, so not shown: {replace_control_characters(format_names(omitted_names, 3))}.")
    return render_accuracy_plot(points, report.metric or "mAP50-95", file_format, "\n".join(title_lines))


def render_html(report: BenchReport) -> bytes:
    import jinja2

    template_source = files(__package__).joinpath("report.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True).from_string(template_source)
    groups = [
        {
            "summary": describe_timings(timings),
            "chart": _compute_histograms(timings),
            "profiles": [describe_profile(timing) for timing in timings],
        }
        for timings in group_timings(report)
    ]
    fused = {name: describe_fusion(fuse_report, verbose=True) for name, fuse_report in report.fused.items()}
    page = template.render(conditions=format_conditions(report), groups=groups, fused=fused, notes=report.notes)
    return replace_control_characters(page).encode()


def _compute_histograms(timings: list[Timing]) -> dict[str, object]:
    """Return a normalized histogram of each row's calls, on a common axis from 0. The last bin collects outliers."""
    import numpy as np

    max_ms = 1.05 * max(timing.p99_ms for timing in timings)
    rows = []
    for timing in timings:
        durations_ms = np.concatenate(timing.rounds_ms).clip(max=max_ms)
        counts, _ = np.histogram(durations_ms, _HISTOGRAM_BIN_COUNT, (0, max_ms))
        rows.append((timing, (counts / counts.max()).tolist()))
    return {"max_ms": max_ms, "rows": rows}
