"""Convert the layers to FP16. The decode, and nodes with values near the limits of FP16, remain FP32."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from repvit_deploy.core.spec import is_in_fp16_range
from repvit_deploy.onnx_passes.calibration import TensorStatistics
from repvit_deploy.onnx_passes.editor import GraphEditor, parse_model, serialize_model
from repvit_deploy.onnx_passes.queries import (
    filter_activations,
    find_onnx_regions,
    get_attribute,
    get_constant_array,
    get_inputs,
    get_name,
    is_constant,
)

_FP32_OPERATORS = (
    # An attribute or a subgraph fixes the output type.
    *("Cast", "Constant", "ConstantOfShape", "Range", "If", "Loop", "Scan", "RandomUniformLike", "RandomNormalLike"),
    # Intermediate results, such as sums and squares, can exceed the range or precision of FP16.
    *("ReduceSum", "ReduceL2", "ReduceSumSquare", "Pow", "Exp", "Sqrt", "Reciprocal", "CumSum", "GridSample"),
)


def find_fp32_nodes(
    model: ir.Model, statistics: Mapping[str, TensorStatistics], include_decode: bool = True
) -> tuple[set[str], set[str]]:
    """Return the names of the nodes that must remain FP32, and the subset whose values are out of FP16's range."""
    regions = find_onnx_regions(model.graph)
    fp32_names = set()
    out_of_range_names = set()
    for node in model.graph:
        if include_decode and regions.is_decode(node):
            fp32_names.add(get_name(node))
        elif _is_out_of_range(node, statistics):
            out_of_range_names.add(get_name(node))
        elif node.op_type in _FP32_OPERATORS:
            fp32_names.add(get_name(node))
    return fp32_names | out_of_range_names, out_of_range_names


def _is_out_of_range(node: ir.Node, statistics: Mapping[str, TensorStatistics]) -> bool:
    max_abs_values = []
    for value in (*get_inputs(node), *node.outputs):
        if value.name in statistics:
            max_abs_values.append(statistics[get_name(value)].max_abs)
        elif is_constant(value) and value.dtype == DataType.FLOAT:
            max_abs_values.append(float(np.abs(get_constant_array(value)).max(initial=0)))
    return not all(map(is_in_fp16_range, max_abs_values))


def convert_to_fp16(model: ir.Model, fp32_node_names: Collection[str]) -> ir.Model:
    """Convert all nodes except `fp32_node_names`, adding a Cast only where the precision changes.

    The graph's input and outputs remain FP32.
    """
    editor = GraphEditor(model)
    fp16_values: set[ir.Value] = set()  # node outputs that are now FP16
    converted_values: dict[ir.Value, ir.Value] = {}  # each value in the other precision

    def convert_value(value: ir.Value, use_fp16: bool) -> ir.Value:
        if value.dtype != DataType.FLOAT or use_fp16 == (value in fp16_values):
            return value
        if value not in converted_values:
            if is_constant(value):
                converted_values[value] = editor.add_constant(get_constant_array(value), np.float16)
            else:
                dtype = DataType.FLOAT16 if use_fp16 else DataType.FLOAT
                converted_values[value] = editor.add_node("Cast", value, to=dtype)
        return converted_values[value]

    for node in editor.iterate_nodes():
        is_fp16 = node.name not in fp32_node_names
        for index, value in enumerate(node.inputs):
            if value is not None:
                is_resize_parameter = node.op_type == "Resize" and index > 0  # Its scales are always FP32.
                node.replace_input_with(index, convert_value(value, is_fp16 and not is_resize_parameter))
        if is_fp16:
            fp16_values.update(filter_activations(node.outputs))
    # A branch of an If references outer values by name, and remains FP32 like the If itself.
    for value in fp16_values:
        for consumer, index in list(value.uses()):
            if consumer.graph is not editor.graph:
                consumer.replace_input_with(index, convert_value(value, use_fp16=False))
    editor.graph.outputs[:] = [convert_value(value, use_fp16=False) for value in editor.graph.outputs]
    return editor.build_model()


def simulate_fp16_rounding(model: ir.Model) -> ir.Model:
    """Return an FP32 equivalent of the FP16 `model` that rounds to FP16 after every node.

    On a CPU, onnxruntime runs FP16 nodes in FP32 and omits the rounding between them, which hides overflows.
    """
    editor = GraphEditor(parse_model(serialize_model(model)))

    def add_rounding(value: ir.Value) -> ir.Value:
        return editor.add_node("Cast", editor.add_node("Cast", value, to=DataType.FLOAT16), to=DataType.FLOAT)

    for value in list(editor.graph.initializers.values()):
        if value.dtype == DataType.FLOAT16:
            value.replace_all_uses_with(editor.add_constant(get_constant_array(value), np.float32))
    for node in editor.iterate_nodes():
        if get_attribute(node, "to") == DataType.FLOAT16:
            editor.update_node(node, *node.inputs, to=DataType.FLOAT)
        for value in node.outputs:
            if value.dtype == DataType.FLOAT16:
                editor.insert_after(value, add_rounding)
    return editor.build_model()
