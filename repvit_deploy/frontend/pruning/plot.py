"""Plot the accuracy of each pruning trial against its latency."""

from repvit_deploy.storage.manifest import Pruning
from repvit_deploy.storage.plots import PlotPoint, render_accuracy_plot


def render_pruning_plot(report: Pruning) -> bytes:
    """Return the plot as SVG. `report` must have at least one trial."""
    first_accuracy = report.trials[0].accuracy
    points = [PlotPoint("exact", report.unpruned_ms, first_accuracy.reference)]
    points += [PlotPoint(trial.name, trial.latency_ms, trial.accuracy.value, trial.accepted) for trial in report.trials]
    return render_accuracy_plot(points, first_accuracy.metric, "svg", "Filled: within the accuracy budget")
