from pathlib import Path

import pytest
import torch
from helpers import create_conv
from torch import nn

from repvit_deploy import export_model


def save_model_with_outlier_channel(activation_class, outlier_layer_index):
    """Save six convolutions. One outputs a huge channel that the next ignores, but that sets the tensor's scale."""
    net = nn.Sequential()
    for in_channels in (3, 8, 8, 8, 8, 8):
        net.extend([create_conv(in_channels, 8, bias=False), activation_class()])
    with torch.no_grad():
        net[outlier_layer_index].bias = nn.Parameter(torch.eye(8)[0] * 1000)
        net[outlier_layer_index + 2].weight[:, 0] = 0
    torch.save({"model": net[:-1], "imgsz": 16}, "outlier.pt")
    return "outlier.pt"


@pytest.fixture
def outlier_checkpoint():
    return save_model_with_outlier_channel(nn.ReLU, outlier_layer_index=2)


def test_search_reverts_sensitive_layers_to_float(outlier_checkpoint, images):
    run = export_model(outlier_checkpoint, precision="int8", target="openvino", data=images, max_drop=8)
    report = run.manifest.artifacts["model.int8.onnx"].onnx
    assert "4" in report.float_layers
    assert len(report.float_layers) <= 2
    assert report.int8.accuracy.drop <= 8


def test_search_writes_nothing_when_budget_is_unreachable(outlier_checkpoint, images, cli):
    output = cli("export", outlier_checkpoint, "--precision", "int8", "--data", images, "--max-drop", 0, code=1)
    assert "--max-drop is 0" in output
    assert not Path("deploy").exists()


def test_search_ranks_layers_with_backend_placement(images):
    """Tanh bounds the outlier, so only onnxruntime's placement, which quantizes before Tanh, is sensitive to it."""
    checkpoint = save_model_with_outlier_channel(nn.Tanh, outlier_layer_index=4)
    run = export_model(checkpoint, precision="int8", data=images, max_drop=8)
    assert run.manifest.artifacts["model.int8.onnx"].onnx.float_layers == ["4"]
