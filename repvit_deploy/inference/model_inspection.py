"""Read the input, precision and backend of an ONNX file or a compiled model into a `ModelFile`."""

import ast
from collections.abc import Mapping, Sequence
from pathlib import Path

from repvit_deploy.backends.base import Backend
from repvit_deploy.backends.registry import (
    find_backend_for_file,
    get_backend,
    get_reference_backend,
    list_backend_names,
)
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import Device, parse_size
from repvit_deploy.inference.metadata_reader import parse_model_spec, read_sidecar_metadata
from repvit_deploy.inference.model_file import ModelFile, translate_runtime_errors
from repvit_deploy.inference.onnx_header import OnnxHeader, read_onnx_header
from repvit_deploy.storage import run_directory
from repvit_deploy.storage.manifest import Engine

_INT8_OPERATORS = {"DequantizeLinear", "QLinearConv", "ConvInteger", "MatMulInteger"}
_IMAGE_CHANNEL_COUNTS = (1, 3, 4)


def inspect_model_file(path: Path, device: Device = "cpu", name: str | None = None) -> ModelFile:
    """Describe the file at `path`. It runs on the CPU if `device` is "cuda" and its backend cannot use a GPU."""
    backend = find_backend_for_file(path)
    if not (path.exists() if backend else path.is_file()):
        raise UserError(f"{path} does not exist.")
    if backend and backend.compiled_device == "cuda" and device != "cuda":
        raise UserError(f"{path.name} is {backend.compiled_format_name}, which runs only on a GPU, with --device cuda.")
    with translate_runtime_errors(str(path)):
        if backend:
            return _inspect_compiled_file(path, backend, name or str(path))
        return _inspect_onnx_file(path, device, name or str(path))


def _inspect_onnx_file(path: Path, device: Device, name: str) -> ModelFile:
    header = read_onnx_header(path)
    metadata = header.metadata
    inputs = dict(header.inputs)
    if not inputs:
        raise UserError(f"{path} is empty, or has no input.")
    image_input_name = max(inputs, key=lambda input_name: _rank_image_input(inputs[input_name][1]))
    dtype, dimensions = inputs.pop(image_input_name)
    precision = _detect_precision(header)
    backend = get_reference_backend()
    if metadata.get("target") in list_backend_names():
        backend = get_backend(metadata["target"])
    is_on_gpu = device == "cuda" and not inputs and backend.supports_gpu(precision) and not backend.find_gpu_problem()
    return ModelFile(
        name=name,
        path=path.resolve(),
        target=backend.name,
        device="cuda" if is_on_gpu else "cpu",
        runtime=backend.runtime,
        precision=precision,
        pruned="pruned" in metadata,
        input=image_input_name,
        dtype=dtype,
        shape=_resolve_dynamic_axes(dimensions, metadata),
        dynamic=tuple(size == 0 for size in dimensions),
        channels_last=_is_channels_last(dimensions),
        other_inputs=inputs,
        spec=parse_model_spec(metadata, dimensions, str(path)),
    )


def _inspect_compiled_file(path: Path, backend: Backend, name: str) -> ModelFile:
    sidecar = None if backend.is_compiled_to_directory else read_sidecar_metadata(path)
    report = _find_engine_report(path)
    info = backend.inspect_compiled_file(path, report)
    precision = info.precision or "as built"
    if report:
        precision = report.precision
    elif sidecar:
        precision = sidecar.precision
    return ModelFile(
        name=name,
        path=path.resolve(),
        target=backend.name,
        is_compiled=True,
        device=backend.compiled_device,
        runtime=info.runtime,
        precision=precision,
        pruned=sidecar.pruned if sidecar else "pruned" in info.metadata or path.name.startswith("model.pruned."),
        input=info.input_name,
        dtype=info.dtype,
        shape=info.shape,
        dynamic=info.dynamic,
        channels_last=_is_channels_last(info.shape),
        engine=report,
        spec=sidecar.convert_to_spec() if sidecar else parse_model_spec(info.metadata, info.shape, str(path)),
    )


def _find_engine_report(path: Path) -> Engine | None:
    """Return the manifest's record of `path`, if it is an unmodified artifact in a run directory."""
    if not path.match("model.*.*") or not (path.parent / run_directory.MANIFEST_FILENAME).is_file():
        return None
    manifest = run_directory.read_manifest(path.parent)
    if not run_directory.is_artifact_intact(path.parent, manifest, path.name):
        return None
    return manifest.artifacts[path.name].engine


def _detect_precision(header: OnnxHeader) -> str:
    if header.operators & _INT8_OPERATORS:
        return "int8"
    if "float16" in header.weight_dtypes:
        return "fp16"
    return "fp32"


def _resolve_dynamic_axes(dimensions: tuple[int, ...], metadata: Mapping[str, str]) -> tuple[int, ...]:
    """Replace each 0 in `dimensions` by the size in `metadata`, if it has one."""
    if len(dimensions) != 4:
        return dimensions
    size = parse_size(ast.literal_eval(metadata["imgsz"])) if "imgsz" in metadata else (0, 0)
    batch = int(metadata.get("batch", 1))
    defaults = (batch, *size, 3) if _is_channels_last(dimensions) else (batch, 3, *size)
    return tuple(declared or default for declared, default in zip(dimensions, defaults, strict=True))


def _is_channels_last(dimensions: Sequence[int]) -> bool:
    if len(dimensions) != 4:
        return False
    return dimensions[3] in _IMAGE_CHANNEL_COUNTS and dimensions[1] not in _IMAGE_CHANNEL_COUNTS


def _rank_image_input(dimensions: Sequence[int]) -> tuple[bool, int, int]:
    """Return a sort key whose maximum is the image: four axes and an image's channel count, or else the most axes."""
    has_image_channels = len(dimensions) == 4 and (
        dimensions[1] in _IMAGE_CHANNEL_COUNTS or dimensions[3] in _IMAGE_CHANNEL_COUNTS
    )
    return has_image_channels, len(dimensions), sum(size != 1 for size in dimensions)
