"""The statistics of the gate's verdict.

Each process is one observation, because the calls within a process share its memory layout and CPU placement.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from repvit_deploy.evaluation.latency.sampling import Rounds
from repvit_deploy.storage.manifest import Ratio
from repvit_deploy.storage.reports import Verdict

MIN_PROCESSES = 4
_SIGNIFICANCE_LEVEL = 0.05
_DRIFT_SEGMENT_COUNT = 4


def compute_log_ratio(candidate: Rounds, baseline: Rounds) -> float:
    """Return the log of `candidate` / `baseline` latency in one process.

    The result is the median of the per-round ratios, since both models see the same machine state within a round.
    """
    log_ratios = [
        np.log(np.median(candidate_calls) / np.median(baseline_calls))
        for candidate_calls, baseline_calls in zip(candidate, baseline, strict=True)
    ]
    return float(np.median(log_ratios))


def estimate_latencies(process_rounds: Sequence[Sequence[Rounds]], ratio: Ratio) -> list[float]:
    """Return the latency of each model in seconds, weighted by process so that their quotient is `ratio.value`.

    `process_rounds[i][j]` holds the rounds of model j in process i. Medians over all calls could contradict the
    verdict, because a fast process makes more calls than a slow one.
    """
    if len(process_rounds[0]) == 1:
        log_medians = [np.log(np.median(np.concatenate(rounds))) for (rounds,) in process_rounds]
        return [float(np.exp(np.mean(log_medians)))]
    log_means = []
    for baseline, candidate in process_rounds:
        round_log_means = [
            np.log(np.median(baseline_calls) * np.median(candidate_calls)) / 2
            for baseline_calls, candidate_calls in zip(baseline, candidate, strict=True)
        ]
        log_means.append(np.median(round_log_means))
    geometric_mean = float(np.exp(np.mean(log_means)))
    sqrt_ratio = ratio.value**0.5
    return [geometric_mean / sqrt_ratio, geometric_mean * sqrt_ratio]


def compute_paired_interval(log_ratios: Sequence[float]) -> Ratio:
    """Return the latency ratio and its confidence interval, from one log ratio per process."""
    standard_error = float(np.std(log_ratios, ddof=1) / np.sqrt(len(log_ratios)))
    return _compute_sequential_interval(log_ratios, standard_error)


def compute_stored_interval(candidate: Sequence[Rounds], baseline: Rounds) -> Ratio:
    """Return the latency ratio of the `candidate` processes to a stored `baseline`, with its confidence interval.

    `baseline` comes from one process, so it is as uncertain as any single candidate process, however many are run.
    """
    log_medians = [np.log(np.median(np.concatenate(rounds))) for rounds in candidate]
    baseline_logs = np.log(np.concatenate(baseline))
    segments = np.array_split(baseline_logs, min(len(baseline_logs), _DRIFT_SEGMENT_COUNT))
    baseline_drift = np.std([np.median(segment) for segment in segments])
    process_deviation = np.std(log_medians, ddof=1)
    standard_error = np.hypot(process_deviation / np.sqrt(len(log_medians)), max(process_deviation, baseline_drift))
    return _compute_sequential_interval(log_medians - np.median(baseline_logs), standard_error)


def _compute_sequential_interval(log_ratios: Sequence[float], standard_error: float) -> Ratio:
    """Return a t interval with alpha spending: the gate tests after every process, and the levels sum to 5%."""
    process_count = len(log_ratios)
    alpha = _SIGNIFICANCE_LEVEL * MIN_PROCESSES / (process_count * (process_count + 1))
    margin = stdtrit(process_count - 1, 1 - alpha / 2) * standard_error
    low, value, high = np.exp(np.mean(log_ratios) + np.array([-margin, 0, margin]))
    return Ratio(value=value, low=low, high=high)


def decide_verdict(ratio: Ratio, max_slowdown: float) -> Verdict:
    """Compare the confidence interval of `ratio` with `max_slowdown`, which is a percentage."""
    max_ratio = 1 + max_slowdown / 100
    if ratio.low > max_ratio:
        return "fail"
    if ratio.high <= max_ratio:
        return "pass"
    return "undecided"
