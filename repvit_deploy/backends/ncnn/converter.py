"""Convert an ONNX model with pnnx. Its exit code proves nothing, so the result must also load and run."""

import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import onnx_ir as ir

from repvit_deploy.backends.ncnn.model_directory import (
    GRAPH_FILENAME,
    METADATA_FILENAME,
    OUTPUT_SHAPES_KEY,
    WEIGHTS_FILENAME,
    serialize_metadata,
)
from repvit_deploy.backends.ncnn.pnnx_workarounds import prepare_onnx_model
from repvit_deploy.backends.ncnn.runner import find_unsupported_layers
from repvit_deploy.core.directories import DirectoryFiles
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.installation import create_missing_package_error, has_torch
from repvit_deploy.core.spec import Precision
from repvit_deploy.onnx_passes.editor import parse_model, serialize_model
from repvit_deploy.onnx_passes.queries import get_dimensions

_ONNX_FILENAME = "model.onnx"  # pnnx derives GRAPH_FILENAME and WEIGHTS_FILENAME from it
_TIMEOUT_SECONDS = 600
_COMMON_OPERATORS = {
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize"),
    *("Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Erf", "Softmax"),
    *("Add", "Sub", "Mul", "Div", "Concat", "Split", "Slice", "Reshape", "Flatten", "Transpose"),
}
_FIX = "Change that part of the model, or use another --target."


def find_pnnx_executable() -> Path:
    """Locate the program without importing its package, which imports torch."""
    package = find_spec("pnnx")
    if package is None or package.origin is None:
        if has_torch():
            raise create_missing_package_error("pnnx", "Converting to NCNN")
        raise UserError(
            "Converting to NCNN needs pnnx, which a device install omits. "
            "Export with --target ncnn on the training machine, and copy the result to this one."
        )
    return Path(package.origin).with_name("pnnx.exe" if sys.platform == "win32" else "pnnx")


def convert_onnx_model(onnx_content: bytes, precision: Precision) -> DirectoryFiles:
    """Return the files of the NCNN model. Raise `UserError`, with the operators, if it does not convert or run."""
    model = parse_model(onnx_content)
    metadata = _create_metadata(model, precision)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        (directory / _ONNX_FILENAME).write_bytes(serialize_model(prepare_onnx_model(model)))
        pnnx_command = [str(find_pnnx_executable()), _ONNX_FILENAME, f"fp16={int(precision == 'fp16')}"]
        problem = _run_process(pnnx_command, directory)
        if problem or not (directory / GRAPH_FILENAME).is_file():
            raise _create_conversion_error(f"pnnx cannot convert the model: {problem or 'it wrote no graph'}", model)
        if layer_types := find_unsupported_layers((directory / GRAPH_FILENAME).read_text("utf-8", errors="replace")):
            raise UserError(
                f"--target ncnn cannot convert these operators of the model: {', '.join(layer_types)}. {_FIX}"
            )

        (directory / "model.pnnx.param").unlink()  # an intermediate graph; a model directory has one *.param file
        (directory / METADATA_FILENAME).write_bytes(serialize_metadata(metadata))
        problem = _run_process([sys.executable, "-m", f"{__package__}.probe", str(directory)], directory)
        if problem:
            raise _create_conversion_error(f"NCNN cannot run the converted model: {problem}", model)
        return {name: (directory / name).read_bytes() for name in (GRAPH_FILENAME, WEIGHTS_FILENAME, METADATA_FILENAME)}


def _create_metadata(model: ir.Model, precision: Precision) -> dict[str, str]:
    """Return the ONNX metadata with what the NCNN graph omits: the shapes and the precision."""
    _, channel_count, *size = get_dimensions(model.graph.inputs[0])
    return {
        **model.metadata_props,
        "imgsz": str(size),
        "channels": str(channel_count),
        "precision": precision,
        "target": "ncnn",
        OUTPUT_SHAPES_KEY: str([get_dimensions(output) for output in model.graph.outputs]),
    }


def _run_process(command: list[str], directory: Path) -> str | None:
    """Run `command` in `directory`. Return the cause of its failure, or None if it exits with code 0."""
    try:
        process = subprocess.run(command, cwd=directory, capture_output=True, timeout=_TIMEOUT_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return f"timeout after {_TIMEOUT_SECONDS} s"
    if process.returncode == 0:
        return None
    if process.returncode < 0:  # the last log line is then unrelated to the cause
        return f"it crashed with signal {-process.returncode}"
    last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return last_line.removesuffix(".") or f"exit code {process.returncode}"


def _create_conversion_error(cause: str, model: ir.Model) -> UserError:
    """A crash names no operator, so the error lists those that are not known to convert."""
    operators = {node.op_type for node in model.graph}
    suspected_operators = ", ".join(sorted(operators - _COMMON_OPERATORS or operators))
    return UserError(f"{cause}.\nThe likely cause is among these operators: {suspected_operators}. {_FIX}")
