"""Convert the transforms that a checkpoint stores to `Preprocessing`, and reject those that it cannot express."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np

from repvit_deploy.core.errors import UserError, escape_newlines
from repvit_deploy.core.spec import MAX_PIXELS, CenterCrop, CropMode, Interpolation, ModelSpec, Preprocessing, Size
from repvit_deploy.frontend.checkpoint.transform_steps import TransformStep

_GEOMETRY_KINDS = ("Resize", "CenterCrop", "SquareCrop", "LetterBox")
_TYPE_CONVERSION_KINDS = ("ToTensor", "PILToTensor", "ToImage", "ToPureTensor", "ConvertImageDtype", "ToDtype")
_COLOR_KINDS = ("Grayscale", "RGB")


class UnsupportedTransformError(UserError):
    def __init__(self, cause: str) -> None:
        self.cause = escape_newlines(cause)
        super().__init__(
            f"The transforms that the checkpoint stores cannot be reproduced: {self.cause}.\n"
            "To export with the default resize and preprocess the images yourself, pass the training normalization "
            "with --normalize."
        )


@dataclass(frozen=True)
class StoredTransforms:
    steps: tuple[TransformStep, ...]
    preprocessing: Preprocessing
    size: Size | None  # None if the steps do not resize: only the normalization of `preprocessing` is then stored

    def apply_to_spec(self, spec: ModelSpec, default_preprocessing: Preprocessing | None = None) -> ModelSpec:
        """Return `spec` with these transforms. `default_preprocessing` replaces all but their normalization."""
        for step in self.steps:
            if step.kind in _COLOR_KINDS and spec.channels != (3 if step.kind == "RGB" else 1):
                raise UnsupportedTransformError(f"{step.kind}, in a model with {spec.channels} input channels")
        mean = _fit_to_channels(self.preprocessing.mean, spec.channels)
        std = _fit_to_channels(self.preprocessing.std, spec.channels)
        if not any(mean) and set(std) == {1.0}:  # `graph_sha256` depends on this spelling of the identity
            mean, std = Preprocessing.mean, Preprocessing.std
        preprocessing = default_preprocessing or self.preprocessing
        crop = preprocessing.crop
        if spec.is_detector and crop and (crop.mode != "squash" or crop.resize_size != crop.crop_size):
            raise UnsupportedTransformError("they crop the input of a detector")
        return replace(spec, preprocessing=replace(preprocessing, mean=mean, std=std))


def parse_stored_transforms(steps: tuple[TransformStep, ...]) -> StoredTransforms:
    for step in steps:
        if step.kind not in (*_GEOMETRY_KINDS, *_TYPE_CONVERSION_KINDS, *_COLOR_KINDS, "Normalize"):
            raise UnsupportedTransformError(f"{step.qualified_name} is not supported")
    try:
        preprocessing, size = _parse_geometry(steps)
        mean, std = _parse_normalization(steps)
    except (KeyError, TypeError, ValueError) as error:
        raise UnsupportedTransformError(f"a parameter is missing or invalid ({error})") from error
    return StoredTransforms(steps, replace(preprocessing, mean=mean, std=std), size)


def _parse_geometry(steps: Sequence[TransformStep]) -> tuple[Preprocessing, Size | None]:
    geometry_steps = [step for step in steps if step.kind in _GEOMETRY_KINDS]
    if not geometry_steps:
        return Preprocessing(), None
    kinds = [step.kind for step in geometry_steps]
    first_step = geometry_steps[0]
    if kinds in (["Resize"], ["Resize", "CenterCrop"]):
        crop = _parse_resize(geometry_steps, preceding_steps=steps[: steps.index(first_step)])
        return Preprocessing.from_center_crop(crop), crop.crop_size
    if kinds not in (["SquareCrop"], ["LetterBox"]):
        raise UnsupportedTransformError(f"expected one Resize and at most one CenterCrop, got {', '.join(kinds)}")
    size = _parse_size([first_step.attributes["h"], first_step.attributes["w"]])
    if kinds == ["SquareCrop"]:
        return Preprocessing.from_center_crop(CenterCrop("square", size, size, antialias=False)), size
    if first_step.attributes["auto"]:
        raise UnsupportedTransformError(f"the output size of {first_step.class_name}(auto=True) depends on the image")
    return Preprocessing("letterbox"), size


def _parse_resize(geometry_steps: list[TransformStep], preceding_steps: Sequence[TransformStep]) -> CenterCrop:
    attributes = geometry_steps[0].attributes
    mode: CropMode = "center" if np.size(attributes["size"]) == 1 else "squash"
    if attributes.get("max_size") is not None:
        raise UnsupportedTransformError(f"Resize has max_size={attributes['max_size']}")
    if mode == "center" and len(geometry_steps) == 1:
        raise UnsupportedTransformError("the output size of a Resize without a CenterCrop depends on the image")

    interpolation = attributes["interpolation"]
    antialias = True  # Pillow always antialiases
    supported_interpolations = get_args(Interpolation)
    if any(step.kind in _TYPE_CONVERSION_KINDS for step in preceding_steps):
        # torch resizes a tensor. Only some of its filters match Pillow's or OpenCV's.
        antialias = attributes.get("antialias") is True
        is_uint8 = not any(map(_is_scaling_step, preceding_steps))
        supported_interpolations = ("bilinear", "bicubic") if antialias and is_uint8 else ("bilinear",)
    if interpolation not in supported_interpolations:
        raise UnsupportedTransformError(
            f"expected an interpolation among {', '.join(supported_interpolations)} in Resize, got {interpolation}"
        )
    crop_size = _parse_size(geometry_steps[-1].attributes["size"])
    return CenterCrop(mode, _parse_size(attributes["size"]), crop_size, interpolation, antialias)


def _parse_size(size: Any) -> Size:
    height, width = map(int, np.broadcast_to(size, 2))
    if min(height, width) < 1 or height * width > MAX_PIXELS:
        raise ValueError(f"size {height}x{width}")
    return height, width


def _parse_normalization(steps: Sequence[TransformStep]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the mean and std for pixels in [0, 1]."""
    if not any(step.kind in _TYPE_CONVERSION_KINDS for step in steps):
        raise UnsupportedTransformError("no step converts the image to a tensor")
    normalize_steps = [step for step in steps if step.kind == "Normalize"]
    if len(normalize_steps) > 1:
        raise UnsupportedTransformError(f"expected at most one Normalize, got {len(normalize_steps)}")
    attributes = normalize_steps[0].attributes if normalize_steps else {"mean": 0, "std": 1}
    divisor = 1 if any(map(_is_scaling_step, steps)) else 255
    mean = _parse_floats(attributes["mean"], divisor)
    std = _parse_floats(attributes["std"], divisor)
    if not all(map(math.isfinite, mean + std)) or min(std) <= 0:
        raise ValueError(f"mean {mean}, std {std}")
    return mean, std


def _is_scaling_step(step: TransformStep) -> bool:
    """Return True if `step` converts the range [0, 255] to [0, 1]."""
    is_float = getattr(step.attributes.get("dtype"), "is_floating_point", False)
    if step.kind == "ToDtype":
        return is_float and bool(step.attributes.get("scale"))
    return step.kind == "ToTensor" or (step.kind == "ConvertImageDtype" and is_float)


def _parse_floats(values: Any, divisor: int) -> tuple[float, ...]:
    # The shortest decimal form of each float32 restores the 0.485 that a tensor stores as 0.48500001.
    return tuple(float(str(value)) / divisor for value in np.asarray(values, np.float32).ravel())


def _fit_to_channels(values: tuple[float, ...], channel_count: int) -> tuple[float, ...]:
    if len(values) in (1, channel_count):
        return values
    if len(set(values)) != 1:
        raise UnsupportedTransformError(f"Normalize has {len(values)} values for {channel_count} input channels")
    return values[:1]
