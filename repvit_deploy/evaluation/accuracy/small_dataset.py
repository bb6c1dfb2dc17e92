"""Validation on a small validation split, with withheld training images and perturbed views as further evidence."""

from collections.abc import Iterable
from dataclasses import replace

from typing_extensions import Self

from repvit_deploy.core.arrays import ForwardFunction
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data.dataset import Dataset
from repvit_deploy.data.images import PreprocessedImage
from repvit_deploy.data.perturbations import PERTURBATIONS, PerturbedImages
from repvit_deploy.evaluation.accuracy.assessment import assess_candidate
from repvit_deploy.evaluation.accuracy.evaluator import Evaluation, concatenate_evaluations
from repvit_deploy.evaluation.accuracy.validator import AccuracyValidator
from repvit_deploy.storage.manifest import Accuracy

VIEW_COUNT = 1 + len(PERTURBATIONS)


class SmallDatasetValidator(AccuracyValidator):
    """Pools all views of `images`, whose last `withheld_count` are from the training split."""

    def __init__(
        self,
        spec: ModelSpec,
        images: Iterable[PreprocessedImage],
        reference: ForwardFunction,
        dataset: Dataset,
        withheld_count: int,
    ) -> None:
        super().__init__(spec, images, reference, dataset)
        self._withheld_count = withheld_count
        self._validation_count = self.reference_evaluation.image_count - withheld_count
        # If only one split has labels, every detection in the other would count as wrong for both models.
        splits = slice(self._validation_count), slice(self._validation_count, None)
        split_evaluations = [_select_images(self.reference_evaluation, split) for split in splits]
        has_labels = all(evaluation.object_counts for evaluation in split_evaluations if evaluation.images)
        self._view_validators = {
            name: AccuracyValidator(spec, view, reference, dataset if has_labels else None)
            for name, view in _create_views(spec, images).items()
        }

    def with_candidate_input(self, spec: ModelSpec, images: Iterable[PreprocessedImage]) -> Self:
        validator = super().with_candidate_input(spec, images)
        validator._view_validators = {
            name: self._view_validators[name].with_candidate_input(spec, view)
            for name, view in _create_views(spec, images).items()
        }
        return validator

    def measure_accuracy(self, forward: ForwardFunction) -> Accuracy:
        """Return the pooled accuracy. A subset is too noisy for its drop to be limited, so its lower bound is."""
        references = [validator.reference_evaluation for validator in self._view_validators.values()]
        candidates = [validator.evaluate_model(forward) for validator in self._view_validators.values()]
        accuracy = _assess_views(references, candidates, slice(None))
        subset_accuracies = {
            f"{name} views": _assess_views([reference], [candidate], slice(None))
            for name, reference, candidate in zip(self._view_validators, references, candidates, strict=True)
        }
        metrics = dict(accuracy.metrics)
        if self._withheld_count and self._validation_count:
            # The reference was trained on the withheld images. Where that makes them easy, they dilute a loss.
            unseen_accuracy = _assess_views(references, candidates, slice(self._validation_count))
            subset_accuracies["the validation split"] = unseen_accuracy
            unseen_metric = unseen_accuracy.metric
            metrics[f"{unseen_metric} on the validation split"] = unseen_accuracy.metrics[unseen_metric]
        lower_bounds = {
            name: subset.drop_interval[0] if subset.drop_interval else subset.drop
            for name, subset in subset_accuracies.items()
        }
        return accuracy.model_copy(
            update={
                "losses": accuracy.losses | lower_bounds,
                "metrics": metrics,
                "withheld_image_count": self._withheld_count,
                "view_count": VIEW_COUNT,
            }
        )


def _create_views(spec: ModelSpec, images: Iterable[PreprocessedImage]) -> dict[str, Iterable[PreprocessedImage]]:
    views = {"unperturbed": images}
    return views | {name: PerturbedImages(images, perturbation, spec) for name, perturbation in PERTURBATIONS.items()}


def _assess_views(references: list[Evaluation], candidates: list[Evaluation], image_range: slice) -> Accuracy:
    reference = concatenate_evaluations([_select_images(view, image_range) for view in references])
    candidate = concatenate_evaluations([_select_images(view, image_range) for view in candidates])
    return assess_candidate(reference, candidate, is_approximation=True)


def _select_images(evaluation: Evaluation, image_range: slice) -> Evaluation:
    return replace(evaluation, images=evaluation.images[image_range])
