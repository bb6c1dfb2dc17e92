"""Image classification. A prediction is one score for each class, as logits or as probabilities."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from repvit_deploy.data.annotations import Region
from repvit_deploy.tasks.base import Agreement, Predictions, SampleLosses, Task, sum_losses_by_class
from repvit_deploy.tasks.label_matching import CLASS_MATCHES, LabelMatches

if TYPE_CHECKING:  # predicting does not import the dataset readers
    from repvit_deploy.data.dataset import Dataset

_TIE_MARGIN = 0.05  # as a fraction of the distance from the mean logit to the largest logit


class ClassifyTask(Task):
    agreement_metric = "agreement with FP32's top-1"
    is_classification = True

    def is_comparable(self, other: Task) -> bool:
        return super().is_comparable(other) and self.spec.class_count == other.spec.class_count

    def load_labels(self, image_paths: Sequence[Path], dataset: "Dataset") -> list[int | None] | None:
        from repvit_deploy.data.classes import infer_labels_from_directories

        return infer_labels_from_directories(image_paths, self.spec)

    def match_labels(
        self, prediction: np.ndarray, labels: int, region: Region, dataset: "Dataset"
    ) -> dict[str, LabelMatches]:
        (class_id,) = self.get_class_ids(prediction)
        is_correct = class_id == labels and not np.isnan(prediction).any()
        matches = LabelMatches(np.array([labels]), np.array([class_id]), np.ones(1), np.array([[is_correct]]))
        return {CLASS_MATCHES: matches}

    def reorder_classes(self, prediction: np.ndarray, class_ids: np.ndarray) -> np.ndarray:
        if len(prediction) != len(class_ids):  # one score represents two classes
            return 1 - prediction if has_probabilities(prediction[None]) else -prediction
        return prediction[np.argsort(class_ids)]

    def get_class_ids(self, prediction: np.ndarray) -> set[int]:
        return {int(_convert_to_logits([prediction], [prediction]).argmax())}

    def count_samples(self, reference: Predictions) -> tuple[int, str] | None:
        return len(reference), "images"

    def compute_agreement(self, reference: Predictions, candidate: Predictions) -> Agreement:
        """Count a different top class as agreement only if it nearly ties with the top class in `reference`."""
        reference_logits = _convert_to_logits(reference, reference)
        candidate_logits = _convert_to_logits(candidate, reference)
        image_indices = np.arange(len(reference_logits))
        top_logits = reference_logits.max(axis=1)
        class_ids = reference_logits.argmax(axis=1)
        margins = top_logits - reference_logits[image_indices, candidate_logits.argmax(axis=1)]
        is_agreeing = margins <= _TIE_MARGIN * (top_logits - reference_logits.mean(axis=1))
        # The application receives probabilities as they are; a softmax would hide a change of their scale.
        convert_to_probabilities = np.exp if has_probabilities(np.stack(reference)) else _compute_softmax
        reference_sum = convert_to_probabilities(reference_logits)[image_indices, class_ids].sum()
        candidate_sum = convert_to_probabilities(candidate_logits)[image_indices, class_ids].sum()
        losses = self.find_worst_class_loss(sum_losses_by_class(class_ids, ~is_agreeing), "the images")
        samples = SampleLosses(image_indices, class_ids, ~is_agreeing)
        return Agreement(100 * is_agreeing.mean(), 100 * (candidate_sum / reference_sum - 1), losses, samples=samples)

    def compute_distortion(self, reference: Predictions, candidate: Predictions) -> float:
        reference_logits = _convert_to_logits(reference, reference)
        candidate_logits = _convert_to_logits(candidate, reference)
        squared_error = np.sum((reference_logits - candidate_logits) ** 2)
        return 100 * float(squared_error / max(np.sum(reference_logits**2), 1e-24))


def compute_probabilities(scores: np.ndarray) -> np.ndarray:
    """Convert the logits or probabilities of one image to the probability of each class."""
    scores = scores.astype(np.float64)
    return _compute_softmax(_convert_to_logits([scores], [scores]))[0]


def has_probabilities(scores: np.ndarray) -> bool:
    """Return True if `scores`, of images x classes, are probabilities and not logits."""
    if scores.min() < 0 or scores.max() > 1:
        return False
    return scores.shape[1] == 1 or np.abs(scores.sum(axis=1) - 1).max() <= 1e-2


def _convert_to_logits(predictions: Predictions, reference: Predictions) -> np.ndarray:
    """Stack `predictions` as logits. `reference` determines whether the scores are probabilities."""
    scores = np.stack(predictions)
    is_binary = scores.shape[1] == 1  # one score represents two classes
    if has_probabilities(np.stack(reference)):
        if is_binary:
            scores = np.column_stack([1 - scores, scores])
        return np.log(scores.clip(min=1e-12))
    return np.pad(scores, ((0, 0), (1, 0))) if is_binary else scores


def _compute_softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)
