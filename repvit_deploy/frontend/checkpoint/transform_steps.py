"""Find the evaluation transforms that a checkpoint stores, and list their steps as plain data.

A restricted load gives inert records and `--trust` gives real objects. Both result in the same steps.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from repvit_deploy.frontend.checkpoint.allowlist import InertObject
from repvit_deploy.frontend.checkpoint.yolo import is_yolo_model
from repvit_deploy.frontend.torch_internals import get_child_table

_TORCHVISION_MODULE = "torchvision.transforms"
_TIMM_MODULE = "timm.data.transforms"
# Attributes of the model and keys of the checkpoint, singular or plural. Evaluation transforms take precedence.
_TRANSFORM_KEYS = ("val_transform", "eval_transform", "test_transform", "transform")
_TENSOR_CONVERSIONS = ("ToTensor", "PILToTensor", "ToImage")
_PILLOW_INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's constant
_MAX_NESTING_DEPTH = 8


@dataclass(frozen=True, eq=False)
class TransformStep:
    """`kind` is a class name of torchvision, "SquareCrop" or "LetterBox" for YOLO's classes, or "unknown"."""

    kind: str
    qualified_name: str
    attributes: Mapping[str, Any]
    instance: Any = None

    @property
    def class_name(self) -> str:
        return self.qualified_name.rpartition(".")[2]


def detach_transform_modules(model: nn.Module) -> None:
    """Make stored transforms plain attributes. Those of `torchvision.transforms.v2` register as layers."""
    children = get_child_table(model)
    for name, child in list(children.items()):
        is_transform = isinstance(child, InertObject) or (child is not None and is_yolo_model(model))
        if is_transform and name.removesuffix("s") in _TRANSFORM_KEYS:
            vars(model)[name] = children.pop(name)


def find_transform_steps(model: nn.Module, checkpoint: Mapping[str, Any]) -> tuple[TransformStep, ...]:
    """Return the steps that convert an image file's pixels to the input of `model`, or () if none are stored."""
    for key in _TRANSFORM_KEYS:
        for container in (vars(model), checkpoint):
            transform = container.get(f"{key}s", container.get(key))
            if transform is None:
                continue
            steps = tuple(_flatten_transform(transform))
            # In another model, steps that take a tensor may be a part of its forward pass.
            if is_yolo_model(model) or any(step.kind in _TENSOR_CONVERSIONS for step in steps):
                return steps
    return ()


def _flatten_transform(transform: Any, depth: int = 0) -> Iterator[TransformStep]:
    step = _create_step(transform)
    children = None
    if isinstance(transform, list | tuple | nn.Sequential):
        children = transform
    elif step.kind == "Compose" and isinstance(step.attributes.get("transforms"), list | tuple):
        children = step.attributes["transforms"]
    if children is not None and depth < _MAX_NESTING_DEPTH:
        for child in children:
            yield from _flatten_transform(child, depth + 1)
    elif step.kind == "ImageClassification":  # the preset that `weights.transforms()` returns
        for kind, size_key in (("Resize", "resize_size"), ("CenterCrop", "crop_size")):
            attributes = {**step.attributes, "size": step.attributes.get(size_key)}
            yield TransformStep(kind, f"{_TORCHVISION_MODULE}.{kind}", attributes)
        for kind in ("ToTensor", "Normalize"):
            yield TransformStep(kind, f"{_TORCHVISION_MODULE}.{kind}", step.attributes)
    else:
        yield step


def _create_step(transform: Any) -> TransformStep:
    if isinstance(transform, InertObject):
        qualified_name = str(transform.qualified_name)
    else:
        qualified_name = f"{type(transform).__module__}.{type(transform).__name__}"
    attributes = dict(getattr(transform, "__dict__", {}))
    if "interpolation" in attributes:
        attributes["interpolation"] = _get_interpolation_name(attributes["interpolation"])
    return TransformStep(_identify_kind(qualified_name, attributes), qualified_name, attributes, transform)


def _identify_kind(qualified_name: str, attributes: Mapping[str, Any]) -> str:
    class_name = qualified_name.rpartition(".")[2]
    if qualified_name.startswith(f"{_TORCHVISION_MODULE}."):
        return class_name
    if qualified_name == f"{_TIMM_MODULE}.MaybeToTensor":
        return "ToTensor"
    # Each YOLO repository has its own copy of these classes, so they are identified by their names and attributes.
    if class_name == "CenterCrop" and attributes.keys() == {"h", "w"}:
        return "SquareCrop"
    if class_name in ("LetterBox", "ClassifyLetterBox") and attributes.keys() == {"h", "w", "auto", "stride"}:
        return "LetterBox"
    if class_name == "ToTensor" and attributes.keys() == {"half"}:
        return "ToTensor"
    return "unknown"


def _get_interpolation_name(interpolation: Any) -> str:
    """Convert a member of `InterpolationMode`, its inert record, or a constant of Pillow to the filter's name."""
    if isinstance(interpolation, InertObject) and interpolation.args:
        interpolation = interpolation.args[0]
    interpolation = getattr(interpolation, "value", interpolation)
    if isinstance(interpolation, int) and 0 <= interpolation < len(_PILLOW_INTERPOLATIONS):
        return _PILLOW_INTERPOLATIONS[interpolation]
    return str(interpolation).lower()
