"""The layer report and the findings of `inspect`."""

import json
from pathlib import Path

import pytest
import torch
from helpers import create_bn, create_conv, create_tiny_yolo, save_yolo
from torch import nn

from repvit_deploy import inspect_model
from repvit_deploy.blocks import C2f
from repvit_deploy.frontend.checkpoint.untrained import initialize_batch_norms


def test_inspect_rejects_model_yaml_with_code(cli):
    Path("config.yaml").write_text(json.dumps(create_tiny_yolo().yaml | {"activation": "open('executed', 'w')"}))
    assert "asks for more than layers" in cli("inspect", "config.yaml", code=2)
    assert not Path("executed").exists()


def test_inspect_layers_sum_to_model_totals(cli, images):
    model = create_tiny_yolo(end2end=False)
    assert "C3k2" in cli("inspect", save_yolo(model), "--data", images, "--json", "a.json")
    layers = json.loads(Path("a.json").read_text())["layers"]
    assert [layer["name"] for layer in layers] == [f"model.{index}" for index in range(6)]
    assert sum(layer["parameters"] for layer in layers) == sum(weight.numel() for weight in model.parameters())
    assert 0 < sum(layer["latency_share"] for layer in layers) <= 1 + 1e-9
    assert (layers[3]["shape"], layers[3]["concat_width"]) == ([1, 16, 8, 8], 24)
    assert all(layer["activations"]["maximum"] > 0 for layer in layers)


@pytest.mark.parametrize(
    "modify_model,expected_findings",
    [
        (lambda model: None, set()),
        (lambda model: model[1].weight.mul_(30), {("variance", "2")}),
        (lambda model: model[1].weight.mul_(1e5), {("variance", "2"), ("FP16 overflow", "1")}),
        (lambda model: model[1].running_mean.sub_(3 * model[1].running_var.sqrt()), {("BN statistics", "1")}),
        (lambda model: model[1].weight[:2].zero_(), {("dead channels", "2")}),
        (lambda model: model.append(C2f(8, 8, 5)), {("wide concat", "3")}),
    ],
)
def test_inspect_finds_anomalies(images, modify_model, expected_findings):
    model = initialize_batch_norms(nn.Sequential(create_conv(3, 8), create_bn(8), nn.SiLU()), 32)
    with torch.no_grad():
        modify_model(model)
    torch.save(model, "a.pt")
    findings = {(finding.kind, finding.layer) for finding in inspect_model("a.pt", imgsz=32, data=images).findings}
    assert expected_findings <= findings
    assert bool(findings) == bool(expected_findings)


def test_inspect_finds_operator_that_target_lacks():
    pool = nn.FractionalMaxPool2d(2, 4, _random_samples=torch.rand(1, 4, 2))
    torch.save(nn.Sequential(create_conv(3, 4), pool), "a.pt")
    (finding,) = inspect_model("a.pt", imgsz=16).findings
    assert finding.kind == "rejected"
    assert "fractional_max_pool" in finding.detail
