"""Equivalent forms for the patterns that pnnx converts incorrectly or inefficiently."""

from itertools import groupby

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from repvit_deploy.onnx_passes.editor import GraphEditor, parse_model, serialize_model
from repvit_deploy.onnx_passes.queries import (
    get_attribute,
    get_constant_array,
    get_dimensions,
    get_input,
    get_inputs,
    is_constant,
)

_FLOAT_TYPES = (DataType.FLOAT, DataType.FLOAT16)


def prepare_onnx_model(model: ir.Model) -> ir.Model:
    editor = GraphEditor(_convert_to_fp32(model))
    for node in editor.iterate_nodes():
        if _is_silu(node):
            _isolate_silu(editor, node)
        elif node.op_type == "Gather":
            _convert_gather_to_slices(editor, node)
        elif node.op_type == "Identity" and node.outputs[0].is_graph_output():
            # pnnx crashes on an output that is a copy of another output.
            _replace_node(node, editor.add_node("Concat", get_input(node), axis=-1))
    return parse_model(serialize_model(editor.build_model()))


def _replace_node(node: ir.Node, value: ir.Value) -> None:
    node.outputs[0].replace_all_uses_with(value, replace_graph_outputs=True)


def _convert_to_fp32(model: ir.Model) -> ir.Model:
    """An NCNN graph has no data types: pnnx stores FP16 weights on request, and the runtime selects the arithmetic."""
    editor = GraphEditor(model)
    for value in list(editor.graph.initializers.values()):
        if value.dtype == DataType.FLOAT16:
            value.replace_all_uses_with(editor.add_constant(get_constant_array(value), np.float32))
    for node in editor.iterate_nodes():
        if node.op_type == "Cast" and {get_attribute(node, "to"), get_input(node).dtype} <= set(_FLOAT_TYPES):
            _replace_node(node, get_input(node))
    return parse_model(serialize_model(editor.build_model()))


def _is_silu(node: ir.Node) -> bool:
    if node.op_type != "Mul":
        return False
    producers = [value.producer() for value in get_inputs(node)]
    return any(
        producer and producer.op_type == "Sigmoid" and producer.inputs[0] in node.inputs for producer in producers
    )


def _isolate_silu(editor: GraphEditor, node: ir.Node) -> None:
    """pnnx merges the Mul of a SiLU with a following Add, and then emits a Sigmoid and a Mul instead of one Swish.

    A Concat of one tensor prevents the merge, and pnnx removes it afterwards.
    """
    editor.insert_after(node.outputs[0], lambda value: editor.add_node("Concat", value, axis=-1))


def _convert_gather_to_slices(editor: GraphEditor, node: ir.Node) -> None:
    """pnnx converts a Gather with a vector of indices as if it had one index."""
    data, indices = get_inputs(node)
    if not is_constant(indices) or get_constant_array(indices).ndim != 1:
        return
    axis = get_attribute(node, "axis", 0)
    positive_indices = (get_constant_array(indices) % get_dimensions(data)[axis]).tolist()
    slices = []
    for _, group in groupby(enumerate(positive_indices), key=lambda pair: pair[1] - pair[0]):
        consecutive_indices = [index for _, index in group]
        start, end = consecutive_indices[0], consecutive_indices[-1] + 1
        slices.append(editor.add_node("Slice", data, *map(editor.add_int64_constant, (start, end, axis))))
    _replace_node(node, editor.add_node("Concat", *slices, axis=axis))
