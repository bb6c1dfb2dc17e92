"""Custom heads, training wrappers and unusual operators, as found in forks of the YOLO repositories."""

import copy
import json
from pathlib import Path

import fork_code
import numpy as np
import onnx
import pytest
import timm
import torch
from helpers import (
    corrupt_onnx_outputs,
    count_onnx_operators,
    create_bn,
    create_conv,
    create_tiny_yolo,
    load_model,
    run_onnx,
    save_yolo,
)
from PIL import Image
from torch import nn

from repvit_deploy import CheckFailed, compare, export_model, predict
from repvit_deploy.data.images import generate_synthetic_image

FORK_CODE = fork_code.__file__


def save_checkpoint(model):
    torch.save({"model": model.eval(), "imgsz": 32}, "model.pt")
    return Path("model.pt")


def read_onnx_metadata(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def save_test_image():
    """Write a 64x64 image to a.png, and return it as a model input."""
    pixels = generate_synthetic_image(3, 3, (64, 64)).pixels
    Image.fromarray(pixels).save("a.png")
    return torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255


@pytest.mark.parametrize("returns_queries", [False, True])
def test_top_k_head_is_verified_as_unordered_end_to_end_output(monkeypatch, returns_queries):
    model = create_tiny_yolo(end2end=False)
    model.model[-1] = fork_code.TopKHead(model.model[-1], returns_queries)
    corrupt_onnx_outputs(monkeypatch, b"TopK", lambda outputs: [outputs[0][:, ::-1]])
    path = export_model(save_yolo(model), code=FORK_CODE).path
    assert read_onnx_metadata(path)["end2end"] == "True"
    assert export_model().written == []

    expected_box = run_onnx(path, save_test_image())[0, 0, :4].numpy()
    if returns_queries:
        center, size = np.split(expected_box * 64, 2)
        expected_box = np.concatenate([center - size / 2, center + size / 2])
    assert predict(path, "a.png").images[0].detections[0].box == pytest.approx(expected_box.clip(0, 64), abs=1e-3)

    swapped_columns = [1, 0, *range(2, 7 if returns_queries else 6)]
    corrupt_onnx_outputs(monkeypatch, b"TopK", lambda outputs: [outputs[0][..., swapped_columns]])
    with pytest.raises(CheckFailed, match="detections"):
        export_model("yolo.pt", out="corrupted", code=FORK_CODE)


def format_yolo_label(detection, image_size):
    x1, y1, x2, y2 = (coordinate / image_size for coordinate in detection.box)
    return f"{detection.class_id} {(x1 + x2) / 2} {(y1 + y2) / 2} {x2 - x1} {y2 - y1}"


def test_yolov5_detector_exports_predicts_and_evaluates():
    model = fork_code.AnchorModel().eval()
    torch.save({"model": model, "opt": {"imgsz": 64}}, "v5.pt")
    path = export_model("v5.pt", dynamic="size", code=FORK_CODE).path
    images = save_test_image()
    metadata = json.loads(read_onnx_metadata(path)["repvit_deploy"])
    assert (metadata["input"]["size"], metadata["resize"]["method"]) == ([64, 64], "letterbox")
    (output,) = metadata["outputs"]
    assert output["columns"][4:6] == ["objectness", "score of a"]
    assert "ScatterND" not in count_onnx_operators(path)
    larger_images = torch.rand(1, 3, 96, 128)
    torch.testing.assert_close(run_onnx(path, larger_images), model(larger_images)[0])

    detections = predict(path, "a.png", conf=0.1).images[0].detections
    anchors = model(images)[0][0]
    assert detections[0].score == pytest.approx((anchors[:, 4:5] * anchors[:, 5:]).max().item(), abs=1e-5)
    nms_path = export_model("v5.pt", nms=True, conf=0.1, frame="64x64", code=FORK_CODE).path
    nms_boxes = [detection.box for detection in predict(nms_path, "a.png").images[0].detections]
    np.testing.assert_allclose(nms_boxes, [detection.box for detection in detections], atol=1e-3)

    Path("a.txt").write_text("\n".join(format_yolo_label(detection, 64) for detection in detections))
    assert compare("v5.pt", data=".", seconds=0, device="cpu", code=FORK_CODE).models[0].map50 > 80


def test_fuse_reports_unrecognized_model(cli):
    output = cli("fuse", save_checkpoint(nn.Sequential(create_conv(3, 4))))
    assert "Not recognized: Sequential, so images are scaled and cropped to 32x32" in output


def test_distillation_checkpoint_exports_student(cli):
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.distill_model import DistillationModel

    teacher = create_tiny_yolo(end2end=False, calibrated=False)
    student = create_tiny_yolo(end2end=False)
    images = save_test_image()
    expected_shape = student(images)[0].shape
    student.args = get_cfg(overrides={"imgsz": 64})
    torch.save({"ema": copy.deepcopy(DistillationModel(teacher.eval(), copy.deepcopy(student)))}, "last.pt")
    saved_student = torch.load("last.pt", weights_only=False)["ema"].student_model.eval()
    assert "the student in 'ema'" in cli("export", "last.pt", "-o", "run")
    actual = run_onnx("run/model.onnx", images)
    assert actual.shape == expected_shape
    torch.testing.assert_close(actual, saved_student(images)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("arch", [None, "repvit_m0_9"])
def test_repvit_backbone_loads_without_classifier(arch):
    model = timm.create_model("repvit_m0_9").eval()
    images = torch.rand(1, 3, 64, 64)
    torch.save({key: value for key, value in model.state_dict().items() if not key.startswith("head")}, "model.pt")
    features = model.forward_features(images)
    actual = load_model(Path("model.pt"), imgsz=64, arch=arch).module(images)[0]
    torch.testing.assert_close(actual, features.mean((2, 3)) if arch else features)


@pytest.mark.parametrize("variance", [1e5, 65504])
def test_export_warns_about_overflowed_variance(cli, variance):
    model = nn.Sequential(create_conv(3, 4), create_bn())
    model[1].running_var[0] = variance
    output = cli("export", save_checkpoint(model.half()))
    assert "Warning: a variance overflowed FP16 when it was saved, in 1." in output


def test_train_args_override_model_args():
    assert load_model(save_yolo(create_tiny_yolo(), train_args={"imgsz": 96})).spec.imgsz == (96, 96)


def export_and_compare(operation, image_size, **options):
    """Export an `OperatorModel`, assert that the file matches it at `image_size`, and return the file's path."""
    model = fork_code.OperatorModel(operation)
    images = torch.rand(1, 3, *image_size)
    path = export_model(save_checkpoint(model), code=FORK_CODE, **options).path
    torch.testing.assert_close(run_onnx(path, images), model(images), rtol=1e-3, atol=1e-3)
    return path


@pytest.mark.parametrize(
    "operation", ["global_filter", "fourier_conv", "frequency_gate", "amplitude_and_phase", "adaptive_pools"]
)
def test_operator_exports_with_static_size(operation):
    export_and_compare(operation, (32, 32))


@pytest.mark.parametrize("operation", ["strip_pools", "grid_sample", "upsample_to_size", "average_pyramid_pool"])
def test_operator_exports_with_dynamic_size(operation):
    export_and_compare(operation, (96, 160), dynamic="size", imgsz=64)


def test_kernel_computed_from_parameters_becomes_constant():
    assert set(count_onnx_operators(export_and_compare("einsum_kernel", (32, 32)))) == {"Conv", "Relu"}


def test_deformable_conv_raises_opset_to_19():
    model = onnx.load(export_and_compare("deformable_conv", (32, 32)))
    assert (model.opset_import[0].version, model.ir_version) == (19, 9)


def test_dynamic_nms_free_export_returns_at_most_300_rows():
    path = export_model(save_yolo(create_tiny_yolo()), head="nms-free", dynamic="size").path
    assert [run_onnx(path, torch.rand(1, 3, size, size)).shape[1] for size in (64, 256)] == [80, 300]


@pytest.mark.parametrize(
    "operation,arguments,expected_source",
    [("eigendecomposition", (), "eigvalsh("), ("max_pyramid_pool", ("--dynamic", "size", "--imgsz", 96), "pool2d(")],
)
def test_unsupported_operator_is_reported_with_layer_and_line(cli, operation, arguments, expected_source):
    model = nn.Sequential(create_conv(3, 3), fork_code.OperatorModel(operation), nn.ReLU())
    output = cli("export", save_checkpoint(model), "--code", FORK_CODE, *arguments, code=2)
    assert "in the layer 1 " in output
    assert "fork_code.py:" in output
    assert expected_source in output
