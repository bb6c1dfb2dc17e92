"""The time budget of the whole command. Every reservation is a multiple of a duration measured on this machine."""

import math
import time
from dataclasses import dataclass, field

from repvit_deploy.core.errors import UserError

# A file that may win can finish after the budget, because pruning spent the budget to make it possible.
_OVERTIME_FRACTION = 0.08
# The named minimum is above the enforced one, so that timing noise does not reject a retry with it.
_MINIMUM_MARGIN = 1.3
_MINIMUM_ROUNDING_SECONDS = 5


@dataclass(frozen=True)
class TimeBudget:
    seconds: float | None  # None if a step count limits the search: then no decision depends on elapsed time
    start_time: float = field(default_factory=time.monotonic)

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    @property
    def remaining_seconds(self) -> float:
        return self.get_deadline() - time.monotonic()

    def get_deadline(self, allow_overtime: bool = False) -> float:
        """Return the end of the budget, in seconds of `time.monotonic`."""
        if self.seconds is None:
            return math.inf
        return self.start_time + self.seconds * (1 + _OVERTIME_FRACTION if allow_overtime else 1)

    def require_seconds(self, required_seconds: float) -> None:
        """Raise `UserError` unless `required_seconds` remain."""
        if required_seconds <= self.remaining_seconds:
            return
        minimum = _MINIMUM_MARGIN * (self.elapsed_seconds + required_seconds)
        minimum = _MINIMUM_ROUNDING_SECONDS * math.ceil(minimum / _MINIMUM_ROUNDING_SECONDS)
        raise UserError(
            f"--time-budget {self.seconds:g} is too short for one trial of this model on this machine. "
            f"The minimum is {minimum} seconds."
        )
