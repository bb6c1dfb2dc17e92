"""`gate`: decide whether a candidate is slower or less accurate than a baseline by more than the limits."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.locking import serialize_calls
from repvit_deploy.core.options.base import AnyPath
from repvit_deploy.core.options.measurement import GateOptions
from repvit_deploy.core.spec import ProgressCallback, ignore_progress
from repvit_deploy.data.dataset import Dataset, open_dataset
from repvit_deploy.evaluation.accuracy.model_comparison import compare_accuracy, find_incompatibility
from repvit_deploy.evaluation.latency.decision import (
    MIN_PROCESSES,
    compute_log_ratio,
    compute_paired_interval,
    compute_stored_interval,
    decide_verdict,
    estimate_latencies,
)
from repvit_deploy.evaluation.latency.end_to_end import (
    compute_cycle_length,
    create_end_to_end_timing,
    scale_to_mean_latency,
)
from repvit_deploy.evaluation.latency.frame_set import FrameSet, create_frame_set
from repvit_deploy.evaluation.latency.machine import count_usable_cores, describe_machine
from repvit_deploy.evaluation.latency.model_statistics import read_model_statistics
from repvit_deploy.evaluation.latency.sampling import Rounds
from repvit_deploy.evaluation.latency.statistics import summarize_file_timing
from repvit_deploy.evaluation.latency.worker import WorkerRequest, WorkerResult, run_in_subprocess
from repvit_deploy.inference.device import DeviceSelection
from repvit_deploy.inference.model_file import ModelFile
from repvit_deploy.storage.checkpoint_source import resolve_checkpoint_source
from repvit_deploy.storage.manifest import Ratio
from repvit_deploy.storage.reports import (
    BenchReport,
    GateAccuracy,
    GateReport,
    LatencyBudget,
    MeasurementReport,
    Timing,
    Verdict,
)
from repvit_deploy.storage.user_state import read_code_paths
from repvit_deploy.workflows.device_selection import select_command_device
from repvit_deploy.workflows.gate_pairing import ModelSelector, require_same_conditions, require_same_frames
from repvit_deploy.workflows.source import Source, get_required_runtimes, is_gpu_only_file, resolve_source

_SECONDS_PER_PROCESS = 0.8


@dataclass(frozen=True)
class _LatencyComparison:
    ratio: Ratio  # candidate over baseline
    timings: list[Timing]  # one per model file; the candidate is last
    process_count: int
    elapsed_seconds: float


@serialize_calls
def gate(
    baseline: AnyPath, candidate: AnyPath | None = None, *, progress: ProgressCallback = ignore_progress, **options: Any
) -> GateReport:
    """Compare `candidate`, by default the last run, with `baseline`. `options` are the fields of `GateOptions`.

    A regression sets the `verdict` of the report, and raises no exception.
    """
    gate_options = GateOptions.parse(options)
    baseline_source = resolve_source(baseline)
    candidate_source = resolve_source(candidate or None)
    source_notes = _require_current_run(candidate_source, gate_options, progress)
    stored_report = BenchReport.read(baseline_source.path) if baseline_source.kind == "bench_report" else None
    selection = _select_gate_device(baseline_source, candidate_source, stored_report, gate_options)
    thread_count = gate_options.threads or _get_default_thread_count(stored_report)
    with tempfile.TemporaryDirectory() as temporary_directory:
        selector = ModelSelector(selection.device, gate_options, Path(temporary_directory), progress)
        stored_timing = None
        if stored_report:
            stored_timing, candidate_file = selector.select_report_pair(stored_report, candidate_source)
            model_files = [candidate_file]
        else:
            model_files = selector.select_pair(baseline_source, candidate_source)
        runtimes = {model_file.runtime for model_file in model_files}
        machine = describe_machine(runtimes, selection.gpu, gate_options.end_to_end)
        conditions = MeasurementReport(machine=machine, device=selection.device, threads=thread_count)
        if stored_report:
            require_same_conditions(stored_report, conditions, gate_options.end_to_end)
        notes = [*selection.notes, *source_notes, *selector.notes]
        dataset = open_dataset(gate_options.data, progress) if gate_options.data else None
        frame_set = None
        if gate_options.end_to_end:
            progress("Preparing the frames")
            frame_set = _prepare_frames(model_files, stored_timing, gate_options, dataset, Path(temporary_directory))
            notes += frame_set.notes
        accuracy = _measure_accuracy(model_files, dataset, gate_options, progress, notes)
        request = WorkerRequest(
            model_files=model_files, thread_count=thread_count, seconds=_SECONDS_PER_PROCESS, frame_set=frame_set
        )
        latency = _compare_latency(request, stored_timing, gate_options, progress)
        slowdown_verdict = decide_verdict(latency.ratio, gate_options.max_slowdown)
        baseline_timing = stored_timing or latency.timings[0]
        if slowdown_verdict == "fail" and _has_slower_inference(baseline_timing, latency.timings[-1], gate_options):
            progress("Profiling the slowdown")
            for timing, model_file in zip(latency.timings, model_files, strict=True):
                profile_request = WorkerRequest(model_files=[model_file], thread_count=thread_count)
                timing.profile = run_in_subprocess(profile_request).profile
    budgets = _create_budgets(latency.timings[-1], gate_options)
    return GateReport(
        **dict(conditions),
        verdict=_combine_verdicts(slowdown_verdict, budgets, accuracy),
        slowdown_verdict=slowdown_verdict,
        max_slowdown=gate_options.max_slowdown,
        ratio=latency.ratio,
        processes=latency.process_count,
        seconds=latency.elapsed_seconds,
        stored_baseline=stored_report is not None,
        budgets=budgets,
        accuracy=accuracy,
        baseline=baseline_timing,
        candidate=latency.timings[-1],
        notes=list(dict.fromkeys(notes)),
    )


def _has_slower_inference(baseline: Timing, candidate: Timing, options: GateOptions) -> bool:
    """Return False if a slowdown lies outside the model, where a profile of its operators would show only noise."""
    if baseline.end_to_end is None or candidate.end_to_end is None:
        return True
    return candidate.end_to_end.inference_ms > baseline.end_to_end.inference_ms * (1 + options.max_slowdown / 100)


def _combine_verdicts(
    slowdown_verdict: Verdict, budgets: list[LatencyBudget], accuracy: GateAccuracy | None
) -> Verdict:
    verdicts = {slowdown_verdict, accuracy.verdict if accuracy else "pass"}
    if "fail" in verdicts or not all(budget.passed for budget in budgets):
        return "fail"
    return "undecided" if "undecided" in verdicts else "pass"


def _require_current_run(candidate: Source, options: GateOptions, progress: ProgressCallback) -> list[str]:
    """Raise `UserError` if `candidate` is a run whose model has changed. Return a note if that cannot be checked."""
    if candidate.manifest is None:
        return []
    run_directory = candidate.path
    if candidate.checkpoint_problem:
        return [f"{run_directory} was not checked against its checkpoint: {candidate.checkpoint_problem}."]
    is_code_unknown = not options.code and read_code_paths(run_directory, candidate.manifest.checkpoint.sha256) is None
    load_options = options.model_copy(update={"imgsz": None, "batch": None, "data": None})
    checkpoint_source = resolve_checkpoint_source(run_directory, load_options)
    from repvit_deploy.workflows.export.context import load_export_context
    from repvit_deploy.workflows.export.run_fingerprint import is_run_current

    try:
        context = load_export_context(checkpoint_source, progress)
    except UserError:
        if is_code_unknown:
            return [f"{run_directory} was created elsewhere, and was not checked against its code. Pass --code."]
        raise
    if not is_run_current(checkpoint_source, context):
        raise UserError(f"The model's code or settings have changed since {run_directory} was made. Export it again.")
    return []


def _select_gate_device(
    baseline: Source, candidate: Source, stored_report: BenchReport | None, options: GateOptions
) -> DeviceSelection:
    """Select the device from --device, else from `stored_report`, else from the kinds of the sources."""
    sources = [candidate] if stored_report else [baseline, candidate]
    requested_device = options.device
    if requested_device is None:
        if stored_report:
            requested_device = stored_report.device
        elif any(is_gpu_only_file(source.path) for source in sources):
            requested_device = "cuda"
    return select_command_device(requested_device, get_required_runtimes(sources, include_checkpoints=False))


def _get_default_thread_count(stored_report: BenchReport | None) -> int:
    if stored_report and 1 <= stored_report.threads <= count_usable_cores():
        return stored_report.threads
    return 1


def _prepare_frames(
    model_files: list[ModelFile],
    stored_timing: Timing | None,
    options: GateOptions,
    dataset: Dataset | None,
    directory: Path,
) -> FrameSet:
    """Create the frames of --end-to-end. Raise `UserError` if `stored_timing` was measured on other frames."""
    if stored_timing is None or stored_timing.end_to_end is None:
        return create_frame_set(model_files, options.frame, dataset, directory)
    stored_frames = stored_timing.end_to_end.frames
    frame_set = create_frame_set(model_files, options.frame or stored_frames.size, dataset, directory)
    require_same_frames(stored_frames, frame_set.description)
    return frame_set


def _measure_accuracy(
    model_files: list[ModelFile],
    dataset: Dataset | None,
    options: GateOptions,
    progress: ProgressCallback,
    notes: list[str],
) -> GateAccuracy | None:
    """Evaluate both `model_files` on `dataset`, and append the evaluation's notes to `notes`."""
    if dataset is None:
        return None
    if len(model_files) == 1:
        if options.end_to_end and options.max_drop is None:
            notes.append("--data provided only the frames: a stored baseline has no model to compare the accuracy of.")
            return None
        raise UserError("A stored baseline has no model to evaluate on --data. Pass the baseline's file or run.")
    baseline_file, candidate_file = model_files
    incompatibility = find_incompatibility(baseline_file, candidate_file)
    if incompatibility:
        raise UserError(
            f"The accuracy of {baseline_file.name} and {candidate_file.name} cannot be compared: {incompatibility}."
        )
    max_drop = options.resolved_max_drop
    comparison = compare_accuracy(model_files, dataset, count_usable_cores(), progress, max_drop)
    if comparison.image_shortage:
        raise UserError("\n".join([f"The comparison {comparison.image_shortage}.", *dataset.get_notes()]))
    notes += comparison.notes
    baseline_result, candidate_result = comparison.results
    return GateAccuracy(
        metric=comparison.metric,
        images=comparison.image_count,
        baseline=baseline_result.value,
        candidate=candidate_result.value,
        drop=candidate_result.drop,
        max_drop=max_drop,
        drop_interval=candidate_result.drop_interval,
        metrics=candidate_result.metrics,
        classes=candidate_result.classes,
        violations=candidate_result.violations,
        inconclusive=candidate_result.is_inconclusive,
    )


def _compare_latency(
    request: WorkerRequest, stored_timing: Timing | None, options: GateOptions, progress: ProgressCallback
) -> _LatencyComparison:
    """Run `request` in one new process after another, until the verdict is decided or --time-budget is spent."""
    progress("Timing in fresh processes")
    start_time = time.perf_counter()
    results: list[WorkerResult] = []
    while True:
        results.append(_time_in_subprocess(request, reverse_order=len(results) % 2 == 1))
        if len(results) < MIN_PROCESSES:
            continue
        process_rounds = [_get_compared_rounds(request, result) for result in results]
        ratio = _compute_ratio(process_rounds, stored_timing)
        elapsed_seconds = time.perf_counter() - start_time
        if decide_verdict(ratio, options.max_slowdown) != "undecided" or elapsed_seconds >= options.time_budget:
            timings = _create_timings(request, results, estimate_latencies(process_rounds, ratio))
            timings[-1].speedup = Ratio(value=1 / ratio.value, low=1 / ratio.high, high=1 / ratio.low)
            return _LatencyComparison(ratio, timings, len(results), elapsed_seconds)
        progress(f"After {len(results)} processes: {ratio.low - 1:+.1%} to {ratio.high - 1:+.1%}")


def _time_in_subprocess(request: WorkerRequest, reverse_order: bool) -> WorkerResult:
    """Return results in the order of `request.model_files`. `reverse_order` reverses only the order of loading."""
    step = -1 if reverse_order else 1
    result = run_in_subprocess(request.model_copy(update={"model_files": request.model_files[::step]}))
    return WorkerResult(
        rounds=result.rounds[::step],
        cuda_graph_flags=result.cuda_graph_flags[::step],
        stage_fractions=result.stage_fractions[::step],
    )


def _get_compared_rounds(request: WorkerRequest, result: WorkerResult) -> list[Rounds]:
    """Return the rounds of each model file, whose median is the latency that the verdict compares."""
    if request.frame_set is None:
        return result.rounds
    frame_count = request.frame_set.description.count
    return [
        scale_to_mean_latency(rounds, compute_cycle_length(frame_count, model_file.shape[0]))
        for model_file, rounds in zip(request.model_files, result.rounds, strict=True)
    ]


def _compute_ratio(process_rounds: list[list[Rounds]], stored_timing: Timing | None) -> Ratio:
    """Return the latency of the candidate over that of the baseline, which is `stored_timing` if there is one."""
    if stored_timing is None:
        return compute_paired_interval(
            [compute_log_ratio(candidate, baseline) for baseline, candidate in process_rounds]
        )
    baseline_rounds = [[duration_ms / 1000 for duration_ms in calls] for calls in stored_timing.rounds_ms]
    if stored_timing.end_to_end:
        cycle_length = compute_cycle_length(stored_timing.end_to_end.frames.count, stored_timing.shape[0])
        baseline_rounds = scale_to_mean_latency(baseline_rounds, cycle_length)
    return compute_stored_interval([candidate for (candidate,) in process_rounds], baseline_rounds)


def _create_timings(request: WorkerRequest, results: list[WorkerResult], latencies: list[float]) -> list[Timing]:
    """Return one row per model file. `latencies`, in seconds, become the medians, or end to end the means."""
    timings = []
    for index, (model_file, latency_seconds) in enumerate(zip(request.model_files, latencies, strict=True)):
        rounds = [calls for result in results for calls in result.rounds[index]]
        timing = summarize_file_timing(model_file, rounds, speedup=Ratio(value=1, low=1, high=1))
        timing.signals = read_model_statistics(model_file)
        if request.frame_set:
            fractions = [result.stage_fractions[index] for result in results]
            timing.end_to_end = create_end_to_end_timing(model_file, request.frame_set, latency_seconds, fractions)
        else:
            timing.median_ms = 1000 * latency_seconds
            timing.images_per_second = model_file.shape[0] / latency_seconds
            if model_file.device == "cuda":
                timing.cuda_graph = all(result.cuda_graph_flags[index] for result in results)
        timings.append(timing)
    return timings


def _create_budgets(timing: Timing, options: GateOptions) -> list[LatencyBudget]:
    budgets = []
    if options.max_median:
        budgets.append(LatencyBudget(statistic="median", limit_ms=options.max_median, measured_ms=timing.median_ms))
    if options.max_p99:
        budgets.append(LatencyBudget(statistic="p99", limit_ms=options.max_p99, measured_ms=timing.p99_ms))
    return budgets
