"""`optimize`: a checkpoint to the fastest verified model within an accuracy budget."""

import time
from typing import Any

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.locking import serialize_calls
from repvit_deploy.core.options.base import AnyPath
from repvit_deploy.core.options.optimize import OptimizeOptions
from repvit_deploy.core.report_files import require_replaceable_report
from repvit_deploy.core.spec import ProgressCallback, ignore_progress
from repvit_deploy.data.dataset import Dataset, open_dataset
from repvit_deploy.evaluation.latency.machine import resolve_thread_count
from repvit_deploy.storage.checkpoint_source import CheckpointSource, resolve_checkpoint_source
from repvit_deploy.storage.optimize_report import OPTIMIZE_PLOT_FILENAME, OPTIMIZE_REPORT_FILENAME, OptimizedRun
from repvit_deploy.storage.transaction import compute_build_key
from repvit_deploy.workflows.optimize.search_state import SearchStateFile
from repvit_deploy.workflows.optimize.time_budget import TimeBudget
from repvit_deploy.workflows.optimize.variants import Variant, list_variants
from repvit_deploy.workflows.source import resolve_source


@serialize_calls
def optimize_model(
    source: AnyPath | None = None, *, progress: ProgressCallback = ignore_progress, **options: Any
) -> OptimizedRun:
    """Search for the fastest model of a checkpoint or a run. `options` are the fields of `OptimizeOptions`.

    Raise `CheckFailed` if no model meets both `max_drop` and `max_latency`. Its `run` attribute has the closest.
    """
    optimize_options = OptimizeOptions.parse(options)
    time_budget = TimeBudget(optimize_options.resolved_time_budget)
    variants = list_variants(optimize_options)
    resolved_source = resolve_source(source)
    if problem := resolved_source.checkpoint_problem:
        raise UserError(f"optimize needs a checkpoint, and cannot load one from {resolved_source.name}: {problem}.")
    checkpoint_source = resolve_checkpoint_source(resolved_source.name, variants[0].options)
    for filename in (OPTIMIZE_REPORT_FILENAME, OPTIMIZE_PLOT_FILENAME):
        require_replaceable_report(checkpoint_source.run_directory / filename)
    assert optimize_options.data is not None
    dataset = open_dataset(optimize_options.data, progress)
    return _run_search(checkpoint_source, dataset, optimize_options, variants, time_budget, progress)


def _run_search(
    source: CheckpointSource,
    dataset: Dataset,
    options: OptimizeOptions,
    variants: list[Variant],
    time_budget: TimeBudget,
    progress: ProgressCallback,
) -> OptimizedRun:
    progress("Importing torch")
    # Imported here, because an invalid option must not wait for onnx and torch.
    from repvit_deploy.workflows.optimize.export_queue import ExportQueue
    from repvit_deploy.workflows.optimize.models import ModelLoader
    from repvit_deploy.workflows.optimize.results import create_latency_error, write_results
    from repvit_deploy.workflows.optimize.search import Search
    from repvit_deploy.workflows.optimize.timing import LatencyMeter

    loader = ModelLoader(source, dataset, variants, progress)
    start_time = time.monotonic()
    graph = loader.load_own_graph(options.imgsz)
    capture_seconds = time.monotonic() - start_time

    # The time budget is not in the key, so that a search can resume with a larger one.
    state_key = compute_build_key(
        graph.loaded_context.fingerprint,
        dataset.compute_fingerprint(),
        options.model_dump(include={"max_drop", "max_latency", "steps", "seed", "threads", "frame", "nms"}),
        [variant.name for variant in variants],
    )
    state_file = SearchStateFile(source.run_directory / f"optimize.{state_key[:8]}.state")
    meter = LatencyMeter(resolve_thread_count(options.threads))
    queue = ExportQueue(variants, meter, time_budget, options.max_drop, options.max_latency, progress)
    search = Search(options, loader, queue, state_file)
    search.run_search(graph, capture_seconds)
    run = write_results(search)
    state_file.delete_state()
    if run.report.winner is None:
        raise create_latency_error(run)
    return run
