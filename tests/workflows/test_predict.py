"""`predict`, and the accuracy of exported files in `compare` and `gate`. They share one exported run."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import torch
from fakes import install_in_process_worker
from faster_coco_eval.core.mask import decode
from helpers import create_tiny_yolo, read_files, save_yolo
from PIL import Image
from ultralytics import YOLO

from repvit_deploy import UserError, compare, export_model, gate, predict
from repvit_deploy.data.images import generate_synthetic_image
from repvit_deploy.demo.shapes import generate_scenes

CLASS_NAMES = ["disc", "square", "ring"]


@pytest.fixture(scope="module")
def run_directory(detector, tmp_path_factory):
    """A run with a `--frame --nms` file, an INT8 file and, as its newest export, an FP32 file."""
    directory = tmp_path_factory.mktemp("predict")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        export_model(detector.checkpoint_path, out="run", nms=True, frame="128x128", data=detector.data)
        export_model("run", precision="int8", data=detector.data, max_drop=3)
        export_model("run")
    return directory / "run"


def save_test_image(path="a.png", size=(128, 64)):
    Path(path).parent.mkdir(exist_ok=True)
    Image.fromarray(generate_synthetic_image(9, 3, size).pixels).save(path)
    return path


@pytest.mark.parametrize("options", [{}, {"nms": True, "frame": "128x64"}])
@pytest.mark.parametrize("head,head_arguments", [("Segment", (8, 16)), ("Pose", ([2, 3],)), ("OBB", (1,))])
def test_predict_matches_ultralytics_in_image_pixels(head, head_arguments, options):
    checkpoint = save_yolo(create_tiny_yolo(head, head_arguments, end2end=False))
    path = export_model(checkpoint, **options).path
    detection = predict(path, save_test_image(), save="annotated").images[0].detections[0]
    expected = YOLO(checkpoint)("a.png", imgsz=64, rect=bool(options), retina_masks=True)[0]
    if head == "OBB":
        np.testing.assert_allclose([*detection.rotated_box, detection.score], expected.obb.data[0, :6], atol=0.05)
    else:
        row = [*detection.box, detection.score, detection.class_id]
        np.testing.assert_allclose(row, expected.boxes.data[0], atol=0.05)
    if head == "Pose":
        np.testing.assert_allclose(detection.keypoints, expected.keypoints.data[0], atol=0.05)
    if head == "Segment":
        mask = decode(detection.mask.model_dump()) > 0
        expected_mask = expected.masks.data[0].numpy() > 0
        assert (mask & expected_mask).sum() > 0.95 * (mask | expected_mask).sum()
    annotated, original = (np.asarray(Image.open(name), int) for name in ("annotated/a.jpg", "a.png"))
    assert annotated.shape == original.shape and np.abs(annotated - original).max() > 100


def test_predict_returns_named_top_classes_for_a_classifier(classifier, cli):
    torch.save(torch.load(classifier.checkpoint_path, weights_only=False) | {"classes": CLASS_NAMES}, "a.pt")
    path = export_model("a.pt", task="classify", normalize="none", input="uint8", batch=2).path
    scenes = generate_scenes(3, 32, seed=9)
    for index, (pixels, _) in enumerate(scenes):
        Image.fromarray(pixels).save(f"{index}.png")
    arguments = "predict", path, ".", "--json", "a.json", "--save", "annotated"
    cli(*arguments)
    top_classes = [image["top_classes"] for image in json.loads(Path("a.json").read_text())["images"]]
    assert [classes[0]["name"] for classes in top_classes] == [CLASS_NAMES[int(rows[0, 0])] for _, rows in scenes]
    assert sum(class_score["score"] for class_score in top_classes[0]) == pytest.approx(1)
    assert "Saved 3 images" in cli(*arguments)  # the images that the first call saved are not inputs


def test_predict_save_never_overwrites_inputs_or_other_outputs(run_directory, cli):
    for name in ("in/a.png", "in/a.jpg", "in/b/a.png"):
        save_test_image(name)
    Path("in/broken.jpg").write_text("no image")
    assert "Skipped 1 unreadable image" in cli("predict", run_directory, "in", "--save", "out")
    assert sorted(read_files("out")) == ["out/a.jpg.jpg", "out/a.png.jpg", "out/b/a.jpg"]
    original_files = read_files("in")
    assert "overwrite the input" in cli("predict", run_directory, "in/a.jpg", "--save", "in", code=2)
    assert "not an image that predict saved" in cli("predict", run_directory, "in/a.png", "--save", "in", code=2)
    assert "cannot be decoded" in cli("predict", run_directory, "in/broken.jpg", code=2)
    assert read_files("in") == original_files


def test_predict_rejects_a_file_without_metadata(run_directory, cli):
    model = onnx.load(run_directory / "model.onnx")
    del model.metadata_props[:]
    onnx.save(model, "bare.onnx")
    assert "holds no description" in cli("predict", "bare.onnx", save_test_image(), code=2)


def test_predict_runs_an_engine_with_its_sidecar_metadata(detector, run_directory, trt):
    engine_path = export_model(detector.checkpoint_path, trt=True, precision="fp32").path
    image_path = detector.images / "val/0.png"
    for suffix in ("", ".json"):
        shutil.copy(f"{engine_path}{suffix}", f"copy.engine{suffix}")
    expected_boxes, actual_boxes = (
        [detection.box for detection in predict(path, image_path).images[0].detections]
        for path in (run_directory, "copy.engine")
    )
    assert expected_boxes
    np.testing.assert_allclose(actual_boxes, expected_boxes, atol=1e-2)
    Path("copy.engine").write_bytes(engine_path.read_bytes() + b" ")
    with pytest.raises(UserError, match="describes another engine"):
        predict("copy.engine", image_path)


def test_compare_lists_all_files_and_selects_the_fastest_within_budget(detector, run_directory, cli):
    model = torch.load(detector.checkpoint_path, weights_only=False)["model"]
    shutil.copy(export_model(save_yolo(model), imgsz=32).path, "small.onnx")
    report = compare(run_directory, "small.onnx", data=detector.data, seconds=0, device="cpu", max_drop=3)
    fp32_row, frame_row, int8_row, small_row = report.models
    assert (fp32_row.name, int8_row.name, frame_row.shape) == ("model.onnx", "model.int8.onnx", (1, 128, 128, 3))
    assert fp32_row.map50_95 > 50 and abs(frame_row.drop) < 3 < small_row.drop
    assert report.fastest == min(report.models[:3], key=lambda row: row.exported_ms).name
    assert all(row.exported_interval_ms[0] <= row.exported_ms <= row.exported_interval_ms[1] for row in report.models)
    assert fp32_row.file_bytes == (run_directory / "model.onnx").stat().st_size
    assert "Agreement" in cli("compare", run_directory, "--data", detector.images, "--seconds", 0, "--device", "cpu")


@pytest.mark.parametrize("dataset_attribute,metric", [("data", "mAP50-95"), ("images", "agreement")])
def test_gate_fails_a_less_accurate_candidate(detector, run_directory, cli, monkeypatch, dataset_attribute, metric):
    install_in_process_worker(monkeypatch)
    untrained_model = create_tiny_yolo()
    untrained_model.names = dict(enumerate(CLASS_NAMES))
    baseline_path = run_directory / "model.onnx"
    options = "--data", getattr(detector, dataset_attribute), "--max-drop", 1, "--max-slowdown", 1e6, "--device", "cpu"
    report_options = "--junit", "a.xml", "--markdown", "a.md"
    cli("gate", baseline_path, baseline_path, *options, *report_options)
    cli("gate", baseline_path, save_yolo(untrained_model), *options, *report_options, code=1)
    test_cases = ElementTree.parse("a.xml").iter("testcase")
    has_failure = {case.get("name"): case.find("failure") is not None for case in test_cases}
    assert has_failure == {"slowdown": False, "accuracy": True}
    assert Path("a.md").read_text().startswith(f"FAIL: {metric} loses")


def test_gate_scores_a_classifier_by_class_directories(classifier, checkpoint, monkeypatch):
    install_in_process_worker(monkeypatch)
    for index, (pixels, rows) in enumerate(generate_scenes(60, 32, seed=9)):
        class_directory = Path(f"dataset/{rows[0, 0]:.0f}")
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(class_directory / f"{index}.png")
    record = torch.load(classifier.checkpoint_path, weights_only=False)
    record["model"][-1].bias.data[0] += 100
    torch.save(record, "biased.pt")
    options = {"data": "dataset", "max_slowdown": 1e6, "device": "cpu", "normalize": "none"}
    report = gate(classifier.checkpoint_path, "biased.pt", **options)
    assert (report.verdict, report.accuracy.metric) == ("fail", "top-1") and report.accuracy.baseline > 90
    with pytest.raises(UserError, match="class counts differ: 3 and 5"):
        gate(classifier.checkpoint_path, checkpoint, **options)
