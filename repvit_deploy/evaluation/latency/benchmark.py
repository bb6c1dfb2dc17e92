"""Benchmark several runners in interleaved rounds."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np

from repvit_deploy.backends.runner import Runner, create_wall_clock_timer
from repvit_deploy.core.spec import ProgressCallback, ignore_progress
from repvit_deploy.evaluation.latency.end_to_end import (
    compute_cycle_length,
    compute_mean_latency,
    create_end_to_end_timing,
    sample_end_to_end,
)
from repvit_deploy.evaluation.latency.frame_set import FrameSet
from repvit_deploy.evaluation.latency.sampling import sample_latencies
from repvit_deploy.evaluation.latency.statistics import compute_paired_ratio, summarize_file_timing, summarize_timing
from repvit_deploy.inference.model_file import ModelFile
from repvit_deploy.storage.manifest import Ratio
from repvit_deploy.storage.reports import Timing


@dataclass(frozen=True)
class BenchmarkCase:
    """A runner and its input, which become one row of a report."""

    name: str
    precision: str
    runner: Runner
    images: np.ndarray
    model_file: ModelFile | None = None  # None for a model that exists only in memory


def create_file_case(model_file: ModelFile, thread_count: int) -> BenchmarkCase:
    runner = model_file.create_runner(thread_count)
    return BenchmarkCase(model_file.name, model_file.precision, runner, model_file.create_example_input(), model_file)


def run_benchmark(
    cases: list[BenchmarkCase], thread_count: int, seconds: float, progress: ProgressCallback
) -> list[Timing]:
    """Time `cases` for at least `seconds`, and return one row for each. Speedups are relative to the first case."""
    gpu_indices = [index for index, case in enumerate(cases) if case.runner.device == "cuda"]
    compute_timers = [case.runner.create_timer(case.images) for case in cases]
    # A GPU case is timed twice: without and with the copies to and from the host.
    copy_timers = [create_wall_clock_timer(partial(cases[index].runner, cases[index].images)) for index in gpu_indices]
    with ExitStack() as stack:
        for case in cases:
            stack.enter_context(case.runner.limit_threads(thread_count))
        timer_rounds = sample_latencies(compute_timers + copy_timers, seconds, progress)
    rows = []
    for case, rounds in zip(cases, timer_rounds[: len(cases)], strict=True):
        runner = case.runner
        speedup = compute_paired_ratio(timer_rounds[0], rounds)
        rows.append(
            summarize_timing(
                case.name, runner.runtime, runner.device, case.precision, case.images.shape, rounds, speedup
            )
        )
    for index, rounds in zip(gpu_indices, timer_rounds[len(cases) :], strict=True):
        rows[index].with_copies_ms = 1000 * float(np.median(np.concatenate(rounds)))
        rows[index].cuda_graph = cases[index].runner.uses_cuda_graph
    return rows


def run_end_to_end_benchmark(
    model_files: list[ModelFile], frame_set: FrameSet, thread_count: int, seconds: float, progress: ProgressCallback
) -> list[Timing]:
    """Like `run_benchmark`, but time the `Predictor` of each of `model_files` on the frames of `frame_set`."""
    file_rounds, file_fractions = sample_end_to_end(model_files, frame_set, thread_count, seconds, progress)
    rows = []
    for model_file, rounds, fractions in zip(model_files, file_rounds, file_fractions, strict=True):
        row = summarize_file_timing(model_file, rounds, compute_paired_ratio(file_rounds[0], rounds))
        cycle_length = compute_cycle_length(frame_set.description.count, model_file.shape[0])
        mean_seconds = compute_mean_latency(rounds, cycle_length)
        row.end_to_end = create_end_to_end_timing(model_file, frame_set, mean_seconds, [fractions])
        rows.append(row)
    return rows


def measure_speedups(
    runners: list[Runner], images: np.ndarray, seconds: float, progress: ProgressCallback = ignore_progress
) -> list[Ratio]:
    """Return the speedup of each runner over the first. Each keeps the thread count that it was created with."""
    cases = [BenchmarkCase("", "", runner, images) for runner in runners]
    return [row.speedup for row in run_benchmark(cases, 1, seconds, progress)]
