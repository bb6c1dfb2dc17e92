import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import create_conv, create_tiny_yolo, load_onnx_graph, save_yolo
from torch import nn

from repvit_deploy import CheckFailed, export_model
from repvit_deploy.onnx_passes import fp16


@pytest.fixture
def overflow_checkpoint():
    """A model whose second convolution has outputs beyond the range of FP16."""
    net = nn.Sequential(create_conv(3, 4), nn.ReLU(), create_conv(), nn.ReLU(), create_conv(), nn.ReLU(), create_conv())
    with torch.no_grad():
        net[0].weight *= 1e3
        net[2].weight *= 3e3
        net[4].weight *= 1e-3
    torch.save({"model": net, "imgsz": 16}, "overflow.pt")
    return "overflow.pt"


def get_conv_weight_dtypes(path):
    return [node.inputs[1].dtype.numpy() for node in load_onnx_graph(path) if node.op_type == "Conv"]


def test_overflowing_layers_remain_fp32(overflow_checkpoint):
    run = export_model(overflow_checkpoint, precision="fp16")
    assert get_conv_weight_dtypes(run.path) == [np.float16, np.float32, np.float32, np.float16]
    assert "2" in run.manifest.artifacts["model.fp16.onnx"].onnx.float_layers


def test_verification_detects_overflow_although_cpu_computes_in_fp32(overflow_checkpoint, monkeypatch):
    monkeypatch.setattr(fp16, "_is_out_of_range", lambda *_: False)
    with pytest.raises(CheckFailed, match="NaN, Inf"):
        export_model(overflow_checkpoint, precision="fp16")


def test_box_decoding_remains_fp32(images):
    run = export_model(save_yolo(create_tiny_yolo(end2end=False)), precision="fp16", data=images)
    graph = load_onnx_graph(run.path)
    fp32_convs = [node for node in graph if node.op_type == "Conv" and node.inputs[1].dtype == ir.DataType.FLOAT]
    assert [conv.name.partition("/")[0] for conv in fp32_convs] == ["model.5.dfl.conv"]
    decode_dtypes = {node.outputs[0].dtype for node in graph if node.op_type in ("Softmax", "Sub")}
    assert decode_dtypes == {ir.DataType.FLOAT}
