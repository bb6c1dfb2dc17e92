import numpy as np

from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.tasks.detections import Detections
from repvit_deploy.tasks.registry import create_detection_task

POSE_TASK = create_detection_task(ModelSpec("pose", (64, 64), head="raw", class_count=1, keypoint_shape=(1, 2)))


def measure_keypoint_loss(reference_rows, candidate_rows):
    reference, candidate = (Detections(rows, rows, 0.0) for rows in map(np.array, (reference_rows, candidate_rows)))
    return POSE_TASK.compute_agreement([reference], [candidate]).losses["keypoints"]


def test_anchors_with_equal_clipped_boxes_are_matched_by_their_keypoints():
    reference_rows = [[0, 0, 64, 64, 0.901, 0, 10, 10], [0, 0, 64, 64, 0.900, 0, 50, 50]]
    candidate_rows = [[0, 0, 64, 64, 0.901, 0, 50, 50], [0, 0, 64, 64, 0.900, 0, 10, 10]]
    assert measure_keypoint_loss(reference_rows, candidate_rows) == 0


def test_keypoints_that_are_swapped_between_different_boxes_are_a_loss():
    reference_rows = [[0, 0, 64, 64, 0.901, 0, 10, 10], [0, 0, 60, 64, 0.900, 0, 50, 50]]
    candidate_rows = [[0, 0, 64, 64, 0.901, 0, 50, 50], [0, 0, 60, 64, 0.900, 0, 10, 10]]
    assert measure_keypoint_loss(reference_rows, candidate_rows) > 100
