"""The arrays of a `Prediction` for each task, and their conversion to records, supervision and drawings."""

import math
import pickle

import numpy as np
import pytest
from faster_coco_eval.core import mask as coco_masks

from repvit_deploy import Predictor, UserError
from repvit_deploy.core.image_ops import resize_bilinear
from repvit_deploy.core.spec import ModelSpec, Preprocessing
from repvit_deploy.tasks.drawing import get_class_color
from repvit_deploy.tasks.instance_masks import InstanceMasks

FRAME = np.zeros((256, 512, 3), np.uint8)  # 8 times the size of its content in the input, which starts at y = 16
EXTRAS = {"detect": [], "segment": [1], "pose": [28, 30, 0.9, 36, 34, 0.1], "obb": [math.pi / 2]}


def predict_task(task, score=0.9):
    """Return the prediction of one 16x8 box at the center. The model's outputs are then overwritten."""
    outputs = [np.float32([32, 32, 16, 8, 0, score, *EXTRAS[task]])[None, :, None]]
    if task == "segment":
        outputs.append(np.tile(np.float32([1] * 8 + [-1] * 8), (1, 1, 16, 1)))  # the left half
    spec = ModelSpec(
        task,
        (64, 64),
        head="raw",
        class_count=2,
        class_names=("cat", "dog"),
        keypoint_shape=(2, 3),
        preprocessing=Preprocessing("letterbox"),
    )
    prediction = Predictor.from_function(spec, lambda _: outputs).predict_image(FRAME)
    for output in outputs:
        output[...] = 0
    return prediction


def test_boxes_and_keypoints_are_in_image_pixels():
    prediction = pickle.loads(pickle.dumps(predict_task("pose")))
    assert prediction.boxes.tolist() == [[192, 96, 320, 160]]
    np.testing.assert_allclose(prediction.keypoints, [[[224, 112, 0.9], [288, 144, 0.1]]])
    assert prediction.masks is prediction.rotated_boxes is prediction.probabilities is None
    assert prediction.to_record().detections[0].keypoints == prediction.keypoints[0].tolist()
    assert prediction.draw_annotations()[[112, 144], [224, 288]].tolist() == [list(get_class_color(1)), [0, 0, 0]]


def test_mask_is_cropped_to_its_box():
    prediction = predict_task("segment")
    expected = np.zeros((1, 256, 512), bool)
    expected[:, 96:160, 192:256] = True
    np.testing.assert_array_equal(prediction.masks, expected)
    np.testing.assert_array_equal(prediction.to_supervision().mask, expected)
    assert prediction.draw_annotations()[128, [220, 290]].any(axis=1).tolist() == [True, False]


def test_rotated_box_has_its_bounding_box_and_corners():
    prediction = predict_task("obb")
    np.testing.assert_allclose(prediction.rotated_boxes, [[256, 128, 128, 64, math.pi / 2]])
    np.testing.assert_allclose(prediction.boxes, [[224, 64, 288, 192]], atol=1e-3)
    corners = prediction.to_supervision().data["xyxyxyxy"]
    np.testing.assert_allclose(corners, [[[288, 64], [288, 192], [224, 192], [224, 64]]], atol=1e-3)
    assert prediction.draw_annotations()[128, [192, 224]].any(axis=1).tolist() == [False, True]


@pytest.mark.parametrize("task", EXTRAS)
def test_prediction_without_detections_has_empty_arrays(task):
    prediction = predict_task(task, score=0.1)
    extras = {"segment": prediction.masks, "pose": prediction.keypoints, "obb": prediction.rotated_boxes}
    expected_shape = {"segment": (0, 256, 512), "pose": (0, 2, 3), "obb": (0, 5), "detect": (0, 4)}[task]
    assert extras.get(task, prediction.boxes).shape == expected_shape
    assert prediction.to_record().detections == [] and len(prediction.to_supervision()) == 0
    assert not prediction.draw_annotations().any()


@pytest.mark.parametrize("task", EXTRAS)
def test_supervision_counts_and_labels_detections(task):
    import supervision

    detections = predict_task(task).to_supervision()
    zone = supervision.PolygonZone(np.array([[100, 0], [400, 0], [400, 250], [100, 250]]))
    assert detections[zone.trigger(detections)]["class_name"].tolist() == ["dog"]
    assert detections.class_id.tolist() == [1] and detections.confidence == pytest.approx([0.9])


def test_drawing_copies_the_image_and_rejects_another_size():
    prediction = predict_task("detect")
    annotated_image = prediction.draw_annotations()
    assert annotated_image[128, [192, 256]].tolist() == [list(get_class_color(1)), [0, 0, 0]]
    assert annotated_image[82:94, 192:220].min(axis=2).max() > 200  # the label's white text
    assert not FRAME.any()
    with pytest.raises(UserError, match="256x512"):
        prediction.draw_annotations(FRAME[:100])


def test_classifier_has_probabilities_and_top_classes():
    spec = ModelSpec("classify", (8, 8), head="classifier", class_count=2, class_names=("cat", "dog"))
    prediction = Predictor.from_function(spec, lambda _: [np.log(np.float32([[2, 6]]))]).predict_image(FRAME)
    assert prediction.probabilities == pytest.approx([0.25, 0.75])
    assert [class_score.name for class_score in prediction.to_record().top_classes] == ["dog", "cat"]
    assert prediction.to_supervision().get_top_k(1)[0].tolist() == [1]
    assert prediction.to_record().detections is None and prediction.draw_annotations().any()


@pytest.mark.parametrize("bias", [-9, 0, 9])
def test_masks_match_full_image_upsampling_and_coco_encoding(bias):
    generator = np.random.default_rng(0)
    prototypes = (generator.normal(size=(1, 12, 16)) + bias).astype(np.float32)
    boxes = np.float32([[0, 0, 200, 150], [10.2, 0, 90.7, 150], [33.5, 20.5, 34.5, 140], [50, 50, 50, 60]])
    masks = InstanceMasks(np.ones((4, 1), np.float32), prototypes, (0, 0, 200, 150), boxes, (150, 200))
    logits = resize_bilinear(prototypes[0], (150, 200))
    y, x = np.indices(logits.shape)
    for index, (mask, (left, top, right, bottom)) in enumerate(zip(masks.decode_masks(), boxes, strict=True)):
        expected = (logits > 0) & (x >= left) & (x < right) & (y >= top) & (y < bottom)
        assert not ((mask != expected) & (np.abs(logits) > 1e-4)).any()
        assert (
            masks.encode_mask(index).counts == coco_masks.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
        )
