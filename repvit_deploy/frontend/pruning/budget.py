"""The budget of a pruning search, in seconds or in training steps."""

import time
from abc import ABC, abstractmethod

from repvit_deploy.core.spec import ProgressCallback


class BudgetExhausted(Exception):
    pass


class Budget(ABC):
    """The search plans in fractions of the budget, so that one schedule serves both units."""

    def __init__(self, progress: ProgressCallback) -> None:
        self.step_count = 0  # the training steps so far
        self._progress = progress
        self._start_time = time.monotonic()
        self._reserved_seconds = 0.0

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    @property
    @abstractmethod
    def used_fraction(self) -> float: ...

    @property
    def remaining_fraction(self) -> float:
        return 1 - self.used_fraction

    def reserve_time(self, seconds: float) -> None:
        """Exclude `seconds` from a time budget, for the work that follows the search."""
        self._reserved_seconds = seconds

    def add_usage(self, seconds: float, step_count: int) -> None:
        """Count what an interrupted search has used."""
        self._start_time -= seconds
        self.step_count += step_count

    def raise_if_exhausted(self) -> None:
        if self.remaining_fraction <= 0:
            raise BudgetExhausted

    def report_progress(self, message: str) -> None:
        self._progress(f"Pruning, {self._format_remainder()} left: {message}")

    @abstractmethod
    def _format_remainder(self) -> str: ...


class TimeBudget(Budget):
    def __init__(self, timeout: float, progress: ProgressCallback) -> None:
        super().__init__(progress)
        self._timeout = timeout

    @property
    def used_fraction(self) -> float:
        return (self.elapsed_seconds + self._reserved_seconds) / self._timeout

    def _format_remainder(self) -> str:
        minutes, seconds = divmod(max(round(self._timeout - self.elapsed_seconds), 0), 60)
        return f"{minutes}:{seconds:02}"


class StepBudget(Budget):
    """No decision under this budget reads a clock, so a search is reproducible."""

    def __init__(self, max_step_count: int, progress: ProgressCallback) -> None:
        super().__init__(progress)
        self._max_step_count = max_step_count

    @property
    def used_fraction(self) -> float:
        return self.step_count / self._max_step_count

    def _format_remainder(self) -> str:
        return f"{max(self._max_step_count - self.step_count, 0)} steps"
