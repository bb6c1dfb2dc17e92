"""Outputs of unknown meaning. Any slice of a tensor can be a separate quantity, such as scores next to pixel boxes."""

from dataclasses import replace

import numpy as np

from repvit_deploy.core.spec import PERCENT_PER_POINT
from repvit_deploy.tasks.base import Agreement, Predictions, Task, sum_losses_by_class
from repvit_deploy.tasks.classify import ClassifyTask
from repvit_deploy.tasks.tensors import compute_relative_error, is_label_tensor

_MIN_RELATIVE_SPREAD = 0.02  # the standard deviation that is assumed for a nearly constant slice, relative to its RMS
_SHAPE_MISMATCH = Agreement(0.0, losses={"the output shapes": 100.0})


class TensorTask(Task):
    """A prediction is a list with a subsample of each output."""

    agreement_metric = "agreement with FP32's outputs"

    def is_comparable(self, other: Task) -> bool:
        return (
            super().is_comparable(other)
            and self.spec.imgsz == other.spec.imgsz
            and self.spec.output_names == other.spec.output_names
        )

    def get_class_ids(self, prediction: list[np.ndarray]) -> set[int]:
        return {int(label) for output in prediction if is_label_tensor(output) for label in np.unique(output)}

    def compute_agreement(self, reference: Predictions, candidate: Predictions) -> Agreement:
        """Return 100 minus the worst error of any output in percent: relative RMS error, or changed labels."""
        if _get_shapes(reference) != _get_shapes(candidate):
            return _SHAPE_MISMATCH
        errors = []
        losses: dict[str, float] = {}
        for index in range(len(reference[0])):
            name = self.get_output_name(index)
            expected = np.stack([outputs[index] for outputs in reference])
            actual = np.stack([outputs[index] for outputs in candidate])
            if is_label_tensor(expected):
                errors.append(compute_relative_error(expected, actual))
                class_losses = sum_losses_by_class(expected, expected != actual)
                losses |= self.find_worst_class_loss(class_losses, f"the labels in {name}")
            else:
                errors.append(_compute_rms(expected - actual) / max(_compute_rms(expected), 1e-12))
                losses |= _find_worst_slice_loss(name, expected, actual)
        return Agreement(100 * (1 - float(np.max(errors))), losses=losses)

    def compute_distortion(self, reference: Predictions, candidate: Predictions) -> float:
        agreement = self.compute_agreement(reference, candidate)
        return max(100 - agreement.value, *agreement.losses.values(), 0) ** 2


class VectorTask(ClassifyTask):
    """A prediction is one vector. It must be accurate both as class scores and as measurements or an embedding."""

    agreement_metric = TensorTask.agreement_metric
    budget_advice = " If the model outputs class scores, add --task classify."
    is_classification = False

    def compute_agreement(self, reference: Predictions, candidate: Predictions) -> Agreement:
        """Return the lower of the agreement of the top classes and the agreement of the values."""
        if reference[0].shape != candidate[0].shape:
            return _SHAPE_MISMATCH
        agreement = super().compute_agreement(reference, candidate)
        element_losses = self._find_worst_element_loss(reference, candidate)
        agreement = replace(agreement, losses=agreement.losses | element_losses)
        value = max(100 - np.nan_to_num(max(element_losses.values()), nan=100), 0.0)
        return replace(agreement, value=float(value), samples=None) if value < agreement.value else agreement

    def compute_distortion(self, reference: Predictions, candidate: Predictions) -> float:
        return max(self._find_worst_element_loss(reference, candidate).values()) ** 2

    def _find_worst_element_loss(self, reference: Predictions, candidate: Predictions) -> dict[str, float]:
        return _find_worst_slice_loss(self.get_output_name(0), np.stack(reference), np.stack(candidate))


def _get_shapes(predictions: Predictions) -> list[list[tuple[int, ...]]]:
    return [[output.shape for output in outputs] for outputs in predictions]


def _find_worst_slice_loss(output_name: str, expected: np.ndarray, actual: np.ndarray) -> dict[str, float]:
    """Return the loss in points of the slice with the largest RMS error relative to its standard deviation.

    The first axis of `expected` and `actual` is the image.
    """
    expected = expected.astype(np.float64)
    if expected.ndim == 1:
        expected = expected[:, None]
    difference = expected - actual.reshape(expected.shape)
    # Scores are at most 1, regardless of the magnitude of the other slices.
    min_scale = _MIN_RELATIVE_SPREAD * min(_compute_rms(expected), 1.0) + 1e-30
    losses = {}
    for axis in range(1, expected.ndim):
        other_axes = tuple(other_axis for other_axis in range(expected.ndim) if other_axis != axis)
        slice_rms = np.sqrt(np.mean(expected**2, axis=other_axes))
        scale = np.maximum(expected.std(axis=other_axes), _MIN_RELATIVE_SPREAD * slice_rms)
        errors = np.sqrt(np.mean(difference**2, axis=other_axes)) / np.maximum(scale, min_scale)
        index = int(np.nan_to_num(errors, nan=np.inf).argmax())
        losses[f"slice {index} on axis {axis} of {output_name}"] = 100 * float(errors[index]) / PERCENT_PER_POINT
    worst_name = max(losses, key=losses.__getitem__)
    return {worst_name: losses[worst_name]}


def _compute_rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
