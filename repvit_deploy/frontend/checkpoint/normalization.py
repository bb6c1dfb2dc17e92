"""Validate the input normalization against the running statistics of the first BN layers."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import Preprocessing
from repvit_deploy.data.dataset import Dataset
from repvit_deploy.data.images import PreprocessedImage, create_input_batch
from repvit_deploy.frontend.checkpoint.model import LoadedModel, NormalizationSource

_COMMON_NORMALIZATIONS = ("none", "imagenet", "0.5/0.5", "0/0.003922")  # The last gives values from 0 to 255.
_BATCH_NORM_COUNT = 3
_PIXEL_BUDGET = 2**21
_MIN_IMAGE_COUNT = 8
_MAX_IMAGE_COUNT = 128
# Thresholds on `_measure_statistics_error`. On images from the training distribution, the correct normalization gives
# at most 0.26, and a wrong one of `_COMMON_NORMALIZATIONS` at least 0.96.
_MATCH_THRESHOLD = 0.3
_MISMATCH_THRESHOLD = 0.75
_SOURCE_DESCRIPTIONS: dict[NormalizationSource, str] = {
    "option": "from --normalize",
    "checkpoint": "from the checkpoint's transforms",
    "library": "from the model's library",
    "statistics": "which matches the BN statistics",
    "guessed": "an unconfirmed guess; --normalize sets another",
}


class _ChannelMoments(NamedTuple):
    mean: Tensor
    mean_square: Tensor


class _StopForward(Exception):
    """Ends a forward pass after the first `_BATCH_NORM_COUNT` BN layers."""


def validate_normalization(model: LoadedModel, dataset: Dataset | None) -> LoadedModel:
    """Return `model` with its normalization added to `assumptions`.

    Raise `UserError` if another normalization matches the BN statistics on `dataset` clearly better.
    """
    source = model.normalization_source
    if dataset and source != "option":
        is_confirmed = _check_against_statistics(model, dataset)
        if is_confirmed and source == "guessed":
            source = "statistics"
    description = f"{model.spec.preprocessing.normalization}, {_SOURCE_DESCRIPTIONS[source]}"
    return replace(model, normalization_source=source, assumptions={"normalization": description, **model.assumptions})


def require_confirmed_normalization(model: LoadedModel) -> None:
    if model.normalization_source == "guessed":
        normalization = model.spec.preprocessing.normalization
        raise UserError(
            f"uint8 input embeds the normalization in the file, and '{normalization}' is only a guess.\n"
            f"Pass the training normalization, such as --normalize {normalization}, or --data to confirm it."
        )


def _check_against_statistics(model: LoadedModel, dataset: Dataset) -> bool:
    """Return True if the BN statistics confirm the normalization, and False if they are inconclusive.

    Raise `UserError` if they match another normalization.
    """
    spec = model.spec
    height, width = spec.imgsz
    image_count = min(max(_PIXEL_BUDGET // (height * width), _MIN_IMAGE_COUNT), _MAX_IMAGE_COUNT)
    images = list(islice(dataset.load_preprocessed_images(dataset.calibration + dataset.held_out, spec), image_count))
    if len(images) < _MIN_IMAGE_COUNT or images[0].pixels.shape[2] != spec.channels:
        return False

    def measure_error(normalization: str) -> float:
        preprocessing = spec.preprocessing.replace_normalization(normalization, spec.channels)
        return _measure_statistics_error(model, images, preprocessing)

    current_error = _measure_statistics_error(model, images, spec.preprocessing)
    if np.isnan(current_error):
        return False
    if current_error < _MATCH_THRESHOLD:
        return True
    common_errors = {normalization: measure_error(normalization) for normalization in _COMMON_NORMALIZATIONS}
    best_normalization = min(common_errors, key=common_errors.__getitem__)
    best_error = common_errors[best_normalization]
    if current_error < _MISMATCH_THRESHOLD:
        return current_error <= best_error + 1e-3
    max_error = _MATCH_THRESHOLD
    if best_error > _MATCH_THRESHOLD and model.normalization_source == "guessed":
        best_normalization = _fit_normalization(measure_error)
        best_error = measure_error(best_normalization)
        # Two free parameters can approximate many distributions, so a fitted normalization must match more closely.
        max_error = min(_MATCH_THRESHOLD, current_error / 8)
    if best_error > max_error:  # Nothing matches: the images are not from the training distribution.
        return False
    raise UserError(
        f"The normalization '{spec.preprocessing.normalization}' does not match the model's BN statistics.\n"
        f"Add --normalize {best_normalization}, which matches them, or the training normalization if you know it."
    )


def _fit_normalization(measure_error: Callable[[str], float]) -> str:
    """Return the MEAN/STD text that minimizes `measure_error`, searching over (mean, log std)."""
    from scipy.optimize import minimize

    def format_normalization(parameters: np.ndarray) -> str:
        mean, log_std = parameters
        return f"{mean:.3g}/{np.exp(np.clip(log_std, -9, 9)):.3g}"

    initial_simplex = [[0.5, -1.0], [0.2, -1.0], [0.5, -2.0]]
    result = minimize(
        lambda parameters: measure_error(format_normalization(parameters)),
        initial_simplex[0],
        method="Nelder-Mead",
        options={"initial_simplex": initial_simplex, "maxfev": 40},
    )
    return format_normalization(result.x)


def _measure_statistics_error(
    model: LoadedModel, images: list[PreprocessedImage], preprocessing: Preprocessing
) -> float:
    """Return the mean `_compute_statistics_distance` of the first BN layers on `images`, or NaN without a BN."""
    spec = replace(model.spec, preprocessing=preprocessing)
    moments: dict[nn.Module, list[_ChannelMoments]] = {}

    def record_moments(batch_norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if batch_norm not in moments and len(moments) == _BATCH_NORM_COUNT:
            raise _StopForward
        channels = inputs[0].transpose(0, 1).flatten(1).double()
        moments.setdefault(batch_norm, []).append(_ChannelMoments(channels.mean(1), channels.square().mean(1)))

    with ExitStack() as hooks, torch.no_grad():
        for layer in filter(_has_running_statistics, model.original_module.modules()):
            hooks.enter_context(layer.register_forward_pre_hook(record_moments))
        for start in range(0, len(images) - spec.batch + 1, spec.batch):
            with suppress(_StopForward):
                model.original_module(torch.from_numpy(create_input_batch(images[start : start + spec.batch], spec)))
            if not moments:
                break
    if not moments:
        return np.nan
    return float(np.mean([_compute_statistics_distance(layer, batches) for layer, batches in moments.items()]))


def _has_running_statistics(layer: nn.Module) -> bool:
    """Return True for a trained BN. An untrained BN has a running mean of exactly zero."""
    running_mean = getattr(layer, "running_mean", None)
    return isinstance(running_mean, Tensor) and bool(running_mean.any())


def _compute_statistics_distance(batch_norm: nn.Module, batch_moments: list[_ChannelMoments]) -> float:
    """Return the average over channels of |mean - running mean| / running std + |log(std / running std)|."""
    mean = torch.stack([moments.mean for moments in batch_moments]).mean(0)
    mean_square = torch.stack([moments.mean_square for moments in batch_moments]).mean(0)
    buffers = dict(batch_norm.named_buffers())
    epsilon = getattr(batch_norm, "eps", 1e-5)
    std = (mean_square - mean**2 + epsilon).sqrt()
    running_std = (buffers["running_var"] + epsilon).sqrt()
    return float(((mean - buffers["running_mean"]).abs() / running_std + (std / running_std).log().abs()).mean())
