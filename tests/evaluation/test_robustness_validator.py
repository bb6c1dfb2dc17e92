import pytest
from helpers import load_model

from repvit_deploy.data.dataset import DatasetSubset, open_dataset
from repvit_deploy.data.perturbations import darken_image
from repvit_deploy.evaluation.accuracy.budget import describe_budget_violations
from repvit_deploy.evaluation.accuracy.robustness import RobustnessValidator
from repvit_deploy.evaluation.accuracy.validator import AccuracyValidator
from repvit_deploy.frontend.runners.cpu import TorchRunner


def test_validator_rejects_model_that_fails_only_on_darker_images(detector):
    model = load_model(detector.checkpoint_path)
    dataset = open_dataset(detector.data)
    run_reference = TorchRunner(model.module)
    held_out_images = DatasetSubset(dataset, dataset.held_out, model.spec)
    validator = RobustnessValidator(model.spec, held_out_images, run_reference, dataset)

    def shift_boxes_on_dark_images(images):
        (predictions,) = run_reference(images)
        if images.max() <= 0.71:
            predictions[:, :2] += 1
        return [predictions]

    accuracy = validator.measure_accuracy(shift_boxes_on_dark_images)

    # The size of the drop depends on how the fixture trained, so the budget is derived from a separate measurement.
    dark_images = [darken_image(image, model.spec) for image in held_out_images]
    dark_validator = AccuracyValidator(model.spec, dark_images, run_reference, dataset)
    dark_accuracy = dark_validator.measure_accuracy(shift_boxes_on_dark_images)
    expected_loss = max([dark_accuracy.drop, *dark_accuracy.losses.values()]) / 1.5
    assert expected_loss > 0
    assert accuracy.losses["darker views"] == pytest.approx(expected_loss)
    assert accuracy.losses["smaller views"] == 0
    assert accuracy.drop == 0
    max_drop = 0.99 * expected_loss
    assert any("darker views" in violation for violation in describe_budget_violations(accuracy, max_drop))
    assert describe_budget_violations(validator.measure_accuracy(run_reference), max_drop) == []
