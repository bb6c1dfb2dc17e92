"""NCNN, on a CPU. An export converts its verified ONNX file, which itself runs on onnxruntime."""

import platform
import struct
import tempfile
from pathlib import Path

from repvit_deploy.backends.base import Backend, CompiledFileInfo, CompiledModel, Diagnostic, OnnxModel, RuleNames
from repvit_deploy.backends.conv_probe import verify_conv_output
from repvit_deploy.backends.installation import find_package_version
from repvit_deploy.backends.ncnn.model_directory import (
    DIRECTORY_SUFFIX,
    GRAPH_SUFFIX,
    list_graph_files,
    open_model_directory,
)
from repvit_deploy.backends.ncnn.runner import NcnnRunner, import_ncnn
from repvit_deploy.backends.onnxruntime.backend import BACKEND as ORT_BACKEND
from repvit_deploy.backends.runner import Runner
from repvit_deploy.core.directories import DirectoryFiles, serialize_checksums, write_files
from repvit_deploy.core.files import compute_sha256
from repvit_deploy.core.options.export import ExportOptions
from repvit_deploy.core.spec import Axis, Device, ModelSpec, Precision, ProgressCallback, ShapeBounds
from repvit_deploy.storage.manifest import Engine
from repvit_deploy.storage.run_directory import MANIFEST_FILENAME

# A 2x2 convolution with all weights 1, as in `conv_probe`. The weights start with a tag of 0, which means FP32.
_PROBE_FILES = {
    "probe.param": b"7767517\n2 2\nInput in0 0 1 in0\nConvolution conv 1 1 in0 out0 0=1 1=2 6=8\n",
    "probe.bin": struct.pack("<9f", 0, *[1] * 8),
    "metadata.yaml": b"channels: 2",
}


class NcnnBackend(Backend):
    name = "ncnn"
    runtime = ORT_BACKEND.runtime
    supports_mixed_precision = False
    compiled_suffixes = (DIRECTORY_SUFFIX,)
    compiled_format_name = "an NCNN model"
    compiled_noun = "NCNN model"
    is_compiled_to_directory = True

    def create_runner(
        self,
        model: OnnxModel,
        *,
        device: Device = "cpu",
        thread_count: int = 0,
        strict_precision: bool = False,
        profile_directory: Path | None = None,
    ) -> Runner:
        return ORT_BACKEND.create_runner(model, thread_count=thread_count, profile_directory=profile_directory)

    def create_deployed_runner(self, onnx_content: bytes, precision: Precision, thread_count: int = 0) -> Runner:
        from repvit_deploy.backends.ncnn.converter import convert_onnx_model

        return _load_files(convert_onnx_model(onnx_content, precision), thread_count)

    def check_installation(self, options: ExportOptions | None = None) -> None:
        from repvit_deploy.backends.ncnn.converter import find_pnnx_executable
        from repvit_deploy.backends.ncnn.validation import check_options

        super().check_installation(options)
        if options is not None:
            check_options(options)
        import_ncnn()
        find_pnnx_executable()

    def get_rewrite_rules(self, precision: Precision) -> RuleNames:
        return ("split", "upsample")

    def get_diagnostics(self, torch_cuda_version: int | None) -> dict[str, Diagnostic]:
        return {"NCNN": _check_runtime}

    def is_compiled_file(self, path: Path) -> bool:
        """A model directory can have any name. A `*.param` file matches so that its error can name the directory."""
        if not path.is_dir():
            return path.name.lower().endswith((DIRECTORY_SUFFIX, GRAPH_SUFFIX))
        if (path / MANIFEST_FILENAME).is_file():
            return False
        return path.name.lower().endswith(DIRECTORY_SUFFIX) or bool(list_graph_files(path))

    def get_compiler_identity(self) -> str:
        """The architecture is included because only an Arm CPU verifies FP16 arithmetic."""
        return repr((find_package_version("pnnx"), find_package_version("ncnn"), platform.machine()))

    def get_shape_bounds(self, spec: ModelSpec, dynamic: tuple[Axis, ...], options: ExportOptions) -> ShapeBounds:
        from repvit_deploy.backends.ncnn.validation import check_model

        check_model(spec, dynamic)
        return super().get_shape_bounds(spec, dynamic, options)

    def check_onnx_support(self, onnx_content: bytes, input_shape: tuple[int, ...], progress: ProgressCallback) -> None:
        progress("Converting to NCNN")
        self.create_deployed_runner(onnx_content, "fp32")

    def compile_model(
        self,
        onnx_content: bytes,
        spec: ModelSpec,
        dynamic: tuple[Axis, ...],
        precision: Precision,
        options: ExportOptions,
        progress: ProgressCallback,
    ) -> CompiledModel:
        from repvit_deploy.backends.ncnn.converter import convert_onnx_model

        input_shapes = tuple(spec.get_input_shape(*shape) for shape in self.get_shape_bounds(spec, dynamic, options))
        progress("Converting to NCNN")
        files = convert_onnx_model(onnx_content, precision)
        report = Engine(
            library=NcnnRunner.runtime,
            version=import_ncnn().__version__,
            gpu=None,
            onnx_sha256=compute_sha256(onnx_content),
            precision=precision,
            shapes=input_shapes,
            ultralytics_header=False,
            status="built, not run",
            not_run_reason=None,
        )
        return CompiledModel(serialize_checksums(files), report, files)

    def load_compiled_model(self, compiled: CompiledModel, thread_count: int = 0) -> Runner:
        return _load_files(compiled.directory_files, thread_count)

    def create_compiled_runner(
        self,
        model: bytes | Path,
        report: Engine | None = None,
        *,
        thread_count: int = 0,
        strict_precision: bool = False,
        profile_directory: Path | None = None,
    ) -> Runner:
        assert isinstance(model, Path)
        return NcnnRunner(model, thread_count)

    def inspect_compiled_file(self, path: Path, report: Engine | None = None) -> CompiledFileInfo:
        model = open_model_directory(path)
        return CompiledFileInfo(
            runtime=NcnnRunner.runtime,
            input_name="in0",
            dtype="float32",
            shape=model.input_shape,
            dynamic=tuple(size == 0 for size in model.input_shape),
            metadata=model.metadata,
            precision=model.precision,
        )


def _load_files(files: DirectoryFiles, thread_count: int = 0) -> NcnnRunner:
    """Load `files` from disk: NCNN's in-memory loader cannot detect truncated weights."""
    with tempfile.TemporaryDirectory() as directory:
        write_files(Path(directory), files)
        return NcnnRunner(Path(directory), thread_count)


def _check_runtime() -> str:
    verify_conv_output(_load_files(_PROBE_FILES))
    pnnx_version = find_package_version("pnnx")
    converter = f"pnnx {pnnx_version}" if pnnx_version else "no pnnx, which only an export needs"
    return f"{import_ncnn().__version__}; {converter}"


BACKEND = NcnnBackend()
