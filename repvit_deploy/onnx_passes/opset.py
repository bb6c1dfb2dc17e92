"""Convert a model to another opset.

onnx's version converter converts upward. It has no downward adapter for Split, Resize or Pad, so the schemas drive
that direction: a constant input becomes the attribute of the same name, and a new attribute must have its default.
"""

from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema
from onnx_ir.passes.common import RemoveUnusedNodesPass

from repvit_deploy.core.errors import summarize_error
from repvit_deploy.onnx_passes.decompositions import OpsetError, decompose_node
from repvit_deploy.onnx_passes.editor import GraphEditor, get_min_ir_version, parse_model
from repvit_deploy.onnx_passes.queries import get_constant_array, is_constant


def convert_opset(model: ir.Model, opset: int) -> ir.Model:
    """Return `model` in `opset`, with the same names and output shapes. Raise `OpsetError` if it has no such form."""
    source_opset = model.opset_imports[""]
    if opset == source_opset:
        return model
    if opset < source_opset:
        proto = ir.to_proto(_downgrade_model(parse_model(ir.to_proto(model)), opset))
    else:
        try:
            proto = onnx.version_converter.convert_version(ir.to_proto(model), opset)
        except (RuntimeError, onnx.version_converter.ConvertError) as error:
            raise OpsetError(f"onnx's version converter fails: {summarize_error(error)}") from error
    proto.ir_version = get_min_ir_version(opset)
    converted_model = parse_model(proto)
    for converted_output, output in zip(converted_model.graph.outputs, model.graph.outputs, strict=True):
        converted_output.shape = output.shape  # Shape inference names every dynamic axis.
    return converted_model


def _downgrade_model(model: ir.Model, opset: int) -> ir.Model:
    source_opset = model.opset_imports[""]
    editor = GraphEditor(model)
    for node in editor.iterate_nodes(include_subgraphs=True):
        replacement = decompose_node(editor, node, opset)
        if replacement is not None:
            output = node.outputs[0]
            replacement.name, replacement.type, replacement.shape = output.name, output.type, output.shape
            output.replace_all_uses_with(replacement, replace_graph_outputs=True)
    downgraded_model = parse_model(ir.to_proto(editor.build_model()))  # infers the types of the new values
    for node in downgraded_model.graph.all_nodes():
        if node.domain == "":
            _downgrade_node(node, source_opset, opset)
    downgraded_model.opset_imports[""] = opset
    RemoveUnusedNodesPass()(downgraded_model)
    return downgraded_model


def _downgrade_node(node: ir.Node, source_opset: int, opset: int) -> None:
    if not onnx.defs.has(node.op_type, opset):
        raise OpsetError.from_node(node)
    source_schema = onnx.defs.get_schema(node.op_type, source_opset)
    schema = onnx.defs.get_schema(node.op_type, opset)
    if schema.since_version == source_schema.since_version:
        return
    if len(node.inputs) > schema.max_input:
        _convert_inputs_to_attributes(node, source_schema, schema)
    for name in sorted(node.attributes.keys() - schema.attributes.keys()):
        value = node.attributes.pop(name).value
        if value != _get_default_value(source_schema, name):
            raise OpsetError.from_node(node, f"with {name}={value}")
    for input_value, parameter in zip(node.inputs, schema.inputs, strict=False):
        if input_value is not None and isinstance(input_value.type, ir.TensorType):
            type_name = input_value.type.dtype.name.lower()
            if f"tensor({type_name})" not in parameter.types:
                raise OpsetError.from_node(node, f"with the {type_name} input '{parameter.name}'")


def _convert_inputs_to_attributes(node: ir.Node, source_schema: OpSchema, schema: OpSchema) -> None:
    for value, parameter in list(zip(node.inputs, source_schema.inputs, strict=False))[schema.max_input :]:
        if value is None:
            continue
        if parameter.name not in schema.attributes or not is_constant(value):
            raise OpsetError.from_node(node, f"with a tensor as '{parameter.name}'")
        if values := get_constant_array(value).ravel().tolist():
            node.attributes[parameter.name] = ir.AttrInt64s(parameter.name, values)
    node.resize_inputs(schema.max_input)


def _get_default_value(schema: OpSchema, attribute_name: str) -> Any:
    default = schema.attributes[attribute_name].default_value
    return ir.serde.deserialize_attribute(default).value if default.type else None
