"""The output of `export --prune`."""

from repvit_deploy.cli.formatting import format_accuracy_change, format_speedup
from repvit_deploy.cli.terminal import Document, Table
from repvit_deploy.core.spec import PERCENT_PER_POINT, format_count
from repvit_deploy.storage.manifest import PrunedModelReport, Pruning, PruningTrial


def describe_pruning_search(report: Pruning) -> Document:
    duration = f"{report.elapsed_seconds:.0f} s on the {'GPU' if report.device == 'cuda' else 'CPU'}"
    document: Document = [
        f"Ctrl-C ended pruning after {duration}." if report.interrupted else f"Pruning took {duration}."
    ]
    if report.trials:
        document.append(_create_trial_table(report))
    if report.selected_index is None:
        document.append("No faster model was found within --max-drop in that time, so the result is the exact model.")
    return document


def _create_trial_table(report: Pruning) -> Table:
    first_accuracy = report.trials[0].accuracy
    rows = [("exact", f"{report.unpruned_ms:.2f}", "1.00x", f"{first_accuracy.reference:.2f}", "")]
    for index, trial in enumerate(report.trials):
        status = _format_trial_status(trial, is_selected=index == report.selected_index)
        speedup = format_speedup(trial.speedup)
        rows.append((trial.name, f"{trial.latency_ms:.2f}", speedup, f"{trial.accuracy.value:.2f}", status))
    latency_header = f"FP32 ms, {format_count(report.thread_count, 'thread')}"
    if report.timing_device == "cuda":
        latency_header = "FP16 ms, torch on the GPU"
    return Table(("Cost", latency_header, "Speed-up", first_accuracy.metric, "Guard"), rows, text_columns=(0, 4))


def _format_trial_status(trial: PruningTrial, is_selected: bool) -> str:
    """Return the result of the accuracy check. For a rejected `trial`, name its largest loss."""
    if is_selected:
        return "ships"
    if trial.accepted:
        return "accepted"
    accuracy = trial.accuracy
    losses = {"plain views": accuracy.drop, "the scores": abs(accuracy.score_drift) / PERCENT_PER_POINT}
    losses |= accuracy.losses
    return f"refused for {max(losses, key=lambda name: losses[name])}"


def describe_pruned_model(report: PrunedModelReport) -> list[str]:
    warning = "Pruned: NOT equivalent to the checkpoint, and specialized to images like those of --data."
    if report.speedup:
        warning += f" It is {format_speedup(report.speedup)} as fast as the exact FP32 file on this machine."
    return [warning, format_accuracy_change(report.accuracy, "the checkpoint", "this file", "held-out image")]
