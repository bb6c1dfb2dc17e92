"""The records of the `--json` reports. A change to a field changes the stored format."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from repvit_deploy.core.records import Document, Record
from repvit_deploy.core.spec import Device, Size
from repvit_deploy.storage.accuracy import ClassResult, MetricResult
from repvit_deploy.storage.manifest import Fold, FuseReport, Ratio, UnfusedNode


class Machine(Record):
    cpu: str
    cores: int
    gpu: str | None
    system: str
    versions: dict[str, str]


class ModelStatistics(Record):
    """Static properties of a model file, which timing noise does not affect."""

    file_bytes: int
    operators: dict[str, int] = {}
    flops: int | None = None


class Profile(Record):
    """Milliseconds per call, as measured by the runtime's profiler."""

    operators: dict[str, float] = {}
    layers: dict[str, float] = {}


Milliseconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class FrameDescription(Record):
    """The frames of an end-to-end measurement."""

    size: tuple[PositiveInt, PositiveInt]  # height and width
    count: PositiveInt
    data: str | None  # the value of --data; None for synthetic frames
    sha256: str  # of the contents of the image files, in the order in which they were timed


class EndToEndTiming(Record):
    """The mean latency of a batch, from frames to predictions, and the part of it that each stage takes."""

    frames: FrameDescription
    resized_size: Size  # of a frame within the network's input
    mean_ms: Milliseconds
    preprocess_ms: float
    inference_ms: float
    postprocess_ms: float
    detections_per_frame: float | None  # None for a model that detects no objects


class Timing(Record):
    name: str
    runtime: str
    device: Device | None = None  # None in a report whose rows were all timed on the report's device
    precision: str
    shape: tuple[int, ...]
    median_ms: Milliseconds
    p90_ms: Milliseconds
    p99_ms: Milliseconds
    images_per_second: float
    speedup: Ratio  # relative to the first row of its group
    group: int = 0  # the calls of the rows in one group were interleaved
    cuda_graph: bool | None = None  # whether the timed calls replayed a CUDA graph; None on a CPU
    with_copies_ms: float | None = None
    peak_mib: float | None = None
    signals: ModelStatistics | None = None
    profile: Profile | None = None
    end_to_end: EndToEndTiming | None = None  # if set, every latency of the row includes pre- and post-processing
    rounds_ms: list[Annotated[list[Milliseconds], Field(min_length=1)]] = Field(min_length=1)


class MeasurementReport(Document):
    machine: Machine
    device: Device
    threads: int


class BenchReport(MeasurementReport):
    # 2 for end-to-end rows, which the gate of a release that reads only version 1 would take for inference latencies.
    format_version: Literal[1, 2] = 1  # type: ignore[assignment]
    rows: list[Timing] = Field(min_length=1)
    fused: dict[str, FuseReport] = {}
    notes: list[str] = []


Verdict = Literal["pass", "fail", "undecided"]


class LatencyBudget(Record):
    statistic: Literal["median", "p99"]
    limit_ms: float
    measured_ms: float

    @property
    def passed(self) -> bool:
        return self.measured_ms <= self.limit_ms


class GateAccuracy(Record):
    metric: str
    images: int
    baseline: float
    candidate: float
    drop: float
    max_drop: float
    drop_interval: tuple[float, float] | None = None  # the 95% confidence interval of `drop`
    metrics: dict[str, MetricResult] = {}
    classes: list[ClassResult] = []
    violations: list[str] = []  # a phrase for each limit that is exceeded, such as "loses 2.00 points of top-1"
    inconclusive: bool = False  # whether sampling noise can explain every violation

    @property
    def verdict(self) -> Verdict:
        if self.passed:
            return "pass"
        return "undecided" if self.inconclusive else "fail"

    @property
    def passed(self) -> bool:
        if not self.metrics:  # a report of release 0.2.0
            return self.drop <= self.max_drop
        return not self.violations


class GateReport(MeasurementReport):
    verdict: Verdict  # combines the slowdown, the latency budgets and the accuracy
    slowdown_verdict: Verdict
    max_slowdown: float
    ratio: Ratio  # the candidate's latency divided by the baseline's
    processes: int
    seconds: float
    stored_baseline: bool
    budgets: list[LatencyBudget]
    accuracy: GateAccuracy | None = None
    baseline: Timing
    candidate: Timing
    notes: list[str] = []


class Activations(Record):
    mean: float
    variance: float
    maximum: float


class LayerReport(Record):
    name: str
    kind: str
    shape: tuple[int, ...]
    channels: int
    concat_width: int | None
    parameters: int
    flops: int
    latency_share: float | None
    folds: list[Fold]
    left: list[UnfusedNode]
    activations: Activations | None


class Finding(Record):
    kind: Literal["variance", "FP16 overflow", "BN statistics", "dead channels", "wide concat", "rejected"]
    layer: str
    detail: str


class InspectReport(Document):
    target: str
    images: int
    layers: list[LayerReport]
    findings: list[Finding]


class ComparisonRow(Record):
    """A checkpoint or an exported file. A field is None if it does not apply or could not be measured."""

    name: str
    shape: tuple[int, ...]
    runtime: str | None = None
    precision: str | None = None
    parameters: int | None = None
    gflops: float | None = None
    file_bytes: int | None = None
    map50: float | None = None
    map50_95: float | None = None
    accuracy: float | None = None  # in the report's metric
    drop: float | None = None  # relative to the first model that has an accuracy
    train_mode_ms: float | None = None
    fused_ms: float | None = None
    exported_ms: float | None = None
    exported_interval_ms: tuple[float, float] | None = None
    exported_speedup: Ratio | None = None  # relative to the first model
    drop_interval: tuple[float, float] | None = None  # the 95% confidence interval of `drop`
    metrics: dict[str, MetricResult] = {}
    classes: list[ClassResult] = []
    violations: list[str] = []  # a phrase for each limit that is exceeded, such as "loses 2.00 points of top-1"


class CompareReport(MeasurementReport):
    models: list[ComparisonRow]
    metric: str | None = None
    images: int | None = None
    max_drop: float | None = None
    fastest: str | None = None  # among the models that have an accuracy and no `violations`
    notes: list[str] = []
