"""The `Task` interface: how predictions are matched and scored."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from repvit_deploy.core.spec import PERCENT_PER_POINT, ModelSpec
from repvit_deploy.data.annotations import Region
from repvit_deploy.tasks.label_matching import LabelMatches

if TYPE_CHECKING:  # predicting does not import the dataset readers
    from repvit_deploy.data.dataset import Dataset

# One item for each image, from `OutputDecoder.decode_for_evaluation`. The task determines the type of an item.
Predictions = list[Any]
_FALSE_POSITIVE_RATE = 0.01  # the probability that noise alone gives some class a loss


class SampleLosses(NamedTuple):
    """The loss, from 0 to 1, of each detection or image."""

    image_indices: np.ndarray
    class_ids: np.ndarray
    losses: np.ndarray
    max_class_weight: float = math.inf  # in samples, for the mean


@dataclass(frozen=True)
class Agreement:
    """The similarity of a candidate model's predictions to those of a reference model."""

    value: float  # in percent
    score_drift: float = 0.0  # in percent
    losses: dict[str, float] = field(default_factory=dict)  # of the parts that `value` can hide, in points
    estimated_losses: dict[str, float] = field(default_factory=dict)  # like `losses`, but labels measure them better
    samples: SampleLosses | None = field(default=None, compare=False)  # what `value` averages, if it is a mean


class ClassLoss(NamedTuple):
    loss_sum: float  # each sample contributes between 0 and 1
    sample_count: int


class Task(ABC):
    agreement_metric: ClassVar[str]  # the name of what `compute_agreement` measures
    budget_advice: ClassVar[str] = ""  # appended to the error for a model that exceeds --max-drop
    is_classification: ClassVar[bool] = False  # whether the output is known to be class scores
    extras_kind: ClassVar[str | None] = None  # the kind of the label matches that score the extra values
    has_rotated_boxes: ClassVar[bool] = False
    has_masks: ClassVar[bool] = False  # whether the second output holds mask prototypes

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    @abstractmethod
    def get_class_ids(self, prediction: Any) -> set[int]:
        """Return the classes that are predicted for one image."""

    @abstractmethod
    def compute_agreement(self, reference: Predictions, candidate: Predictions) -> Agreement:
        """Compare the predictions of two models on the same images."""

    @abstractmethod
    def compute_distortion(self, reference: Predictions, candidate: Predictions) -> float:
        """Return a loss that is smooth and additive over layers, so that it can rank layers on a few images."""

    def is_comparable(self, other: "Task") -> bool:
        """Return True if the predictions of `other` can be compared with those of this task."""
        return type(other) is type(self)

    @property
    def extras_metric(self) -> str | None:
        """The name of the metric of the masks, keypoints or angles, which requires labels that have them."""
        return f"{self.extras_kind} mAP50-95" if self.extras_kind else None

    def load_labels(self, image_paths: Sequence[Path], dataset: "Dataset") -> Sequence[Any] | None:
        """Return the labels of each image (None where they are corrupt), or None if there are no labels at all."""
        return None

    def match_labels(self, prediction: Any, labels: Any, region: Region, dataset: "Dataset") -> dict[str, LabelMatches]:
        """Match `prediction` to one item of `load_labels`, by kind. `region` is the image in the model's input."""
        return {}

    def reorder_classes(self, prediction: Any, class_ids: np.ndarray) -> Any:
        """Renumber the classes of `prediction`, so that class `index` becomes `class_ids[index]`."""
        return prediction

    def compact_prediction(self, prediction: Any, retain_details: bool) -> Any:
        """Reduce `prediction` to what agreement needs. Only some images have `retain_details`, which bounds memory."""
        return prediction

    def align_predictions(
        self, reference: Any, candidate: Any, reference_region: Region, candidate_region: Region
    ) -> tuple[Any, Any]:
        """Convert the predictions of two files for one image to the coordinates of `reference`."""
        return reference, candidate

    def find_missing_results(self, source: Predictions, target: Predictions, conf: float) -> SampleLosses | None:
        """Find the results of `source`, whose threshold is `conf`, that `target` lacks. None without a threshold."""
        return None

    def count_samples(self, reference: Predictions) -> tuple[int, str] | None:
        """Return the count and the name of the discrete results in the metric, or None for a continuous metric."""
        return None

    def align_thresholds(self, reference: Predictions, candidate: Predictions) -> tuple[Predictions, Predictions]:
        """Exclude from the agreement the predictions that the score threshold of either model can remove."""
        return reference, candidate

    def get_output_name(self, index: int) -> str:
        return self.spec.output_names[index] if self.spec.output_names else f"output{index}"

    def get_class_name(self, class_id: int) -> str:
        names = self.spec.class_names
        return names[class_id] if 0 <= class_id < len(names) else str(class_id)

    def find_worst_class_loss(self, class_losses: Mapping[int, ClassLoss], quantity: str) -> dict[str, float]:
        """Return the loss in points of the worst class, as a lower confidence bound that excludes noise."""
        from scipy.special import betaincinv

        class_count = len(class_losses)
        lower_bounds = {
            class_id: 100 * float(betaincinv(loss_sum, count - loss_sum + 1, _FALSE_POSITIVE_RATE / class_count))
            for class_id, (loss_sum, count) in class_losses.items()
            if loss_sum > 0
        }
        if not lower_bounds:
            return {}
        worst_id = max(lower_bounds, key=lower_bounds.__getitem__)
        return {f"{quantity} of class {self.get_class_name(worst_id)}": lower_bounds[worst_id] / PERCENT_PER_POINT}


def sum_losses_by_class(class_ids: np.ndarray, losses: np.ndarray) -> dict[int, ClassLoss]:
    unique_ids, inverse_indices, counts = np.unique(class_ids, return_inverse=True, return_counts=True)
    sums = np.bincount(inverse_indices.ravel(), losses.ravel(), len(unique_ids))
    return {
        int(class_id): ClassLoss(float(loss_sum), int(count))
        for class_id, loss_sum, count in zip(unique_ids, sums, counts, strict=True)
    }
