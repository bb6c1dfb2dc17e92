"""Sample timers in interleaved rounds, so that drift in the machine's speed affects all of them equally."""

import gc
import random
import time
from collections.abc import Iterator, Sequence

from repvit_deploy.backends.runner import Timer
from repvit_deploy.core.spec import ProgressCallback, ignore_progress

Rounds = list[list[float]]  # the samples of one timer: for each round, the duration of each call in seconds

MIN_ROUND_COUNT = 10  # the fewest that bound a median at 95% confidence and still tolerate an outlier
_TIME_SLICE_SECONDS = 0.02  # per timer and round
_MAX_CALLS_PER_ROUND = 50
_WARM_UP_CALL_COUNT = 3
_SLOW_CALL_SECONDS = 0.25  # above this, cold caches are negligible


def generate_interleaved_rounds(timers: Sequence[Timer], seed: int = 0) -> Iterator[list[list[float]]]:
    """Yield rounds indefinitely, each with the call durations of every timer.

    The order of `timers` is shuffled, and each order is followed by its reverse, which cancels linear drift.
    """
    estimated_seconds = [min(timer() for _ in range(_WARM_UP_CALL_COUNT)) for timer in timers]
    call_counts = [_compute_call_count(seconds) for seconds in estimated_seconds]
    order = list(range(len(timers)))
    generator = random.Random(seed)
    while True:
        generator.shuffle(order)
        for indices in (order, order[::-1]):
            durations: list[list[float]] = [[] for _ in timers]
            for index in indices:
                if estimated_seconds[index] < _SLOW_CALL_SECONDS:
                    timers[index]()  # refill the caches, which the previous timer evicted
                durations[index] = [timers[index]() for _ in range(call_counts[index])]
            yield durations


def _compute_call_count(call_seconds: float) -> int:
    """Return how many calls of `call_seconds` make up one timer's time slice."""
    call_count = int(_TIME_SLICE_SECONDS / max(call_seconds, 1e-9))
    return max(1, min(call_count, _MAX_CALLS_PER_ROUND))


def sample_latencies(
    timers: Sequence[Timer],
    seconds: float,
    progress: ProgressCallback = ignore_progress,
    min_round_count: int = MIN_ROUND_COUNT,
) -> list[Rounds]:
    """Return the rounds of each timer: an even number, at least `min_round_count`, that span at least `seconds`."""
    progress("Warming up")
    gc.collect()
    round_generator = generate_interleaved_rounds(timers)
    rounds = [next(round_generator)]
    deadline = time.perf_counter() + seconds
    progress(f"Timing {len(timers)} side by side for at least {seconds:g} s")
    while len(rounds) < min_round_count or len(rounds) % 2 or time.perf_counter() < deadline:
        rounds.append(next(round_generator))
    return [list(timer_rounds) for timer_rounds in zip(*rounds, strict=True)]
