"""Measures the accuracy that an approximate model loses against its FP32 reference, and enforces --max-drop."""

import copy
from collections.abc import Iterable
from itertools import islice

import numpy as np
from typing_extensions import Self

from repvit_deploy.core.arrays import ForwardFunction
from repvit_deploy.core.errors import NOTHING_WRITTEN, AccuracyBudgetExceeded
from repvit_deploy.core.spec import ModelSpec, format_count
from repvit_deploy.data.dataset import Dataset
from repvit_deploy.data.images import PreprocessedImage, generate_synthetic_image
from repvit_deploy.evaluation.accuracy.assessment import NON_FINITE_LOSS, assess_candidate
from repvit_deploy.evaluation.accuracy.budget import describe_budget_violations, is_within_budget
from repvit_deploy.evaluation.accuracy.evaluator import AccuracyEvaluator, Evaluation
from repvit_deploy.inference.predictor import Predictor
from repvit_deploy.storage.manifest import Accuracy
from repvit_deploy.tasks.decoders import create_decoder
from repvit_deploy.tasks.decoders.base import OutputDecoder

MAX_VALIDATION_IMAGES = 500
_FP16_REAL_IMAGE_COUNT = 32
_FP16_SYNTHETIC_IMAGE_COUNT = 8


class AccuracyValidator:
    """Evaluates approximations of `reference` on `images`, which are iterated once for each model.

    If `images` come from a `dataset` with informative labels, the metric is mAP or top-1. Otherwise it is agreement.
    """

    def __init__(
        self,
        spec: ModelSpec,
        images: Iterable[PreprocessedImage],
        reference: ForwardFunction,
        dataset: Dataset | None = None,
    ) -> None:
        self.decoder = create_decoder(spec)
        self.task = self.decoder.task
        self.images = images
        self._evaluator = AccuracyEvaluator(spec, (image.path for image in images), dataset)
        self._reference: ForwardFunction | None = None
        self.reference_evaluation = self.evaluate_model(reference)
        self._reference = reference

    def with_candidate_input(self, spec: ModelSpec, images: Iterable[PreprocessedImage]) -> Self:
        """Return a copy for candidates of `spec`, which may have another size. `images` are the same, resized."""
        validator = copy.copy(self)
        validator.decoder = create_decoder(spec)
        validator.images = images
        return validator

    def evaluate_model(self, forward: ForwardFunction) -> Evaluation:
        if forward is self._reference:
            return self.reference_evaluation
        return self._evaluator.evaluate(Predictor.from_function(self.decoder.spec, forward), self.images)

    def measure_distortion(self, forward: ForwardFunction) -> float:
        predictions = self.evaluate_model(forward).predictions
        distortion = self.task.compute_distortion(self.reference_evaluation.predictions, predictions)
        return float(np.nan_to_num(distortion, nan=NON_FINITE_LOSS))

    def measure_accuracy(self, forward: ForwardFunction) -> Accuracy:
        """A subclass adds perturbed views of the images."""
        return self.measure_unperturbed_accuracy(forward)

    def measure_unperturbed_accuracy(self, forward: ForwardFunction) -> Accuracy:
        return assess_candidate(self.reference_evaluation, self.evaluate_model(forward), is_approximation=True)


def create_fp16_validator(spec: ModelSpec, dataset: Dataset | None, reference: ForwardFunction) -> AccuracyValidator:
    """Create a validator on a few images. The FP16 tolerance alone would let every box move by several pixels."""
    if dataset:
        all_images = dataset.load_preprocessed_images(dataset.held_out + dataset.calibration, spec)
        images = list(islice(all_images, _FP16_REAL_IMAGE_COUNT))
    else:
        seeds = range(_FP16_SYNTHETIC_IMAGE_COUNT)
        images = [generate_synthetic_image(seed, spec.channels, spec.imgsz) for seed in seeds]
    return AccuracyValidator(spec, images, reference)


def require_within_budget(
    validator: AccuracyValidator, forward: ForwardFunction, model_name: str, max_drop: float
) -> Accuracy:
    accuracy = validator.measure_accuracy(forward)
    if not is_within_budget(accuracy, max_drop):
        raise create_budget_error(model_name, accuracy, max_drop, validator.decoder)
    return accuracy


def create_budget_error(
    model_name: str, accuracy: Accuracy, max_drop: float, decoder: OutputDecoder
) -> AccuracyBudgetExceeded:
    violations = ", and ".join(describe_budget_violations(accuracy, max_drop))
    return AccuracyBudgetExceeded(
        f"{model_name} {violations}, on {format_count(accuracy.image_count, 'image')}; --max-drop is {max_drop:g}.\n"
        f"{NOTHING_WRITTEN} Raise --max-drop, add images to --data, or use a higher --precision."
        f"{decoder.task.budget_advice}"
    )
