"""Data that explains a model file's latency: deterministic counts, and the runtime's per-node profile."""

import re
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from repvit_deploy.backends.runner import NodeTime
from repvit_deploy.core.directories import get_size_bytes
from repvit_deploy.core.flops import ProductKind, count_product_flops
from repvit_deploy.inference.model_file import ModelFile
from repvit_deploy.onnx_passes.queries import get_dimensions, get_input, get_layer_name, get_name
from repvit_deploy.storage.reports import ModelStatistics, Profile

_PRODUCT_KINDS: dict[str, ProductKind] = {
    "Conv": "conv",
    "ConvTranspose": "transposed conv",
    "Gemm": "matrix",
    "MatMul": "matrix",
}


def read_model_statistics(model_file: ModelFile) -> ModelStatistics:
    """Return the size of `model_file`, and for an ONNX file also its operator counts and FLOPs."""
    file_bytes = get_size_bytes(model_file.path)
    if model_file.is_compiled:
        return ModelStatistics(file_bytes=file_bytes)
    model = ir.load(model_file.path, format="protobuf")
    operator_counts = Counter(node.op_type for node in model.graph if node.op_type != "Constant")
    flops = _count_flops(model, model_file)
    return ModelStatistics(file_bytes=file_bytes, operators=dict(operator_counts.most_common()), flops=flops)


def _count_flops(model: ir.Model, model_file: ModelFile) -> int | None:
    """Return the FLOPs per image at `model_file.shape`, or None if shape inference leaves a dimension unknown."""
    image_input = next(value for value in model.graph.inputs if value.name == model_file.input)
    image_input.shape = ir.Shape(model_file.shape)
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    total_flops = 0
    for node in model.graph:
        if node.op_type not in _PRODUCT_KINDS:
            continue
        shapes = [get_dimensions(value) or [0] for value in (get_input(node), get_input(node, 1), node.outputs[0])]
        node_flops = count_product_flops(_PRODUCT_KINDS[node.op_type], *shapes)
        if not node_flops:
            return None
        total_flops += node_flops
    return total_flops // model_file.shape[0]


def profile_model_file(model_file: ModelFile, thread_count: int) -> Profile:
    """Run `model_file` under its runtime's profiler, and return the time per operator type and per layer."""
    with tempfile.TemporaryDirectory() as profile_directory:
        runner = model_file.create_runner(thread_count, profile_directory=Path(profile_directory))
        node_times = runner.profile_nodes(model_file.create_example_input())
    return _summarize_profile(model_file, node_times)


def _summarize_profile(model_file: ModelFile, node_times: list[NodeTime]) -> Profile:
    """Sum the median time of each node. A node that belongs to no layer is listed as `(<operator>)`."""
    layer_names = {} if model_file.is_compiled else _read_layer_names(model_file.path)
    node_samples_ms = defaultdict(list)
    for node_name, operator, duration_ms in node_times:
        node_samples_ms[node_name.removeprefix("InsertedPrecisionFreeCast_"), operator].append(duration_ms)
    operator_ms: dict[str, float] = defaultdict(float)
    layer_ms: dict[str, float] = defaultdict(float)
    for (node_name, operator), samples_ms in node_samples_ms.items():
        fallback_name = node_name if model_file.is_compiled else f"({operator})"
        operator_ms[operator] += median(samples_ms)
        layer_ms[_find_layer_name(node_name, layer_names) or fallback_name] += median(samples_ms)
    return Profile(operators=_sort_by_duration(operator_ms), layers=_sort_by_duration(layer_ms))


def _read_layer_names(onnx_path: Path) -> dict[str | None, str]:
    """Map the name of each node, and of each of its outputs, to the name of the node's layer."""
    layer_names: dict[str | None, str] = {}
    for node in ir.load(onnx_path, format="protobuf").graph:
        for name in (node.name, *map(get_name, node.outputs)):
            layer_names[name] = get_layer_name(node.name or "")
    return layer_names


def _find_layer_name(node_name: str, layer_names: dict[str | None, str]) -> str | None:
    """Look up the longest known prefix of `node_name`: runtimes name a fused node by adding a suffix to a name."""
    prefixes = [node_name[: match.start()] for match in re.finditer("[_/]|$", node_name)]
    for prefix in reversed(prefixes):
        if layer_names.get(prefix):
            return layer_names[prefix]
    return None


def _sort_by_duration(durations_ms: dict[str, float]) -> dict[str, float]:
    """Return the nonzero entries of `durations_ms`, rounded, in descending order."""
    names = sorted(durations_ms, key=lambda name: -durations_ms[name])
    return {name: round(durations_ms[name], 4) for name in names if durations_ms[name]}
