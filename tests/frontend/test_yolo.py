"""Ultralytics checkpoints load, and `YOLO()` gives the same results from the exported files."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SAMPLES_DIRECTORY, count_onnx_operators, create_tiny_yolo, load_model, save_yolo
from PIL import Image
from torch import nn
from ultralytics import YOLO
from ultralytics.nn.modules import Detect, RepConv, RepVGGDW

from repvit_deploy import UserError, export_model, fuse
from repvit_deploy.data.images import generate_synthetic_image
from repvit_deploy.demo.shapes import generate_scenes
from repvit_deploy.frontend.checkpoint.untrained import initialize_batch_norms


def flatten_result(result):
    """Return the class probabilities, or the five best detections with their keypoints and mask areas."""
    if result.probs is not None:
        return result.probs.data
    columns = [result.boxes.data if result.obb is None else result.obb.data]
    if result.keypoints is not None:
        columns.append(result.keypoints.data.flatten(1))
    if result.masks is not None:
        columns.append(result.masks.data.float().mean((1, 2))[:, None])
    return torch.cat(columns, 1)[:5]


@pytest.mark.parametrize(
    "head_class_name,head_args,end2end,head_option,channel_count",
    [
        ("Detect", (), False, "raw", 1),
        ("Detect", (), True, "nms-free", 3),
        ("Segment", (8, 16), False, "raw", 3),
        ("Segment26", (8, 16), True, "nms-free", 3),
        ("Pose", ([2, 3],), False, "raw", 3),
        ("Pose26", ([2, 3],), True, "nms-free", 3),
        ("OBB", (1,), False, "raw", 3),
        ("OBB26", (1,), True, "raw", 3),
        ("Classify", (), False, "raw", 3),
    ],
)
def test_ultralytics_prediction_from_export_matches_checkpoint(
    head_class_name, head_args, end2end, head_option, channel_count
):
    checkpoint = save_yolo(create_tiny_yolo(head_class_name, head_args, end2end, channel_count))
    exported_path = export_model(checkpoint, head=head_option).path
    image = generate_synthetic_image(9, channel_count, (64, 64)).pixels
    expected = YOLO(checkpoint)(image, imgsz=64, conf=0.05, nms=False if head_option == "nms-free" else None)[0]
    actual = YOLO(exported_path)(image, conf=0.05)[0]
    assert len(flatten_result(expected)) > 0
    assert actual.names == expected.names
    torch.testing.assert_close(flatten_result(actual), flatten_result(expected), rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("dynamic,input_size", [("batch", (64, 64)), ("size", (96, 128)), ("batch,size", (96, 128))])
def test_ultralytics_predicts_and_validates_with_dynamic_export(detector, dynamic, input_size):
    path = export_model(detector.checkpoint_path, dynamic=dynamic).path
    width = input_size[1]
    scenes = generate_scenes(3, width, seed=5)
    images = [np.ascontiguousarray(pixels[: width * 3 // 4, :, ::-1]) for pixels, _ in scenes]
    expected_results = YOLO(detector.checkpoint_path)(images, imgsz=input_size, rect=False)
    for expected, actual in zip(expected_results, YOLO(path)(images, imgsz=128), strict=True):
        torch.testing.assert_close(actual.boxes.data, expected.boxes.data, rtol=1e-3, atol=2e-2)
    assert sum(map(len, expected_results)) > 0

    shutil.copytree(detector.data.parent, "dataset")
    for image_path in Path("dataset/images/val").iterdir():
        Image.open(image_path).resize((64, 48)).save(image_path)
    options = {"data": "dataset/data.yaml", "imgsz": 64, "plots": False, "workers": 0}
    expected_map = YOLO(detector.checkpoint_path).val(rect=False, **options).box.map
    assert YOLO(path).val(rect=False, **options).box.map == pytest.approx(expected_map, abs=0.001)
    assert YOLO(path).val(**options).box.map > 0.4


def test_mid_training_checkpoint_loads_ema(cli):
    model = create_tiny_yolo()
    model.criterion = None
    optimizer_state = torch.optim.AdamW(model.parameters()).state_dict()
    torch.save({"model": None, "ema": model.half(), "optimizer": optimizer_state, "epoch": 3}, "last.pt")
    assert "Weights: 'ema'; batch 1 at 64x64" in cli("fuse", "last.pt")


def test_checkpoint_saved_after_ultralytics_fuse_loads():
    report = fuse(save_yolo(create_tiny_yolo().fuse(verbose=False))).manifest.fuse
    assert report.as_trained.batch_norm_count == 0


@pytest.mark.parametrize("end2end,head_option", [(False, "nms-free"), (True, "raw")])
def test_load_model_rejects_head_that_checkpoint_lacks(end2end, head_option):
    model = create_tiny_yolo(end2end=end2end)
    if end2end:
        model.model[-1].cv2 = model.model[-1].cv3 = None  # `.fuse()` removes these branches.
    with pytest.raises(UserError, match=f"--head {head_option}: "):
        load_model(save_yolo(model), head=head_option)


def test_head_that_stores_parent_forward_loads():
    model = create_tiny_yolo("Segment", (8, 16), end2end=False)
    model.model[-1].detect = Detect.forward  # Older Ultralytics releases store this.
    assert fuse(save_yolo(model)).manifest.fuse.fused.batch_norm_count == 0


def test_fuse_report_separates_unused_head_from_fusion():
    report = fuse(save_yolo(create_tiny_yolo())).manifest.fuse
    assert report.as_trained.flops > report.unused_removed.flops
    assert report.unused_removed.batch_norm_count > 0
    assert report.fused.batch_norm_count == 0


@pytest.mark.parametrize("create_block", [lambda: RepConv(4, 4, bn=True), lambda: RepVGGDW(4)])
def test_ultralytics_multi_branch_block_fuses_to_one_conv(create_block):
    torch.save(initialize_batch_norms(nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), create_block()), 16), "model.pt")
    assert fuse("model.pt", imgsz=16).manifest.fuse.fused.operators == {"conv2d": 2, "relu": 1, "silu": 1}


def test_fuse_rejects_size_that_is_not_multiple_of_stride(cli):
    assert "--imgsz 112x112" in cli("fuse", save_yolo(create_tiny_yolo()), "--imgsz", 100, code=2)


def test_export_preserves_special_characters_in_class_names():
    model = create_tiny_yolo()
    model.names = {0: 'it\'s "[red]"', 1: "猫", 2: "a\\b\n"}
    assert YOLO(export_model(save_yolo(model)).path)(np.zeros((64, 64, 3), np.uint8))[0].names == model.names


@pytest.mark.skipif(not SAMPLES_DIRECTORY.exists(), reason="the samples directory is missing")
def test_sample_export_preserves_map():
    data = shutil.copytree(SAMPLES_DIRECTORY / "bccd", "bccd") + "/data.yaml"
    checkpoint = SAMPLES_DIRECTORY / "yolo26n-repvit-bccd.pt"
    run = export_model(checkpoint, code=SAMPLES_DIRECTORY / "repvit_block.py", data=data)
    assert "BatchNormalization" not in count_onnx_operators(run.path)
    assert run.manifest.fuse.fused.batch_norm_count == 0
    checks = run.manifest.artifacts["model.onnx"].checks
    assert max(part.error for check in checks for part in check.parts.values()) < 1e-4
    metrics = YOLO(run.path).val(data=data, plots=False, workers=0, project="val")
    assert 100 * metrics.box.map == pytest.approx(59.9, abs=0.1)
