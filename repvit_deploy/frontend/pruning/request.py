"""The input and the result of a pruning search."""

from collections.abc import Callable
from dataclasses import dataclass

from repvit_deploy.backends.base import Backend
from repvit_deploy.storage.manifest import Pruning


@dataclass(frozen=True)
class PruningRequest:
    backend: Backend
    max_drop: float
    # Exactly one of these two limits the search. Each includes what `state` has already used.
    seconds: float | None = None
    step_count: int | None = None
    seed: int = 0
    thread_count: int = 1  # for timing the trials
    calibration_image_count: int = 128
    target_speedup: float | None = None  # over the unpruned model; the search prunes no further than it needs
    state: bytes | None = None  # an argument of `save_state`, from which the search resumes
    save_state: Callable[[bytes], None] | None = None  # called after each trial


@dataclass(frozen=True)
class PruningResult:
    report: Pruning
    weights: list[bytes]  # serialized, for each of `report.trials`
