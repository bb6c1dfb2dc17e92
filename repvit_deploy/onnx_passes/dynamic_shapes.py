"""Validate the input shape inside a model with dynamic axes."""

import numpy as np
import onnx_ir as ir

from repvit_deploy.core.spec import MAX_DYNAMIC_BATCH, MAX_DYNAMIC_DIMENSION, Axis, ModelSpec
from repvit_deploy.onnx_passes.editor import GraphEditor


def add_input_shape_check(model: ir.Model, spec: ModelSpec, dynamic_axes: tuple[Axis, ...]) -> ir.Model:
    """Return a copy of `model` that fails at run time on an unsupported input shape.

    The graph was traced for bounded heights and widths that are multiples of the stride, and may be incorrect for
    others. ONNX has no assertion operator, so the first output is reshaped to its own shape plus the squared distance
    from the input shape to the nearest supported shape. The runtime's error shows the name of that Reshape node, so
    the name states the constraint.
    """
    has_dynamic_size = "size" in dynamic_axes
    if has_dynamic_size:
        multiples = spec.get_input_shape(1, (spec.stride, spec.stride))
        min_shape = spec.get_input_shape(1, (spec.min_size, spec.min_size))
        max_shape = spec.get_input_shape(
            max(MAX_DYNAMIC_BATCH, spec.batch), (MAX_DYNAMIC_DIMENSION, MAX_DYNAMIC_DIMENSION)
        )
        constraint = (
            f"height and width must be multiples of {spec.stride}, from {spec.min_size} to {MAX_DYNAMIC_DIMENSION}"
        )
    else:
        multiples = spec.get_input_shape(1, (1, 1))
        min_shape = spec.get_input_shape(1, spec.imgsz)
        max_shape = spec.get_input_shape(MAX_DYNAMIC_BATCH, spec.imgsz)
        constraint = f"the batch must be at most {MAX_DYNAMIC_BATCH}"

    editor = GraphEditor(model)
    add_node = editor.add_node
    output = editor.graph.outputs[0]
    step, lower_bound, upper_bound = (
        editor.add_constant(values, np.int64) for values in (multiples, min_shape, max_shape)
    )
    input_shape = add_node("Shape", editor.graph.inputs[0])
    rounded_shape = add_node("Mul", add_node("Div", input_shape, step), step)
    supported_shape = add_node("Min", add_node("Max", rounded_shape, lower_bound), upper_bound)
    difference = add_node("Sub", input_shape, supported_shape)
    output_shape = add_node("Shape", output)
    squared_distance = add_node("ReduceSum", add_node("Mul", difference, difference))
    checked_output = add_node("Reshape", output, add_node("Add", output_shape, squared_distance))
    reshape_node = checked_output.producer()
    assert reshape_node is not None
    reshape_node.name = f"input check/{constraint}"
    editor.graph.outputs[0] = checked_output
    checked_model = editor.build_model()
    if spec.is_yolo:
        _declare_ultralytics_batch_axis(checked_output, has_dynamic_size)
    return checked_model


def _declare_ultralytics_batch_axis(output: ir.Value, has_dynamic_size: bool) -> None:
    """Name the batch axis of `output` only if `has_dynamic_size`.

    Ultralytics sends images of any size exactly when that axis is named, regardless of the metadata. onnxruntime
    would overwrite the declared shape with the inferred one, but cannot infer through the input shape check.
    """
    assert output.shape is not None
    output.shape = ir.Shape(["batch" if has_dynamic_size else None, *output.shape[1:]])
