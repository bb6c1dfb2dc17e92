"""The preprocessing of a timm model: its `pretrained_cfg`, with the overrides that timm's training script saves."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, get_args

from torch import nn

from repvit_deploy.core.errors import UserError, escape_newlines
from repvit_deploy.core.spec import CenterCrop, Interpolation, Preprocessing, Size

_DEFAULTS = {"interpolation": "bicubic", "crop_pct": 0.875, "crop_mode": "center"}
_SUPPORTED_VALUES = {"interpolation": get_args(Interpolation), "crop_mode": ("center", "squash", "border")}
_MIN_CROP_FRACTION = 0.1


def find_timm_config(model: nn.Module, checkpoint: Mapping[str, Any], channel_count: int) -> dict[str, Any]:
    """Return the preprocessing keywords of timm's `create_transform`, or {} if `model` is not a timm model."""
    pretrained_config = getattr(model, "pretrained_cfg", None) or {}
    if "mean" not in pretrained_config:
        return {}
    training_args = getattr(checkpoint.get("args"), "__dict__", {})
    if "crop_pct" not in training_args:  # In another script, such as DeiT's, the names can have other meanings.
        training_args = {}
    config: dict[str, Any] = {}
    for key in ("mean", "std", *_DEFAULTS):
        config[key] = training_args.get(key) or pretrained_config.get(key) or _DEFAULTS.get(key)
    for key in ("mean", "std"):
        config[key] = tuple(config[key] if len(config[key]) == channel_count else config[key][:1])
    return config


def create_timm_preprocessing(config: Mapping[str, Any], size: Size) -> Preprocessing:
    for key, values in _SUPPORTED_VALUES.items():
        if config[key] not in values:
            raise UserError(f"The timm {key} must be one of {', '.join(values)}, not {escape_newlines(config[key])}.")
    crop_fraction = config["crop_pct"]
    if not isinstance(crop_fraction, int | float) or not _MIN_CROP_FRACTION <= crop_fraction < math.inf:
        raise UserError(f"The timm crop_pct must be at least {_MIN_CROP_FRACTION}, not {crop_fraction!r}.")
    resize_size = math.floor(size[0] / crop_fraction), math.floor(size[1] / crop_fraction)
    crop = CenterCrop(config["crop_mode"], resize_size, size, config["interpolation"])
    return replace(Preprocessing.from_center_crop(crop, crop_fraction), mean=config["mean"], std=config["std"])
