"""The immutable values that export stages exchange, and the interfaces that hide where a model came from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from repvit_deploy.backends.base import Backend
from repvit_deploy.core.arrays import ForwardFunction
from repvit_deploy.core.metadata import ModelMetadata
from repvit_deploy.core.options.export import ExportOptions
from repvit_deploy.core.spec import Axis, ModelSpec, Precision, ProgressCallback, Shape, Size
from repvit_deploy.data.dataset import Dataset
from repvit_deploy.evaluation.accuracy.validator import AccuracyValidator
from repvit_deploy.evaluation.equivalence.reference import Reference, Tolerance
from repvit_deploy.storage.checkpoint_source import CheckpointSource
from repvit_deploy.storage.manifest import Check
from repvit_deploy.storage.transaction import Run, VerifiedArtifact


@dataclass(frozen=True)
class ExportJob:
    """The inputs that are the same for every stage."""

    options: ExportOptions
    backend: Backend
    dataset: Dataset | None
    progress: ProgressCallback
    cache_request: object = None  # None if the result must not enter the build cache


# A stage returns a new artifact, which carries its checks, or raises. It never modifies the artifact that it receives.
Stage = Callable[[Any, ExportJob], Any]


@dataclass(frozen=True)
class RunFile:
    """A new file with its build key, or only the name of a file that the run already contains."""

    name: str
    build_key: str | None = None
    artifact: VerifiedArtifact | None = None


@dataclass(frozen=True)
class VerificationCriteria:
    reference: Reference
    tolerance: Tolerance | None  # None if only the shape and finiteness of the outputs can be checked
    validator: AccuracyValidator | None


class ReferenceModel(Protocol):
    """What a compiled model is verified against: the checkpoint, or an ONNX file when there is no checkpoint."""

    @property
    def name(self) -> str | None:
        """The ONNX file's name. None for the checkpoint."""

    @property
    def spec(self) -> ModelSpec:
        """The input and outputs of the exported file, including in-graph preprocessing and NMS."""

    @property
    def dynamic_axes(self) -> tuple[Axis, ...]: ...

    def create_fp16_onnx(self) -> bytes | None:
        """Return the model as verified FP16 ONNX, or None if it cannot be converted."""

    def create_criteria(self, onnx_content: bytes, precision: Precision, shapes: list[Shape]) -> VerificationCriteria:
        """Return the criteria for a model that is compiled from `onnx_content`."""

    def verify_stored_outputs(self, forward: ForwardFunction, stage: str, precision: Precision) -> list[Check]:
        """Verify `forward` against the checkpoint outputs that the run stores, if the checkpoint is not loaded."""


class RunWriter(Protocol):
    """The run directory that receives an export's files."""

    def has_file(self, name: str, build_key: str) -> bool: ...

    def require_replaceable(self, names: list[str]) -> None:
        """Raise `UserError` if writing one of `names` would overwrite a file that the manifest does not describe."""

    def write_run(self, files: Sequence[RunFile], supporting_files: Sequence[RunFile] = ()) -> Run:
        """Write all new files or none. `files` become the newest of the run, and the last one is the result."""


@dataclass(frozen=True)
class CheckpointOrigin:
    """The checkpoint from which an ONNX file was exported."""

    source: CheckpointSource
    size: Size  # at which it was loaded
    training_size: Size | None
    onnx_file: VerifiedArtifact  # with its checks and its report, whether it is new or stored


@dataclass(frozen=True)
class OnnxArtifact:
    """A verified ONNX model: the input of the stages that do not need a checkpoint."""

    content: bytes
    precision: Precision
    metadata: ModelMetadata | None
    is_pruned: bool
    build_key: str
    reference_model: ReferenceModel
    writer: RunWriter
    files: tuple[RunFile, ...]
    supporting_files: tuple[RunFile, ...] = ()
    # Slower, more accurate variants, for a compiled model that exceeds --max-drop.
    generate_fallbacks: Callable[[], Iterator["OnnxArtifact"]] = lambda: iter(())
    origin: CheckpointOrigin | None = None  # None in an export from ONNX
