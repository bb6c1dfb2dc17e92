"""`export --opset`."""

from pathlib import Path

import onnx
import pytest
import timm
import torch
from helpers import (
    corrupt_onnx_outputs,
    create_conv,
    create_tiny_yolo,
    randomize_batch_norms,
    run_onnx,
    save_custom_model,
    save_yolo,
)
from torch import nn

from repvit_deploy import CheckFailed, UserError, export_model

GRID_SAMPLE_SOURCE = """
from torch import nn

class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 3)

    def forward(self, x):
        return nn.functional.grid_sample(x, self.conv(x).tanh().permute(0, 2, 3, 1), align_corners=False)
"""


def assert_has_opset(run, opset):
    model = onnx.load(run.path)
    onnx.checker.check_model(model, full_check=True)
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", opset)]
    assert model.ir_version == {11: 6, 13: 7, 18: 8, 21: 10}[opset]
    report = run.manifest.artifacts[run.path.name].onnx
    assert (report.opset, report.metadata.opset) == (opset, opset)


@pytest.fixture
def small_checkpoint():
    torch.save({"model": nn.Sequential(create_conv(3, 4), nn.Hardswish(), nn.Softmax(1)), "imgsz": 8}, "small.pt")
    return Path("small.pt")


def test_each_opset_is_a_separate_build_and_displaced_files_are_archived(small_checkpoint, cli):
    default_content = export_model(small_checkpoint, out="run").path.read_bytes()
    run = export_model("run", opset=11)
    assert_has_opset(run, 11)
    assert Path("run", run.renamed_files["model.onnx"]).read_bytes() == default_content
    images = torch.rand(1, 3, 8, 8)
    torch.testing.assert_close(run_onnx(run.path, images), run_onnx(f"run/{run.renamed_files['model.onnx']}", images))
    assert export_model("run", opset=11).written == []

    checkpoint_content = small_checkpoint.read_bytes()
    small_checkpoint.unlink()
    assert "was not made with this --opset" in cli("export", "run", "--opset", 13, "--triton", "models", code=2)
    cli("export", "run", "--opset", 11, "--triton", "models")

    old_content = run.path.read_bytes()
    small_checkpoint.write_bytes(checkpoint_content)
    run = export_model(small_checkpoint, out="run")
    assert run.path.read_bytes() == default_content
    assert Path("run", run.renamed_files["model.onnx"]).read_bytes() == old_content


def test_converted_bytes_are_verified(small_checkpoint, monkeypatch):
    corrupt_onnx_outputs(monkeypatch, b"HardSigmoid", lambda outputs: [outputs[0] * 1.01])
    with pytest.raises(CheckFailed, match=r"model\.onnx"):
        export_model(small_checkpoint, opset=11)


@pytest.mark.parametrize(("opset", "message"), [(10, "--opset should be at least 11"), (999, r"support at most \d+")])
def test_opset_out_of_range_is_rejected(small_checkpoint, opset, message):
    with pytest.raises(UserError, match=message):
        export_model(small_checkpoint, opset=opset)


def test_error_names_operator_and_lowest_opset():
    save_custom_model("grid.pt", source=GRID_SAMPLE_SOURCE)
    with pytest.raises(UserError, match=r"(?s)--opset 11.*GridSample.*lowest opset that works is 16"):
        export_model("grid.pt", code="model.py", imgsz=8, opset=11)
    assert not Path("deploy").exists()


@pytest.mark.parametrize(("options", "lowest_opset"), [({}, 13), ({"target": "trt"}, 19)])
def test_int8_below_its_opset_is_rejected_before_calibration(images, options, lowest_opset):
    torch.save({"model": nn.Sequential(create_conv(3, 4), nn.ReLU(), create_conv()), "imgsz": 8}, "convs.pt")
    messages = []
    with pytest.raises(UserError, match=rf"(?s)uantizeLinear.*lowest opset that works is {lowest_opset}"):
        export_model("convs.pt", opset=12, precision="int8", data=images, progress=messages.append, **options)
    assert messages[-1] == "Exporting, simplifying and verifying ONNX"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "end2end", "options"),
    [
        (("Detect",), True, {"head": "nms-free"}),
        (("Detect",), True, {"head": "nms-free", "dynamic": "batch,size"}),
        (("Segment", (4, 8)), False, {"dynamic": "batch,size", "input": "uint8"}),
        (("Segment", (4, 8)), False, {"frame": "90x160", "nms": True, "dynamic": "batch"}),
        (("Segment", (4, 8)), False, {"precision": "fp16"}),
        (("Detect",), True, {"frame": "90x160", "nms": True, "dynamic": "batch", "target": "trt"}),
        (("OBB", (1,)), False, {"nms": True, "target": "openvino"}),
        (("Detect",), True, {"frame": "90x160", "nms": True, "dynamic": "batch", "opset": 21}),
    ],
)
def test_yolo_exports_at_other_opset(head, end2end, options):
    options = {"opset": 11} | options
    assert_has_opset(export_model(save_yolo(create_tiny_yolo(*head, end2end=end2end)), **options), options["opset"])


@pytest.mark.slow
def test_repvit_classifier_exports_at_opset_11():
    model = randomize_batch_norms(timm.models.repvit.RepVit(embed_dim=(16, 32), depth=(2, 2), num_classes=12))
    torch.save(model.state_dict(), "repvit.pth")
    run = export_model("repvit.pth", imgsz=32, opset=11)
    assert_has_opset(run, 11)
    images = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(run_onnx(run.path, images), model(images))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "target", "opset"), [("fp16", "ort", 11), ("int8", "ort", 13), ("int8", "openvino", 13)]
)
def test_reduced_precision_exports_at_its_lowest_opset(detector, precision, target, opset):
    options = {"precision": precision, "data": detector.data, "max_drop": 3, "target": target}
    assert_has_opset(export_model(detector.checkpoint_path, opset=opset, **options), opset)
