"""Each operator that differs between opsets, on a hand-built graph."""

import numpy as np
import onnx
import pytest

from repvit_deploy.backends.onnxruntime.runner import OrtRunner
from repvit_deploy.onnx_passes.decompositions import OpsetError
from repvit_deploy.onnx_passes.editor import parse_model, serialize_model
from repvit_deploy.onnx_passes.opset import convert_opset

INPUT = np.random.default_rng(0).normal(0, 3, (2, 5, 4, 6)).astype(np.float32)
CONSTANTS = """int64[1] axis = {1}, int64[2] axes = {2, 3}, int64[2] sizes = {2, 3}, int64[4] shape = {2, 5, 8, 9},
    int64 one = {1}, int64 three = {3}, float[4] scales = {1, 1, 2, 2}, float[6] gain = {1, 2, 3, 4, 5, 6},
    float[5] steps = {1, 2, 3, 4, 5}, float zero = {0}, int64[8] pads = {0, 0, 1, 0, 0, 0, 2, 3}"""
GRAPHS = [
    "y = Softmax(x)",
    "y = Softmax<axis=1>(x)",
    "y = LogSoftmax<axis=-2>(x)",
    "y = HardSwish(x)",
    "y = Mish(x)",
    "y = LayerNormalization<epsilon=0.5>(x, gain, gain)",
    "y = LayerNormalization<axis=3>(x, gain)",
    "a, y = Split<axis=1, num_outputs=2>(x)",
    "y, b = Split<axis=1>(x, sizes)",
    "y = ReduceMax(x, axes)",
    "y = ReduceMean<noop_with_empty_axes=0>(x, axis)",
    "a = ReduceSum<keepdims=0>(x, axis) y = Unsqueeze(a, axis)",
    "a = Unsqueeze(x, axis) y = Squeeze(a, axis)",
    'y = Resize<mode="nearest", antialias=0, keep_aspect_ratio_policy="stretch">(x, , scales)',
    'y = Resize<mode="linear">(x, , , shape)',
    "y = Pad(x, pads)",
    "s = Shape(x) y = Reshape<allowzero=1>(x, s)",
    "s = Shape<start=-3, end=2>(x) f = Cast<to=1>(s) y = Mul(x, f)",
    "y = Trilu(x, one)",
    "y = Trilu<upper=0>(x)",
    "r = Round(x) c = GreaterOrEqual(r, zero) y = CastLike(c, x)",
    "r = Round(x) c = LessOrEqual(r, zero) y = Cast<to=1>(c)",
    "i = Cast<to=7>(x) a = Max(i, one) b = Min(a, three) y = Cast<to=1>(b)",
    "i = Cast<to=7>(x) a = Clip(i, one, three) b = Clip(i, , one) c = Add(a, b) y = Cast<to=1>(c)",
    "y = Pow(x, three)",
    """m = ReduceMax<keepdims=0>(x) c = Greater(m, zero)
    y = If<then_branch = a () => (float[?,?,?,?] t) { h = HardSwish(x) t = Softmax<axis=1>(h) },
           else_branch = b () => (float[?,?,?,?] e) { e = Identity(x) }>(c)""",
]


def create_model(nodes):
    header = '<ir_version: 8, opset_import: ["": 18]> test (float[batch, 5, 4, 6] x) => (float[?, ?, ?, ?] y)'
    return parse_model(onnx.parser.parse_model(f"{header} <{CONSTANTS}> {{ {nodes} }}"))


@pytest.mark.parametrize("nodes", GRAPHS)
def test_converted_model_is_valid_and_equivalent(nodes):
    model = create_model(nodes)
    (expected,) = OrtRunner(serialize_model(model))(INPUT)
    for opset in (11, 12, 13, 14, 17, 21):
        content = serialize_model(convert_opset(model, opset))
        onnx.checker.check_model(content, full_check=True)
        assert [entry.version for entry in onnx.load_from_string(content).opset_import] == [opset]
        np.testing.assert_allclose(OrtRunner(content)(INPUT)[0], expected, rtol=1e-5, atol=1e-5)


def test_fp16_layer_normalization_computes_squares_in_fp32():
    nodes = "h = Cast<to=10>(x) g = Cast<to=10>(gain) n = LayerNormalization(h, g) y = Cast<to=1>(n)"
    graph = convert_opset(create_model(nodes), 11).graph
    assert [node.inputs[0].dtype.name for node in graph if node.op_type == "Pow"] == ["FLOAT"]


@pytest.mark.parametrize(
    ("nodes", "first_valid_opset", "message"),
    [
        ('y = Einsum<equation="abcd->abdc">(x)', 12, "Einsum"),
        ('y = Resize<mode="linear", antialias=1>(x, , scales)', 18, "Resize with antialias=1"),
        ("i = Cast<to=3>(x) y = DequantizeLinear(i, steps)", 13, "DequantizeLinear with per-channel scales"),
        ("i = Cast<to=2>(x) a = Add(i, i) y = Cast<to=1>(a)", 14, "Add with the uint8 input"),
        ("s = Shape<end=1>(x) y = ReduceSum(x, s)", 13, "ReduceSum with a tensor as 'axes'"),
    ],
)
def test_operator_without_older_form_is_rejected(nodes, first_valid_opset, message):
    model = create_model(nodes)
    with pytest.raises(OpsetError, match=message):
        convert_opset(model, first_valid_opset - 1)
    onnx.checker.check_model(serialize_model(convert_opset(model, first_valid_opset)), full_check=True)
