"""Real architectures match their checkpoints on NCNN, in `YOLO()` too."""

import numpy as np
import pytest
import torch
from helpers import SAMPLES_DIRECTORY, create_tiny_yolo, save_yolo
from ultralytics import YOLO

from repvit_deploy import export_model
from repvit_deploy.backends.ncnn.runner import NcnnRunner
from repvit_deploy.data.images import generate_synthetic_image

requires_samples = pytest.mark.skipif(not SAMPLES_DIRECTORY.is_dir(), reason="the shared samples are absent")


def get_result_values(result):
    """Return the class probabilities, or the five best detections with their keypoints and mask areas."""
    if result.probs is not None:
        return result.probs.data
    columns = [result.boxes.data if result.obb is None else result.obb.data]
    if result.keypoints is not None:
        columns.append(result.keypoints.data.flatten(1))
    if result.masks is not None:
        columns.append(result.masks.data.float().mean((1, 2))[:, None])
    return torch.cat(columns, 1)[:5]


def get_largest_error(run):
    (check,) = run.manifest.artifacts[run.path.name].checks
    error = max(deviation.error for deviation in check.parts.values())
    print(f"{run.path.name}: relative error {error:.1e}")
    return error


@pytest.mark.parametrize(
    "head,head_args,end2end",
    [
        ("Pose", ([2, 3],), False),
        pytest.param("Pose", ([17, 2],), False, marks=pytest.mark.slow),
        pytest.param("Pose26", ([17, 3],), True, marks=pytest.mark.slow),
        pytest.param("Detect", (), False, marks=pytest.mark.slow),
        pytest.param("Segment", (8, 16), False, marks=pytest.mark.slow),
        pytest.param("Segment26", (8, 16), True, marks=pytest.mark.slow),
        pytest.param("OBB", (1,), False, marks=pytest.mark.slow),
        pytest.param("OBB26", (1,), True, marks=pytest.mark.slow),
        pytest.param("Classify", (), False, marks=pytest.mark.slow),
    ],
)
def test_ultralytics_prediction_from_ncnn_model_matches_checkpoint(head, head_args, end2end):
    model = create_tiny_yolo(head, head_args, end2end)
    model.names = {0: "no", 1: "café: #1", 2: "猫🐈"}
    checkpoint = save_yolo(model)
    run = export_model(checkpoint, target="ncnn")
    assert get_largest_error(run) < 1e-4
    image = generate_synthetic_image(9, 3, (64, 64)).pixels
    expected = YOLO(checkpoint)(image, imgsz=64, conf=0.05)[0]
    actual = YOLO(run.path)(image, conf=0.05)[0]
    assert len(get_result_values(expected)) > 0
    assert actual.names == expected.names
    torch.testing.assert_close(get_result_values(actual), get_result_values(expected), rtol=1e-3, atol=2e-3)


@pytest.mark.slow
@requires_samples
@pytest.mark.parametrize(
    "checkpoint,code", [("yolo26n-repvit-bccd.pt", "repvit_block.py"), ("yolov5n-coco.pt", "anchor_head.py")]
)
def test_trained_detector_matches_checkpoint(checkpoint, code):
    run = export_model(SAMPLES_DIRECTORY / checkpoint, code=SAMPLES_DIRECTORY / code, target="ncnn", imgsz=320)
    assert get_largest_error(run) < 1e-4


@pytest.mark.slow
@requires_samples
def test_repvit_classifier_matches_the_logits_of_its_authors():
    run = export_model(SAMPLES_DIRECTORY / "repvit_m0_9_official.pth", target="ncnn")
    assert get_largest_error(run) < 1e-4
    expected = np.load(SAMPLES_DIRECTORY / "repvit_m0_9_official_expected.npz")
    (logits,) = NcnnRunner(run.path)(expected["input"][:1])
    np.testing.assert_allclose(logits, expected["logits"][:1], atol=1e-4 * np.abs(expected["logits"]).max())
