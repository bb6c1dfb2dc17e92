"""The evaluator on hand-built model outputs, with expected values from Ultralytics' metric code or by arithmetic."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import Letterbox, ModelSpec, Nms, Preprocessing
from repvit_deploy.data.annotations import Label
from repvit_deploy.data.dataset import open_dataset
from repvit_deploy.evaluation.accuracy import evaluator
from repvit_deploy.evaluation.accuracy.evaluator import (
    AccuracyEvaluator,
    compare_metrics,
    compare_results,
    compute_agreement,
    concatenate_evaluations,
    estimate_agreement_drop,
)
from repvit_deploy.evaluation.accuracy.metrics import AveragePrecision
from repvit_deploy.inference.predictor import Predictor
from repvit_deploy.tasks.decoders import create_decoder
from repvit_deploy.tasks.label_matching import LabelMatches, match_by_overlap

NAMES = "cat", "dog"
IMAGE_SIZE = 64, 128  # not square, so that an error in the aspect ratio changes angles and keypoint distances
IMAGE_COUNT = 12
OBJECT_X = np.array([20.0, 64.0, 108.0])
OBJECT_CLASS_IDS = np.array([0, 1, 0])
OBJECT_Y, OBJECT_SIZE, ANGLE = 32.0, np.array([32.0, 12.0]), 0.6
KEYPOINT_OFFSETS = np.array([[-12.0, -4.0], [12.0, 4.0]])
EXTRAS = {
    "segment": ("mask mAP50-95", "masks"),
    "pose": ("keypoint mAP50-95", "keypoints"),
    "obb": ("rotated mAP50-95", "rotated boxes"),
}


def create_spec(task, size=128, **changes):
    spec = ModelSpec(
        task,
        (size, size),
        head="raw",
        class_count=2,
        class_names=NAMES,
        keypoint_shape=(2, 2) if task == "pose" else None,
        preprocessing=Preprocessing("letterbox"),
    )
    return replace(spec, **changes)


def create_label_line(task, x, class_id):
    center = np.array([x, OBJECT_Y])
    corner_offsets = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * OBJECT_SIZE / 2
    rotation = np.array([[np.cos(ANGLE), np.sin(ANGLE)], [-np.sin(ANGLE), np.cos(ANGLE)]])
    points = {
        "detect": [center, OBJECT_SIZE],
        "segment": center + np.array([[-16, -8], [16, -8], [16, 8], [-16, 8]]) * 0.98,
        "pose": [center, OBJECT_SIZE, *(center + KEYPOINT_OFFSETS)],
        "obb": center + corner_offsets @ rotation,
    }[task]
    return " ".join(map(str, [class_id, *(np.array(points) / IMAGE_SIZE[::-1]).ravel()]))


def create_dataset(directory, label_task):
    for name in ("images", "labels"):
        (directory / name).mkdir(parents=True)
    for index in range(IMAGE_COUNT):
        Image.new("RGB", IMAGE_SIZE[::-1], (index, 0, 0)).save(directory / "images" / f"{index}.png")
        if label_task:
            lines = [create_label_line(label_task, *pair) for pair in zip(OBJECT_X, OBJECT_CLASS_IDS, strict=True)]
            (directory / "labels" / f"{index}.txt").write_text("\n".join(lines))
    return open_dataset(directory / "images")


def create_outputs(spec, scores=0.9, extras_sign=1, class_ids=OBJECT_CLASS_IDS):
    """Return the outputs of a model that finds each object exactly. A negative `extras_sign` ruins its extras."""
    letterbox = Letterbox.fit_image(IMAGE_SIZE, spec.imgsz)
    scale = 1 / letterbox.scales[0]
    centers = np.column_stack([OBJECT_X, np.full(3, OBJECT_Y)]) * scale + [letterbox.left, letterbox.top]
    size = np.array([32, 16]) if spec.task == "segment" else OBJECT_SIZE
    signs = np.broadcast_to(extras_sign, 3)[:, None]
    extras = {
        "detect": np.empty((3, 0)),
        "segment": signs,
        "pose": np.tile(centers, 2) + signs * scale * KEYPOINT_OFFSETS.ravel(),
        "obb": signs * ANGLE,
    }[spec.task]
    class_scores = np.eye(2)[class_ids] * np.reshape(scores, (-1, 1))
    dense = np.column_stack([centers, np.tile(size * scale, (3, 1)), class_scores, extras])
    outputs = [dense.T[None].astype(np.float32)]
    if spec.task == "segment":  # the logit is the distance to the edge of a horizontal band
        height, width = (
            (length // 4 for length in spec.letterbox.canvas_size) if spec.letterbox else np.array(spec.imgsz) // 4
        )
        _, top, _, bottom = spec.canvas_box
        y = (top + (np.arange(height) + 0.5) * (bottom - top) / height - letterbox.top) / scale
        outputs.append(np.tile(8 - np.abs(y - OBJECT_Y)[:, None], (1, 1, 1, width)).astype(np.float32))
    if spec.head == "nms":
        return create_decoder(replace(spec, letterbox=None)).apply_postprocessing(outputs)[:-1]
    return outputs


def evaluate_model(dataset, spec, get_outputs=None, **output_options):
    """`get_outputs` takes the index of an image. By default, the outputs are the same for every image."""
    indices = iter(range(IMAGE_COUNT))
    get_outputs = get_outputs or (lambda _: create_outputs(spec, **output_options))
    predictor = Predictor.from_function(spec, lambda _: get_outputs(next(indices)))
    accuracy_evaluator = AccuracyEvaluator(replace(spec, class_names=NAMES), dataset.validation, dataset)
    return accuracy_evaluator.evaluate(predictor, dataset.load_preprocessed_images(dataset.validation, spec))


def create_variant_specs(task):
    frame_letterbox = Letterbox.fit_image((192, 256), (128, 128))
    return [
        create_spec(task, 256),
        create_spec(task, imgsz=(64, 128)),
        create_spec(task, head="nms"),
        create_spec(task, imgsz=(192, 256), letterbox=frame_letterbox),
    ]


@pytest.mark.parametrize("task", EXTRAS)
def test_labels_score_the_extras_of_every_input_size_and_head(tmp_path, task):
    dataset, (metric, _) = create_dataset(tmp_path, task), EXTRAS[task]
    for spec in [create_spec(task), *create_variant_specs(task)]:
        correct, ruined = evaluate_model(dataset, spec), evaluate_model(dataset, spec, extras_sign=-1)
        assert correct.task.extras_metric == metric
        assert correct.metrics[metric].by_class == pytest.approx({0: 99.5, 1: 99.5})
        assert ruined.metrics[metric].value == 0
        assert correct.metrics["mAP50-95"].value == ruined.metrics["mAP50-95"].value == pytest.approx(99.5)
        assert correct.object_counts == {0: 24, 1: 12}


@pytest.mark.parametrize("task", EXTRAS)
def test_agreement_scores_the_extras_if_labels_have_only_boxes(tmp_path, task):
    dataset, (metric, loss_name) = create_dataset(tmp_path, "detect"), EXTRAS[task]
    reference = evaluate_model(dataset, create_spec(task))
    assert metric not in reference.metrics
    for spec in create_variant_specs(task):
        agreement = compute_agreement(reference, evaluate_model(dataset, spec))
        assert (agreement.value, agreement.losses[loss_name]) == pytest.approx((100, 0), abs=0.01)
        agreement = compute_agreement(reference, evaluate_model(dataset, spec, extras_sign=-1))
        assert agreement.value == pytest.approx(100)
        assert agreement.losses[loss_name] > 50


def test_keypoint_sigmas_come_from_the_dataset(tmp_path):
    create_dataset(tmp_path, "pose")

    def compute_keypoint_map(sigmas):
        (tmp_path / "data.yaml").write_text(f"val: images\nnames: [cat, dog]\nkpt_oks_sigmas: {sigmas}")
        evaluation = evaluate_model(open_dataset(tmp_path / "data.yaml"), create_spec("pose"), extras_sign=0.5)
        return evaluation.metrics["keypoint mAP50-95"].value

    # The squared distance is 40 and the area is 0.53 * 384, so the OKS is 0.76 for a sigma of 0.3: 6 of 10 thresholds.
    assert compute_keypoint_map([0.3, 0.3]) == pytest.approx(0.6 * 99.5)
    assert compute_keypoint_map([0.1, 0.1]) == 0
    with pytest.raises(UserError, match="has 3 values, but the model has 2 keypoints"):
        compute_keypoint_map([0.1, 0.1, 0.1])


def test_agreement_names_the_class_whose_masks_are_ruined(tmp_path):
    dataset, spec = create_dataset(tmp_path, None), create_spec("segment")
    agreement = compute_agreement(evaluate_model(dataset, spec), evaluate_model(dataset, spec, extras_sign=[1, -1, 1]))
    assert agreement.losses["the masks of class dog"] > 10


@pytest.mark.parametrize("task", EXTRAS)
def test_images_beyond_the_detail_limit_are_still_scored(tmp_path, monkeypatch, task):
    monkeypatch.setattr(evaluator, "_MAX_DETAILED_IMAGES", 4)
    dataset, spec, (metric, loss_name) = create_dataset(tmp_path, task), create_spec(task), EXTRAS[task]
    reference = evaluate_model(dataset, spec)
    candidate = evaluate_model(dataset, spec, lambda index: create_outputs(spec, extras_sign=1 if index < 6 else -1))
    assert all(prediction.prototypes is None for prediction in reference.predictions[4:])
    assert candidate.metrics[metric].value == pytest.approx(49.5)
    assert compute_agreement(reference, evaluate_model(dataset, spec, extras_sign=-1)).losses[loss_name] > 50


def test_precision_and_recall_use_the_threshold_of_each_file(tmp_path):
    dataset, scores, class_ids = create_dataset(tmp_path, "detect"), [0.9, 0.2, 0.6], np.array([0, 1, 1])
    evaluation = evaluate_model(dataset, create_spec("detect"), scores=scores, class_ids=class_ids)
    precision, recall = evaluation.metrics["precision"], evaluation.metrics["recall"]
    assert (precision.value, precision.by_class) == (50, {0: 100, 1: 0})
    assert (recall.value, recall.by_class) == (pytest.approx(100 / 3), {0: 50, 1: 0})
    assert evaluation.apply_threshold(0.7).metrics["precision"].by_class == {0: 100}
    assert evaluation.metrics["mAP50"].by_class[1] > 40
    assert evaluation.apply_threshold(0.25).metrics["mAP50"].by_class[1] == 0

    low_threshold_spec = create_spec("detect", head="nms", nms=Nms(conf=0.1))
    evaluation = evaluate_model(dataset, low_threshold_spec, scores=scores, class_ids=class_ids)
    assert evaluation.metrics["recall"].by_class == {0: 50, 1: 100}


def test_precision_counts_only_the_best_class_of_an_anchor(tmp_path):
    spec = create_spec("detect")
    outputs = create_outputs(spec)
    outputs[0][0, 4:6] = outputs[0][0, 4:6].clip(min=0.5)
    assert evaluate_model(create_dataset(tmp_path, "detect"), spec, lambda _: outputs).metrics["precision"].value == 100


def test_scaled_scores_keep_the_map_and_lose_the_recall(tmp_path):
    dataset, spec = create_dataset(tmp_path, "detect"), create_spec("detect")
    drops = compare_metrics(evaluate_model(dataset, spec), evaluate_model(dataset, spec, scores=0.18))
    assert (drops["mAP50-95"].overall.value, drops["recall"].overall.value) == (0, 100)


@pytest.mark.parametrize(("conf", "missing_percentage"), [(0.25, 0), (0.7, 100 / 3), (0.95, 100)])
def test_results_reveal_an_in_graph_threshold_without_labels(tmp_path, conf, missing_percentage):
    dataset, scores = create_dataset(tmp_path, None), [0.9, 0.6, 0.9]
    reference = evaluate_model(dataset, create_spec("detect"), scores=scores)
    candidate = evaluate_model(dataset, create_spec("detect", 256, head="nms", nms=Nms(conf=conf)), scores=scores)
    assert reference.metrics == {}
    drops = compare_results(reference, candidate)
    assert drops["missing detections"].overall.value == pytest.approx(missing_percentage)
    assert drops["added detections"].overall.value == 0
    assert compare_results(candidate, reference)["added detections"].overall.value == pytest.approx(missing_percentage)


def test_classes_are_matched_by_name(tmp_path):
    dataset, reordered_spec = create_dataset(tmp_path, "detect"), create_spec("detect", class_names=NAMES[::-1])
    reference = evaluate_model(dataset, create_spec("detect"))
    reordered = evaluate_model(dataset, reordered_spec, class_ids=1 - OBJECT_CLASS_IDS)
    mislabeled = evaluate_model(dataset, reordered_spec)
    assert (reordered.metrics["recall"].value, compute_agreement(reference, reordered).value) == (100, 100)
    assert (mislabeled.metrics["recall"].value, compute_agreement(reference, mislabeled).value) == (0, 0)


@pytest.mark.parametrize("task", ["detect", *EXTRAS])
def test_non_finite_outputs_score_zero(tmp_path, task):
    dataset, spec = create_dataset(tmp_path, task), create_spec(task)
    candidate = evaluate_model(dataset, spec, lambda _: [output * np.nan for output in create_outputs(spec)])
    assert {metric.value for metric in candidate.metrics.values()} == {0}
    assert compute_agreement(evaluate_model(dataset, spec), candidate).value == 0


def test_interval_is_paired_and_treats_views_as_one_image(tmp_path):
    dataset, spec = create_dataset(tmp_path, "detect"), create_spec("detect")

    def evaluate_with_misses(miss_count):
        return evaluate_model(dataset, spec, lambda index: create_outputs(spec, 0.9 * (index >= miss_count)))

    reference, candidate = evaluate_with_misses(3), evaluate_with_misses(6)
    assert compare_metrics(reference, evaluate_with_misses(3))["mAP50-95"].overall.compute_interval() == (0, 0)
    drop = compare_metrics(reference, candidate)["recall"].overall
    binomial_error = 100 * np.sqrt(0.25 * 0.75 / IMAGE_COUNT)
    assert (drop.value, drop.standard_error) == (25, pytest.approx(binomial_error, rel=0.15))
    assert drop.compute_interval() == pytest.approx((0, 50), abs=9)

    repeated_views = [concatenate_evaluations([evaluation] * 3) for evaluation in (reference, candidate)]
    assert compare_metrics(*repeated_views)["recall"].overall.standard_error == pytest.approx(drop.standard_error)

    agreement_drop = estimate_agreement_drop(reference, compute_agreement(reference, candidate))
    low, high = agreement_drop.compute_interval()
    assert low < agreement_drop.value == pytest.approx(20) and high > 30


def test_comparison_rejects_evaluations_of_different_images(tmp_path):
    reference = evaluate_model(create_dataset(tmp_path, "detect"), create_spec("detect"))
    with pytest.raises(ValueError, match="same images"):
        compare_metrics(reference, replace(reference, images=reference.images[::-1]))


def test_average_precision_equals_that_of_ultralytics_for_any_image_weights():
    from ultralytics.utils.metrics import ap_per_class

    generator = np.random.default_rng(0)
    matches = []
    for _ in range(30):
        class_ids, scores = generator.integers(0, 4, 20), np.sort(generator.random(20))[::-1]
        is_correct = (scores * generator.random(20))[:, None] > np.linspace(0.3, 0.7, 10)
        label_class_ids = np.append(class_ids[is_correct[:, 0]], generator.integers(0, 5))
        matches.append(LabelMatches(label_class_ids, class_ids, scores, is_correct))
    weights = np.column_stack([np.ones(30, int), generator.integers(0, 3, 30)])
    values = AveragePrecision(np.arange(30), dict(enumerate(matches)), 10).compute_values(weights)
    for column in range(2):
        resampled = [matches[index] for index in np.repeat(np.arange(30), weights[:, column])]
        fields = "is_correct", "scores", "class_ids", "label_class_ids"
        expected = 100 * ap_per_class(*(np.concatenate([getattr(m, name) for m in resampled]) for name in fields))[5]
        assert 10 < values.overall[column] < 90
        assert values.overall[column] == pytest.approx(expected.mean())
        assert [class_values[column] for class_values in values.by_class.values()] == pytest.approx(expected.mean(1))


def test_each_label_is_matched_once_for_each_threshold_and_crowds_are_ignored():
    box, crowd = np.array([0, 0, 10, 10]), Label(0, np.array([50, 0, 90, 40]), is_crowd=True)
    rows = np.array([[*box, 0.9, 0], [*box, 0.8, 0], [*box, 0.7, 1], [60, 0, 70, 10, 0.6, 0], [60, 0, 70, 10, 0.5, 1]])
    matches = match_by_overlap(rows, [Label(0, box)], np.array([[0.62], [0.91], [1], [0], [0]]), [crowd])
    assert matches.scores.tolist() == [0.9, 0.8, 0.7, 0.5]
    assert [np.flatnonzero(row).tolist() for row in matches.is_correct] == [[0, 1, 2], [3, 4, 5, 6, 7, 8], [], []]


def test_top1_is_reported_by_class(tmp_path):
    for index in range(IMAGE_COUNT):
        (tmp_path / NAMES[index % 3 == 0]).mkdir(exist_ok=True)
        Image.new("RGB", (8, 8)).save(tmp_path / NAMES[index % 3 == 0] / f"{index}.png")
    dataset, spec = open_dataset(tmp_path), create_spec("classify", 8, head="classifier")
    evaluation = evaluate_model(dataset, spec, lambda _: [np.array([[2.0, -1.0]])])
    assert evaluation.object_counts == {0: 8, 1: 4}
    assert (evaluation.metrics["top-1"].value, evaluation.metrics["top-1"].by_class) == (
        pytest.approx(200 / 3),
        {0: 100, 1: 0},
    )
    reordered = evaluate_model(dataset, replace(spec, class_names=NAMES[::-1]), lambda _: [np.array([[2.0, -1.0]])])
    assert reordered.metrics["top-1"].by_class == {0: 0, 1: 100}


def test_vector_is_compared_by_value():
    task = create_decoder(create_spec("other", head="vector")).task
    vectors = np.random.default_rng(0).normal(size=(20, 4))
    assert task.compute_agreement(list(vectors), list(vectors * 1.001)).value > 99.9
    assert task.compute_agreement(list(vectors), list(vectors * 10)).value == 0


def test_outputs_of_another_shape_or_count_disagree():
    task, output = create_decoder(create_spec("other", head="plain")).task, np.ones((4, 3))
    assert task.compute_agreement([[output]], [[output]]).value == 100
    assert task.compute_agreement([[output]], [[output[:1]]]).value == 0
    assert task.compute_agreement([[output, output]], [[output]]).value == 0


def test_scaled_probabilities_are_a_score_drift():
    task, probabilities = create_decoder(create_spec("classify", head="classifier")).task, np.array([0.8, 0.2])
    assert task.compute_agreement([probabilities], [0.2 * probabilities]).score_drift == pytest.approx(-80)


def test_only_the_same_task_is_comparable():
    specs = [create_spec(task) for task in ("detect", *EXTRAS)]
    specs += [create_spec("pose", keypoint_shape=(3, 2)), create_spec("classify", head="classifier")]
    specs += [create_spec("other", head="vector"), create_spec("other", head="plain")]
    tasks = [create_decoder(spec).task for spec in specs]
    assert np.array_equal([[first.is_comparable(second) for second in tasks] for first in tasks], np.eye(len(tasks)))
    assert tasks[0].is_comparable(create_decoder(create_spec("detect", 256, head="nms")).task)
