"""Distillation losses, which compare the outputs of a pruned model with those of the unpruned model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.tasks.decoders import create_decoder

type Tensors = Sequence[Tensor]

_BOX_LOSS_WEIGHT = 3.0  # of an error as large as the box, relative to the cross-entropy of its score
_TYPICAL_BOX_ERROR = 0.06  # the error at which the squared loss of `compute_curvature` equals the L1 training loss
_SOFTMAX_TEMPERATURE = 2  # above 1, so that classes other than the top one contribute
_EPSILON = 1e-6
_CLASS_WEIGHT_POWER = 0.5
_MAX_CLASS_WEIGHT = 4


class Loss(ABC):
    def calibrate(self, expected_batches: list[Tensors]) -> None:  # noqa: B027
        """Adapt the loss to typical outputs of the unpruned model. It must precede any other use."""

    def select_output_indices(self, outputs: Tensors) -> list[int]:
        """Return the indices of the `outputs` to distill, in the order that the other methods expect."""
        indices = [index for index, output in enumerate(outputs) if output.is_floating_point() and output.ndim > 1]
        if not indices:
            signatures = ", ".join(f"{output.dtype} {list(output.shape)}" for output in outputs)
            raise UserError(
                f"--prune needs a floating-point output with at least 2 axes, but the model returns {signatures}. "
                "Return the scores too."
            )
        return indices

    @abstractmethod
    def __call__(self, actual: Tensors, expected: Tensors) -> Tensor: ...

    @abstractmethod
    def compute_curvature(self, expected: Tensors) -> list[Tensor]:
        """Return the weight of each element's squared error in a quadratic approximation of the loss."""


class NormalizedMseLoss(Loss):
    """The mean squared error, with each index of axis 1 normalized by its own variance."""

    def __call__(self, actual: Tensors, expected: Tensors) -> Tensor:
        curvatures = self.compute_curvature(expected)
        terms = [
            (curvature * (output - target) ** 2).sum()
            for curvature, output, target in zip(curvatures, actual, expected, strict=True)
        ]
        return torch.stack(terms).sum()

    def compute_curvature(self, expected: Tensors) -> list[Tensor]:
        curvatures = []
        for target in expected:
            axes = [axis for axis in range(target.ndim) if axis != 1]
            variance = target.var(axes, correction=0, keepdim=True) + 1e-3 * target.square().mean(axes, keepdim=True)
            curvatures.append(1 / ((variance + _EPSILON) * target.numel()))
        return curvatures


class ClassifierLoss(Loss):
    """The KL divergence of the class distributions. The first output contains logits or probabilities."""

    def __init__(self) -> None:
        self._has_probabilities = False

    def calibrate(self, expected_batches: list[Tensors]) -> None:
        scores = torch.cat([outputs[0] for outputs in expected_batches])
        self._has_probabilities = bool(scores.min() >= 0 and scores.max() <= 1)

    def __call__(self, actual: Tensors, expected: Tensors) -> Tensor:
        logits = actual[0]
        target_logits = expected[0]
        if self._has_probabilities:
            logits = (logits + _EPSILON).log()
            target_logits = (target_logits + _EPSILON).log()
        if target_logits.shape[1] == 1:
            return functional.mse_loss(logits, target_logits)
        return functional.kl_div(
            (logits / _SOFTMAX_TEMPERATURE).log_softmax(1),
            (target_logits / _SOFTMAX_TEMPERATURE).log_softmax(1),
            reduction="batchmean",
            log_target=True,
        )

    def compute_curvature(self, expected: Tensors) -> list[Tensor]:
        if self._has_probabilities:
            return [1 / (expected[0] + 1e-3)]
        return [(expected[0] / _SOFTMAX_TEMPERATURE).softmax(1)]


class DetectorLoss(Loss):
    """The binary KL divergence of the scores, plus the L1 error of the other columns weighted by the target score.

    Coordinate errors are relative to the box size. Additional outputs use `NormalizedMseLoss`.
    """

    def __init__(self, spec: ModelSpec) -> None:
        self._keypoint_shape = spec.keypoint_shape
        self._score_columns = slice(4, 4 + spec.class_count)
        decoder = create_decoder(spec)
        self._has_pre_top_k_output = decoder.has_pre_top_k_output
        self._has_corner_boxes = decoder.has_pre_top_k_output and not decoder.task.has_rotated_boxes
        self._prototype_loss = NormalizedMseLoss()
        self._class_weights: Tensor | float = 1.0

    def calibrate(self, expected_batches: list[Tensors]) -> None:
        """Give a rare class more weight, because mAP is a mean over the classes."""
        scores = torch.cat([outputs[0][:, self._score_columns] for outputs in expected_batches])
        masses = scores.square().sum((0, 2)) + _EPSILON
        weights = (masses.max() / masses).pow(_CLASS_WEIGHT_POWER).clamp(max=_MAX_CLASS_WEIGHT)
        self._class_weights = (weights * masses.sum() / (weights * masses).sum())[:, None]

    def select_output_indices(self, outputs: Tensors) -> list[int]:
        """Return the index of the dense predictions, followed by that of any mask prototypes."""
        if self._has_pre_top_k_output:  # The first output has the selected rows, and the last the dense predictions.
            return [len(outputs) - 1, *range(1, len(outputs) - 1)]
        return list(range(len(outputs)))

    def __call__(self, actual: Tensors, expected: Tensors) -> Tensor:
        scores = actual[0][:, self._score_columns].clamp(_EPSILON, 1 - _EPSILON)
        targets = expected[0][:, self._score_columns].clamp(_EPSILON, 1 - _EPSILON)
        divergence = targets * (targets / scores).log() + (1 - targets) * ((1 - targets) / (1 - scores)).log()
        weights = self._compute_regression_weights(expected[0])
        scales = self._compute_regression_scales(expected[0])
        regression_loss = (weights * ((actual[0] - expected[0]) / scales).abs()).sum()
        score_loss = (self._class_weights * divergence).sum()
        total_loss = (score_loss + _BOX_LOSS_WEIGHT * regression_loss) / (targets.amax(1).sum() + 1)
        if len(actual) > 1:
            return total_loss + self._prototype_loss(actual[1:], expected[1:])
        return total_loss

    def compute_curvature(self, expected: Tensors) -> list[Tensor]:
        weights = self._compute_regression_weights(expected[0])
        scales = self._compute_regression_scales(expected[0])
        targets = expected[0][:, self._score_columns]
        curvature = _BOX_LOSS_WEIGHT * weights / (_TYPICAL_BOX_ERROR * scales**2)
        curvature[:, self._score_columns] = 0.5 * self._class_weights / (targets * (1 - targets) + 1e-3)
        return [curvature / (targets.amax(1).sum() + 1), *self._prototype_loss.compute_curvature(expected[1:])]

    def _compute_regression_weights(self, predictions: Tensor) -> Tensor:
        """Return the anchor's highest weighted score for each element of `predictions`, and 0 in the score columns."""
        first_extra_column = self._score_columns.stop
        scores = self._class_weights * predictions[:, self._score_columns]
        weights = scores.amax(1, keepdim=True).expand_as(predictions).clone()
        weights[:, self._score_columns] = 0
        # The extra columns together weigh at most as much as the 4 box columns.
        weights[:, first_extra_column:] *= 4 / max(predictions.shape[1] - first_extra_column, 4)
        return weights

    def _compute_regression_scales(self, predictions: Tensor) -> Tensor:
        """Return the box width or height for each coordinate in `predictions`, and 1 for other elements."""
        box_sizes = predictions[:, 2:4]
        if self._has_corner_boxes:
            box_sizes = box_sizes - predictions[:, :2]
        box_sizes = box_sizes.abs().clamp(min=4)
        scales = torch.ones_like(predictions)
        scales[:, :4] = box_sizes.repeat(1, 2, 1)
        if self._keypoint_shape:
            for axis in range(2):
                scales[:, self._score_columns.stop + axis :: self._keypoint_shape[1]] = box_sizes[:, axis, None]
        return scales


def create_loss(spec: ModelSpec) -> Loss:
    if spec.is_detector:
        return DetectorLoss(spec)
    return ClassifierLoss() if create_decoder(spec).task.is_classification else NormalizedMseLoss()
