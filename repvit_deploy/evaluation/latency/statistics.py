"""Compute the reported statistics from raw call durations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from repvit_deploy.core.spec import Device
from repvit_deploy.evaluation.latency.sampling import Rounds
from repvit_deploy.inference.model_file import ModelFile
from repvit_deploy.storage.manifest import Ratio
from repvit_deploy.storage.reports import Timing


def compute_paired_ratio(numerator: Rounds, denominator: Rounds) -> Ratio:
    """Return the median of the per-round latency ratios, with its distribution-free 95% confidence interval."""
    ratios = [
        np.median(numerator_calls) / np.median(denominator_calls)
        for numerator_calls, denominator_calls in zip(numerator, denominator, strict=True)
    ]
    low, high = _compute_median_bounds(ratios)
    return Ratio(value=float(np.median(ratios)), low=low, high=high)


def compute_median_interval(timing: Timing) -> tuple[float, float]:
    """Return the 95% confidence interval of `timing.median_ms`.

    Each round is one observation, because the calls within a round share the machine's state.
    """
    low, high = _compute_median_bounds([np.median(calls) for calls in timing.rounds_ms])
    return min(low, timing.median_ms), max(high, timing.median_ms)


def _compute_median_bounds(values: Sequence[Any]) -> tuple[float, float]:
    """Return the order statistics that bound the median of `values` at 95% confidence.

    The number of values below the true median is binomial, whatever their distribution.
    """
    from scipy.special import bdtr

    sorted_values = np.sort(values)
    value_count = len(values)
    cumulative_probabilities = bdtr(np.arange(value_count), value_count, 0.5)
    tail_count = max(int(np.count_nonzero(cumulative_probabilities <= 0.025)) - 1, 0)
    return float(sorted_values[tail_count]), float(sorted_values[-1 - tail_count])


def summarize_file_timing(model_file: ModelFile, rounds: Rounds, speedup: Ratio) -> Timing:
    return summarize_timing(
        model_file.name, model_file.runtime, model_file.device, model_file.precision, model_file.shape, rounds, speedup
    )


def summarize_timing(
    name: str, runtime: str, device: Device, precision: str, shape: tuple[int, ...], rounds: Rounds, speedup: Ratio
) -> Timing:
    """Convert `rounds`, in seconds, to a report row in milliseconds."""
    rounds_ms = [[round(1000 * seconds, 6) for seconds in calls] for calls in rounds]
    median_ms, p90_ms, p99_ms = np.percentile(np.concatenate(rounds_ms), [50, 90, 99])
    return Timing(
        name=name,
        runtime=runtime,
        device=device,
        precision=precision,
        shape=shape,
        median_ms=median_ms,
        p90_ms=p90_ms,
        p99_ms=p99_ms,
        images_per_second=1000 * shape[0] / median_ms,
        speedup=speedup,
        rounds_ms=rounds_ms,
    )
