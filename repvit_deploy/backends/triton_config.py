"""The content of a Triton model's config.pbtxt."""

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from repvit_deploy.backends.base import TritonConfig
from repvit_deploy.backends.registry import get_reference_backend
from repvit_deploy.core.spec import DEFAULT_MAX_BATCH, Size
from repvit_deploy.onnx_passes.queries import get_dimensions, get_name
from repvit_deploy.storage.manifest import Engine, OnnxReport

LABELS_FILENAME = "labels.txt"
_TYPE_NAMES = {"float32": "FP32", "float16": "FP16", "float64": "FP64"}  # the other types have numpy's names
_PROBE_BATCH_SIZES = (1, 2)
# The ONNX metadata that `YOLO()` uses. Any other key would change config.pbtxt with every retrained version.
_ULTRALYTICS_KEYS = (
    "task",
    "head",
    "names",
    "imgsz",
    "stride",
    "batch",
    "channels",
    "args",
    "end2end",
    "kpt_shape",
    "kpt_names",
)


@dataclass(frozen=True)
class ModelConfigLines:
    required_lines: list[str]
    recommended_lines: list[str]


def get_max_batch_size(
    onnx_path: Path, graph: ir.Graph, report: OnnxReport, engine: Engine | None, default_size: Size
) -> int:
    """Return Triton's `max_batch_size`, or 0 if it must not batch requests.

    Triton splits each output along its first axis, and can send a batch of one. `default_size` is the input size of
    a file without metadata.
    """
    if "batch" not in report.dynamic or (engine and engine.shapes[0][0] != 1):
        return 0
    size = report.metadata.input.size if report.metadata else default_size
    if not _has_batch_first_outputs(onnx_path, graph, size):
        return 0
    if engine:
        return engine.shapes[-1][0]
    return max(report.metadata.input.batch if report.metadata else 1, DEFAULT_MAX_BATCH)


def format_model_config(
    model_name: str, model: ir.Model, serving: TritonConfig, max_batch_size: int, has_labels: bool
) -> ModelConfigLines:
    is_batched = max_batch_size > 0
    lines = [
        f"name: {_quote_string(model_name)}",
        f"platform: {_quote_string(serving.platform)}",
        f"max_batch_size: {max_batch_size}",
    ]
    for value in _get_graph_inputs(model.graph):
        lines += _format_block("input", _format_tensor_fields(value, is_batched))
    for index, value in enumerate(model.graph.outputs):
        fields = _format_tensor_fields(value, is_batched)
        if has_labels and index == 0:
            fields.append(f"label_filename: {_quote_string(LABELS_FILENAME)}")
        lines += _format_block("output", fields)
    if is_batched:
        lines.append("dynamic_batching {}")
    recommended_lines = list(serving.recommended_settings)
    if metadata := _select_ultralytics_metadata(model.metadata_props):
        # `YOLO()` parses this value with `ast.literal_eval`.
        recommended_lines.append(
            f'parameters {{ key: "metadata" value {{ string_value: {_quote_string(repr(metadata))} }} }}'
        )
    return ModelConfigLines([*lines, *serving.required_settings], recommended_lines)


def _has_batch_first_outputs(onnx_path: Path, graph: ir.Graph, size: Size) -> bool:
    """Run the model at two batch sizes, because a dynamic first axis can also be a multiple of the batch."""
    if any(get_dimensions(value)[:1] != [0] for value in graph.outputs):
        return False
    image = _get_graph_inputs(graph)[0]
    dtype = _get_dtype(image)
    default_dimensions = (*size, 3) if dtype == np.uint8 else (3, *size)
    dimensions = zip(get_dimensions(image)[1:], default_dimensions, strict=True)
    image_shape = [declared or default for declared, default in dimensions]
    runner = get_reference_backend().create_runner(str(onnx_path))
    for batch_size in _PROBE_BATCH_SIZES:
        try:
            outputs = runner(np.zeros((batch_size, *image_shape), dtype))
        except Exception:  # the model does not support this batch size, so Triton must not form it
            return False
        if any(output.shape[:1] != (batch_size,) for output in outputs):
            return False
    return True


def _select_ultralytics_metadata(metadata: Mapping[str, str]) -> dict[str, Any]:
    selected = {}
    for key in _ULTRALYTICS_KEYS:
        if key in metadata:
            try:
                selected[key] = ast.literal_eval(metadata[key])
            except (ValueError, SyntaxError):  # plain text, such as the task
                selected[key] = metadata[key]
    return selected


def _format_tensor_fields(value: ir.Value, is_batched: bool) -> list[str]:
    dtype_name = _get_dtype(value).name
    dimensions = [size or -1 for size in get_dimensions(value)[1 if is_batched else 0 :]]
    fields = [
        f"name: {_quote_string(get_name(value))}",
        f"data_type: TYPE_{_TYPE_NAMES.get(dtype_name, dtype_name.upper())}",
        f"dims: {dimensions or [1]}",  # Triton has no empty dims
    ]
    if is_batched and not dimensions:  # an empty reshape is invalid without batching
        fields.append("reshape { shape: [] }")
    return fields


def _format_block(name: str, fields: list[str]) -> list[str]:
    return [f"{name} {{", *(f"  {field}" for field in fields), "}"]


def _get_graph_inputs(graph: ir.Graph) -> list[ir.Value]:
    return [value for value in graph.inputs if not value.is_initializer()]


def _get_dtype(value: ir.Value) -> np.dtype:
    return (value.dtype or ir.DataType.FLOAT).numpy()


def _quote_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
