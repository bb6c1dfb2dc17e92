"""`export --target ncnn`, and the commands that take its result."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import create_conv, create_tiny_yolo, save_yolo
from torch import nn
from ultralytics import YOLO

from repvit_deploy import CheckFailed, Predictor, UserError, bench, compare, export_model, gate, optimize_model, predict
from repvit_deploy.backends.ncnn import converter
from repvit_deploy.workflows.export import checkpoint_stages, pruning

STORED_RUN = Path(__file__).parents[1] / "stored" / "run-3"


@pytest.fixture(scope="module")
def run(detector, tmp_path_factory):
    return export_model(detector.checkpoint_path, target="ncnn", out=tmp_path_factory.mktemp("ncnn") / "run")


def get_detections(source, image_path):
    detections = predict(source, image_path).images[0].detections
    return np.array([[*detection.box, detection.score, detection.class_id] for detection in detections])


def test_directory_its_run_and_a_renamed_copy_predict_like_the_onnx_file(run, detector):
    image_path = detector.images / "val/0.png"
    expected = get_detections(run.folder / "model.onnx", image_path)
    assert len(expected) > 0
    shutil.copytree(run.path, "copy")
    for source in (run.path, run.folder, "copy"):
        np.testing.assert_allclose(get_detections(source, image_path), expected, atol=0.02)


def test_predictor_needs_no_other_runtime(run, detector):
    script = f"""import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "onnx_ir", "onnxruntime", "pnnx", "scipy"]))
import repvit_deploy as rd
for source in {str(run.path)!r}, {str(run.folder)!r}:
    assert len(rd.Predictor(source).predict_image({str(detector.images / "val/0.png")!r}).boxes) > 0"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr


def test_repeated_export_is_up_to_date(run, detector):
    repeated_run = export_model(detector.checkpoint_path, target="ncnn", out=run.folder)
    assert (repeated_run.path, repeated_run.written) == (run.path, [])


def test_copy_with_changed_weights_is_rejected(run, detector):
    shutil.copytree(run.path, "copy")
    Path("copy/model.ncnn.bin").write_bytes(bytes((run.path / "model.ncnn.bin").stat().st_size))
    with pytest.raises(UserError, match=r"model\.ncnn\.bin has changed since it was verified"):
        predict("copy", detector.images / "val/0.png")


def test_verification_rejects_a_corrupted_bin_file(run, monkeypatch):
    def convert_and_corrupt(*arguments):
        files = convert_onnx_model(*arguments)
        weights = np.frombuffer(files["model.ncnn.bin"], np.float32).copy()
        weights[1:28] *= 1.05  # one filter of the first convolution; index 0 is the format tag
        return files | {"model.ncnn.bin": weights.tobytes()}

    convert_onnx_model = converter.convert_onnx_model
    monkeypatch.setattr(converter, "convert_onnx_model", convert_and_corrupt)
    shutil.copytree(run.folder, "run", ignore=shutil.ignore_patterns("*_ncnn_model"))
    with pytest.raises(CheckFailed, match="first at the fp32 NCNN model"):
        export_model("run/model.onnx", target="ncnn")
    assert not list(Path("run").glob("*_ncnn_model"))


@pytest.mark.parametrize(
    "options,feature",
    [
        ({"precision": "int8", "data": "images"}, "--precision int8"),
        ({"dynamic": "size"}, "--dynamic"),
        ({"batch": 2}, "--batch"),
        ({"nms": True}, "--nms"),
        ({"frame": "72x128"}, "--frame"),
        ({"input": "uint8"}, "--input uint8"),
        ({"triton": "models"}, "--triton"),
        ({"head": "nms-free"}, "a top-k head"),
    ],
)
def test_unsupported_option_is_rejected_before_the_checkpoint_is_loaded(detector, monkeypatch, options, feature):
    monkeypatch.delattr(checkpoint_stages, "load_export_context")
    if "data" in options:
        options = options | {"data": detector.data}
    with pytest.raises(UserError, match=f"--target ncnn does not support {feature}"):
        export_model(detector.checkpoint_path, target="ncnn", **options)


@pytest.mark.slow
def test_top_k_head_that_the_run_supplies_is_rejected():
    export_model(save_yolo(create_tiny_yolo()), head="nms-free", out="run")
    for source in ("run", "run/model.onnx"):
        with pytest.raises(UserError, match="does not support a top-k head"):
            export_model(source, target="ncnn")


@pytest.mark.slow
def test_unsupported_operator_is_rejected_before_pruning(classifier, monkeypatch):
    checkpoint = torch.load(classifier.checkpoint_path, weights_only=False)
    checkpoint["model"].insert(3, nn.Threshold(0.1, -0.2))
    torch.save(checkpoint, "threshold.pt")
    monkeypatch.delattr(pruning, "search_pruned_weights")
    with pytest.raises(UserError, match=r"cannot convert these operators.*torch\.where"):
        export_model("threshold.pt", target="ncnn", prune=True, data=classifier.data)


@pytest.mark.slow
def test_fp16_halves_the_weights_and_is_validated(run, detector, cli):
    shutil.copytree(run.folder, "run")
    output = cli("export", "run/model.onnx", "--target", "ncnn", "--precision", "fp16", "--data", detector.data)
    assert "in the NCNN model" in output
    fp16_size = Path("run/model.fp16_ncnn_model/model.ncnn.bin").stat().st_size
    assert fp16_size < 0.55 * (run.path / "model.ncnn.bin").stat().st_size


@pytest.mark.slow
def test_run_without_its_checkpoint_converts_the_fp32_file_and_no_mixed_precision_file():
    shutil.copytree(STORED_RUN.with_name("run-2") / "run", "run")
    for precision, name in ((None, "model.fp32_ncnn_model"), ("fp16", "model.fp16_ncnn_model")):
        assert export_model("run", target="ncnn", precision=precision).files == ["model.onnx", name]
    with pytest.raises(UserError, match="was exported for --target ort"):
        export_model("run/model.fp16.onnx", target="ncnn")


@pytest.mark.slow
def test_classes_and_tune_apply_to_the_ncnn_model(detector):
    run = export_model(detector.checkpoint_path, target="ncnn", classes="2,0", tune=True, threads=1)
    assert run.manifest.artifacts[run.files[-2]].onnx.tuning
    assert Predictor(run.path).spec.class_count == len(YOLO(run.path).names) == 2


@pytest.mark.slow
def test_fp16_is_rejected_if_a_layer_needs_fp32():
    model = nn.Sequential(create_conv(3, 4), nn.ReLU(), create_conv(4, 4)).eval().requires_grad_(False)
    model[0].weight *= 1e6
    model[2].weight /= 1e6
    torch.save({"model": model, "imgsz": 16}, "large.pt")
    with pytest.raises(UserError, match="cannot keep single layers in FP32"):
        export_model("large.pt", target="ncnn", precision="fp16")


@pytest.mark.slow
def test_pruned_weights_of_a_released_run_convert(detector):
    shutil.copytree(STORED_RUN, ".", dirs_exist_ok=True)
    run = export_model("run", code="detector.py", target="ncnn", prune=True, data=detector.data, max_drop=5)
    assert run.path.name == "model.pruned.fp32_ncnn_model"
    assert run.manifest.artifacts[run.path.name].engine.accuracy.drop <= 5
    assert b" 9=1" in (run.path / "model.ncnn.param").read_bytes()  # a convolution with a fused ReLU


@pytest.mark.slow
def test_optimize_returns_the_ncnn_directory(detector):
    run = optimize_model(detector.checkpoint_path, data=detector.data, target="ncnn", threads=1, time_budget=90)
    assert run.path.name.endswith("_ncnn_model")
    assert run.manifest.artifacts[run.path.name].engine.status == "verified"
    assert len(Predictor(run.path).predict_image(detector.images / "val/0.png").boxes) > 0


@pytest.mark.slow
def test_bench_compare_and_gate_take_the_directory(run, detector):
    (row,) = bench(run.path, seconds=0, device="cpu").rows
    assert (row.runtime, row.precision) == ("ncnn", "fp32")
    assert "Convolution" in row.profile.operators
    assert row.signals.file_bytes == sum(path.stat().st_size for path in run.path.iterdir())

    onnx_row, ncnn_row = compare(run.folder, data=detector.data, seconds=0, device="cpu").models
    assert (onnx_row.runtime, ncnn_row.runtime) == ("onnxruntime", "ncnn")
    assert ncnn_row.accuracy == pytest.approx(onnx_row.accuracy, abs=0.01)

    report = gate(run.path, run.folder, data=detector.data, time_budget=0, device="cpu")
    assert (report.baseline.runtime, report.candidate.runtime) == ("ncnn", "ncnn")
    assert report.accuracy.drop == 0
