"""Reshape and upsample quantized tensors in the channels-last layout, which onnxruntime uses for INT8.

The Transpose nodes added here cancel those that onnxruntime inserts.
"""

import onnx_ir as ir

from repvit_deploy.onnx_passes.editor import GraphEditor
from repvit_deploy.onnx_passes.queries import get_attribute, get_constant_array, get_input, is_constant

_TO_CHANNELS_LAST = [0, 2, 3, 1]
_TO_CHANNELS_FIRST = [0, 3, 1, 2]


def add_channel_reshape(editor: GraphEditor, value: ir.Value, channel_count: int) -> ir.Value:
    """Reinterpret the bytes of each image row of `value` as pixels with `channel_count` channels."""
    channels_last = editor.add_node("Transpose", value, perm=_TO_CHANNELS_LAST)
    pixels = editor.add_node("Reshape", channels_last, editor.add_int64_constant(0, 0, -1, channel_count))
    return editor.add_node("Transpose", pixels, perm=_TO_CHANNELS_FIRST)


def is_2x_upsample(node: ir.Node) -> bool:
    if node.op_type != "Resize" or not is_constant(node.inputs[2]):
        return False
    return (
        get_constant_array(get_input(node, 2)).tolist() == [1, 1, 2, 2]
        and get_attribute(node, "coordinate_transformation_mode") == "asymmetric"
        and get_attribute(node, "nearest_mode") == "floor"
    )


def add_2x_upsample(editor: GraphEditor, value: ir.Value, channel_count: int) -> ir.Value:
    """Add a 2x nearest upsample as two block copies. onnxruntime's channels-last Resize copies byte by byte."""
    add_node = editor.add_node
    channels_last = add_node("Transpose", value, perm=_TO_CHANNELS_LAST)
    repeated_pixels = add_node("Concat", channels_last, channels_last, axis=3)
    rows = add_node("Reshape", repeated_pixels, editor.add_int64_constant(0, 0, -1, channel_count))
    output_shape = add_node("Mul", add_node("Shape", rows), editor.add_int64_constant(1, 2, 1, 1))
    repeated_rows = add_node("Concat", rows, rows, axis=2)
    return add_node("Transpose", add_node("Reshape", repeated_rows, output_shape), perm=_TO_CHANNELS_FIRST)
