"""NMS in numpy and in both graph forms against Ultralytics' on dense outputs, and the verification of NMS."""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import torchvision  # noqa: F401  Once it is imported, Ultralytics uses its NMS, as it does in `predict` and `val`.
from ultralytics.utils.nms import non_max_suppression

from repvit_deploy.backends.registry import get_backend
from repvit_deploy.core.spec import Letterbox, ModelSpec, Nms
from repvit_deploy.evaluation.equivalence.reference import FP32
from repvit_deploy.onnx_passes.editor import serialize_model
from repvit_deploy.tasks.decoders import create_decoder
from repvit_deploy.tasks.decoders.raw import RawDecoder
from repvit_deploy.workflows.export.pre_post_processing import add_backend_nms

ANCHOR_COUNT = 96
BOX_KINDS = ("random", "tied", "inverted", "zero area", "chained", "at threshold")


@pytest.fixture(autouse=True)
def use_stable_argsort(monkeypatch):
    """Ultralytics' rotated NMS leaves the order of tied scores to torch. Use ours, in which the first anchor wins."""
    monkeypatch.setattr(torch, "argsort", partial(torch.argsort, stable=True))


def create_spec(task, class_count=3, **nms_settings):
    return ModelSpec(task, (64, 64), head="nms", class_count=class_count, nms=Nms(**nms_settings))


def replace_nms_settings(spec, **settings):
    return replace(spec, nms=replace(spec.nms, **settings))


def generate_dense(kind, seed, spec, batch_size=1):
    """Return batch x (box, class scores, angle or other extra value) x anchors."""
    generator = np.random.default_rng(seed)
    shape = batch_size, 2, ANCHOR_COUNT
    centers = generator.uniform(10, 30, shape)
    sizes = generator.uniform(15, 25, shape)
    scores = generator.random((batch_size, spec.class_count, ANCHOR_COUNT))
    angles = generator.uniform(-0.7, 2.3, (batch_size, 1, ANCHOR_COUNT))
    if kind == "tied":  # between anchors, between classes, and with `conf`
        scores = generator.choice([0, 0.25, 0.5, 1], scores.shape)
        centers[..., 1::4], sizes[..., 1::4] = centers[..., ::4], sizes[..., ::4]
    elif kind == "inverted":
        sizes *= generator.choice([-1, 1], shape)
    elif kind == "zero area":
        centers = (centers / 5).round() * 5
        sizes *= generator.choice([0, 1], shape)
        angles[:] = 0  # At other angles, rounding decides the ProbIoU of two line segments.
    elif kind == "chained":  # Each box overlaps only its neighbors, by more than `iou`. Each chain has 12 boxes.
        chain_indices, positions = np.divmod(np.arange(ANCHOR_COUNT), 12)
        step = (0.9 if spec.task == "obb" else 0.7) * 60 * (1 - spec.nms.iou) / (1 + spec.nms.iou)
        centers[:] = step * positions, 100 * chain_indices
        sizes[:], angles[:], scores[:] = 60, 0, 0
        chain_scores = np.sort(generator.uniform(0.3, 1, (batch_size, ANCHOR_COUNT)))[:, ::-1]
        scores[:, chain_indices % spec.class_count, np.arange(ANCHOR_COUNT)] = chain_scores
    elif kind == "at threshold":  # Many pairs have an IoU of exactly 0.5, 0.6 or 0.7.
        centers[:] = 20
        centers[:, 0] += 20 * generator.integers(4, size=(batch_size, ANCHOR_COUNT))
        sizes[:] = 10
        sizes[:, 0] = generator.choice([5, 6, 7, 10], (batch_size, ANCHOR_COUNT))
    dense = np.concatenate([centers, sizes, scores, angles], axis=1).astype(np.float32)
    return np.ascontiguousarray(dense[..., generator.permutation(ANCHOR_COUNT)])


def create_chain(length, scores=None):
    """Return one class of boxes in a row, each of which overlaps only its neighbors by more than 0.7."""
    dense = np.zeros((1, 6, length), np.float32)
    dense[0, 0] = 8 * np.arange(length)
    dense[0, 2:4] = 60
    dense[0, 4] = np.linspace(0.95, 0.4, length) if scores is None else scores
    return dense


def pad_rows(rows_by_image, spec):
    return np.stack([np.pad(rows, ((0, spec.nms.max_det - len(rows)), (0, 0))) for rows in rows_by_image])


def run_ultralytics_nms(spec, dense):
    nms = spec.nms
    options = {"max_det": nms.max_det, "nc": spec.class_count, "rotated": spec.task == "obb", "max_time_img": 600}
    return pad_rows(non_max_suppression(torch.tensor(dense), nms.conf, nms.iou, **options), spec)


def run_numpy_nms(spec, dense):
    decoder = RawDecoder(replace(spec, head="raw"))
    return pad_rows([decoder.select_rows(image_dense, spec.nms.conf) for image_dense in dense], spec)


def create_graph_nms(spec, target, anchor_count=ANCHOR_COUNT):
    backend = get_backend(target)
    tensor_type = f"float[batch, {5 + spec.class_count}, {anchor_count}]"
    text = f'<ir_version: 8, opset_import: ["": 18]> g ({tensor_type} x) => ({tensor_type} y) {{y = Identity(x)}}'
    model = add_backend_nms(ir.from_proto(onnx.parser.parse_model(text)), spec, backend)
    runner = backend.create_runner(serialize_model(model), thread_count=1, strict_precision=True)
    return lambda dense: runner(dense)[0].copy()


def compute_verification_error(spec, dense, rows):
    decoder = create_decoder(spec)
    return max(decoder.compute_errors(decoder.apply_postprocessing([dense]), [rows]).values())


@pytest.mark.parametrize("implementation", ["numpy", "ort", "openvino", "trt"])
@pytest.mark.parametrize("task", ["detect", "obb"])
@pytest.mark.parametrize("class_count,iou,max_det", [(1, 0.7, 300), (3, 0.5, 7), (5, 0.6, 40)])
def test_nms_matches_ultralytics_and_passes_verification(implementation, task, class_count, iou, max_det):
    rounds = 16 if (implementation, task) == ("trt", "detect") else None
    spec = create_spec(task, class_count, iou=iou, max_det=max_det, rounds=rounds)
    run_nms = partial(run_numpy_nms, spec) if implementation == "numpy" else create_graph_nms(spec, implementation)
    for kind in BOX_KINDS:
        for batch_size in (1, 3):
            dense = generate_dense(kind, max_det + batch_size, spec, batch_size)
            dense[1:2, 4:-1] = 0  # One image of a larger batch has no detections.
            rows = run_nms(dense)
            np.testing.assert_array_equal(rows, run_ultralytics_nms(spec, dense), err_msg=kind)
            assert compute_verification_error(spec, dense, rows) < 1e-6, kind


def test_openvino_orders_ties_by_anchor_among_many_candidates():
    """The sort keys exceed 2**24, above which FP32 cannot represent them."""
    anchor_count = 33600
    spec = create_spec("detect", 1, max_det=3840, conf=0.26)
    dense = create_chain(anchor_count, np.random.default_rng(0).integers(1, 6000, anchor_count) / 20000)
    dense[:, 2:4] = 4
    np.testing.assert_array_equal(
        create_graph_nms(spec, "openvino", anchor_count)(dense), run_ultralytics_nms(spec, dense)
    )


@pytest.mark.parametrize("rounds,expected_count", [(1, 1), (4, 3), (5, 3), (16, 9), (39, 20)])
def test_chain_longer_than_round_limit_retains_only_boxes_of_greedy_nms(rounds, expected_count):
    spec = create_spec("detect", 1, rounds=rounds)
    dense = create_chain(40)
    rows = create_graph_nms(spec, "trt", 40)(dense)
    expected_rows = run_ultralytics_nms(spec, dense)
    expected_rows[:, expected_count:] = 0
    np.testing.assert_array_equal(rows, expected_rows)
    assert compute_verification_error(spec, dense, rows) < 1e-6


def test_verification_rejects_overlapping_or_missing_boxes_in_long_chain():
    spec = create_spec("detect", 1, rounds=16)
    dense = create_chain(40)
    all_rows = run_numpy_nms(replace_nms_settings(spec, iou=0.99), dense)[0]
    for indices in ([*range(0, 16, 2), *range(16, 40)], [*range(0, 16, 2)]):
        assert compute_verification_error(spec, dense, pad_rows([all_rows[indices]], spec)) > 1e-3


def test_verification_distinguishes_fast_from_greedy_rotated_nms():
    spec = create_spec("obb", 1)
    released_spec = replace_nms_settings(spec, rounds=16)  # Release 0.2.0 wrote greedy NMS with a round limit.
    dense = create_chain(8)
    fast_rows = run_ultralytics_nms(spec, dense)
    greedy_rows = create_decoder(released_spec).apply_postprocessing([dense])[0]
    assert np.count_nonzero(fast_rows[..., 4]) == 1
    assert np.count_nonzero(greedy_rows[..., 4]) == 4
    assert compute_verification_error(spec, dense, fast_rows) < 1e-6
    assert compute_verification_error(spec, dense, greedy_rows) > 1e-3
    assert compute_verification_error(released_spec, dense, greedy_rows) < 1e-6
    assert compute_verification_error(released_spec, dense, fast_rows) > 1e-3


@pytest.mark.parametrize(
    "task,kind",
    # Tied rotated boxes are tested below: some order of a large tie explains almost any result of Fast NMS.
    [("detect", "tied"), *product(["detect", "obb"], ["random", "inverted", "zero area"])],
)
@pytest.mark.parametrize("defect", [{"iou": 0.3}, {"iou": 0.8}, {"conf": 0.999999}, {"max_det": 1}])
def test_verification_rejects_nms_with_other_settings(task, kind, defect):
    spec = create_spec(task, 1, iou=0.5)
    dense = generate_dense(kind, 0, spec)
    dense[:, 4] *= 0.99
    rows = run_numpy_nms(replace_nms_settings(spec, **defect), dense)
    assert compute_verification_error(spec, dense, pad_rows(rows, spec)) > FP32.default


def test_verification_rejects_suppression_by_inverted_boxes():
    spec = create_spec("detect", 1)
    dense = create_chain(8)
    dense[:, 2:4] *= -1
    rows = run_ultralytics_nms(spec, dense)
    assert np.count_nonzero(rows[..., 4]) == 8
    assert compute_verification_error(spec, dense, pad_rows([rows[0, :8:2]], spec)) > 1e-3


def test_verification_rejects_omission_of_all_tied_rotated_boxes():
    spec = create_spec("obb", 1)
    assert compute_verification_error(spec, create_chain(8, scores=0.9), np.zeros((1, 300, 7), np.float32)) > 0.1


@pytest.mark.parametrize("score_noise", [0, 1e-6])
@pytest.mark.parametrize("has_distinct_extras", [False, True])
def test_verification_of_tied_boxes_that_are_equal_after_clipping(score_noise, has_distinct_extras):
    spec = replace(create_spec("segment", 1), letterbox=Letterbox.fit_image((64, 64), (64, 64)))
    generator = np.random.default_rng(0)
    dense = generate_dense("random", 0, spec)
    dense[:, :2] = generator.uniform(-40, 100, (2, ANCHOR_COUNT))
    dense[:, 2:4] = 240
    dense[:, 4] = 0.9 + score_noise * generator.random(ANCHOR_COUNT)
    dense[:, 5] *= has_distinct_extras
    rows = run_ultralytics_nms(spec, dense)
    rows[..., :4] = rows[..., :4].clip(0, 64)
    count = np.count_nonzero(rows[..., 4])
    rows[0, :count, 4] = 0.9  # A runtime with less precision returns equal scores.
    assert count > 5
    assert (rows[0, :count, :4] == [0, 0, 64, 64]).all()
    assert compute_verification_error(spec, dense, rows) < FP32.default
    rows[0, 1:] = 0
    assert compute_verification_error(spec, dense, rows) > 1e-3
