"""`--nms` and `--frame`."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from helpers import count_onnx_operators, create_tiny_yolo, save_yolo
from ultralytics import YOLO

from repvit_deploy import CheckFailed, compare, export_model
from repvit_deploy.backends.onnxruntime.runner import OrtRunner
from repvit_deploy.backends.openvino.runner import OpenVinoRunner
from repvit_deploy.core.image_ops import resize_bilinear
from repvit_deploy.core.spec import ModelSpec, Nms
from repvit_deploy.demo.shapes import generate_scenes
from repvit_deploy.onnx_passes import letterbox, nms
from repvit_deploy.onnx_passes.editor import parse_model, serialize_model
from repvit_deploy.tasks.boxes import compute_iou, compute_probiou
from repvit_deploy.tasks.decoders import create_decoder
from repvit_deploy.tasks.decoders.raw import RawDecoder
from repvit_deploy.workflows.export import nms_limits

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def generate_bgr_frames(size, count=12):
    height, width = size
    square_size = max(size), max(size)
    scenes = generate_scenes(count, 64, seed=7)
    return [resize_bilinear(pixels, square_size)[:height, :width, ::-1].copy() for pixels, _ in scenes]


def generate_overlapping_predictions(seed, spec, anchor_count=150):
    """Return the raw predictions for 2 images, with chains of overlapping boxes and one extra column."""
    generator = np.random.default_rng(seed)
    centers = generator.uniform(0, 30, (2, 2, anchor_count))
    sizes = generator.uniform(15, 25, (2, 2, anchor_count))
    scores = generator.random((2, spec.class_count, anchor_count)) ** (2 + seed)
    extras = generator.uniform(-1, 1, (2, 1, anchor_count))
    return np.concatenate([centers, sizes, scores, extras], axis=1).astype(np.float32)


def build_nms_model(spec, input_shape, static_shapes):
    tensor_type = f"float[{', '.join(map(str, input_shape))}]"
    text = f'<ir_version: 8, opset_import: ["": 18]> g ({tensor_type} x) => ({tensor_type} y) {{y = Identity(x)}}'
    return serialize_model(nms.add_nms(ir.from_proto(onnx.parser.parse_model(text)), spec, static_shapes))


def replace_nms_settings(spec, **settings):
    return replace(spec, nms=replace(spec.nms, **settings))


def run_reference_nms(spec, predictions):
    """Return the detections of the numpy implementation, zero-padded to `max_det` rows."""
    padded_detections = []
    for image_predictions in predictions:
        rows = RawDecoder(spec).select_rows(image_predictions, spec.nms.conf)
        padded_detections.append(np.pad(rows, ((0, spec.nms.max_det - len(rows)), (0, 0))))
    return np.stack(padded_detections)


def run_single_round_nms(spec, predictions):
    model = build_nms_model(replace_nms_settings(spec, rounds=1), predictions.shape, static_shapes=True)
    return OrtRunner(model)(predictions)[0]


@pytest.mark.parametrize("create_runner", [OrtRunner, partial(OpenVinoRunner, strict_precision=True)])
@pytest.mark.parametrize(
    "task,settings,static_shapes",
    [
        ("segment", {}, False),
        ("segment", {"max_det": 7}, False),
        ("segment", {"rounds": 16, "candidates": 256}, True),
        ("obb", {"candidates": 3840, "iou": 0.4}, False),
        ("obb", {"candidates": 256, "conf": 0.99}, True),
    ],
)
def test_graph_nms_matches_numpy_nms(create_runner, task, settings, static_shapes):
    spec = ModelSpec(task, (64, 64), class_count=3, nms=Nms(**{"iou": 0.5} | settings))
    runner = create_runner(build_nms_model(spec, ("batch", 8, "anchors"), static_shapes))
    for seed in range(4):
        predictions = generate_overlapping_predictions(seed, spec)
        if seed == 0:
            predictions[0, 4:7] = 0  # One image of the batch has no detections.
        np.testing.assert_allclose(runner(predictions)[0], run_reference_nms(spec, predictions), atol=1e-5)


def test_reference_nms_matches_torchvision():
    from torchvision.ops import batched_nms

    spec = ModelSpec("detect", (64, 64), class_count=3, nms=Nms(iou=0.5))
    predictions = torch.from_numpy(generate_overlapping_predictions(0, spec)[0, :7])
    scores, class_ids = predictions[4:].max(0)
    centers = predictions[:2].T
    half_sizes = predictions[2:4].T / 2
    indices = batched_nms(torch.cat([centers - half_sizes, centers + half_sizes], 1), scores, class_ids, 0.5)
    np.testing.assert_array_equal(RawDecoder(spec).select_rows(predictions.numpy(), 0)[:, 4], scores[indices])


def test_reference_probiou_matches_ultralytics():
    from ultralytics.utils.metrics import batch_probiou

    spec = ModelSpec("detect", (64, 64), class_count=3)
    rotated_boxes = generate_overlapping_predictions(1, spec)[0, [0, 1, 2, 3, 7]].T
    rows = np.pad(rotated_boxes, ((0, 0), (6, 0)))
    np.testing.assert_allclose(compute_probiou(rows, rows), batch_probiou(rotated_boxes, rotated_boxes), atol=2e-3)


INCORRECT_NMS_FUNCTIONS = {
    "low iou": lambda spec, predictions: run_reference_nms(replace_nms_settings(spec, iou=0.45), predictions),
    "high iou": lambda spec, predictions: run_reference_nms(replace_nms_settings(spec, iou=0.55), predictions),
    "high conf": lambda spec, predictions: run_reference_nms(replace_nms_settings(spec, conf=0.4), predictions),
    "low conf": lambda spec, predictions: run_reference_nms(replace_nms_settings(spec, conf=0.1), predictions),
    "single round": run_single_round_nms,
    "reversed order": lambda spec, predictions: run_reference_nms(spec, predictions)[:, ::-1],
    "no detections": lambda spec, predictions: 0 * run_reference_nms(spec, predictions),
}


@pytest.mark.parametrize("defect", INCORRECT_NMS_FUNCTIONS)
def test_verification_rejects_incorrect_nms(defect):
    spec = ModelSpec("detect", (64, 64), head="nms", class_count=3, nms=Nms(iou=0.5))
    decoder = create_decoder(spec)
    predictions = generate_overlapping_predictions(3, spec)
    expected = [run_reference_nms(spec, predictions), predictions]
    actual = [INCORRECT_NMS_FUNCTIONS[defect](spec, predictions)]
    assert max(decoder.compute_errors(expected, expected[:1]).values()) < 1e-6
    assert max(decoder.compute_errors(expected, actual).values()) > 1e-3


@pytest.mark.parametrize("frame_size", [(90, 160), (131, 97), (40, 56)])
def test_frame_export_matches_ultralytics_boxes(detector, frame_size):
    runner = OrtRunner(str(export_model(detector.checkpoint_path, frame=frame_size, nms=True).path))
    reference_model = YOLO(detector.checkpoint_path)
    best_ious = []
    for frame in generate_bgr_frames(frame_size):
        (rows,) = runner(frame[None])[0]
        assert rows.shape == (300, 6)
        detection_count = np.count_nonzero(rows[:, 4])
        assert not rows[detection_count:].any()
        expected_rows = reference_model(frame, imgsz=64)[0].boxes.data.numpy()
        ious = compute_iou(expected_rows, rows[:detection_count])
        best_ious += [*ious.max(axis=0, initial=0), *ious.max(axis=1, initial=0)]
    assert len(best_ious) > 20
    assert np.mean(np.array(best_ious) >= 0.97) >= 0.97


@pytest.mark.parametrize(
    "head_class,head_arguments,result_attribute",
    [("Detect", (), "boxes"), ("Segment", (8, 16), "masks"), ("Pose", ([2, 3],), "keypoints"), ("OBB", (1,), "obb")],
)
def test_nms_export_loads_in_ultralytics_and_compiles(head_class, head_arguments, result_attribute):
    checkpoint = save_yolo(create_tiny_yolo(head_class, head_arguments, end2end=False))
    frame = generate_bgr_frames((64, 64))[0]
    onnx_path = export_model(checkpoint, nms=True).path
    expected = getattr(YOLO(checkpoint)(frame, imgsz=64)[0], result_attribute).data
    actual = getattr(YOLO(onnx_path)(frame, imgsz=64)[0], result_attribute).data
    assert len(expected) > 0
    metadata_json = parse_model(onnx_path.read_bytes()).metadata_props["repvit_deploy"]
    assert json.loads(metadata_json)["nms"]["algorithm"] == ("fast" if head_class == "OBB" else "greedy")
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-2)

    pytest.importorskip("tensorrt_rtx")
    run = export_model(checkpoint, nms=True, frame="90x160", trt=True, dynamic="batch")
    assert run.path.suffix == ".engine"
    assert "NonMaxSuppression" not in count_onnx_operators(run.folder / "model.fp16.onnx")


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"precision": "int8", "nms": True, "frame": "96x96", "dynamic": "batch"}, marks=pytest.mark.slow),
        pytest.param(
            {"precision": "int8", "nms": True, "frame": "96x96", "target": "openvino"}, marks=pytest.mark.slow
        ),
        pytest.param({"precision": "fp16", "nms": True, "dynamic": "batch,size"}, marks=pytest.mark.slow),
        {"head": "nms-free", "frame": "128x128", "channel_order": "rgb", "batch": 2},
        {"frame": "64x64"},
    ],
)
def test_frame_and_nms_combine_with_other_options(detector, options):
    path = export_model(detector.checkpoint_path, data=detector.data, max_drop=3, **options).path
    assert compare(path, data=detector.data, seconds=0, device="cpu").models[0].map50 > 60


def test_engine_with_frame_and_nms_is_verified_against_checkpoint(detector, trt):
    options = {"nms": True, "frame": "90x160", "trt": True, "data": detector.data}
    run = export_model(detector.checkpoint_path, out="valid", **options)
    assert run.manifest.artifacts[run.path.name].engine.status == "verified"

    def remove_first_detection(engine, outputs):
        return [np.pad(outputs[0][:, 1:], ((0, 0), (0, 1), (0, 0)))]

    trt.corrupt_outputs = remove_first_detection
    with pytest.raises(CheckFailed, match="choice of boxes"):
        export_model(detector.checkpoint_path, out="invalid", **options)


def test_verification_rejects_empty_nms_when_samples_have_no_detections(detector, monkeypatch):
    run = export_model(detector.checkpoint_path, nms=True, conf=0.9999)
    assert len(run.manifest.artifacts["model.onnx"].checks) == 5

    def add_empty_keep_mask(builder, corner_boxes, scores, class_ids):
        return builder._add_node("Mul", scores, 0)

    monkeypatch.setattr(nms._NmsBuilder, "_add_operator_nms", add_empty_keep_mask)
    with pytest.raises(CheckFailed, match="with --conf"):
        export_model(detector.checkpoint_path, nms=True, conf=0.9999, out="invalid")


def test_verification_rejects_incorrect_letterbox_padding(detector, monkeypatch):
    monkeypatch.setattr(letterbox, "LETTERBOX_PAD_VALUE", 0)
    with pytest.raises(CheckFailed, match="differs from the reference by 114 gray levels"):
        export_model(detector.checkpoint_path, frame="90x160")


def test_nms_limits_grow_with_images_up_to_maximum(monkeypatch):
    checkpoint = save_yolo(create_tiny_yolo(end2end=False))
    options = {"nms": True, "target": "trt", "precision": "fp32"}
    monkeypatch.setattr(nms_limits, "_MIN_CANDIDATES", 8)
    report = export_model(checkpoint, imgsz=512, max_det=200, **options).manifest.artifacts["model.onnx"].onnx
    assert report.metadata.nms.candidates >= 2 * report.nms_requirements.candidates >= 400
    monkeypatch.setattr(nms_limits, "MAX_TOP_K", 100)
    with pytest.raises(CheckFailed, match="Raise --conf"):
        export_model(checkpoint, **options)


@pytest.mark.parametrize(
    "arguments,expected_message",
    [
        (("--conf", 0.5), "need --nms"),
        (("--nms", "--head", "nms-free"), "Use --head raw"),
        (("--frame", "720x1280", "--dynamic", "size"), "only with --dynamic batch"),
        (("--frame", "99999x99999"), "over the limit"),
        (("--nms", "--iou", 70), "--iou"),
    ],
)
def test_export_rejects_invalid_frame_and_nms_options(detector, cli, arguments, expected_message):
    assert expected_message in cli("export", detector.checkpoint_path, *arguments, code=2)


def test_export_rejects_nms_for_classifier(checkpoint, cli):
    assert "for models that give boxes" in cli("export", checkpoint, "--nms", code=2)


def test_documented_consumer_detects_labeled_objects(detector):
    examples = re.findall(r"```python\n(.*?)```", (DOCS_DIRECTORY / "consuming.md").read_text(), re.DOTALL)
    (source,) = [example for example in examples if "import onnxruntime" in example]
    assert "repvit_deploy import" not in source
    assert "torch" not in source
    namespace = {}
    exec(source, namespace)
    consumer = namespace["Detector"](str(export_model(detector.checkpoint_path, frame="128x128", nms=True).path))
    pixels, labels = generate_scenes(1, 64, seed=7)[0]

    detections = consumer(resize_bilinear(pixels, (128, 128))[..., ::-1].copy())

    # Compare the class name and the image quadrant of each box center.
    class_names = ["disc", "square", "ring"]
    actual = {(name, int((box[0] + box[2]) / 128), int((box[1] + box[3]) / 128)) for name, _, box in detections}
    assert actual == {(class_names[int(class_id)], int(2 * x), int(2 * y)) for class_id, x, y, _, _ in labels}
