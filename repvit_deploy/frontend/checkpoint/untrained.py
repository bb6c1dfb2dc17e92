"""Build untrained models, whose latency and operation counts can still be measured."""

import re
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from repvit_deploy.blocks import register
from repvit_deploy.core.errors import UserError, summarize_error
from repvit_deploy.core.telemetry import isolate_ultralytics_environment
from repvit_deploy.frontend.checkpoint.channels import get_first_conv_channel_count

_SAFE_ACTIVATION_PATTERN = re.compile(r"(torch\.)?nn\.[A-Z]\w*\(([\d. ,]|inplace=True)*\)")
_BATCH_NORM_CLASSES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_CALIBRATION_BATCH_SIZE = 8


def initialize_batch_norms(model: nn.Module, image_size: int = 128) -> nn.Module:
    """Give each BN seeded affine parameters and matching running statistics. Return `model` in eval mode.

    With the default statistics, activations decay to zero, which hides numerical errors.
    """
    generator = torch.Generator().manual_seed(0)
    batch_norms = [layer for layer in model.modules() if isinstance(layer, _BATCH_NORM_CLASSES)]
    model.eval()
    with torch.no_grad():
        for batch_norm in batch_norms:
            batch_norm.reset_running_stats()
            batch_norm.train()
            batch_norm.momentum = None
            if batch_norm.affine:
                batch_norm.weight.uniform_(0.3, 0.7, generator=generator)
                batch_norm.bias.uniform_(-0.5, 1.0, generator=generator)
        model(_generate_noise_images(get_first_conv_channel_count(model), image_size, generator))
    return model.eval()


def build_model_from_config(config_path: Path, trust: bool) -> nn.Module:
    """Build a model from an Ultralytics YAML: a file, a stock name such as yolo26n.yaml, or a packaged config."""
    with isolate_ultralytics_environment(), torch.random.fork_rng(devices=[]):
        register()
        from ultralytics import YOLO
        from ultralytics.nn import tasks

        torch.manual_seed(0)
        try:
            if not trust:
                _require_only_layers(config_path, tasks.yaml_model_load(config_path), tasks)
            return initialize_batch_norms(YOLO(config_path).model)
        except UserError:
            raise
        except Exception as error:
            raise UserError(
                f"{config_path} cannot be built as an Ultralytics model YAML: {summarize_error(error)}"
            ) from error


def _generate_noise_images(channel_count: int, image_size: int, generator: torch.Generator) -> torch.Tensor:
    """Return a brightness offset per image plus noise at two scales. Per-pixel noise would average out."""
    images = torch.zeros(_CALIBRATION_BATCH_SIZE, channel_count, image_size, image_size)
    for resolution in (1, 4, image_size // 4):
        noise = torch.rand((_CALIBRATION_BATCH_SIZE, channel_count, resolution, resolution), generator=generator)
        images += nn.functional.interpolate(noise, image_size)
    return images / 1.5 - 0.5


def _require_only_layers(config_path: Path, config: dict[str, Any], ultralytics_tasks: ModuleType) -> None:
    """Reject a config that could execute code or use the network.

    Ultralytics evaluates `activation`, calls any name in a layer row, and downloads weights for `TorchVision`.
    """
    forbidden_names = []
    activation = config.get("activation")
    if activation and not _SAFE_ACTIVATION_PATTERN.fullmatch(activation):
        forbidden_names.append(activation)
    for _, _, name, _ in config["backbone"] + config["head"]:
        if name.startswith("nn."):
            layer_class = getattr(nn, name.removeprefix("nn."), None)
        else:
            layer_class = getattr(ultralytics_tasks, name, nn.Module)
        is_layer = isinstance(layer_class, type) and issubclass(layer_class, nn.Module)
        if not is_layer or name.endswith(("TorchVision", "Model")):
            forbidden_names.append(name)
    if forbidden_names:
        raise UserError(f"{config_path} asks for more than layers: {', '.join(forbidden_names)}. --trust allows that.")
