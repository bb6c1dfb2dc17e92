"""The `Backend` interface: everything that depends on the runtime that a model is exported for.

The registry imports every backend, also in the timing worker. So a backend's module imports onnx and its runtime only
inside the methods that use them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from repvit_deploy.backends.runner import Runner
from repvit_deploy.core.directories import DirectoryFiles
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.options.export import ExportOptions
from repvit_deploy.core.spec import (
    Axis,
    Device,
    ModelSpec,
    Precision,
    ProgressCallback,
    Shape,
    ShapeBounds,
    compute_shape_bounds,
)
from repvit_deploy.storage.manifest import Engine

if TYPE_CHECKING:
    import onnx_ir as ir

    from repvit_deploy.onnx_passes.quantization.calibrated_model import CalibratedModel, QuantizationConfig

RuleNames = tuple[str, ...]  # optional rewrite rules
OnnxModel = bytes | str | Path  # a serialized model, or the path of an ONNX file
Diagnostic = Callable[[], str]  # returns a status line for `doctor`, or raises an error that states the fix


@dataclass(frozen=True)
class CompiledModel:
    """An unverified compiled model. `report.not_run_reason` is None if it can run on this machine."""

    content: bytes  # of a directory, its checksum list
    report: Engine
    directory_files: DirectoryFiles = field(default_factory=dict)  # empty if the model is a single file


@dataclass(frozen=True)
class CompiledFileInfo:
    """The input of a compiled file, and the ONNX metadata that the file embeds, if any."""

    runtime: str
    input_name: str
    dtype: str
    shape: tuple[int, ...]  # the optimal size on each dynamic axis
    dynamic: tuple[bool, ...]
    metadata: Mapping[str, str] = field(default_factory=dict)
    precision: Precision | None = None  # None if the format does not record it


@dataclass(frozen=True)
class TritonConfig:
    """How Triton serves a backend's file. Each setting is one line of config.pbtxt."""

    platform: str
    model_filename: str
    required_settings: tuple[str, ...] = ()
    recommended_settings: tuple[str, ...] = ()  # an edited config.pbtxt that predates these remains usable
    notes: tuple[str, ...] = ()
    extract_model: Callable[[bytes], bytes] = bytes  # from the exported file's content to the content that is served


class Backend(ABC):
    """A deployment runtime. A subclass sets `name` and `runtime`, and implements `create_runner`."""

    name: str  # the value of --target
    runtime: str  # the library that runs this backend's ONNX files
    display_name: str | None = None  # of `runtime`, where a report must distinguish it from the reference runtime
    distribution_names: Mapping[str, tuple[str, ...]] = {}  # by runtime, if no distribution has the runtime's name
    supported_precisions: tuple[Precision, ...] = ("fp32", "fp16")
    channel_alignment: int | None = None  # preferred multiple of channel counts; None for the CPU's vector width
    supports_hard_swish = True  # whether INT8 quantization should try hard-swish activations
    supports_nms_operator = True  # False: NMS is exported in its static-shape matrix form
    has_stable_top_k = True  # False: TopK does not order equal values by index, as ONNX specifies
    has_inclusive_nms_threshold = False  # True: NonMaxSuppression also suppresses at an IoU equal to its threshold
    supports_uint8_operators = True  # False: uint8 is valid only as a graph input that is cast immediately
    supports_mixed_precision = True  # False: an FP16 model cannot keep single layers in FP32
    is_simulated_on_cpu = False  # True: a CPU gives this backend's numerics, but not its latency
    tuning_rule_sets: tuple[RuleNames, ...] = (
        (),
        ("upsample",),
        ("split", "upsample"),
        ("split", "upsample", "concat"),
    )
    compiled_suffixes: tuple[str, ...] = ()  # empty if the backend runs ONNX files directly
    compiled_device: Device = "cpu"  # where compiled models run
    compiled_format_name = "a compiled model"  # for error messages
    compiled_noun = "engine"  # follows "the" and a precision, in messages and in the names of checks
    is_compiled_to_directory = False  # True: the compiled model is a directory, which contains its own metadata

    @abstractmethod
    def create_runner(
        self,
        model: OnnxModel,
        *,
        device: Device = "cpu",
        thread_count: int = 0,
        strict_precision: bool = False,
        profile_directory: Path | None = None,
    ) -> Runner:
        """Load an ONNX model.

        `device` is "cuda" only if `supports_gpu` allows it. A `thread_count` of 0 is the runtime's default. With
        `strict_precision`, the runtime must not compute in a lower precision than the model's. `profile_directory`
        enables `Runner.profile_nodes`, and can hold its temporary files.
        """

    def create_deployed_runner(self, onnx_content: bytes, precision: Precision, thread_count: int = 0) -> Runner:
        """Load an ONNX model of `precision` as it would be deployed on a CPU, to time it. This may compile it."""
        return self.create_runner(onnx_content, thread_count=thread_count)

    def check_installation(self, options: ExportOptions | None = None) -> None:
        """Raise `UserError` if the runtime is missing or cannot honor `options`. It is called before any long work."""
        if options is None:
            return
        if options.resolved_precision not in self.supported_precisions:
            raise UserError(
                f"--target {self.name} does not support --precision {options.resolved_precision}. "
                f"Use {' or '.join(self.supported_precisions)}."
            )
        if options.triton and not self.is_compilation_requested(options):
            self.get_triton_config(options.resolved_precision)

    def get_rewrite_rules(self, precision: Precision) -> RuleNames:
        """Return the optional rules to apply by default. They are chosen by measurement: see docs/performance.md."""
        return ()

    def quantize_model(self, calibrated: "CalibratedModel", config: "QuantizationConfig") -> "ir.Model":
        """Return the model with Q/DQ nodes where this runtime executes them fastest. "int8" requires it."""
        raise NotImplementedError(f"Backend '{self.name}' does not implement quantize_model.")

    def supports_gpu(self, precision: str) -> bool:
        """Return whether this backend's ONNX files of `precision` run on a GPU where there is one."""
        return False

    def find_gpu_problem(self) -> str | None:
        """Return why `create_runner` cannot use a GPU whose driver works, or None if no reason is known."""
        return None

    def get_triton_config(self, precision: Precision, engine: Engine | None = None) -> TritonConfig:
        """Return how Triton serves this backend's ONNX file, or the compiled model that `engine` describes.

        Raise `UserError` if Triton cannot serve it as it was verified.
        """
        raise UserError(f"Triton cannot serve a model for --target {self.name}. Use another target with --triton.")

    def get_diagnostics(self, torch_cuda_version: int | None) -> dict[str, Diagnostic]:
        """Return the checks for `doctor`, by subject. `torch_cuda_version` is None unless torch works on a GPU."""
        return {}

    # The remaining methods are for a backend that compiles ONNX to its own format: see `compiled_suffixes`.

    def is_compilation_requested(self, options: ExportOptions) -> bool:
        """Return whether an export with `options` ends with `compile_model`."""
        return bool(self.compiled_suffixes)

    def is_compiled_file(self, path: Path) -> bool:
        return path.suffix.lower() in self.compiled_suffixes and not path.is_dir()

    def get_compiler_identity(self) -> str:
        """Identify the compiler version and the hardware, for build keys. It does not load the compiler or raise."""
        return self.name

    def find_compiled_runtime_problem(self) -> str | None:
        """Return why compiled models cannot run on this machine, and the fix. Return None if they can."""
        return None

    def get_shape_bounds(self, spec: ModelSpec, dynamic: tuple[Axis, ...], options: ExportOptions) -> ShapeBounds:
        """Return the input shapes to compile for. Raise `UserError` if `options` conflict with `spec` or `dynamic`."""
        return compute_shape_bounds(spec, dynamic)

    def check_onnx_support(self, onnx_content: bytes, input_shape: tuple[int, ...], progress: ProgressCallback) -> None:  # noqa: B027
        """Raise `UserError` if the compiler rejects `onnx_content` at `input_shape`."""

    def compile_model(
        self,
        onnx_content: bytes,
        spec: ModelSpec,
        dynamic: tuple[Axis, ...],
        precision: Precision,
        options: ExportOptions,
        progress: ProgressCallback,
    ) -> CompiledModel:
        """Compile `onnx_content`, whose input and outputs `spec` describes. The caller verifies the result."""
        raise NotImplementedError(f"Backend '{self.name}' does not implement compile_model.")

    def load_compiled_model(self, compiled: CompiledModel, thread_count: int = 0) -> Runner:
        """Load a result of `compile_model`, to verify or time it."""
        return self.create_compiled_runner(compiled.content, thread_count=thread_count, strict_precision=True)

    def create_compiled_runner(
        self,
        model: bytes | Path,
        report: Engine | None = None,
        *,
        thread_count: int = 0,
        strict_precision: bool = False,
        profile_directory: Path | None = None,
    ) -> Runner:
        """Load a compiled model. Raise `UserError` if `report` shows that it was built for another machine."""
        raise NotImplementedError(f"Backend '{self.name}' does not implement create_compiled_runner.")

    def inspect_compiled_file(self, path: Path, report: Engine | None = None) -> CompiledFileInfo:
        raise NotImplementedError(f"Backend '{self.name}' does not implement inspect_compiled_file.")


def list_boundary_shapes(bounds: ShapeBounds) -> list[Shape]:
    """Return the shapes to verify a compiled model at: the optimal, the minimum, and the maximum of each axis."""
    minimum, optimal, maximum = bounds
    shapes = [optimal, minimum, Shape(maximum.batch, optimal.size), Shape(minimum.batch, maximum.size)]
    return list(dict.fromkeys(shapes))
