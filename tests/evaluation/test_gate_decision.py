"""The statistics of latency comparisons, on simulated timings."""

import numpy as np
import pytest
from scipy import stats

from repvit_deploy.evaluation.latency.decision import (
    MIN_PROCESSES,
    compute_log_ratio,
    compute_paired_interval,
    compute_stored_interval,
    decide_verdict,
)
from repvit_deploy.evaluation.latency.sampling import sample_latencies
from repvit_deploy.evaluation.latency.statistics import compute_paired_ratio

TRIAL_COUNT = 100
MAX_SLOWDOWN_PERCENT = 5


def simulate_process(generator, slowdown, process_sigma):
    """Return the candidate's and the baseline's rounds, with 30% drift, a bias per process, and 5% outliers."""
    drift = generator.lognormal(0, 0.3, (12, 1))
    model_durations = [
        factor * generator.lognormal(0, process_sigma) * drift * generator.lognormal(0, 0.02, (12, 3))
        for factor in (slowdown, 1)
    ]
    return [
        (durations * np.where(generator.random(durations.shape) < 0.05, 3, 1)).tolist() for durations in model_durations
    ]


def simulate_verdicts(slowdown, process_sigma=0.015, max_process_count=30):
    generator = np.random.default_rng(0)
    verdicts = []
    for _ in range(TRIAL_COUNT):
        log_ratios = []
        verdict = "undecided"
        while verdict == "undecided" and len(log_ratios) < max_process_count:
            log_ratios.append(compute_log_ratio(*simulate_process(generator, slowdown, process_sigma)))
            if len(log_ratios) >= MIN_PROCESSES:
                verdict = decide_verdict(compute_paired_interval(log_ratios), MAX_SLOWDOWN_PERCENT)
        verdicts.append(verdict)
    return verdicts


def test_verdict_passes_equal_models():
    assert simulate_verdicts(1.0).count("pass") == TRIAL_COUNT


def test_verdict_fails_10_percent_slowdown():
    assert simulate_verdicts(1.1).count("fail") == TRIAL_COUNT


def test_sequential_testing_keeps_error_rate_at_the_limit():
    assert simulate_verdicts(1.05, max_process_count=15).count("undecided") >= 92


def test_stored_baseline_keeps_uncertainty_of_one_process():
    generator = np.random.default_rng(0)

    def simulate_verdict(slowdown, process_sigma):
        candidate = [[[slowdown * generator.lognormal(0, process_sigma)]] for _ in range(40)]
        return decide_verdict(compute_stored_interval(candidate, [[1.0] * 8]), MAX_SLOWDOWN_PERCENT)

    assert simulate_verdict(1, 0.005) == "pass"
    assert simulate_verdict(1.1, 0.005) == "fail"
    assert simulate_verdict(1.1, 0.05) == "undecided"


def test_interleaving_cancels_linear_drift():
    drift = iter(np.linspace(1, 9, 200))
    rounds = sample_latencies([lambda: 2 * next(drift), lambda: next(drift)], seconds=0)
    ratio = compute_paired_ratio(*rounds)
    assert [len(timer_rounds) for timer_rounds in rounds] == [10, 10]
    assert ratio.low < 2 < ratio.high
    assert ratio.value == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize("round_count", [10, 11, 40, 1500])
def test_median_interval_matches_scipy(round_count):
    values = np.random.default_rng(round_count).random(round_count)
    ratio = compute_paired_ratio([[value] for value in values], [[1.0]] * round_count)
    assert (ratio.low, ratio.high) == tuple(stats.quantile_test(values).confidence_interval(0.95))
