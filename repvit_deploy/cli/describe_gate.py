"""The output of `gate`. `core.report_files` recognizes its Markdown by the verdict, Baseline and Candidate lines."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from repvit_deploy.cli.describe_timing import format_detections_per_frame, format_frames, get_stage_latencies
from repvit_deploy.cli.formatting import format_conditions, format_cuda_graph_use, format_milliseconds, format_shape
from repvit_deploy.cli.terminal import Document, Table
from repvit_deploy.core.errors import escape_newlines
from repvit_deploy.core.spec import format_count
from repvit_deploy.storage.accuracy import ClassResult
from repvit_deploy.storage.reports import (
    EndToEndTiming,
    GateAccuracy,
    GateReport,
    ModelStatistics,
    Profile,
    Timing,
    Verdict,
)

_MAX_CHANGE_ROWS = 8
_MAX_CLASS_ROWS = 20


@dataclass(frozen=True)
class CheckResult:
    name: str
    verdict: Verdict
    summary: str


def list_check_results(report: GateReport) -> list[CheckResult]:
    """Return the results of the slowdown check, of each latency budget, and of the accuracy check."""
    ratio = report.ratio
    interval = f"95% interval {ratio.low - 1:+.1%} to {ratio.high - 1:+.1%}"
    prefix = "end-to-end " if report.candidate.end_to_end else ""
    slowdown_summary = f"{prefix}latency {ratio.value - 1:+.1%} ({interval}), limit +{report.max_slowdown:g}%"
    if report.slowdown_verdict == "fail" and report.baseline.end_to_end and report.candidate.end_to_end:
        slowdown_summary += f": {_format_largest_increase(report.baseline.end_to_end, report.candidate.end_to_end)}"
    results = [CheckResult("slowdown", report.slowdown_verdict, slowdown_summary)]
    for budget in report.budgets:
        measured_ms = format_milliseconds(budget.measured_ms)
        summary = f"{prefix}{budget.statistic} {measured_ms} ms, budget {budget.limit_ms:g} ms"
        results.append(CheckResult(budget.statistic, "pass" if budget.passed else "fail", summary))
    accuracy = report.accuracy
    if accuracy:
        results.append(CheckResult("accuracy", accuracy.verdict, _format_accuracy(accuracy)))
    return results


def _format_largest_increase(baseline: EndToEndTiming, candidate: EndToEndTiming) -> str:
    baseline_ms, candidate_ms = get_stage_latencies(baseline), get_stage_latencies(candidate)
    increases_ms = {name: candidate_ms[name] - baseline_ms[name] for name in baseline_ms}
    stage_name, increase_ms = max(increases_ms.items(), key=lambda item: item[1])
    return f"{stage_name.lower()} takes {format_milliseconds(increase_ms)} ms longer"


def _format_accuracy(accuracy: GateAccuracy) -> str:
    change = f"{'loses' if accuracy.drop >= 0 else 'gains'} {abs(accuracy.drop):.2f} points"
    if accuracy.drop_interval:
        change += f" (95% interval of the loss {_format_interval(accuracy.drop_interval)})"
    summary = f"{accuracy.metric} {change} on {format_count(accuracy.images, 'image')}, limit {accuracy.max_drop:g}"
    if accuracy.violations:
        summary += f": the candidate {escape_newlines(', and '.join(accuracy.violations))}"
    return summary


def _format_interval(interval: tuple[float, float] | None) -> str:
    return f"{interval[0]:.2f} to {interval[1]:.2f}" if interval else ""


def format_verdict(report: GateReport) -> str:
    """Return the verdict, followed by the checks that have the same result."""
    exceeded_budgets = [budget.statistic for budget in report.budgets if not budget.passed]
    reasons = [
        f"over budget: {result.summary}" if result.name in exceeded_budgets else result.summary
        for result in list_check_results(report)
        if result.verdict == report.verdict
    ]
    hint = ""
    if report.verdict == "undecided":
        if report.slowdown_verdict == "undecided":
            hint += ". Raise --time-budget, or use a quieter machine"
        if report.accuracy and report.accuracy.inconclusive:
            hint += ". The accuracy loss may be sampling noise: add images to --data"
    return f"{report.verdict.upper()}: {'; '.join(reasons)}{hint}"


def describe_measurements(report: GateReport) -> Document:
    baseline = report.baseline
    candidate = report.candidate
    check_rows = [(result.name, result.verdict, result.summary) for result in list_check_results(report)]
    document: Document = [
        f"Baseline: {escape_newlines(baseline.name)}{' (stored)' if report.stored_baseline else ''}",
        f"Candidate: {escape_newlines(candidate.name)}",
        f"{format_conditions(report)}; {report.processes} processes in {report.seconds:.0f} s",
    ]
    if candidate.end_to_end:
        document.append(format_frames(candidate.end_to_end.frames))
    document += [
        Table(("Check", "Result", "Measured"), check_rows, text_columns=(0, 1, 2)),
        _create_attribute_table(report),
    ]
    if report.accuracy:
        document += _describe_accuracy(report.accuracy)
    if baseline.signals and candidate.signals:
        document += _describe_operator_counts(baseline.signals.operators, candidate.signals.operators)
    if baseline.profile and candidate.profile:
        document += _describe_slowdowns(baseline.profile, candidate.profile)
    return [*document, *report.notes]


def _create_attribute_table(report: GateReport) -> Table:
    baseline_attributes = _format_attributes(report.baseline)
    candidate_attributes = _format_attributes(report.candidate)
    rows = [(name, baseline_attributes[name], candidate_attributes[name]) for name in baseline_attributes]
    rows = [row for row in rows if row != ("Detections/frame", "", "")]
    if report.baseline.cuda_graph is not None or report.candidate.cuda_graph is not None:
        rows.append(("CUDA graph", format_cuda_graph_use(report.baseline), format_cuda_graph_use(report.candidate)))
    if report.accuracy and not report.accuracy.metrics:  # a report of release 0.2.0
        rows.append((report.accuracy.metric, f"{report.accuracy.baseline:.2f}", f"{report.accuracy.candidate:.2f}"))
    return Table(("", "Baseline", "Candidate"), rows)


def _describe_accuracy(accuracy: GateAccuracy) -> Document:
    if not accuracy.metrics:
        return []
    metric_rows = [
        (
            name,
            f"{metric.baseline:.2f}",
            f"{metric.candidate:.2f}",
            f"{metric.drop:.2f}",
            _format_interval(metric.drop_interval),
        )
        for name, metric in accuracy.metrics.items()
    ]
    metric_table = Table(("Metric", "Baseline", "Candidate", "Loss", "95% interval"), metric_rows)
    return [metric_table, *_describe_classes(accuracy)]


def _describe_classes(accuracy: GateAccuracy) -> Document:
    """Return a table of the classes that lose the most samples, with each metric as baseline -> candidate."""
    if not accuracy.classes:
        return []
    metric_names = [name for name in accuracy.metrics if not name.endswith("mAP50")]
    metric_names = [name for name in metric_names if any(name in result.metrics for result in accuracy.classes)]

    def estimate_lost_samples(result: ClassResult) -> float:
        return result.samples * max((metric.drop for metric in result.metrics.values()), default=0)

    rows = []
    for result in sorted(accuracy.classes, key=estimate_lost_samples, reverse=True)[:_MAX_CLASS_ROWS]:
        metrics = [result.metrics.get(name) for name in metric_names]
        cells = [f"{metric.baseline:.1f} -> {metric.candidate:.1f}" if metric else "" for metric in metrics]
        rows.append((escape_newlines(result.name), str(result.samples), *cells))
    document: Document = [Table(("Class", "Samples", *metric_names), rows)]
    if len(accuracy.classes) > len(rows):
        document.append(f"These {len(rows)} of {len(accuracy.classes)} classes lose the most; --json has all of them.")
    return document


def _format_attributes(timing: Timing) -> dict[str, str]:
    statistics = timing.signals or ModelStatistics(file_bytes=0)
    operator_counts = statistics.operators
    return {
        "Runtime": f"{timing.runtime}, {timing.precision}",
        "Device": timing.device or "",
        "Input": format_shape(timing.shape),
        "Median, ms": format_milliseconds(timing.median_ms),
        "p99, ms": format_milliseconds(timing.p99_ms),
        **(_format_stage_attributes(timing.end_to_end) if timing.end_to_end else {}),
        "Operators": str(sum(operator_counts.values())) if operator_counts else "",
        "BN left": str(operator_counts.get("BatchNormalization", 0)) if operator_counts else "",
        "GFLOPs": f"{statistics.flops / 1e9:.3f}" if statistics.flops else "",
        "File, bytes": f"{statistics.file_bytes:,}",
    }


def _format_stage_attributes(end_to_end: EndToEndTiming) -> dict[str, str]:
    latencies_ms = {"Mean": end_to_end.mean_ms, **get_stage_latencies(end_to_end)}
    attributes = {f"{name}, ms": format_milliseconds(latency_ms) for name, latency_ms in latencies_ms.items()}
    return attributes | {"Detections/frame": format_detections_per_frame(end_to_end)}


def _describe_operator_counts(baseline: dict[str, int], candidate: dict[str, int]) -> Document:
    changed_operators = [name for name in baseline | candidate if baseline.get(name) != candidate.get(name)]
    return _describe_changes("Operator count", changed_operators, baseline, candidate, ".0f")


def _describe_slowdowns(baseline: Profile, candidate: Profile) -> Document:
    slower_operators = [
        name for name, duration_ms in candidate.operators.items() if duration_ms > baseline.operators.get(name, 0)
    ]
    document = _describe_changes(
        "Slower operators, ms", slower_operators, baseline.operators, candidate.operators, ".3f"
    )
    # A name in parentheses is an operator type whose nodes belong to no layer.
    common_layers = [name for name in candidate.layers if name in baseline.layers and not name.startswith("(")]
    if not common_layers:
        return [*document, "Layers are not compared: the two files have no layer name in common."]
    slower_layers = [name for name in common_layers if candidate.layers[name] > baseline.layers[name]]
    return document + _describe_changes("Slower layers, ms", slower_layers, baseline.layers, candidate.layers, ".3f")


def _describe_changes(
    title: str, names: Iterable[str], baseline: Mapping[str, float], candidate: Mapping[str, float], format_spec: str
) -> Document:
    """Return a table of the `names` whose values differ most, or nothing if there are no `names`."""
    sorted_names = sorted(names, key=lambda name: -abs(candidate.get(name, 0) - baseline.get(name, 0)))
    rows = [
        (name, format(baseline.get(name, 0), format_spec), format(candidate.get(name, 0), format_spec))
        for name in sorted_names[:_MAX_CHANGE_ROWS]
    ]
    return [Table((title, "Baseline", "Candidate"), rows)] if rows else []
