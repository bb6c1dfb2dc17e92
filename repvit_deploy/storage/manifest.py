"""The records of a run's manifest. A change to a field or its alias changes the stored format."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, model_validator

from repvit_deploy.core.metadata import ModelMetadata
from repvit_deploy.core.records import Document, Record
from repvit_deploy.core.spec import (
    ActivationName,
    Axis,
    ChannelOrder,
    Device,
    FoldIdentity,
    HeadOption,
    Precision,
    Size,
    TaskOption,
)
from repvit_deploy.storage.accuracy import ClassResult, MetricResult
from repvit_deploy.storage.migration import MANIFEST_VERSION, migrate_manifest

ArtifactName = Annotated[str, Field(pattern=r"^(fused|model|pruned)(\.[a-z0-9_-]+)+$")]


class GraphCounts(Record):
    parameters: int
    operators: dict[str, int]
    flops: int

    @property
    def batch_norm_count(self) -> int:
        return self.operators.get("batch_norm", 0)


class Fold(Record):
    model_config = ConfigDict(frozen=True)

    rule: str
    layer: str


class UnfusedNode(Record):
    kind: Literal["BN", "add"]
    layer: str
    reason: str


class Deviation(Record):
    """The maximum absolute error of one output part, relative to that part's maximum absolute value."""

    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


class Check(Record):
    stage: str
    inputs: str
    parts: dict[str, Deviation]

    @property
    def passed(self) -> bool:
        return all(part.passed for part in self.parts.values())


class FuseReport(Record):
    as_trained: GraphCounts
    unused_removed: GraphCounts
    fused: GraphCounts
    folds: list[Fold]
    left: list[UnfusedNode]


class Settings(Record):
    """The inputs, besides the checkpoint, that every artifact of a run depends on."""

    arch: str | None = None
    weights: str | None = None
    normalize: str | None = None
    imgsz: Size
    batch: int
    head: HeadOption
    fold_identity: FoldIdentity
    activation: ActivationName | None = None
    task: TaskOption | None = None
    classes: tuple[int, ...] | None = None  # the checkpoint's indices of the classes that --classes retains
    graph_sha256: str  # the hash of the captured graph and its weights


class Ratio(Record):
    """A ratio of latencies, with its confidence interval."""

    value: float
    low: float
    high: float

    @property
    def is_inconclusive(self) -> bool:
        return self.low <= 1 <= self.high


class TuningTrial(Record):
    rules: tuple[str, ...]
    speedup: Ratio  # relative to the default rules


class Accuracy(Record):
    """The accuracy of a candidate (`value`) and of the FP32 model (`reference`) on the same images, in points."""

    metric: str
    image_count: Annotated[int, Field(alias="images")]
    reference: float
    value: float
    score_drift: float  # the change in the scores of the reference's confident predictions, in percent
    losses: dict[str, float] = {}  # errors that the metric can hide: the worst class, masks, keypoints, ...
    drops_by_class: dict[int, float] = {}  # the AP drop of each class, if the dataset has labels
    drop_interval: tuple[float, float] | None = None  # the 95% confidence interval of `drop`
    metrics: dict[str, MetricResult] = {}
    classes: list[ClassResult] = []
    # How many of the images are training images that were withheld from calibration and distillation.
    withheld_image_count: Annotated[int, Field(alias="withheld_images")] = 0
    view_count: Annotated[int, Field(alias="views")] = 1  # the metrics are means over this many views of each image

    @property
    def drop(self) -> float:
        return self.reference - self.value


class Int8Report(Record):
    accuracy: Accuracy
    calibration_image_count: Annotated[int, Field(alias="calibration_images")]
    hard_swish_layers: list[str]
    speedup: Ratio | None = None  # relative to FP32, on the exporting machine


class PruningTrial(Record):
    cost: float  # the estimated latency, as a fraction of the unpruned model's
    relu: bool
    latency_ms: Annotated[float, Field(alias="ms")]  # in FP32 on the CPU, or in FP16 on the GPU
    speedup: Ratio
    accuracy: Accuracy
    accepted: bool

    @property
    def name(self) -> str:
        return f"{self.cost:.0%}, ReLU" if self.relu else f"{self.cost:.0%}"


class Pruning(Record):
    unpruned_ms: Annotated[float, Field(alias="exact_ms")]
    trials: list[PruningTrial]
    selected_index: Annotated[int | None, Field(alias="chosen")]  # into `trials`; None if no trial was faster
    time_budget_seconds: Annotated[float, Field(alias="seconds_allowed")]
    elapsed_seconds: Annotated[float, Field(alias="seconds")]
    interrupted: bool
    device: Device
    data_sha256: str | None = None  # the dataset fingerprint; None in the manifests of release 0.2.0
    max_drop: float | None = None  # the accuracy budget of the search; None in the manifests of release 0.2.0
    step_budget: int | None = None  # if set, it limited the search, and `time_budget_seconds` is 0
    step_count: int | None = None  # the training steps that ran
    seed: int = 0
    timing_device: Device = "cpu"
    thread_count: int = 1  # with which the trials were timed


class PrunedModelReport(Record):
    accuracy: Accuracy  # relative to the checkpoint
    speedup: Ratio | None  # relative to the unpruned FP32 file, on the exporting machine


class Engine(Record):
    library: str
    version: str
    gpu: str | None
    onnx_sha256: str
    precision: Precision
    shapes: tuple[tuple[int, ...], ...]  # minimum, optimal, maximum
    ultralytics_header: bool
    status: Literal["verified", "built, not run"]
    not_run_reason: Annotated[str | None, Field(alias="not_run_because")]
    accuracy: Accuracy | None = None
    speedup: Ratio | None = None  # of INT8 over FP16, on the GPU that built it


class NmsRequirements(Record):
    """The maximum candidate count and round count that greedy NMS needed on the measured images."""

    candidates: int
    rounds: int
    image_count: Annotated[int, Field(alias="images")]
    has_real_images: Annotated[bool, Field(alias="real_images")]


class ResizeAccuracy(Record):
    """The accuracy of a file at its --imgsz, against the checkpoint at `reference_size`."""

    reference_size: Size  # the training size, or the run's first size if the checkpoint records none
    metric: str | None = None  # the main key of `metrics`
    image_count: Annotated[int, Field(alias="images")] = 0
    metrics: dict[str, MetricResult] = {}
    classes: list[ClassResult] = []
    violations: list[str] = []  # of --max-drop
    problem: str | None = None  # the reason why nothing was measured


class OnnxReport(Record):
    target: str
    precision: Precision
    dynamic: tuple[Axis, ...]
    uint8_channel_order: Annotated[ChannelOrder | None, Field(alias="byte_order")]
    rules: tuple[str, ...]
    opset: int
    float_layers: list[str] = []  # excluded from FP16 for their range, or from INT8 for accuracy
    int8: Int8Report | None = None
    fp16: Accuracy | None = None
    pruned: PrunedModelReport | None = None
    resize_accuracy: ResizeAccuracy | None = None
    checkpoint_accuracy: Accuracy | None = None  # of a lossy file of `optimize`, against the checkpoint at its own size
    tuning: list[TuningTrial] = []
    nms_requirements: Annotated[NmsRequirements | None, Field(alias="nms_needs")] = None
    metadata: Annotated[ModelMetadata | None, Field(alias="description")] = None  # a copy of the file's metadata


class ReferenceOutputsReport(Record):
    has_real_images: Annotated[bool, Field(alias="real_images")]
    # The error of each output part of the ONNX file against the reference outputs, at export.
    baseline_errors: Annotated[dict[str, float], Field(alias="own_errors")]


class Artifact(Record):
    sha256: str
    build_key: Annotated[str, Field(alias="recipe")]  # a hash of the options and images that it was built from
    checks: list[Check]
    onnx: OnnxReport | None = None
    engine: Engine | None = None
    pruning: Pruning | None = None
    answers: ReferenceOutputsReport | None = None
    settings: Settings | None = None  # set if the artifact was built with other settings than the run's


class Checkpoint(Record):
    path: str  # relative to the run directory, or an hf-hub: name
    sha256: str
    weights: str  # the checkpoint entry that was loaded
    packages: list[str]  # the packages and files that define the model's classes
    training_size: Size | None = None  # None if the checkpoint, or the manifest's release, does not record it
    outdated_graphs: list[str] = []  # each `graph_sha256` that earlier versions of the model's code produced


class Manifest(Document):
    format_version: Literal[2] = MANIFEST_VERSION  # type: ignore[assignment]
    checkpoint: Checkpoint
    settings: Settings
    assumptions: dict[str, str] = {}
    fuse: FuseReport | None  # None in a run that was exported from an ONNX file; `checkpoint` then refers to that file
    artifacts: dict[ArtifactName, Artifact]

    @model_validator(mode="before")
    @classmethod
    def _migrate_document(cls, document: Any) -> Any:
        return migrate_manifest(document)
