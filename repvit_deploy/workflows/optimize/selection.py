"""Which model wins, and which are on the Pareto front. The same rules order estimates and measurements."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

# A fresh process has another memory layout and CPU placement, which changes a median latency by several percent.
LATENCY_MARGIN = 1.1
# With --steps, latencies within this factor are a tie, which a fixed order breaks. Timing noise then does not.
REPRODUCIBLE_TIE_FACTOR = 1.1
_MIN_LOSSY_SPEEDUP = 1.05  # below it, an exact model is preferred

_Key = TypeVar("_Key")


class Tradeoff(NamedTuple):
    latency_ms: float
    drop: float  # in points


def is_within_latency(latency_ms: float, max_latency: float | None) -> bool:
    return max_latency is None or latency_ms * LATENCY_MARGIN <= max_latency


def rank_tradeoff(tradeoff: Tradeoff, max_latency: float | None) -> tuple[float, ...]:
    """Return a sort key whose minimum is the most accurate model within `max_latency`, or else the fastest one."""
    if max_latency is not None and is_within_latency(tradeoff.latency_ms, max_latency):
        return 0, tradeoff.drop, tradeoff.latency_ms
    return 1, tradeoff.latency_ms, tradeoff.drop


def select_fastest(latencies_ms: Mapping[_Key, float], tie_factor: float) -> _Key:
    """Return the first key whose latency is within `tie_factor` of the minimum."""
    max_latency = tie_factor * min(latencies_ms.values())
    return next(key for key, latency in latencies_ms.items() if latency <= max_latency)


def select_best(
    tradeoffs: Mapping[_Key, Tradeoff], exact_key: _Key, max_latency: float | None, tie_factor: float
) -> _Key:
    """Return the most accurate model within `max_latency`, or else the fastest. `tradeoffs` is in tie-break order."""
    best_key = min(tradeoffs, key=lambda key: rank_tradeoff(tradeoffs[key], max_latency))
    if max_latency is not None:
        return best_key
    if tradeoffs[exact_key].latency_ms < _MIN_LOSSY_SPEEDUP * tradeoffs[best_key].latency_ms:
        return exact_key
    return select_fastest({key: tradeoff.latency_ms for key, tradeoff in tradeoffs.items()}, tie_factor)


def is_dominated(tradeoff: Tradeoff, others: Iterable[Tradeoff]) -> bool:
    """Return True if one of `others` is at least as fast and as accurate as `tradeoff`, and differs from it."""
    return any(
        other != tradeoff and other.latency_ms <= tradeoff.latency_ms and other.drop <= tradeoff.drop
        for other in others
    )
