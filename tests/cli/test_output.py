"""The terminal output of `fuse`, `export` and `inspect`."""

import re
import subprocess
import sys

import pytest
import torch
from helpers import create_bn, create_conv
from torch import nn

from repvit_deploy import compare
from repvit_deploy.blocks import Bottleneck
from repvit_deploy.frontend.checkpoint.untrained import initialize_batch_norms


def run_module(*arguments):
    return subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True, check=False)


def test_unfused_nodes_are_explained_only_with_verbose(cli):
    model = nn.Sequential(create_conv(3, 8), Bottleneck(8, 8), Bottleneck(8, 8))
    torch.save(initialize_batch_norms(model, 16), "a.pt")
    default_output = cli("fuse", "a.pt", "--imgsz", 16)
    assert "Left as trained: 2 adds. That is harmless" in default_output
    assert "Why" not in default_output
    for command in (["fuse", "a.pt", "--verbose"], ["export", "-v"], ["inspect"]):
        assert re.search(r"Left +Layers +Why *\n2 adds +1, 2 +\w", cli(*command))


def test_export_prints_one_verification_line_with_tolerance(checkpoint, cli):
    (line,) = re.findall(r"^Verified.*", cli("export", checkpoint), re.MULTILINE)
    error, tolerance = re.fullmatch(
        r"Verified model.onnx: relative error (\S+) on .*; (\S+) is allowed.", line
    ).groups()
    assert 0 < float(error) < float(tolerance) == 1e-4
    assert re.search(r"rewrites in float64.*1\.0e-09", cli("export", "--verbose"))


def test_int8_verification_line_excludes_rounding(classifier, cli):
    output = cli("export", classifier.checkpoint_path, "--precision", "int8", "--data", classifier.data)
    assert "Verified model.int8.onnx, all but its INT8 rounding" in output
    assert "in INT8" in output


def test_inspect_groups_findings_by_kind(cli, images):
    model = nn.Sequential()
    for input_channels in (3, 8, 8):
        model.extend([create_conv(input_channels, 8), create_bn(8), nn.SiLU()])
    model = initialize_batch_norms(model, 32)
    with torch.no_grad():
        for batch_norm in model[1::3]:
            batch_norm.weight[:2].zero_()
    torch.save(model, "a.pt")
    (row,) = re.findall(r"dead channels.*", cli("inspect", "a.pt", "--imgsz", 32, "--data", images))
    assert re.search(r"3 +2, 5, 8 +2 of 8 never vary", row)


@pytest.mark.slow
def test_demo_detector_trains_and_exports_in_subprocess():
    training = run_module("repvit_deploy.demo", "demo", "--steps", "80")
    assert training.returncode == 0, training.stderr
    export = run_module("repvit_deploy", "export", "demo/best.pt", "--code", "demo/detector.py", "-o", "run")
    assert export.returncode == 0, export.stderr
    assert "0 of 21 BN left" in export.stdout
    assert export.stdout.endswith("Ship run/model.onnx\n")
    assert compare("run", data="demo/data.yaml", seconds=0, device="cpu").models[0].map50 > 80
