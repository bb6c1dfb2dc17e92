"""An exported file records the preprocessing of its checkpoint, and is rebuilt when that changes."""

from pathlib import Path

import pytest
import torch
from helpers import create_tiny_yolo, load_model, save_yolo
from PIL import Image
from torchvision import transforms as T
from ultralytics import YOLO

from repvit_deploy import export_model, predict
from repvit_deploy.data.images import generate_synthetic_image


def test_exported_file_predicts_as_ultralytics_and_records_the_check():
    model = create_tiny_yolo("Classify")
    model.transforms = T.Compose(
        [T.Resize((64, 64), T.InterpolationMode.BICUBIC), T.ToTensor(), T.Normalize([0.5], [0.25])]
    )
    checkpoint = save_yolo(model)
    Image.fromarray(generate_synthetic_image(0, 3, (97, 150)).pixels).save("image.png")
    run = export_model(checkpoint, data="image.png", input="uint8")
    artifact = run.manifest.artifacts["model.onnx"]
    assert artifact.checks[0].stage == "preprocessing against the checkpoint's transforms"
    assert artifact.onnx.metadata.convert_to_spec().preprocessing == load_model(checkpoint).spec.preprocessing
    expected = YOLO(checkpoint)("image.png", imgsz=64)[0].probs.data
    for entry in predict(run.path, "image.png").images[0].top_classes:
        assert entry.score == pytest.approx(float(expected[entry.class_id]), abs=1e-4)


def test_changed_interpolation_rebuilds_the_file_of_the_same_graph():
    source = """from torch import nn
def create_model():
    model = nn.Sequential(nn.Conv2d(3, 2, 1))
    model.pretrained_cfg = dict(mean=[0], std=[1], input_size=[3, 8, 8], interpolation={!r})
    return model
"""
    torch.save(torch.nn.Sequential(torch.nn.Conv2d(3, 2, 1)).state_dict(), "weights.pt")
    graph_hashes = set()
    for interpolation in ("bilinear", "nearest"):
        Path("model.py").write_text(source.format(interpolation))
        manifest = export_model("weights.pt", code="model.py", arch="create_model").manifest
        assert manifest.artifacts["model.onnx"].onnx.metadata.resize.interpolation == interpolation
        graph_hashes.add(manifest.settings.graph_sha256)
    assert len(graph_hashes) == 1
