"""Equivalent forms of the operators that an older opset lacks, or defines differently.

A rule returns the value that replaces the node's output, or None if the node remains. The nodes that it adds are valid
in the model's current opset, and `convert_opset` adapts their inputs and attributes afterwards.
"""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from repvit_deploy.core.errors import UserError
from repvit_deploy.onnx_passes.editor import GraphEditor
from repvit_deploy.onnx_passes.queries import (
    get_attribute,
    get_constant_array,
    get_dimensions,
    get_input,
    get_inputs,
    get_name,
    is_constant,
)

_INT64_MAX = np.iinfo(np.int64).max


class OpsetError(UserError):
    """The model has no form in the requested opset."""

    @classmethod
    def from_node(cls, node: ir.Node, condition: str = "") -> "OpsetError":
        operator = f"{node.op_type} {condition}".strip()
        return cls(f"the operator {operator} (node {get_name(node)}) has no form in that opset")


def decompose_node(editor: GraphEditor, node: ir.Node, opset: int) -> ir.Value | None:
    """Apply the rule for `node` if `opset` needs it."""
    if node.domain or node.op_type not in _RULES:
        return None
    first_native_opset, rule = _RULES[node.op_type]
    return rule(editor, node) if opset < first_native_opset else None


def _get_dtype(node: ir.Node, index: int = 0) -> ir.DataType:
    dtype = get_input(node, index).dtype
    if dtype is None:
        raise OpsetError.from_node(node, "on a tensor of unknown type")
    return dtype


def _decompose_hard_swish(editor: GraphEditor, node: ir.Node) -> ir.Value:
    x = get_input(node)
    return editor.add_node("Mul", x, editor.add_node("HardSigmoid", x, alpha=1 / 6, beta=0.5))


def _decompose_mish(editor: GraphEditor, node: ir.Node) -> ir.Value:
    x = get_input(node)
    return editor.add_node("Mul", x, editor.add_node("Tanh", editor.add_node("Softplus", x)))


def _decompose_layer_normalization(editor: GraphEditor, node: ir.Node) -> ir.Value | None:
    """Like the operator, compute the statistics in FP32: the squares overflow FP16."""
    if any(output.uses() or output.is_graph_output() for output in node.outputs[1:]):
        return None
    add_node = editor.add_node
    x, scale, *bias = get_inputs(node)
    dtype = _get_dtype(node, 1)
    axis = get_attribute(node, "axis", -1)
    axes = editor.add_int64_constant(*range(axis, 0 if axis < 0 else _get_rank(node)))
    if dtype != ir.DataType.FLOAT:
        x = add_node("Cast", x, to=ir.DataType.FLOAT)
    centered = add_node("Sub", x, add_node("ReduceMean", x, axes))
    variance = add_node("ReduceMean", add_node("Pow", centered, editor.add_constant(2, np.float32)), axes)
    epsilon = editor.add_constant(get_attribute(node, "epsilon", 1e-5), np.float32)
    normalized = add_node("Div", centered, add_node("Sqrt", add_node("Add", variance, epsilon)))
    if dtype != ir.DataType.FLOAT:
        normalized = add_node("Cast", normalized, to=dtype)
    scaled = add_node("Mul", normalized, scale)
    return add_node("Add", scaled, *bias) if bias else scaled


def _get_rank(node: ir.Node) -> int:
    shape = get_input(node).shape
    if shape is None:
        raise OpsetError.from_node(node, "on a tensor of unknown rank")
    return len(shape)


def _move_softmax_to_last_axis(editor: GraphEditor, node: ir.Node) -> ir.Value | None:
    """Before opset 13, the operator normalizes over `axis` and all later axes together, and `axis` defaults to 1."""
    x = get_input(node)
    axis = get_attribute(node, "axis", -1)
    last_axis = -1 if axis == -1 and x.shape is None else _get_rank(node) - 1
    if axis in (-1, last_axis):
        editor.update_node(node, x, axis=last_axis)
        return None
    permutation = list(range(last_axis + 1))
    permutation[axis], permutation[last_axis] = last_axis, permutation[axis]
    transposed = editor.add_node("Transpose", x, perm=permutation)
    return editor.add_node("Transpose", editor.add_node(node.op_type, transposed, axis=last_axis), perm=permutation)


def _slice_full_shape(editor: GraphEditor, node: ir.Node) -> ir.Value | None:
    start = get_attribute(node, "start", 0)
    end = get_attribute(node, "end", _INT64_MAX)
    if (start, end) == (0, _INT64_MAX):
        return None
    shape = editor.add_node("Shape", get_input(node))
    return editor.add_node("Slice", shape, editor.add_int64_constant(start), editor.add_int64_constant(end))


def _decompose_trilu(editor: GraphEditor, node: ir.Node) -> ir.Value:
    add_node = editor.add_node
    x, *diagonal = get_inputs(node)
    zero, one = editor.add_constant(0, np.int64), editor.add_constant(1, np.int64)
    shape = add_node("Shape", x)
    rows, columns = (
        add_node("Range", zero, add_node("Gather", shape, editor.add_constant(axis, np.int64)), one)
        for axis in (-2, -1)
    )
    offsets = add_node("Sub", columns, add_node("Unsqueeze", rows, editor.add_int64_constant(1)))
    comparison = "Less" if get_attribute(node, "upper", 1) else "Greater"
    is_excluded = add_node(comparison, offsets, diagonal[0] if diagonal else zero)
    return add_node("Where", is_excluded, editor.add_constant(0, _get_dtype(node).numpy()), x)


def _decompose_inclusive_comparison(editor: GraphEditor, node: ir.Node) -> ir.Value:
    strict_comparison = editor.add_node(node.op_type.removesuffix("OrEqual"), *node.inputs)
    return editor.add_node("Or", strict_comparison, editor.add_node("Equal", *node.inputs))


def _decompose_integer_extremum(editor: GraphEditor, node: ir.Node) -> ir.Value | None:
    """Before opset 12, Max, Min and Clip take only floating-point tensors."""
    if not any(value.dtype is not None and value.dtype.is_integer() for value in get_inputs(node)):
        return None
    comparisons = {"Max": ["Less"] * len(node.inputs), "Min": ["Greater"] * len(node.inputs)}
    result = get_input(node)
    for comparison, bound in zip(comparisons.get(node.op_type, ["Less", "Greater"]), node.inputs[1:], strict=False):
        if bound is not None:
            result = editor.add_node("Where", editor.add_node(comparison, result, bound), bound, result)
    return editor.add_node("Identity", result) if result is node.inputs[0] else result


def _cast_exponent(editor: GraphEditor, node: ir.Node) -> None:
    base, exponent = get_inputs(node)
    if base.dtype is None or exponent.dtype == base.dtype:
        return
    if is_constant(exponent):
        editor.update_node(node, base, editor.add_constant(get_constant_array(exponent), base.dtype.numpy()))
    else:
        editor.update_node(node, base, editor.add_node("Cast", exponent, to=base.dtype))


def _replace_cast_like(editor: GraphEditor, node: ir.Node) -> ir.Value:
    return editor.add_node("Cast", get_input(node), to=_get_dtype(node, 1))


def _set_split_sizes(editor: GraphEditor, node: ir.Node) -> None:
    """Replace `num_outputs`. On a dynamic axis, the older operator requires a size that divides evenly."""
    if node.attributes.pop("num_outputs", None) is None:
        return
    dimensions = get_dimensions(get_input(node))
    size = dimensions[get_attribute(node, "axis", 0)] if dimensions else 0
    if size:
        leading_sizes = [math.ceil(size / len(node.outputs))] * (len(node.outputs) - 1)
        editor.update_node(node, get_input(node), editor.add_int64_constant(*leading_sizes, size - sum(leading_sizes)))


def _fill_resize_inputs(editor: GraphEditor, node: ir.Node) -> None:
    """Before opset 13, `roi` and `scales` are required, and empty if unused."""
    editor.update_node(
        node, *(value or editor.add_constant([], np.float32) for value in node.inputs[:3]), *node.inputs[3:]
    )


def _remove_allowzero(_editor: GraphEditor, node: ir.Node) -> None:
    """The attribute affects only a reshape to an empty tensor."""
    shape = get_input(node, 1)
    if not is_constant(shape) or get_constant_array(shape).all():
        node.attributes.pop("allowzero", None)


def _remove_unit_dilations(_editor: GraphEditor, node: ir.Node) -> None:
    if set(get_attribute(node, "dilations", ())) == {1}:
        del node.attributes["dilations"]


def _remove_roi_align_mode(_editor: GraphEditor, node: ir.Node) -> None:
    """The older operator always has the mode that is no longer the default."""
    if get_attribute(node, "coordinate_transformation_mode") != "output_half_pixel":
        raise OpsetError.from_node(node, "with aligned=True")
    del node.attributes["coordinate_transformation_mode"]


def _reject_per_channel_scale(_editor: GraphEditor, node: ir.Node) -> None:
    if get_dimensions(get_input(node, 1)):
        raise OpsetError.from_node(node, "with per-channel scales")


# For each operator: the first opset that does not need the rule, and the rule.
_RULES: dict[str, tuple[int, Callable[[GraphEditor, ir.Node], ir.Value | None]]] = {
    "AveragePool": (19, _remove_unit_dilations),
    "CastLike": (15, _replace_cast_like),
    "Clip": (12, _decompose_integer_extremum),
    "DequantizeLinear": (13, _reject_per_channel_scale),
    "GreaterOrEqual": (12, _decompose_inclusive_comparison),
    "Hardmax": (13, _move_softmax_to_last_axis),
    "HardSwish": (14, _decompose_hard_swish),
    "LayerNormalization": (17, _decompose_layer_normalization),
    "LessOrEqual": (12, _decompose_inclusive_comparison),
    "LogSoftmax": (13, _move_softmax_to_last_axis),
    "Max": (12, _decompose_integer_extremum),
    "Min": (12, _decompose_integer_extremum),
    "Mish": (18, _decompose_mish),
    "Pow": (12, _cast_exponent),
    "Reshape": (14, _remove_allowzero),
    "Resize": (13, _fill_resize_inputs),
    "RoiAlign": (16, _remove_roi_align_mode),
    "Shape": (15, _slice_full_shape),
    "Softmax": (13, _move_softmax_to_last_axis),
    "Split": (18, _set_split_sizes),
    "Trilu": (14, _decompose_trilu),
}
