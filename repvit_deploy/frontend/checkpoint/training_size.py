"""The image size that a checkpoint was trained at, which is the reference for exports at other sizes."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.options.base import LoadOptions
from repvit_deploy.core.spec import Size, parse_size
from repvit_deploy.frontend.checkpoint import spec_inference, yolo


def find_training_size(module: nn.Module, checkpoint: Mapping[str, Any], options: LoadOptions) -> Size | None:
    """Return the size that the checkpoint records, or None. A default size is not evidence of the training size."""
    if yolo.is_yolo_model(module):
        size = yolo.collect_training_args(module, checkpoint).get("imgsz")
    else:
        training_args = getattr(checkpoint.get("args"), "__dict__", {})
        size = training_args.get("input_size") or training_args.get("img_size") or checkpoint.get("imgsz")
        # A fine-tuned timm model retains the configuration of its pretrained weights.
        config = getattr(module, "pretrained_cfg", None) or {}
        has_original_classifier = config.get("num_classes") == getattr(module, "num_classes", None)
        if not size and (has_original_classifier or spec_inference.is_hub_model(options)):
            size = config.get("input_size")
    if isinstance(size, list | tuple):
        size = size[-2:]  # timm records (channels, height, width)
    try:
        return parse_size(size) if size else None
    except UserError:  # --imgsz replaces an invalid value
        return None
