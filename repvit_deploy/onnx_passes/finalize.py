"""The last pass of an export: set output names, explicit pads and metadata, then validate with onnx.checker."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from repvit_deploy import __version__
from repvit_deploy.core.errors import CheckFailed, summarize_error
from repvit_deploy.onnx_passes.editor import get_min_ir_version, serialize_model
from repvit_deploy.onnx_passes.queries import get_attribute, get_dimensions, get_input

_WINDOW_OPERATORS = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool")


def finalize_model(model: ir.Model, output_names: Sequence[str], metadata: dict[str, str]) -> bytes:
    """Return the content of the exported file. Raise `CheckFailed` if the model is invalid."""
    model = model.clone()
    _rename_outputs(model.graph, output_names)
    for node in model.graph:
        if node.op_type in _WINDOW_OPERATORS:
            _set_explicit_pads(node)
    model.ir_version = get_min_ir_version(model.opset_imports[""])
    model.producer_name = "repvit-deploy"
    model.producer_version = __version__
    model.metadata_props.clear()
    model.metadata_props.update(metadata)
    content = serialize_model(model)
    try:
        onnx.checker.check_model(content, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise CheckFailed(f"onnx.checker rejects the model: {summarize_error(error)}") from error
    return content


def _rename_outputs(graph: ir.Graph, names: Sequence[str]) -> None:
    values_by_name = ir.convenience.create_value_mapping(graph)
    for name in names:
        if name in values_by_name and not values_by_name[name].is_graph_output():
            values_by_name[name].name = f"{name}/inside"
    ir.convenience.rename_values(list(graph.outputs), names[: len(graph.outputs)])


def _set_explicit_pads(node: ir.Node) -> None:
    auto_pad = get_attribute(node, "auto_pad", "NOTSET")
    if auto_pad not in ("NOTSET", "VALID"):
        raise CheckFailed(f"Node {node.name} was exported with auto_pad={auto_pad}; expected explicit pads.")
    node.attributes.pop("auto_pad", None)
    if "pads" not in node.attributes:
        node.attributes["pads"] = ir.AttrInt64s("pads", [0] * 2 * _count_spatial_axes(node))


def _count_spatial_axes(node: ir.Node) -> int:
    for attribute_name in ("kernel_shape", "strides"):
        if values := get_attribute(node, attribute_name):
            return len(values)
    return len(get_dimensions(get_input(node, 1))[2:])
