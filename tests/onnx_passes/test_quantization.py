import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import create_bn, create_conv, load_onnx_graph, run_onnx
from torch import nn

from repvit_deploy import export_model
from repvit_deploy.backends.onnxruntime.runner import OrtRunner, create_session_options
from repvit_deploy.blocks import C3k2RepViT
from repvit_deploy.frontend.checkpoint.untrained import initialize_batch_norms
from repvit_deploy.onnx_passes.editor import parse_model, serialize_model
from repvit_deploy.onnx_passes.quantization import integer_chain
from repvit_deploy.onnx_passes.quantization.calibrated_model import CalibratedModel, QuantizationConfig
from repvit_deploy.onnx_passes.quantization.conv_inputs import quantize_conv_inputs
from repvit_deploy.onnx_passes.quantization.integer_chain import quantize_integer_chain
from repvit_deploy.onnx_passes.quantization.shared_scales import quantize_with_shared_scales


def run_model(model, images):
    return OrtRunner(serialize_model(model))(images.numpy())[0]


def load_optimized_graph(model):
    """Return the graph that onnxruntime executes for `model`."""
    options = create_session_options()
    options.optimized_model_filepath = "optimized.onnx"
    OrtRunner(serialize_model(model), options=options)
    return load_onnx_graph("optimized.onnx")


def get_dequantize_scale(value):
    """Return the largest scale of the DequantizeLinear that produces `value`, or None if another node does."""
    node = value.producer()
    if node is None or node.op_type != "DequantizeLinear":
        return None
    return node.inputs[1].const_value.numpy().max()


@pytest.mark.parametrize("size", [32, (20, 28)])
def test_cpu_placements_stay_close_to_float(size, monkeypatch):
    net = nn.Sequential(
        *(create_conv(3, 8, stride=2), create_bn(8), nn.GELU()),
        *(create_conv(8, 8), create_bn(8), nn.ReLU()),
        *(nn.MaxPool2d(3, 1, 1), nn.Upsample(None, 2), C3k2RepViT(8, 16), create_conv(16, 4)),
    )
    torch.save(initialize_batch_norms(net, 32), "model.pt")
    run = export_model("model.pt", imgsz=size, target="trt")
    batches = torch.rand(8, 1, 3, *run.manifest.settings.imgsz)
    calibrated_model = CalibratedModel(parse_model(run.path.read_bytes()), batches.numpy(), OrtRunner)
    images = batches[0]
    expected = run_onnx(run.path, images).numpy()
    assert calibrated_model.hard_swish_fits

    widened_model = quantize_integer_chain(calibrated_model, QuantizationConfig())
    with monkeypatch.context() as patch:
        patch.setattr(integer_chain, "widen_conv", lambda *_: None)
        narrow_model = quantize_integer_chain(calibrated_model, QuantizationConfig())
    is_widened = serialize_model(widened_model) != serialize_model(narrow_model)
    assert is_widened == (size == 32)  # A width of 14 is not divisible into blocks of 4 pixels.
    np.testing.assert_array_equal(run_model(widened_model, images), run_model(narrow_model, images))

    for config in (
        QuantizationConfig(),
        QuantizationConfig(hard_swish_convs=frozenset(calibrated_model.hard_swish_fits)),
        QuantizationConfig(float_convs=frozenset(list(calibrated_model.convs)[1::2])),
    ):
        # An untrained network amplifies the quantization error to 5%, and the hard swish error to 10%.
        tolerance = 0.12 if config.hard_swish_convs else 0.07
        chain_model = quantize_integer_chain(calibrated_model, config)
        for model in (chain_model, quantize_conv_inputs(calibrated_model, config)):
            assert 0 < np.linalg.norm(run_model(model, images) - expected) < tolerance * np.linalg.norm(expected)
        integer_convs = [node for node in load_optimized_graph(chain_model) if node.op_type == "QLinearConv"]
        assert len(integer_convs) == len(set(calibrated_model.hidden_conv_names) - config.float_convs)
        for conv in integer_convs:
            # On CPUs without VNNI, the sum of two products of a uint8 input and a weight must fit in int16.
            assert 2 * 255 * int(np.abs(conv.inputs[3].const_value.numpy()).max()) < 2**15


@pytest.mark.parametrize("target", ["ort", "openvino"])
def test_int8_export_validates_on_held_out_images_and_keeps_decode_float(detector, cli, target):
    arguments = "--precision", "int8", "--data", detector.images, "--target", target, "-o", "run"
    output = cli("export", detector.checkpoint_path, *arguments)
    assert "On 64 held-out images, agreement with FP32's detections" in output
    assert "on this machine" in output
    graph = load_onnx_graph("run/model.int8.onnx")
    assert any(node.op_type == "QuantizeLinear" for node in graph)
    pending_nodes = [value.producer() for value in graph.outputs]
    while pending_nodes:
        node = pending_nodes.pop()
        if node.op_type != "Conv":
            assert node.op_type not in ("QuantizeLinear", "DequantizeLinear")
            pending_nodes += node.predecessors()


def test_shared_scales_follow_nvidia_placement_with_fp16_elsewhere(detector):
    run = export_model(
        detector.checkpoint_path, precision="int8", target="trt", data=detector.data, fold_identity="none"
    )
    graph = load_onnx_graph(run.path)

    def find_backbone_nodes(operator):
        return [node for node in graph if node.op_type == operator and not node.name.startswith("model.5")]

    convs = [node for node in graph if node.op_type == "Conv"]
    assert {node.outputs[0].dtype for node in convs} == {ir.DataType.FLOAT16}
    assert graph.outputs[0].dtype == ir.DataType.FLOAT
    float_layers = {node.name.partition("/")[0] for node in convs if get_dequantize_scale(node.inputs[1]) is None}
    assert float_layers == {f"model.5.{branch}.{level}.2" for branch in ("cv2", "cv3") for level in (0, 1)}

    (residual_add,) = find_backbone_nodes("Add")
    assert [get_dequantize_scale(value) is not None for value in residual_add.inputs] == [True, False]
    (concat,) = find_backbone_nodes("Concat")
    (concat_quantize,) = concat.successors()
    output_scale = concat_quantize.inputs[1].const_value.numpy().item()
    assert {get_dequantize_scale(value) for value in concat.inputs} == {output_scale}
    for node in graph:
        if node.op_type == "QuantizeLinear":
            assert list(node.inputs[0].consumers()) == [node]
            assert node.inputs[2].const_value.numpy() == 0


def test_shared_scales_leave_input_of_float_conv_unquantized(detector):
    model = parse_model(export_model(detector.checkpoint_path, target="trt").path.read_bytes())
    calibrated_model = CalibratedModel(model, torch.rand(4, 1, 3, 64, 64).numpy(), OrtRunner)
    # The head also consumes the input of this convolution.
    conv_name = next(name for name in calibrated_model.convs if name.startswith("model.4."))

    graph = quantize_with_shared_scales(calibrated_model, QuantizationConfig(float_convs=frozenset([conv_name]))).graph

    consumers = graph.node(conv_name).inputs[0].consumers()
    assert len(consumers) == 3
    assert all(get_dequantize_scale(value) is None for consumer in consumers for value in consumer.inputs)
