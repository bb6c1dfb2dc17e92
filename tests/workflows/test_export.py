import subprocess
import sys
import zipfile
from pathlib import Path

import onnx
import pytest
import torch
from helpers import count_onnx_operators, create_conv, create_tiny_classifier, run_onnx
from torch import nn

import repvit_deploy
from repvit_deploy import export_model, fuse
from repvit_deploy.backends.onnxruntime.runner import OrtRunner, create_session_options


def test_export_matches_checkpoint_and_contains_no_local_paths(checkpoint):
    run = export_model(checkpoint)
    images = torch.rand(1, 3, 32, 32)
    torch.testing.assert_close(run_onnx(run.path, images), create_tiny_classifier()(images), rtol=1e-4, atol=1e-5)
    assert "BatchNormalization" not in count_onnx_operators(run.path)
    with zipfile.ZipFile(run.folder / "fused.pt2") as archive:
        contents = [
            run.path.read_bytes(),
            (run.folder / "manifest.json").read_bytes(),
            *map(archive.read, archive.namelist()),
        ]
    for path in (Path(repvit_deploy.__file__).parent, Path(torch.__file__).parent, Path.cwd()):
        assert not any(bytes(path) in content for content in contents)


def test_every_conv_and_pool_has_numeric_pads():
    layers = create_conv(3, 4, 4, padding="same"), nn.MaxPool2d(3, 2, 1), create_conv(padding="valid"), nn.ReLU()
    torch.save(nn.Sequential(*layers, nn.AvgPool2d(2), nn.ReLU(), nn.ConvTranspose2d(4, 2, 2, 2)), "pads.pt")
    nodes = onnx.load(export_model("pads.pt", imgsz=32, dynamic="size").path).graph.node
    attribute_names = [
        {attribute.name for attribute in node.attribute}
        for node in nodes
        if "Conv" in node.op_type or "Pool" in node.op_type
    ]
    assert len(attribute_names) == 5 and all("pads" in names and "auto_pad" not in names for names in attribute_names)


def test_onnxruntime_runs_gelu_and_global_pooling_as_single_kernels():
    torch.save(
        nn.Sequential(create_conv(3, 8), nn.GELU(), create_conv(8, 8), nn.AdaptiveAvgPool2d(1), create_conv(8, 8, 1)),
        "a.pt",
    )
    options = create_session_options()
    options.optimized_model_filepath = "optimized.onnx"
    OrtRunner(str(export_model("a.pt", imgsz=16).path), options=options)
    assert not {"Erf", "ReduceMean"} & set(count_onnx_operators("optimized.onnx"))


def test_fused_program_runs_without_this_package(checkpoint):
    images = torch.rand(1, 3, 32, 32)
    torch.save((images, create_tiny_classifier()(images).detach()), "expected.pt")
    script = f"""import sys, torch
sys.modules["repvit_deploy"] = None
images, expected = torch.load("expected.pt")
torch.testing.assert_close(torch.export.load({str(fuse(checkpoint).path)!r}).module()(images), expected)"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize(
    "axes,shape", [("batch", (5, 3, 32, 32)), ("size", (1, 3, 96, 64)), ("batch,size", (7, 3, 64, 160))]
)
def test_only_requested_axes_are_dynamic(checkpoint, axes, shape):
    run, images = export_model(checkpoint, dynamic=axes), torch.rand(shape)
    torch.testing.assert_close(run_onnx(run.path, images), create_tiny_classifier()(images), rtol=1e-4, atol=1e-5)
    dims = onnx.load(run.path).graph.input[0].type.tensor_type.shape.dim
    assert [bool(dim.dim_param) for dim in dims] == ["batch" in axes, False, "size" in axes, "size" in axes]


@pytest.mark.parametrize("order,normalize", [("bgr", "none"), ("rgb", "none"), ("bgr", "imagenet")])
def test_uint8_input_matches_preprocessed_float_input(checkpoint, order, normalize):
    run = export_model(checkpoint, input="uint8", channel_order=order, normalize=normalize)
    rgb = torch.randint(0, 256, (1, 32, 32, 3), dtype=torch.uint8)
    floats = rgb / 255
    if normalize == "imagenet":
        floats = (floats - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    actual = run_onnx(run.path, rgb.flip(3) if order == "bgr" else rgb)
    torch.testing.assert_close(actual, create_tiny_classifier()(floats.permute(0, 3, 1, 2)), rtol=1e-4, atol=1e-5)
    operator_counts = count_onnx_operators(run.path)
    assert (operator_counts["Div"], operator_counts["Slice"], operator_counts["Sub"]) == (0, 0, normalize == "imagenet")


@pytest.mark.parametrize("first,second,expected_rules", [(0.5, 0.5, ()), (0.5, 1.1, ("split", "upsample", "concat"))])
def test_tuning_selects_other_rules_only_if_faster_in_two_measurements(
    checkpoint, monkeypatch, first, second, expected_rules
):
    times = iter([first, second])

    def create_timer(self, images):
        has_split = b"Split" in self.session._model_bytes  # only the empty set of rules leaves it
        seconds = next(times) if has_split else 1.0
        return lambda: seconds

    monkeypatch.setattr("repvit_deploy.workflows.export.tuning._SECONDS_PER_CANDIDATE", 0)
    monkeypatch.setattr(OrtRunner, "create_timer", create_timer)
    run = export_model(checkpoint, tune=True)
    report = run.manifest.artifacts["model.onnx"].onnx
    assert report.rules == expected_rules and count_onnx_operators(run.path)["Split"] == (expected_rules == ())
    assert {trial.rules: trial.speedup.value for trial in report.tuning}[()] == 2


@pytest.mark.parametrize(
    "arguments,cause",
    [
        ("--dynamic width", "batch, size"),
        ("--precision int8", "--data"),
        ("--max-drop nan", "--max-drop"),
        ("--trt --target ort", "is incompatible with"),
        ("--workspace 1", "need --trt"),
        ("--target novel", "novel"),
        ("--imgsz big", "not an image size"),
        ("--batch 0", "at least 1"),
        ("--batch 5000 --imgsz 640", "over the limit"),
        ("--head nms-free", "Ultralytics"),
        ("--data nowhere", "does not exist"),
    ],
)
def test_export_rejects_invalid_options(checkpoint, cli, arguments, cause):
    assert cause in cli("export", checkpoint, *arguments.split(), code=2)
    assert not Path("deploy").exists()
