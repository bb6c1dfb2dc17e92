"""`--frame`: add a letterbox before the network, and the inverse coordinate mapping after it."""

import numpy as np
import onnx_ir as ir

from repvit_deploy.core.spec import LETTERBOX_PAD_VALUE, Letterbox
from repvit_deploy.onnx_passes.editor import GraphEditor
from repvit_deploy.onnx_passes.queries import get_dimensions
from repvit_deploy.tasks.columns import ColumnTransform

NETWORK_INPUT_NAME = "network/input"  # the letterboxed image
NETWORK_OUTPUT_NAME = "network/output"  # the first output, before post-processing


def name_network_output(model: ir.Model) -> ir.Model:
    """Name the first output `NETWORK_OUTPUT_NAME`, so that verification can find it under added post-processing."""
    editor = GraphEditor(model, "network")
    network_output = editor.graph.outputs[0]
    editor.graph.outputs[0] = editor.add_node("Identity", network_output)
    named_model = editor.build_model()
    network_output.name = NETWORK_OUTPUT_NAME
    return named_model


def convert_input_to_float(model: ir.Model) -> ir.Model:
    """Change a uint8 NHWC input to FP32. Such a model starts with a Cast, so it accepts the same values as floats."""
    converted_model = model.clone()
    converted_model.graph.inputs[0].type = ir.TensorType(ir.DataType.FLOAT)
    return converted_model


def add_letterbox(model: ir.Model, letterbox: Letterbox) -> ir.Model:
    """Return a copy of `model` that resizes and pads uint8 NHWC frames.

    The input of `model` is NHWC, and either uint8 or FP32. FP32 is for compilers such as TensorRT, which accept
    uint8 only as the input of a Cast.
    """
    editor = GraphEditor(model, "letterbox")
    graph_input = editor.graph.inputs[0]
    assert graph_input.shape is not None and graph_input.dtype is not None
    batch_size = graph_input.shape[0]
    channel_count = get_dimensions(graph_input)[3]
    pad_dtype = graph_input.dtype.numpy()
    bottom = letterbox.canvas_size[0] - letterbox.content_size[0] - letterbox.top
    right = letterbox.canvas_size[1] - letterbox.content_size[1] - letterbox.left
    pads = editor.add_int64_constant(0, 0, letterbox.top, letterbox.left, 0, 0, bottom, right)

    def add_resize_and_pad(frame: ir.Value) -> ir.Value:
        if graph_input.dtype == ir.DataType.FLOAT:
            resized_image = _add_float_resize(editor, frame, letterbox, channel_count)
        else:
            resized_image = _add_uint8_resize(editor, frame, letterbox, channel_count)
        padded_image = editor.add_node("Pad", resized_image, pads, editor.add_constant(LETTERBOX_PAD_VALUE, pad_dtype))
        return editor.add_node("Transpose", padded_image, perm=[0, 2, 3, 1])

    network_input = editor.insert_after(graph_input, add_resize_and_pad)
    letterbox_model = editor.build_model()
    network_input.name = NETWORK_INPUT_NAME
    network_input.type = graph_input.type
    network_input.shape = graph_input.shape
    graph_input.type = ir.TensorType(ir.DataType.UINT8)
    graph_input.shape = ir.Shape([batch_size, *letterbox.image_size, channel_count])
    return letterbox_model


def compute_bilinear_taps(length: int, new_length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, for each output pixel along one axis, the indices of its two source pixels and the second's weight."""
    positions = ((np.arange(new_length) + 0.5) * length / new_length - 0.5).clip(0, length - 1)
    lower_indices = positions.astype(np.int64)
    upper_indices = np.minimum(lower_indices + 1, length - 1)
    return lower_indices, upper_indices, (positions - lower_indices).astype(np.float32)


def _add_float_resize(editor: GraphEditor, frame: ir.Value, letterbox: Letterbox, channel_count: int) -> ir.Value:
    """Cast the uint8 NHWC `frame` to FP32 NCHW, and resize it with a Resize node."""
    add_node = editor.add_node
    image = add_node("Transpose", add_node("Cast", frame, to=ir.DataType.FLOAT), perm=[0, 3, 1, 2])
    static_batch_size = get_dimensions(frame)[0]
    batch_size = editor.add_int64_constant(static_batch_size) if static_batch_size else add_node("Shape", image, end=1)
    output_shape = add_node(
        "Concat", batch_size, editor.add_int64_constant(channel_count, *letterbox.content_size), axis=0
    )
    return add_node(
        "Resize", image, None, None, output_shape, mode="linear", coordinate_transformation_mode="half_pixel"
    )


def _add_uint8_resize(editor: GraphEditor, frame: ir.Value, letterbox: Letterbox, channel_count: int) -> ir.Value:
    """Resize the uint8 NHWC `frame` to uint8 NCHW. Gather the four source pixels of each pixel, and cast only those.

    On a CPU this is faster than Resize. onnxruntime's uint8 Resize also rounds down, which shifts boxes.
    """
    add_node = editor.add_node
    add_constant = editor.add_constant
    if letterbox.content_size == letterbox.image_size:
        return add_node("Transpose", frame, perm=[0, 3, 1, 2])
    top_rows, bottom_rows, row_weights = compute_bilinear_taps(letterbox.image_size[0], letterbox.content_size[0])
    left_columns, right_columns, column_weights = compute_bilinear_taps(
        letterbox.image_size[1], letterbox.content_size[1]
    )

    def add_interpolation(first: ir.Value, second: ir.Value, second_weights: np.ndarray) -> ir.Value:
        first_term = add_node("Mul", first, add_constant(1 - second_weights))
        second_term = add_node("Mul", second, add_constant(second_weights))
        return add_node("Add", first_term, second_term)

    def add_column_gather(transposed_rows: ir.Value, column_indices: np.ndarray) -> ir.Value:
        byte_indices = add_constant(channel_count * column_indices + np.arange(channel_count)[:, None])
        return add_node("Cast", add_node("Gather", transposed_rows, byte_indices, axis=1), to=ir.DataType.FLOAT)

    def add_horizontal_resize(row_indices: np.ndarray) -> ir.Value:
        rows = add_node("Gather", frame, add_constant(row_indices), axis=1)
        flat_rows = add_node("Reshape", rows, editor.add_int64_constant(0, 0, -1))
        # After this transpose, each column is gathered as one contiguous block of memory.
        transposed_rows = add_node("Transpose", flat_rows, perm=[0, 2, 1])
        left = add_column_gather(transposed_rows, left_columns)
        right = add_column_gather(transposed_rows, right_columns)
        return add_interpolation(left, right, column_weights[:, None])

    image = add_interpolation(add_horizontal_resize(top_rows), add_horizontal_resize(bottom_rows), row_weights)
    rounded_image = add_node("Floor", add_node("Add", image, add_constant(0.5, np.float32)))
    return add_node("Transpose", add_node("Cast", rounded_image, to=ir.DataType.UINT8), perm=[0, 1, 3, 2])


def add_column_mapping(model: ir.Model, mapping: ColumnTransform, preserve_zero_rows: bool) -> ir.Model:
    """Apply `mapping` to the first output. With `preserve_zero_rows`, padding rows (score 0) remain all zeros."""
    editor = GraphEditor(model, "letterbox")
    add_node = editor.add_node
    output = editor.graph.outputs[0]
    scale, offset, lower_bound, upper_bound = (editor.add_constant(values, np.float32) for values in mapping)
    mapped_output = add_node("Add", add_node("Mul", output, scale), offset)
    if mapping.has_clipping:
        mapped_output = add_node("Min", add_node("Max", mapped_output, lower_bound), upper_bound)
    if preserve_zero_rows:
        zero = editor.add_constant(0, np.float32)
        start, end, axis = (editor.add_int64_constant(value) for value in (4, 5, 2))
        scores = add_node("Slice", output, start, end, axis)
        mapped_output = add_node("Where", add_node("Greater", scores, zero), mapped_output, zero)
    editor.graph.outputs[0] = mapped_output
    return editor.build_model()
