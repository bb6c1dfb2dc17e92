"""The accuracy validator checks every output and every class, on enough held-out images."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import LambdaModule, create_conv, create_tiny_yolo, load_model, save_yolo
from PIL import Image

from repvit_deploy import CheckFailed, UserError, compare, export_model
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data.dataset import open_dataset
from repvit_deploy.data.images import generate_synthetic_image
from repvit_deploy.demo.shapes import CLASS_NAMES, generate_scenes
from repvit_deploy.evaluation.accuracy.budget import describe_budget_violations
from repvit_deploy.evaluation.accuracy.image_selection import select_images
from repvit_deploy.evaluation.accuracy.validator import AccuracyValidator
from repvit_deploy.frontend.runners.cpu import TorchRunner
from repvit_deploy.onnx_passes.editor import GraphEditor
from repvit_deploy.workflows.export import fp16


def describe_corruption(spec, forward, corrupt_outputs, image_count=12):
    """Return the budget violations that `corrupt_outputs` causes. Assert that slight noise causes none."""
    images = [generate_synthetic_image(seed, 3, spec.imgsz) for seed in range(image_count)]
    validator = AccuracyValidator(spec, images, forward)
    random = np.random.default_rng(0)

    def run_with_noise(batch):
        return [
            output * (1 + 2e-4 * random.standard_normal(output.shape)).astype(output.dtype) for output in forward(batch)
        ]

    assert describe_budget_violations(validator.measure_accuracy(run_with_noise), 1) == []
    accuracy = validator.measure_accuracy(lambda batch: corrupt_outputs(forward(batch)))
    return " | ".join(describe_budget_violations(accuracy, 1))


def create_corruption(output_index, region, transform):
    def corrupt_outputs(outputs):
        outputs[output_index][region] = transform(outputs[output_index][region])
        return outputs

    return corrupt_outputs


@pytest.mark.parametrize(
    "head,head_arguments,corrupt_outputs,expected_violation",
    [
        ("Segment", (8, 16), create_corruption(1, np.s_[:], lambda masks: -masks), "in masks"),
        ("Segment", (8, 16), create_corruption(0, np.s_[:, 7:], np.zeros_like), "in masks"),
        ("Pose", ([2, 3],), create_corruption(0, np.s_[:, 7::3], lambda x: x + 12), "in keypoints"),
        ("Pose", ([2, 3],), create_corruption(0, np.s_[:, 9::3], lambda score: score / 2), "in keypoint scores"),
        ("OBB", (1,), create_corruption(0, np.s_[:, -1], lambda angle: -angle), "in rotated boxes"),
    ],
)
def test_validator_rejects_corrupted_masks_keypoints_and_angles(
    head, head_arguments, corrupt_outputs, expected_violation
):
    model = load_model(save_yolo(create_tiny_yolo(head, head_arguments, end2end=False)))
    violations = describe_corruption(model.spec, TorchRunner(model.module), corrupt_outputs)
    assert expected_violation in violations
    assert "detections" not in violations  # the boxes alone pass


def test_validator_rejects_zeroed_scores_next_to_pixel_boxes():
    def generate_rows(batch):
        random = np.random.default_rng(int(batch.sum()))
        return [random.random((1, 50, 5), np.float32) * np.float32([640, 640, 640, 640, 1])]

    zero_scores = create_corruption(0, np.s_[..., 4], np.zeros_like)
    violations = describe_corruption(ModelSpec("other", (8, 8)), generate_rows, zero_scores)
    assert "slice 4 on axis 2" in violations and "agreement" not in violations


def test_validator_checks_every_value_of_a_regressor():
    torch.save(torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()), "color.pt")
    regressor_spec = load_model(Path("color.pt"), imgsz=16).spec
    classifier_spec = load_model(Path("color.pt"), imgsz=16, task="classify").spec

    def compute_mean_color(batch):
        return [batch.mean((2, 3)) + np.float32([9, 0, 0])]

    reduce_blue = create_corruption(0, np.s_[:, 2], lambda blue: blue * 0.9)
    assert "slice 2 on axis 1" in describe_corruption(regressor_spec, compute_mean_color, reduce_blue)
    assert describe_corruption(classifier_spec, compute_mean_color, reduce_blue) == ""


def test_validator_rejects_a_lost_rare_label_in_an_integer_output():
    labels = np.full((1, 64, 64), 100)
    labels[0, :4, :4] = 101
    images = [generate_synthetic_image(0, 3, (8, 8))]
    validator = AccuracyValidator(ModelSpec("other", (8, 8)), images, lambda _: [labels])
    (violation,) = describe_budget_violations(validator.measure_accuracy(lambda _: [np.full((1, 64, 64), 100)]), 1)
    assert "class 101" in violation
    assert validator.decoder.compute_errors([labels], [labels + 1]) == {"output0": 1.0}


def compute_label_map(module, images):
    return module.b(module.a(images).relu()).argmax(1)


def test_label_map_model_exports_in_fp16():
    model = LambdaModule(compute_label_map, a=create_conv(3, 16), b=create_conv(16, 19, 1, bias=False))
    torch.save(model, "labels.pt")
    artifact = export_model("labels.pt", imgsz=64, precision="fp16", trust=True).manifest.artifacts["model.fp16.onnx"]
    assert 99 < artifact.onnx.fp16.value < 100


def test_rare_class_is_selected_and_its_loss_is_rejected():
    """Defects, which are class 1, are 0.8% of the images."""
    Path("parts").mkdir()
    random = np.random.default_rng(0)
    for index in range(4000):
        pixels = random.integers(0, 100, (4, 4, 3), np.uint8)
        pixels[0, 0] = 255 if index % 125 == 0 else 0
        Image.fromarray(pixels).save(f"parts/{index}.png")

    def classify_batch(batch):
        return [np.float32([[2, 8 * batch.max() - 4]])]

    spec = ModelSpec("classify", (4, 4), head="classifier", class_count=2)
    selection = select_images(spec, open_dataset(Path("parts")), classify_batch, 128, max_drop=1)
    assert (len(selection.calibration.paths), len(selection.held_out.paths)) == (128, 500)
    for subset in (selection.calibration, selection.held_out):
        assert sum(image.pixels.max() == 255 for image in subset) >= 10
    validator = AccuracyValidator(spec, selection.held_out, classify_batch)
    accuracy = validator.measure_accuracy(lambda batch: classify_batch(batch.clip(max=0.4)))
    assert accuracy.drop < 5
    assert any("class 1" in violation for violation in describe_budget_violations(accuracy, 5))


def test_validator_rejects_the_loss_of_one_of_300_box_classes():
    def detect_every_class(batch):
        dense = np.zeros((1, 4 + 300, 300), np.float32)
        dense[0, :4] = 8
        dense[0, 4:] = 0.9 * np.eye(300)
        return [dense]

    spec = ModelSpec("detect", (16, 16), head="raw", class_count=300)
    remove_class = create_corruption(0, np.s_[:, 4 + 7], np.zeros_like)
    violations = describe_corruption(spec, detect_every_class, remove_class, image_count=6)
    assert "the boxes of class 7" in violations and "FP32's detections" not in violations


@pytest.mark.parametrize(
    "image_count,duplicate_count,expected_message",
    [
        (2, 0, "at least 10 held-out images"),
        (40, 0, "at least 34 held-out images, but --data has 26"),
        (30, 4, r"held-out images, but --data has \d\d?\. "),
    ],
)
def test_export_rejects_too_few_unique_held_out_images(classifier, image_count, duplicate_count, expected_message):
    Path("few").mkdir()
    for index, (pixels, _) in enumerate(generate_scenes(image_count, 32, seed=3)):
        for copy_index in range(duplicate_count + 1):
            Image.fromarray(pixels).save(f"few/{index}-{copy_index}.{'bmp' if copy_index % 2 else 'png'}")
    with pytest.raises(UserError, match=expected_message):
        export_model(classifier.checkpoint_path, precision="int8", data="few")


def test_export_rejects_mostly_blank_calibration_images(classifier):
    shutil.copytree(classifier.data.parent, "set")
    for index, path in enumerate(sorted(Path("set/images/train").iterdir())[:80]):
        Image.new("RGB", (32, 32), (index, 0, 0)).save(path)
    with pytest.raises(UserError, match=r"80 of the calibration images .* are blank"):
        export_model(classifier.checkpoint_path, precision="int8", data="set/data.yaml", normalize="none")


def test_compare_matches_dataset_classes_by_name(detector):
    def measure_map(class_names):
        Path("set/data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {class_names}")
        return compare(detector.checkpoint_path, data="set/data.yaml", seconds=0, device="cpu").models[0].map50_95

    shutil.copytree(detector.data.parent, "set")
    expected_map = measure_map([CLASS_NAMES[0], CLASS_NAMES[1], "hoop"])  # the last class is renamed
    for path in Path("set/labels/val").iterdir():
        path.write_text("".join(f"{(int(row[0]) + 1) % 3}{row[1:]}\n" for row in path.read_text().splitlines()))
    assert measure_map(["Ring", "disc", "square"]) == expected_map > 70
    with pytest.raises(UserError, match="hoop are not the model's"):
        measure_map(["hoop", "disc", "square"])


@pytest.mark.parametrize("head", ["raw", "nms-free"])
@pytest.mark.parametrize("has_data", [False, True])
def test_export_rejects_fp16_that_shifts_boxes_by_1_percent(detector, monkeypatch, head, has_data):
    original_convert = fp16.convert_to_fp16
    options = {"precision": "fp16", "head": head, "data": detector.data if has_data else None}

    def convert_with_shift(*arguments, **keywords):
        editor = GraphEditor(original_convert(*arguments, **keywords))
        shift = np.float32([0.7, 0.7, 0, 0, 0, 0, 0])[:, None] if head == "raw" else np.float32([0.7] * 4 + [0, 0])
        editor.graph.outputs[0] = editor.add_node("Add", editor.graph.outputs[0], editor.add_constant(shift))
        return editor.build_model()

    run = export_model(detector.checkpoint_path, out="correct", **options)
    assert run.manifest.artifacts["model.fp16.onnx"].onnx.fp16.drop < 0.2
    monkeypatch.setattr(fp16, "convert_to_fp16", convert_with_shift)
    with pytest.raises(CheckFailed, match="points of agreement with FP32's detections"):
        export_model(detector.checkpoint_path, out="shifted", **options)
