"""A runnable ONNX file or compiled model from any exporter. This module imports neither torch nor onnx."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from repvit_deploy.backends.registry import get_backend
from repvit_deploy.backends.runner import Runner
from repvit_deploy.core.errors import DeployError, UserError, summarize_error
from repvit_deploy.core.metadata import get_sidecar_path
from repvit_deploy.core.records import Record
from repvit_deploy.core.spec import Device, ModelSpec, Size, check_shape
from repvit_deploy.storage.manifest import Engine

_MAX_INPUT_ELEMENT_COUNT = 2**29


class ModelFile(Record):
    name: str
    path: Path
    target: str  # the backend's name
    is_compiled: bool = False  # False for an ONNX file
    device: Device  # to run on
    runtime: str
    precision: str
    pruned: bool
    input: str  # the name of the image input
    dtype: str
    shape: tuple[int, ...]  # to run at; 0 on an axis whose size is unknown
    dynamic: tuple[bool, ...]
    channels_last: bool
    other_inputs: dict[str, tuple[str, tuple[int, ...]]] = {}  # dtype and dimensions, by name
    engine: Engine | None = None
    spec: ModelSpec | None = None  # None if the file has no metadata

    @property
    def batch_and_size(self) -> tuple[int, ...]:
        """The batch, height and width, in either layout."""
        if len(self.shape) != 4:
            return self.shape
        return self.shape[:3] if self.channels_last else (self.shape[0], *self.shape[2:])

    def resolve_shape(self, batch: int | None, size: Size | None) -> "ModelFile | None":
        """Return a copy that runs at `batch` and `size`, or None if they conflict with a static axis."""
        shape = list(self.shape)
        shape[0] = batch or shape[0] or 1
        if size and len(shape) == 4:
            height_axis = 1 if self.channels_last else 2
            shape[height_axis : height_axis + 2] = size
            check_shape(shape[0], size)
        for requested, declared, is_dynamic in zip(shape, self.shape, self.dynamic, strict=True):
            if requested != declared and not is_dynamic:
                return None
        if not all(shape):
            dimensions = [dimension or "?" for dimension in shape]
            raise UserError(f"{self.name} takes an input of {dimensions}. Give its size with --imgsz.")
        if np.prod(shape, dtype=float) > _MAX_INPUT_ELEMENT_COUNT:
            raise UserError(
                f"{self.name} takes an input of {shape}, over the limit of {_MAX_INPUT_ELEMENT_COUNT:,} values."
            )
        return self.model_copy(update={"shape": tuple(shape)})

    def require_spec(self) -> ModelSpec:
        """Return `spec` at `shape`. Raise `UserError` if the file has no metadata."""
        if self.spec is None:
            cause = "holds no description"
            if self.is_compiled and not self.path.is_dir():
                cause = f"has no {get_sidecar_path(self.path).name} beside it"
            raise UserError(f"{self.name} {cause}, so its input and outputs are unknown. Export it again.")
        batch, height, width = self.batch_and_size
        return replace(self.spec, batch=batch, imgsz=(height, width))

    def create_example_input(self) -> np.ndarray:
        values = np.random.default_rng(0).random(self.shape, np.float32)
        return (values * (255 if self.dtype == "uint8" else 1)).astype(self.dtype)

    def create_runner(
        self, thread_count: int, profile_directory: Path | None = None, strict_precision: bool = False
    ) -> Runner:
        """Load the file and run it once. With `strict_precision`, it computes as it did during verification."""
        with translate_runtime_errors(self.name):
            runner = self._load_runner(thread_count, profile_directory, strict_precision and self.precision != "int8")
            runner(self.create_example_input())
        return runner

    def _load_runner(self, thread_count: int, profile_directory: Path | None, strict_precision: bool) -> Runner:
        backend = get_backend(self.target)
        if self.is_compiled:
            return backend.create_compiled_runner(
                self.path,
                self.engine,
                thread_count=thread_count,
                strict_precision=strict_precision,
                profile_directory=profile_directory,
            )
        runner = backend.create_runner(
            str(self.path),
            device=self.device,
            thread_count=thread_count,
            strict_precision=strict_precision,
            profile_directory=profile_directory,
        )
        if self.other_inputs:
            runner.set_constant_inputs(self.input, self._create_constant_inputs())
        return runner

    def _create_constant_inputs(self) -> dict[str, np.ndarray]:
        """Fill `other_inputs` with ones. A dynamic first axis is assumed to be the batch; other dynamic axes get 1."""
        constant_inputs = {}
        for name, (dtype, dimensions) in self.other_inputs.items():
            shape = [size or (self.shape[0] if axis == 0 else 1) for axis, size in enumerate(dimensions)]
            constant_inputs[name] = np.ones(shape, dtype)
        return constant_inputs


@contextmanager
def translate_runtime_errors(model_name: str) -> Iterator[None]:
    """Convert a runtime's exception to a `UserError` that names `model_name`."""
    try:
        yield
    except DeployError:
        raise
    except Exception as error:  # each runtime has its own exception types
        raise UserError(f"{model_name} cannot be loaded and run: {summarize_error(error)}") from error
