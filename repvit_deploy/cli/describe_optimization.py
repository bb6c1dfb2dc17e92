"""The output of `optimize`."""

import json

from repvit_deploy.cli.describe_run import describe_renamed_files, describe_source
from repvit_deploy.cli.formatting import (
    format_accuracy_change,
    format_conditions,
    format_milliseconds,
    format_shape,
    format_speedup,
)
from repvit_deploy.cli.terminal import Document, Table
from repvit_deploy.storage.optimize_report import (
    OPTIMIZE_PLOT_FILENAME,
    OPTIMIZE_REPORT_FILENAME,
    OptimizedRun,
    OptimizeReport,
)


def describe_optimized_run(run: OptimizedRun) -> Document:
    report = run.report
    document = [
        *describe_source(run),
        *describe_renamed_files(run),
        format_conditions(report),
        f"The Pareto front, against the checkpoint at {format_shape(report.reference_size)}:",
        _create_front_table(report),
        *(f"Rejected {model.name}: {model.reason}" for model in report.rejected),
        *report.notes,
        f"Wrote {run.folder / OPTIMIZE_PLOT_FILENAME} and {run.folder / OPTIMIZE_REPORT_FILENAME} "
        f"after {report.elapsed_seconds:.0f} s",
    ]
    if report.winner is None:
        return document
    winner = next(model for model in report.models if model.file == report.winner)
    if winner.exact:
        reason = "meets --max-latency" if report.max_latency_ms else "is the fastest within --max-drop"
        document.append(f"The exact model {reason}.")
    else:
        document.append(format_accuracy_change(winner.accuracy, "the checkpoint", "the winner"))
    path_literal = json.dumps(str(run.path), ensure_ascii=False)
    return [
        *document,
        "Run the winner with:",
        "",
        "    import repvit_deploy as rd",
        "",
        f"    with rd.Predictor({path_literal}, threads={report.threads}) as predictor:",
        '        prediction = predictor.predict_image("image.jpg")',
        "",
        f"Ship {run.path}",
    ]


def _create_front_table(report: OptimizeReport) -> Table:
    rows = []
    for model in report.models:
        if model.file is None:
            continue
        labels = [model.name]
        if model.exact:
            labels.append("(exact)" if model.on_front else "(exact, not on the front)")
        if model.file == report.winner:
            labels.append("(winner)")
        latency = format_milliseconds(model.latency_ms)
        accuracy = f"{model.accuracy.value:.2f}", f"{model.accuracy.drop:.2f}"
        rows.append((" ".join(labels), latency, format_speedup(model.speedup), *accuracy, model.file))
    headers = "Model", "ms", "Speedup", report.models[0].accuracy.metric, "Drop", "File"
    return Table(headers, rows, text_columns=(0, 5))
