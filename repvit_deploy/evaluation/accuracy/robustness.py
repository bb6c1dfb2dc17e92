"""Validates a pruned model on perturbed images too, because distillation specializes it to its training images."""

import math
from collections.abc import Iterable

import numpy as np
from typing_extensions import Self

from repvit_deploy.core.arrays import ForwardFunction
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data.dataset import Dataset
from repvit_deploy.data.images import PreprocessedImage
from repvit_deploy.data.perturbations import PERTURBATIONS, PerturbedImages
from repvit_deploy.evaluation.accuracy.validator import AccuracyValidator
from repvit_deploy.storage.manifest import Accuracy

_PERTURBATION_BUDGET_FACTOR = 1.5  # for a single perturbation; their mean has a factor of 1
_CLASS_BUDGET_FACTOR = 2.0  # for the AP of a single class
_MIN_OBJECT_COUNT = 30
_AP_NOISE = 10.0  # in points; the noise in the AP of a class is this divided by the square root of its object count


class RobustnessValidator(AccuracyValidator):
    def __init__(
        self, spec: ModelSpec, images: Iterable[PreprocessedImage], reference: ForwardFunction, dataset: Dataset
    ) -> None:
        super().__init__(spec, images, reference, dataset)
        self._perturbed_validators = {
            name: AccuracyValidator(spec, PerturbedImages(images, perturbation, spec), reference, dataset)
            for name, perturbation in PERTURBATIONS.items()
        }

    def with_candidate_input(self, spec: ModelSpec, images: Iterable[PreprocessedImage]) -> Self:
        validator = super().with_candidate_input(spec, images)
        validator._perturbed_validators = {
            name: view_validator.with_candidate_input(spec, PerturbedImages(images, PERTURBATIONS[name], spec))
            for name, view_validator in self._perturbed_validators.items()
        }
        return validator

    def measure_accuracy(self, forward: ForwardFunction) -> Accuracy:
        """Return the accuracy on the unperturbed images, with the losses on the perturbed images added to `losses`."""
        unperturbed_accuracy = self.measure_unperturbed_accuracy(forward)
        perturbed_accuracies = {
            name: validator.measure_accuracy(forward) for name, validator in self._perturbed_validators.items()
        }
        accuracies = [unperturbed_accuracy, *perturbed_accuracies.values()]
        mean_drop = float(np.mean([accuracy.drop for accuracy in accuracies]))
        losses = unperturbed_accuracy.losses | {"all views together": mean_drop}
        for name, accuracy in perturbed_accuracies.items():
            losses[f"{name} views"] = max([accuracy.drop, *accuracy.losses.values()]) / _PERTURBATION_BUDGET_FACTOR
        losses |= self._find_worst_mean_ap_loss(accuracies)
        return unperturbed_accuracy.model_copy(update={"losses": losses})

    def _find_worst_mean_ap_loss(self, accuracies: list[Accuracy]) -> dict[str, float]:
        """Return the loss of the class whose AP drop, averaged over `accuracies`, most exceeds its noise."""
        class_losses = {}
        for class_id, object_count in self.reference_evaluation.object_counts.items():
            drops = [
                accuracy.drops_by_class[class_id] for accuracy in accuracies if class_id in accuracy.drops_by_class
            ]
            if drops and object_count >= _MIN_OBJECT_COUNT:
                noise = _AP_NOISE / math.sqrt(object_count)
                class_losses[class_id] = (float(np.mean(drops)) - noise) / _CLASS_BUDGET_FACTOR
        if not class_losses:
            return {}
        worst_id = max(class_losses, key=class_losses.__getitem__)
        return {f"the AP of class {self.task.get_class_name(worst_id)} over all views": class_losses[worst_id]}
