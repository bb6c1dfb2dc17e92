import numpy as np
import pytest

from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data.annotations import Label
from repvit_deploy.evaluation.accuracy.budget import is_within_budget
from repvit_deploy.evaluation.accuracy.metrics import AveragePrecision
from repvit_deploy.storage.manifest import Accuracy
from repvit_deploy.tasks.boxes import compute_iou
from repvit_deploy.tasks.decoders import create_decoder
from repvit_deploy.tasks.detections import Detections
from repvit_deploy.tasks.label_matching import match_by_overlap

BOXES = np.array([[0, 0, 10, 10, 0.9, 0], [20, 20, 40, 40, 0.8, 1]])


def compute_map_pair(labels, detections):
    """Return mAP50-95 and mAP50. As in Ultralytics' `val`, a perfect class has an AP of 99.5."""
    objects = [Label(int(row[5]), row[:4]) for row in labels]
    matches = {0: match_by_overlap(detections, objects, compute_iou(detections, labels))}
    return tuple(AveragePrecision(np.zeros(1, int), matches, threshold_count).value for threshold_count in (10, 1))


def test_halved_scores_exceed_budget_although_map_is_unchanged():
    halved_boxes = BOXES * [1, 1, 1, 1, 0.5, 1]
    assert compute_map_pair(BOXES, halved_boxes) == pytest.approx((99.5, 99.5))
    task = create_decoder(ModelSpec("detect", (64, 64), class_count=2, head="raw")).task
    agreement = task.compute_agreement([Detections(BOXES, BOXES, 0)], [Detections(halved_boxes, halved_boxes, 0)])
    assert agreement.score_drift == pytest.approx(-50)
    accuracy = Accuracy(metric="mAP", image_count=1, reference=60, value=60, score_drift=agreement.score_drift)
    assert not is_within_budget(accuracy, 1)


def test_map_matches_known_values():
    assert compute_map_pair(BOXES, BOXES[:1]) == pytest.approx((49.75, 49.75))
    smaller_box = np.array([[0, 0, 10, 7.2, 0.9, 0]])  # An IoU of 0.72 passes 5 of the 10 thresholds.
    assert compute_map_pair(BOXES[:1], smaller_box) == pytest.approx((49.75, 99.5))
