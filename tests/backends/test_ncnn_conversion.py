"""ONNX graphs that pnnx converts incorrectly or inefficiently, and the checks of the NCNN runner."""

from pathlib import Path

import numpy as np
import onnx.parser
import pytest

from repvit_deploy import UserError
from repvit_deploy.backends.ncnn.backend import BACKEND
from repvit_deploy.backends.ncnn.runner import NcnnRunner
from repvit_deploy.backends.onnxruntime.runner import OrtRunner
from repvit_deploy.core.directories import write_files

IMAGES = np.random.default_rng(0).standard_normal((1, 3, 8, 8), np.float32)
# A 1x1 convolution from 3 channels to 1, with the weights 1, 2 and 3, as another exporter would write it.
CONV_FILES = {
    "net.param": b"7767517\n2 2\nInput data 0 1 data\nConvolution conv 1 1 data sum 0=1 1=1 6=3\n",
    "net.bin": np.array([0, 1, 2, 3], np.float32).tobytes(),
    "metadata.yaml": b"imgsz: [8, 8]",
}


def create_onnx_model(outputs, nodes, *constants):
    """`nodes` read `x`, the output of a convolution. pnnx infers the batch axis from it, as in any real model."""
    header = '<ir_version: 8, opset_import: ["": 18]> model (float[1,3,8,8] images)'
    initializers = ", ".join(["float[3,3,1,1] weight = {1, 0, 0.5, 0, -1, 0.2, 0.3, 0, 1}", *constants])
    text = f"{header} => ({outputs}) <{initializers}> {{x = Conv(images, weight) {nodes}}}"
    return onnx.parser.parse_model(text).SerializeToString()


def convert_and_compare(content):
    runner = BACKEND.create_deployed_runner(content, "fp32", thread_count=1)
    for actual, expected in zip(runner(IMAGES), OrtRunner(content)(IMAGES), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)
    return [layer.type for layer in runner.network.layers()]


def test_constant_branches_of_a_pruned_model_convert_in_any_position():
    constants = "float[1,2,1,1] bias = {1, 2}, float[1,3,1] scores = {3, 4, 5}, int64[4] map_shape = {1, 2, 8, 8}, "
    constants += "int64[3] level_shape = {1, 3, 16}, int64[3] flat_shape = {1, 3, 64}, float[1,2] logits = {6, 7}"
    nodes = """
        constant_map = Expand(bias, map_shape)
        features = Relu(x)
        first = Concat<axis=1>(constant_map, features)
        last = Concat<axis=1>(features, constant_map)
        constant_level = Expand(scores, level_shape)
        level = Reshape(features, flat_shape)
        levels = Concat<axis=2>(constant_level, level)
        pooled = GlobalAveragePool(x)
        vector = Flatten(pooled)
        vectors = Concat<axis=1>(logits, vector)
    """
    outputs = "float[1,5,8,8] first, float[1,5,8,8] last, float[1,3,80] levels, float[1,5] vectors"
    convert_and_compare(create_onnx_model(outputs, nodes, constants))


def test_silu_before_a_residual_add_is_one_layer():
    nodes = "gate = Sigmoid(x) activated = Mul(x, gate) y = Add(activated, x)"
    layer_types = convert_and_compare(create_onnx_model("float[1,3,8,8] y", nodes))
    assert layer_types == ["Input", "Convolution", "Split", "Swish", "BinaryOp"]


def test_gather_duplicate_outputs_and_more_than_ten_outputs_convert():
    nodes = "y0 = Gather<axis=1>(x, indices) y1 = Identity(y0) "
    nodes += " ".join(f"y{index} = Sigmoid(y{index - 1})" for index in range(2, 12))
    outputs = ", ".join(f"float[1,4,8,8] y{index}" for index in range(12))
    convert_and_compare(create_onnx_model(outputs, nodes, "int64[4] indices = {-1, 0, 1, 1}"))


@pytest.mark.parametrize(
    "outputs,nodes,operator",
    [
        ("float[1,3] y", "r = Relu(x) y = Det(r)", "Det"),  # pnnx writes a layer that NCNN lacks
        ("float[1,3,8,2] y", "r = Relu(x) y, indices = TopK(r, k)", "TopK"),  # pnnx crashes
        ("int64[1,1,8,8] y", "r = Relu(x) y = ArgMax<axis=1>(r)", "ArgMax"),  # the result does not load
    ],
)
def test_unsupported_operator_is_rejected_by_name(outputs, nodes, operator):
    with pytest.raises(UserError, match=rf"operators[a-z ]*: {operator}\. "):
        BACKEND.create_deployed_runner(create_onnx_model(outputs, nodes, "int64[1] k = {2}"), "fp32")


@pytest.mark.parametrize(
    "metadata,is_fp16",
    [(b"precision: fp32", False), (b"", False), (b"precision: fp16", True), (b"args: {quantize: 16}", True)],
)
def test_runner_sets_each_precision_switch(metadata, is_fp16):
    write_files(Path("model"), CONV_FILES | {"metadata.yaml": metadata})
    options = NcnnRunner(Path("model"), thread_count=1).network.opt
    assert [options.use_fp16_packed, options.use_fp16_storage, options.use_fp16_arithmetic] == [is_fp16] * 3
    assert not options.use_bf16_packed and not options.use_bf16_storage
    assert options.num_threads == 1


def test_runner_ignores_macos_files_and_crlf_and_accepts_a_strided_input():
    graph = CONV_FILES["net.param"].replace(b"\n", b"\r\n")
    write_files(Path("modèle"), CONV_FILES | {"net.param": graph, "._net.param": b"\0\5", ".DS_Store": b""})
    runner = NcnnRunner(Path("modèle"))
    images = IMAGES.transpose(0, 1, 3, 2)
    np.testing.assert_allclose(runner(images)[0][0, 0], np.tensordot([1, 2, 3], images[0], 1), atol=1e-5)
    assert {(name, operator) for name, operator, _ in runner.profile_nodes(IMAGES)} >= {("conv", "Convolution")}
    with pytest.raises(UserError, match=r"takes an input of \[1, 3, 8, 8\], not \[1, 3, 4, 8\]"):
        runner(IMAGES[:, :, :4])


@pytest.mark.parametrize(
    "files,message",
    [
        ({"net.bin": CONV_FILES["net.bin"][:8]}, "net.bin is truncated"),
        ({"net.param": b"version https://git-lfs.github.com/spec/v1\n"}, "cannot parse"),
        ({"net.param": CONV_FILES["net.param"].replace(b"Convolution", b"torch.topk")}, "implement: torch.topk"),
        ({"other.param": b""}, r"one \*.param file, and contains 2"),
        ({"metadata.yaml": b"- 1"}, "must contain a mapping"),
    ],
)
def test_runner_rejects_an_invalid_directory(files, message):
    write_files(Path("model"), CONV_FILES | files)
    with pytest.raises(UserError, match=message):
        NcnnRunner(Path("model"))
