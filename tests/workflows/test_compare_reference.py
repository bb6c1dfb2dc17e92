"""The reference of `compare` and of an export at another --imgsz is the checkpoint at its training size."""

from pathlib import Path

import pytest
import torch
from helpers import load_model
from torch import nn

from repvit_deploy import UserError, compare, export_model
from repvit_deploy.storage.manifest import Manifest

MODEL_SOURCE = """from torch import nn
class Net(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 4, 1)
    def forward(self, x):
        return super().forward(x).mean((2, 3)) * {gain}
"""
CODE_OPTIONS = {"code": "net.py", "arch": "Net", "out": "run"}


def compare_run(**options):
    return compare("run", seconds=0, device="cpu", threads=1, **options)


def save_custom_checkpoint(gain=1, **entries):
    Path("net.py").write_text(MODEL_SOURCE.format(gain=gain))
    torch.save({"state_dict": nn.Conv2d(3, 4, 1).state_dict(), **entries}, "net.pt")


def test_export_at_another_size_reports_its_loss_and_is_not_recommended(classifier, cli):
    arguments = "export", classifier.checkpoint_path, "--imgsz", 8, "--data", classifier.data, "-o", "run"
    outputs = [cli(*arguments, "--normalize", "none") for _ in range(2)]
    accuracy = Manifest.read(Path("run/manifest.json")).artifacts["model.onnx"].onnx.resize_accuracy
    metric = accuracy.metrics[accuracy.metric]
    assert accuracy.reference_size == (32, 32) and metric.drop > 10
    assert "Up to date: run/model.onnx" in outputs[1]
    for output in outputs:
        assert "the checkpoint at its training size, 32x32" in output
        assert f"{metric.baseline:.2f} to {metric.candidate:.2f}" in output
        assert "exceeds --max-drop" in output

    report = compare_run(data=classifier.data)
    assert [(row.name, row.shape[2:]) for row in report.models] == [("classifier.pt", (32, 32)), ("model.onnx", (8, 8))]
    assert report.models[1].drop == pytest.approx(metric.drop)
    assert report.fastest == "classifier.pt"


def test_stored_file_at_the_training_size_is_the_reference_until_the_code_changes():
    save_custom_checkpoint(imgsz=16)
    export_model("net.pt", **CODE_OPTIONS)
    archive_name = export_model("run", imgsz=8).renamed_files["model.onnx"]
    assert [row.name for row in compare_run().models] == [archive_name, "model.onnx"]

    Path("net.pt").rename("net.hidden")
    report = compare_run()
    assert report.models[0].name == archive_name
    assert any("not the checkpoint: its checkpoint was not found" in note for note in report.notes)
    Path("net.hidden").rename("net.pt")

    Path("net.py").write_text(MODEL_SOURCE.format(gain=2))
    reference_row = compare_run().models[0]
    assert (reference_row.name, reference_row.shape[2:]) == ("net.pt", (16, 16))

    export_model("run", imgsz=12)
    Path("net.pt").unlink()
    reference_row = compare_run().models[0]
    assert (reference_row.name, reference_row.shape[2:]) == ("model.onnx", (12, 12))


def test_first_size_is_the_reference_without_a_recorded_training_size():
    save_custom_checkpoint()
    export_model("net.pt", imgsz=16, **CODE_OPTIONS)
    export_model("run", imgsz=24)
    assert compare_run().models[0].shape[2:] == (16, 16)
    assert compare_run(imgsz=24).models[0].name == "model.onnx"

    Path("net.py").unlink()
    assert compare_run().models[0].shape[2:] == (16, 16)
    with pytest.raises(UserError, match=r"--code takes a \.py file"):
        compare_run(code="net.py")


@pytest.mark.slow
def test_run_with_only_int8_is_compared_with_its_checkpoint(classifier):
    options = {"data": classifier.data, "normalize": "none", "max_drop": 50}
    export_model(classifier.checkpoint_path, precision="int8", imgsz=24, out="run", **options)
    rows = compare_run().models
    assert [(row.name, row.shape[2:]) for row in rows] == [("classifier.pt", (32, 32)), ("model.int8.onnx", (24, 24))]


@pytest.mark.slow
def test_checkpoint_does_not_inherit_the_size_of_its_last_export(checkpoint):
    export_model(checkpoint, imgsz=16)
    assert compare(checkpoint, seconds=0, device="cpu").models[0].shape[2:] == (32, 32)
    assert compare(checkpoint, imgsz=16, seconds=0, device="cpu").models[0].shape[2:] == (16, 16)


@pytest.mark.parametrize("entries,expected", [({"imgsz": [16, 24]}, (16, 24)), ({}, None), ({"imgsz": "auto"}, None)])
def test_training_size_is_independent_of_imgsz(entries, expected):
    save_custom_checkpoint(**entries)
    assert load_model(Path("net.pt"), code="net.py", arch="Net", imgsz=8).training_size == expected
