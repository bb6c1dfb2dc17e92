"""Each decoder recognizes its layout, converts it to boxes, and compares its parts separately."""

from typing import get_args

import numpy as np
import pytest

from repvit_deploy import UserError
from repvit_deploy.core.spec import HeadOption, Letterbox, ModelSpec
from repvit_deploy.data.frames import Frame
from repvit_deploy.tasks.decoders import create_decoder, discover_decoders, infer_output_spec

# In each layout: a box from (10, 20) to (30, 60) of class 1 with score 0.8, and a box with negligible scores.
OUTPUTS_BY_HEAD = {
    "raw": np.float32([[20, 40, 20, 40, 0.1, 0.8, 0], [5, 5, 4, 4, 0.01, 0, 0]]).T,
    "objectness": np.float32([[20, 40, 20, 40, 0.8, 0.1, 1, 0], [5, 5, 4, 4, 0.01, 1, 0, 0]]),
    "end-to-end": np.float32([[3, 3, 7, 7, 0.01, 0], [10, 20, 30, 60, 0.8, 1]]),
    "queries": np.float32([[0.1, 0.1, 0.1, 0.1, 0.01, 0, 0], [20 / 64, 40 / 64, 20 / 64, 40 / 64, 0.1, 0.8, 0]]),
}


def test_discovery_finds_every_stored_head_name():
    stored_names = {"raw", "objectness", "end-to-end", "nms-free", "queries", "nms", "classifier", "vector", "plain"}
    assert discover_decoders().keys() >= stored_names | set(get_args(HeadOption))


def test_unknown_head_is_a_user_error():
    with pytest.raises(UserError, match="no head 'novel'"):
        create_decoder(ModelSpec("detect", (8, 8), head="novel"))


@pytest.mark.parametrize("head", OUTPUTS_BY_HEAD)
def test_layout_is_recognized_and_decoded_to_image_pixels(head):
    output = OUTPUTS_BY_HEAD[head]
    has_top_k = head in ("end-to-end", "queries")
    spec = infer_output_spec(ModelSpec("other", (64, 64), class_count=3), [output[None]], has_top_k)
    assert (spec.task, spec.head) == ("detect", head)
    frame, letterbox = Frame(np.zeros((128, 128, 3), np.uint8)), Letterbox.fit_image((128, 128), (64, 64))
    (detection,) = create_decoder(spec).decode_prediction(frame, letterbox, [output]).to_record().detections
    assert [*detection.box, detection.score, detection.class_id] == pytest.approx([20, 40, 60, 120, 0.8, 1])


def test_rows_without_a_top_k_are_not_recognized():
    outputs = [OUTPUTS_BY_HEAD["end-to-end"][None]]
    assert infer_output_spec(ModelSpec("other", (64, 64)), outputs, has_top_k=False) is None


def test_score_error_is_independent_of_box_magnitude():
    dense = np.concatenate([np.full((1, 4, 9), 640.0), np.full((1, 2, 9), 0.02)], axis=1)
    halved_scores = dense * np.array([1, 1, 1, 1, 0.5, 0.5])[:, None]
    decoder = create_decoder(ModelSpec("detect", (8, 8), class_count=2, head="raw"))
    assert decoder.compute_errors([dense], [halved_scores]) == {"boxes": 0, "scores": 0.5}


def test_nms_free_rows_are_compared_as_a_set():
    decoder = create_decoder(ModelSpec("detect", (8, 8), class_count=1, head="nms-free"))
    dense = np.random.default_rng(0).random((1, 5, 20))
    ranked_rows = np.insert(dense[:, :, np.argsort(-dense[0, 4])], 5, 0, axis=1).transpose(0, 2, 1)

    def compute_max_error(row_indices):
        return max(decoder.compute_errors([ranked_rows[:, :3], dense], [ranked_rows[:, row_indices]]).values())

    assert compute_max_error([2, 0, 1]) == 0
    assert compute_max_error([0, 0, 1]) > 0.01
    assert compute_max_error([0, 1, 10]) > 0.01
