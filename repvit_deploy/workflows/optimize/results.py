"""The end of a search: the final timing, the files of the front, the report and the plot."""

import math
from dataclasses import replace

from repvit_deploy.backends.cuda import driver
from repvit_deploy.core.files import write_atomically
from repvit_deploy.evaluation.latency.machine import describe_machine
from repvit_deploy.storage.manifest import Manifest
from repvit_deploy.storage.optimize_report import (
    OPTIMIZE_PLOT_FILENAME,
    OPTIMIZE_REPORT_FILENAME,
    LatencyLimitExceeded,
    OptimizedModel,
    OptimizedRun,
    OptimizeReport,
)
from repvit_deploy.storage.plots import PlotPoint, render_accuracy_plot
from repvit_deploy.storage.reports import Timing
from repvit_deploy.storage.transaction import Run
from repvit_deploy.workflows.export.pruning import create_pruning_files
from repvit_deploy.workflows.optimize.models import ExportedModel
from repvit_deploy.workflows.optimize.search import Search
from repvit_deploy.workflows.optimize.selection import (
    LATENCY_MARGIN,
    Tradeoff,
    is_dominated,
    is_within_latency,
    select_best,
)


def create_latency_error(run: OptimizedRun) -> LatencyLimitExceeded:
    report = run.report
    closest = report.models[0]
    message = (
        f"No model meets both --max-latency {report.max_latency_ms:g} and --max-drop {report.max_drop:g}. "
        f"The closest is {run.path} ({closest.name}): {closest.latency_ms:.3g} ms, "
        f"or {closest.latency_ms * LATENCY_MARGIN:.3g} ms with the margin for another process, "
        f"at a loss of {closest.accuracy.drop:.2f} points.\nRaise --max-latency, --max-drop or --time-budget."
    )
    return LatencyLimitExceeded(message, run)


def write_results(search: Search) -> OptimizedRun:
    """Time all files together, and store the exact model and the front. The best becomes the run's newest file."""
    queue = search.queue
    exported_models = sorted(queue.tradeoffs, key=lambda model: (not model.is_exact, queue.tradeoffs[model]))
    queue.progress("Timing the verified files side by side")
    timings = dict(zip(exported_models, queue.meter.benchmark_files(exported_models), strict=True))
    tradeoffs = {model: Tradeoff(timing.median_ms, model.accuracy.drop) for model, timing in timings.items()}
    front = [model for model in exported_models if not is_dominated(tradeoffs[model], tradeoffs.values())]
    exact_model = exported_models[0]

    def get_tie_break_order(model: ExportedModel) -> tuple[float, ...]:
        trial = model.model.trial
        return (
            math.prod(model.model.size),
            trial.cost if trial else 1,
            queue.variants.index(model.variant),
            model.accuracy.drop,
        )

    ordered_tradeoffs = {model: tradeoffs[model] for model in sorted(tradeoffs, key=get_tie_break_order)}
    best_model = select_best(ordered_tradeoffs, exact_model, queue.max_latency, queue.tie_factor)

    queue.progress("Writing the files")
    stored_models = list(dict.fromkeys([exact_model, *front, best_model]))
    run = _write_models([model for model in stored_models if model is not best_model], best_model)
    rows = []
    for model in sorted(exported_models, key=tradeoffs.__getitem__):
        filename = None
        if model in stored_models:
            filename = _find_filename(run.manifest, model.deployed_file.create_record("").sha256)
        rows.append(_create_row(model, filename, timings[model], model in front))
    is_limit_met = is_within_latency(tradeoffs[best_model].latency_ms, queue.max_latency)
    report = _create_report(search, rows, list(timings.values()), run, run.files[-1] if is_limit_met else None)
    write_atomically(run.folder / OPTIMIZE_PLOT_FILENAME, _render_front(report))
    report.save(run.folder / OPTIMIZE_REPORT_FILENAME)
    renamed_files = _find_renamed_files(search.loader.source.manifest, run.manifest)
    inherited_settings = {name: value for name, value in run.inherited_settings.items() if name != "imgsz"}
    run = replace(run, renamed_files=renamed_files, inherited_settings=inherited_settings)
    return OptimizedRun(**vars(run), report=report)


def _write_models(other_models: list[ExportedModel], best_model: ExportedModel) -> Run:
    """Each file displaces the previous one of its name or of another size, which the run retains under a new name."""
    for model in other_models:
        model.artifact.writer.write_run(model.artifact.files)
    weights = best_model.model.weights
    return best_model.artifact.writer.write_run(
        best_model.artifact.files, create_pruning_files(weights) if weights else ()
    )


def _find_filename(manifest: Manifest, sha256: str) -> str | None:
    return next((name for name, artifact in reversed(manifest.artifacts.items()) if artifact.sha256 == sha256), None)


def _find_renamed_files(previous: Manifest | None, manifest: Manifest) -> dict[str, str]:
    """Return the new name of each model that the run had before the search, and that the search has displaced."""
    renamed_files = {}
    for name, artifact in previous.artifacts.items() if previous else ():
        is_unchanged = name in manifest.artifacts and manifest.artifacts[name].sha256 == artifact.sha256
        new_name = _find_filename(manifest, artifact.sha256)
        if new_name and not is_unchanged and not artifact.answers:
            renamed_files[name] = new_name
    return renamed_files


def _create_row(model: ExportedModel, filename: str | None, timing: Timing, is_on_front: bool) -> OptimizedModel:
    return OptimizedModel(
        name=model.name,
        file=filename,
        target=model.variant.backend.name,
        precision=model.variant.precision,
        size=model.model.size,
        pruned=model.artifact.is_pruned,
        exact=model.is_exact,
        on_front=is_on_front,
        latency_ms=timing.median_ms,
        speedup=timing.speedup,
        accuracy=model.accuracy,
    )


def _create_report(
    search: Search, rows: list[OptimizedModel], timings: list[Timing], run: Run, winner: str | None
) -> OptimizeReport:
    options = search.options
    queue = search.queue
    has_gpu_rows = any(timing.device == "cuda" for timing in timings)
    runtimes = {timing.runtime for timing in timings}
    return OptimizeReport(
        machine=describe_machine(runtimes, driver.get_gpu_name() if has_gpu_rows else None),
        device="cuda" if has_gpu_rows else "cpu",
        threads=queue.meter.thread_count,
        reference_size=search.models[0].size,
        max_drop=options.max_drop,
        max_latency_ms=options.max_latency,
        time_budget_seconds=queue.time_budget.seconds,
        steps=options.steps,
        seed=options.seed,
        elapsed_seconds=queue.time_budget.elapsed_seconds,
        resumed=search.is_resumed,
        winner=winner,
        models=rows,
        rejected=queue.rejected,
        pruning=search.pruning_report,
        notes=[*search.notes, *run.notes],
    )


def _render_front(report: OptimizeReport) -> bytes:
    points = [PlotPoint(row.name, row.latency_ms, row.accuracy.value, row.on_front) for row in report.models]
    return render_accuracy_plot(points, report.models[0].accuracy.metric, "svg", "Filled: on the Pareto front")
