"""The result and the report of `optimize`. A change to a field of a record changes the stored format."""

from dataclasses import dataclass

from repvit_deploy.core.errors import CheckFailed
from repvit_deploy.core.records import Record
from repvit_deploy.core.spec import Precision, Size
from repvit_deploy.storage.manifest import Accuracy, Pruning, Ratio
from repvit_deploy.storage.reports import MeasurementReport
from repvit_deploy.storage.transaction import Run

OPTIMIZE_REPORT_FILENAME = "optimize.json"
OPTIMIZE_PLOT_FILENAME = "optimize.svg"


class OptimizedModel(Record):
    """A verified file that is within the accuracy budget."""

    name: str  # its size, pruning, precision and target
    file: str | None  # in the run directory; None for a model that is neither on the front nor exact
    target: str
    precision: Precision
    size: Size  # of the network's input
    pruned: bool
    exact: bool
    on_front: bool  # whether no other model is both faster and more accurate
    latency_ms: float  # the median
    speedup: Ratio  # relative to the fastest exact model
    accuracy: Accuracy  # against the checkpoint at `OptimizeReport.reference_size`


class RejectedModel(Record):
    name: str
    reason: str


class OptimizeReport(MeasurementReport):
    reference_size: Size
    max_drop: float
    max_latency_ms: float | None
    time_budget_seconds: float | None  # None for a run that `steps` limited
    steps: int | None
    seed: int
    elapsed_seconds: float
    resumed: bool
    winner: str | None  # the `file` of a model; None if none meets both limits
    models: list[OptimizedModel]  # the fastest first
    rejected: list[RejectedModel]
    pruning: Pruning | None
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class OptimizedRun(Run):
    """The result of `optimize_model`. `path` is the winner."""

    report: OptimizeReport


class LatencyLimitExceeded(CheckFailed):
    """No model meets both --max-drop and --max-latency. `run.path` is the fastest model within --max-drop."""

    def __init__(self, message: str, run: OptimizedRun) -> None:
        super().__init__(message)
        self.run = run
