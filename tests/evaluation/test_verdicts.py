"""The rules of `gate --data` and `compare`, on an analytic detector whose objects are cells of an 8 x 8 grid."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from repvit_deploy import UserError
from repvit_deploy.core.spec import ModelSpec, Nms
from repvit_deploy.data.dataset import open_dataset
from repvit_deploy.evaluation.accuracy.budget import describe_budget_violations
from repvit_deploy.evaluation.accuracy.held_out import create_selection_validator, require_enough_samples
from repvit_deploy.evaluation.accuracy.image_selection import iterate_training_images, select_images
from repvit_deploy.evaluation.accuracy.model_comparison import compare_predictors, find_spec_incompatibility
from repvit_deploy.inference.predictor import Predictor
from repvit_deploy.tasks.decoders import create_decoder

CLASS_COUNT = 40
NAMES = tuple(f"part {index}" for index in range(CLASS_COUNT))
SPEC = ModelSpec("detect", (64, 64), head="raw", class_count=CLASS_COUNT, class_names=NAMES)
POSE_SPEC = replace(SPEC, task="pose", keypoint_shape=(1, 3))
CENTERS = 8.0 * np.stack(np.divmod(np.arange(64), 8)[::-1]) + 4  # x and y of each cell
has_labels_parameter = pytest.mark.parametrize("has_labels", [True, False])


def save_split(split, image_count, object_count=10, has_labels=True, has_keypoints=False):
    """The red value of a cell encodes its class, and the green value its score."""
    random = np.random.default_rng(len(split))
    for directory in ("images", "labels"):
        Path(directory, split).mkdir(parents=True)
    for index in range(image_count):
        cells, lines = np.zeros((64, 3), np.uint8), []
        for rank, cell in enumerate(random.permutation(64)[:object_count]):
            class_id = (index * object_count + rank) % CLASS_COUNT
            cells[cell] = class_id + 1, random.integers(100, 200), 255
            x, y = CENTERS[:, cell] / 64
            lines.append(f"{class_id} {x} {y} 0.125 0.125" + (f" {x} {y} 2\n" if has_keypoints else "\n"))
        Image.fromarray(cells.reshape(8, 8, 3).repeat(8, 0).repeat(8, 1)).save(f"images/{split}/{index}.png")
        if has_labels:
            Path(f"labels/{split}/{index}.txt").write_text("".join(lines))
    splits = "".join(f"{path.name}: {path}\n" for path in Path("images").iterdir())
    Path("data.yaml").write_text(f"{splits}names: {list(NAMES)}" + ("\nkpt_shape: [1, 3]" if has_keypoints else ""))


def create_detector(spec=SPEC, transform=lambda dense: dense):
    """`transform` maps the dense output of one image."""

    def run_detector(batch):
        red, green, _ = batch[0, :, 4::8, 4::8].reshape(3, 64)
        scores = green * (np.rint(red * 255) - 1 == np.arange(CLASS_COUNT)[:, None])
        keypoints = [CENTERS, np.ones((1, 64))] if spec.task == "pose" else []
        dense = np.concatenate([CENTERS, np.full((2, 64), 8.0), scores, *keypoints])
        outputs = [transform(dense)[None].astype(np.float32)]
        return create_decoder(spec).apply_postprocessing(outputs)[:1] if spec.head == "nms" else outputs

    return Predictor.from_function(spec, run_detector)


def scale_rows(rows, factor):
    def transform(dense):
        dense[rows] *= factor
        return dense

    return transform


def simulate_retraining(seed):
    """Return a transform that moves the boxes and changes the scores at random, as another training run would."""
    random = np.random.default_rng(seed)

    def transform(dense):
        dense[:4] += random.normal(0, 0.4, (4, 64))
        dense[4:] = (dense[4:] * random.lognormal(0.1 * seed, 0.25, 64)).clip(max=1)
        return dense

    return transform


def compare_models(baseline, candidate, data="data.yaml", max_drop=1):
    return compare_predictors(iter([baseline, candidate]), "baseline", open_dataset(Path(data)), max_drop).results[1]


def describe_violations(candidate, baseline=None, **options):
    return " | ".join(compare_models(baseline or create_detector(), candidate, **options).violations)


@has_labels_parameter
def test_equivalent_files_have_no_violations(has_labels):
    save_split("val", 24, has_labels=has_labels)
    order = np.roll(np.arange(CLASS_COUNT), 1)
    permuted_spec = replace(SPEC, class_names=tuple(NAMES[index] for index in order))
    assert describe_violations(create_detector()) == ""
    assert describe_violations(create_detector(permuted_spec, lambda dense: dense[[0, 1, 2, 3, *(4 + order)]])) == ""
    assert describe_violations(create_detector(permuted_spec)) != ""

    # Some scores are below the default threshold, so the file with NMS has a lower mAP.
    halve_scores = scale_rows(np.s_[4:], 0.5)
    nms_twin = create_detector(replace(SPEC, head="nms"), halve_scores)
    assert describe_violations(nms_twin, create_detector(SPEC, halve_scores)) == ""


@has_labels_parameter
@pytest.mark.parametrize("nms", [Nms(conf=0.9), Nms(conf=0.5), Nms(max_det=5)])
def test_in_graph_limits_that_drop_results_are_rejected(has_labels, nms):
    save_split("val", 12, has_labels=has_labels)
    violations = describe_violations(create_detector(replace(SPEC, head="nms", nms=nms)))
    assert ("of mAP50-95" if has_labels else "in missing detections") in violations


@has_labels_parameter
@pytest.mark.parametrize("factor", [0.2, 0.8, 1.25])
def test_scaled_scores_are_rejected(has_labels, factor):
    save_split("val", 12, has_labels=has_labels)
    assert "shifts the scores" in describe_violations(create_detector(SPEC, scale_rows(np.s_[4:], factor)))


@has_labels_parameter
@pytest.mark.parametrize("factor", [0, 0.3])
def test_one_lost_class_is_rejected_although_the_mean_is_within_the_budget(has_labels, factor):
    save_split("val", 24, has_labels=has_labels)
    result = compare_models(create_detector(), create_detector(SPEC, scale_rows(4 + 7, factor)), max_drop=3)
    assert result.drop < 3
    assert result.violations and all("of class part 7" in violation for violation in result.violations)
    assert not result.is_inconclusive


def test_false_detections_of_one_class_are_rejected():
    def add_false_detection(dense):
        dense[4 + 7, dense[4:].max(axis=0).argmin()] = 0.3  # below every correct score, so the AP is unchanged
        return dense

    save_split("val", 24)
    assert "the precision of class part 7" in describe_violations(create_detector(SPEC, add_false_detection))


def test_retrained_model_is_evaluated_by_labels_and_their_noise():
    def evaluate_retrained_model(transform, max_drop):
        baseline = create_detector(SPEC, simulate_retraining(0))
        return compare_models(baseline, create_detector(SPEC, transform), max_drop=max_drop)

    save_split("val", 60)
    result = evaluate_retrained_model(simulate_retraining(1), max_drop=3)
    low, high = result.drop_interval
    assert low < 0 < high
    assert result.violations == []

    retrain, remove_class = simulate_retraining(1), scale_rows(4 + 7, 0)
    result = evaluate_retrained_model(lambda dense: remove_class(retrain(dense)), max_drop=3)
    assert any("of class part 7" in violation for violation in result.violations)


def test_drop_within_noise_is_inconclusive_and_a_significant_drop_is_not():
    save_split("val", 24)
    results = [
        compare_models(*(create_detector(SPEC, simulate_retraining(seed)) for seed in seeds), max_drop=0.01)
        for seeds in ((0, 1), (1, 0))
    ]
    worse_result = max(results, key=lambda result: result.drop)
    assert len(worse_result.violations) == 1 and worse_result.is_inconclusive
    result = compare_models(create_detector(), create_detector(SPEC, scale_rows(np.s_[2:4], 0.96)))
    assert result.violations and not result.is_inconclusive


@pytest.mark.parametrize(
    "has_keypoints,row,expected_violation",
    [(True, -3, "in keypoint mAP50-95"), (False, -3, "in keypoints"), (True, -1, "in keypoint scores")],
)
def test_wrong_keypoints_are_rejected_with_and_without_their_labels(has_keypoints, row, expected_violation):
    save_split("val", 12, has_keypoints=has_keypoints)
    result = compare_models(create_detector(POSE_SPEC), create_detector(POSE_SPEC, scale_rows(row, 0)))
    assert result.drop == 0
    assert expected_violation in " | ".join(result.violations)


def test_scaled_regressor_is_rejected():
    def create_regressor(factor):
        spec = ModelSpec("other", (64, 64), head="vector", class_count=3)
        return Predictor.from_function(spec, lambda batch: [factor * 100 * batch.mean((2, 3))])

    save_split("val", 12, has_labels=False)
    assert describe_violations(create_regressor(1), create_regressor(1), data="images") == ""
    assert "slice" in describe_violations(create_regressor(10), create_regressor(1), data="images")


def test_classifier_with_labels_may_be_retrained_but_not_rescaled():
    def create_classifier(scale, noise_seed):
        random = np.random.default_rng(noise_seed)
        spec = ModelSpec("classify", (4, 4), head="classifier", class_count=3)
        return Predictor.from_function(spec, lambda batch: [scale * (4 * batch.max((2, 3)) + random.normal(0, 0.5, 3))])

    for index in range(60):
        pixels = np.random.default_rng(index).integers(0, 60, (4, 4, 3), np.uint8)
        pixels[0, 0, index % 3] = 255
        Path(f"classes/{index % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"classes/{index % 3}/{index}.png")
    assert describe_violations(create_classifier(0.8, 1), create_classifier(1, 0), data="classes") == ""
    assert "scores" in describe_violations(create_classifier(0.8, 0), create_classifier(1, 0), data="classes")


@pytest.mark.parametrize("image_count,valid_count,is_duplicate", [(12, 1, False), (12, 1, True), (24, 11, False)])
def test_too_few_usable_images_accept_no_file(image_count, valid_count, is_duplicate):
    save_split("val", image_count, has_labels=False)
    content = Path("images/val/0.png").read_bytes() if is_duplicate else b"not an image"
    for index in range(valid_count, image_count):
        Path(f"images/val/{index}.png").write_bytes(content)
    assert "too few images" in describe_violations(create_detector())


def test_every_image_of_a_directory_is_evaluated_and_unreadable_ones_are_reported():
    save_split("val", 13, has_labels=False)
    Path("images/val/5.png").write_text("not an image")
    comparison = compare_predictors(iter([create_detector()]), "baseline", open_dataset(Path("images")), 1)
    assert (comparison.image_count, comparison.image_shortage) == (12, None)
    assert any("1 unreadable image" in note and "5.png" in note for note in comparison.notes)


@pytest.mark.parametrize(
    "spec,expected_reason",
    [
        (POSE_SPEC, "tasks differ: detect and pose"),
        (replace(SPEC, class_count=39, class_names=NAMES[1:]), "class counts differ: 40 and 39"),
        (replace(SPEC, class_names=("screw", *NAMES[1:])), "only the first has part 0, and only the second has screw"),
    ],
)
def test_other_tasks_and_class_sets_are_incompatible(spec, expected_reason):
    assert expected_reason in find_spec_incompatibility(SPEC, spec)
    assert find_spec_incompatibility(SPEC, replace(SPEC, class_names=NAMES[::-1])) is None


def detect_blue_cell(batch):
    """Detect the one object of an image as class 0, in any view."""
    is_blue = batch[0, 2] > 0.5
    rows, columns = np.flatnonzero(is_blue.any(axis=1)), np.flatnonzero(is_blue.any(axis=0))
    box = [columns.mean() + 0.5, rows.mean() + 0.5, len(columns), len(rows)]
    return [np.float32([*box, 0.9])[None, :, None]]


def create_small_dataset_validator(train_count, val_count, has_train_labels=True):
    save_split("train", train_count, object_count=1, has_labels=has_train_labels)
    save_split("val", val_count, object_count=1)
    spec, dataset = ModelSpec("detect", (64, 64), head="raw", class_count=1), open_dataset(Path("data.yaml"))
    selection = select_images(spec, dataset, detect_blue_cell, calibration_count=500, max_drop=1)
    validator = create_selection_validator(spec, dataset, selection, detect_blue_cell, is_pruned=True)
    require_enough_samples(validator, selection, max_drop=1)
    return validator, selection, list(iterate_training_images(selection.held_out, dataset, spec))


def test_small_dataset_is_validated_on_withheld_images_that_nothing_else_uses():
    validator, selection, training_images = create_small_dataset_validator(219, 72)
    held_out_digests = {image.digest for image in selection.held_out}
    assert (len(held_out_digests), len(training_images), len(selection.calibration.paths)) == (145, 146, 146)
    assert held_out_digests.isdisjoint(image.digest for image in [*training_images, *selection.calibration])

    accuracy = validator.measure_accuracy(detect_blue_cell)
    assert (accuracy.image_count, accuracy.withheld_image_count, accuracy.view_count) == (145, 73, 3)
    assert describe_budget_violations(accuracy, 1) == []

    def miss_left_objects(batch):
        (dense,) = detect_blue_cell(batch)
        return [dense * (dense[0, 0, 0] > 8)]

    accuracy = validator.measure_accuracy(miss_left_objects)
    low, high = accuracy.drop_interval
    assert 1 < low < accuracy.drop < high
    assert "in the validation split" in " | ".join(describe_budget_violations(accuracy, 1))


def test_unlabeled_training_images_do_not_count_as_images_without_objects():
    validator, _, _ = create_small_dataset_validator(45, 30, has_train_labels=False)
    assert validator.measure_accuracy(detect_blue_cell).metric == "agreement with FP32's detections"


def test_sufficient_validation_split_withholds_nothing():
    _, selection, training_images = create_small_dataset_validator(30, 100)
    assert (selection.withheld_count, len(training_images)) == (0, 30)


def test_too_small_dataset_is_rejected():
    with pytest.raises(UserError, match="at least 34 held-out objects that FP32 detects, but --data has 20"):
        create_small_dataset_validator(24, 12)
