"""A trained model has the metrics of Ultralytics' `val`, within 0.5 points, and the results of its `predict`."""

import numpy as np
import pytest
import torch
import yaml
from helpers import create_tiny_yolo, save_yolo
from PIL import Image, ImageDraw

from repvit_deploy import export_model
from repvit_deploy.data.dataset import open_dataset
from repvit_deploy.demo.training import create_image_batch, train_model
from repvit_deploy.evaluation.accuracy.evaluator import AccuracyEvaluator
from repvit_deploy.inference.model_inspection import inspect_model_file
from repvit_deploy.inference.predictor import Predictor
from repvit_deploy.tasks.boxes import compute_iou, compute_pairwise_probiou

INPUT_SIZE = 64
CLASS_NAMES = {0: "red", 1: "green", 2: "blue"}
KEYPOINT_SHAPE = [5, 3]
HEADS = {
    "detect": ("Detect", ()),
    "segment": ("Segment", (8, 16)),
    "pose": ("Pose", (KEYPOINT_SHAPE,)),
    "obb": ("OBB", (1,)),
}
STEP_COUNT = 90
# Our metric's prefix, and the attribute of Ultralytics' results.
METRICS = {
    "detect": {"": "box"},
    "segment": {"": "box", "mask ": "seg"},
    "pose": {"": "box", "keypoint ": "pose"},
    "obb": {"rotated ": "box"},
}
PENTAGON = np.array([[-1, -1], [0.4, -1], [1, 0], [0.4, 1], [-1, 1]]) / 2
RECTANGLE = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2


def generate_scene(generator, size):
    """Draw rotated pentagons, which can overlap. Return the pixels, and the class and geometry of each pentagon."""
    height, width = size
    image = Image.new("RGB", (width, height), tuple(generator.integers(0, 90, 3).tolist()))
    objects = []
    for x in generator.permutation([17, 47])[: generator.integers(1, 3)]:
        class_id, angle = generator.integers(3), generator.uniform(0, np.pi / 2)
        center = np.array([x + generator.uniform(-1, 1), generator.uniform(16, height - 16)])
        box_size = generator.uniform([20, 10], [26, 17])
        rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        polygon, corners = (center + (shape * box_size) @ rotation for shape in (PENTAGON, RECTANGLE))
        color = 150 * np.eye(3, dtype=int)[class_id] + generator.integers(0, 105, 3)
        ImageDraw.Draw(image).polygon(polygon.ravel().tolist(), tuple(color.tolist()))
        polygon /= [width, height]
        visibilities = 2 * (generator.random(len(polygon)) > 0.2)
        objects.append(
            {
                "cls": [class_id],
                "bboxes": [*(polygon.min(axis=0) + polygon.max(axis=0)) / 2, *np.ptp(polygon, axis=0)],
                "polygon": polygon,
                "keypoints": np.column_stack([polygon, visibilities]),
                "corners": corners / [width, height],
                "rotated_box": [*center / INPUT_SIZE, *box_size / INPUT_SIZE, angle],
            }
        )
    pixels = np.asarray(image) + generator.normal(0, 8, (height, width, 3))
    return pixels.clip(0, 255).astype(np.uint8), objects


def render_instance_mask(objects):
    mask = Image.new("L", (INPUT_SIZE, INPUT_SIZE))
    for index, labels in enumerate(objects, start=1):
        ImageDraw.Draw(mask).polygon((labels["polygon"] * INPUT_SIZE).ravel().tolist(), index)
    return np.asarray(mask)[2::4, 2::4]


def train_yolo(task, path):
    from ultralytics.cfg import get_cfg

    model = create_tiny_yolo(*HEADS[task], end2end=False, calibrated=False)
    original_args, model.args, model.names = model.args, get_cfg(), CLASS_NAMES

    def compute_loss(scenes):
        batch = {
            name: torch.tensor(np.array([labels[name] for _, objects in scenes for labels in objects])).float()
            for name in ("cls", "bboxes", "keypoints", "rotated_box")
        }
        batch["batch_idx"] = torch.tensor([index for index, (_, objects) in enumerate(scenes) for _ in objects])
        batch["img"] = create_image_batch(scenes)
        if task == "segment":
            batch["masks"] = torch.tensor(np.stack([render_instance_mask(objects) for _, objects in scenes]))
        if task == "obb":
            batch["bboxes"] = batch["rotated_box"]
        return model(batch)[0].sum()

    generator = np.random.default_rng(0)
    scenes = [generate_scene(generator, (INPUT_SIZE, INPUT_SIZE)) for _ in range(500)]
    train_model(model, scenes, compute_loss, STEP_COUNT)
    model.args, model.criterion = original_args, None
    return save_yolo(model, path)


def save_validation_set(task, directory):
    """Save images with several aspect ratios, which the letterbox pads."""
    generator = np.random.default_rng(1)
    label_parts = {"detect": ["bboxes"], "segment": ["polygon"], "pose": ["bboxes", "keypoints"], "obb": ["corners"]}
    for name in ("images", "labels"):
        (directory / name).mkdir()
    for index in range(120):
        pixels, objects = generate_scene(generator, (64 - 8 * (index % 3), 64))
        Image.fromarray(pixels).save(directory / "images" / f"{index}.png")
        rows = [np.concatenate([np.ravel(labels[part]) for part in ["cls", *label_parts[task]]]) for labels in objects]
        np.savetxt(directory / "labels" / f"{index}.txt", rows, "%g")
    config = {"train": "images", "val": "images", "names": CLASS_NAMES}
    config |= {"kpt_shape": KEYPOINT_SHAPE} if task == "pose" else {}
    (directory / "data.yaml").write_text(yaml.safe_dump(config))
    return directory / "data.yaml"


def evaluate_file(model_path, data_path):
    predictor, dataset = Predictor.from_model_file(inspect_model_file(model_path), 1), open_dataset(data_path)
    images = dataset.load_preprocessed_images(dataset.validation, predictor.spec)
    return AccuracyEvaluator(predictor.spec, dataset.validation, dataset).evaluate(predictor, images)


@pytest.fixture(scope="module", params=HEADS)
def task(request):
    return request.param


@pytest.fixture(scope="module")
def checkpoint_path(task, tmp_path_factory):
    torch.manual_seed(0)
    return train_yolo(task, tmp_path_factory.mktemp(task) / "model.pt")


@pytest.mark.slow
def test_predictions_match_ultralytics_predict(tmp_path, task, checkpoint_path):
    from ultralytics import YOLO

    model_path = export_model(checkpoint_path, dynamic="size" if task == "segment" else None, out=tmp_path / "run").path
    options = {"conf": 0.01, "max_det": 3}  # a model with so few training steps has low scores
    predictor, peer = Predictor(model_path, threads=1, **options), YOLO(model_path)
    generator = np.random.default_rng(2)
    matches = []
    for size in [(720, 1280), (480, 640), (333, 401), (64, 64), (50, 100)] * 8:
        pixels, _ = generate_scene(generator, (max(64 * size[0] // size[1], 33), 64))
        frame = np.asarray(Image.fromarray(pixels[..., ::-1]).resize(size[::-1]))
        prediction = predictor.predict_image(frame)
        (result,) = peer.predict(frame, imgsz=INPUT_SIZE, retina_masks=True, verbose=False, **options)
        assert len(prediction) == len(result)
        matches += [is_detection_matching(prediction, result, index) for index in range(len(result))]
    assert len(matches) > 30 and np.mean(matches) >= 0.99


def is_detection_matching(prediction, result, index):
    """Compare detection `index` of both: the same score and class, an IoU of 0.97, and keypoints within a pixel."""
    if result.obb is not None:
        rotated_boxes = prediction.rotated_boxes[[index]].astype(float), result.obb.xywhr[[index]].double().numpy()
        overlap, expected_row = compute_pairwise_probiou(*rotated_boxes).item(), result.obb.data[index].numpy()
    else:
        expected_row = result.boxes.data[index].numpy()
        overlap = compute_iou(np.append(prediction.boxes[index], expected_row[4:])[None], expected_row[None]).item()
    if result.masks is not None:
        mask, expected_mask = prediction.masks[index], result.masks.data[index].numpy() > 0
        overlap = min(overlap, 1 - (mask ^ expected_mask).sum() / max((mask | expected_mask).sum(), 1))
    if result.keypoints is not None and np.abs(prediction.keypoints - result.keypoints.data.numpy())[index].max() > 1:
        return False
    score_and_class = prediction.scores[index], prediction.class_ids[index]
    return overlap >= 0.97 and np.allclose(score_and_class, expected_row[-2:], atol=1e-4)


@pytest.mark.slow
def test_metrics_match_ultralytics_val(tmp_path, task, checkpoint_path):
    from ultralytics import YOLO

    data_path = save_validation_set(task, tmp_path)
    metrics = evaluate_file(export_model(checkpoint_path, out=tmp_path / "run").path, data_path).metrics
    results = YOLO(checkpoint_path).val(
        data=data_path,
        imgsz=INPUT_SIZE,
        rect=False,
        plots=False,
        verbose=False,
        workers=0,
        device="cpu",
        project=tmp_path,
    )
    for prefix, attribute in METRICS[task].items():
        expected, map50_95, map50 = getattr(results, attribute), metrics[f"{prefix}mAP50-95"], metrics[f"{prefix}mAP50"]
        assert 15 < 100 * expected.map < 85  # near 0 or 100, a wrong metric could agree
        assert map50_95.value == pytest.approx(100 * expected.map, abs=0.5)
        assert map50.value == pytest.approx(100 * expected.map50, abs=0.5)
        assert list(map50_95.by_class.values()) == pytest.approx(100 * expected.ap, abs=0.5)
