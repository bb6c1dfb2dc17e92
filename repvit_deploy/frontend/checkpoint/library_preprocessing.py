"""Preprocess images with the code of the model's own library, as the reference for this package's implementation."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from repvit_deploy.core.spec import ModelSpec, Size
from repvit_deploy.core.telemetry import isolate_ultralytics_environment
from repvit_deploy.data.image_decoding import open_image
from repvit_deploy.evaluation.equivalence.preprocessing import LibraryPreprocessing, translate_library_errors
from repvit_deploy.frontend.checkpoint.model import LoadedModel
from repvit_deploy.frontend.checkpoint.transform_steps import TransformStep
from repvit_deploy.frontend.checkpoint.yolo import is_ultralytics_model

_PILLOW_MODES = {1: "L", 3: "RGB"}  # by channel count

type Transform = Callable[[Any], Any]


def create_library_preprocessing(model: LoadedModel) -> LibraryPreprocessing | None:
    """Return None if no installed library defines the preprocessing of `model`."""
    spec = model.spec
    is_ultralytics = is_ultralytics_model(model.original_module)
    stored_transforms = model.stored_transforms
    size = spec.imgsz
    transforms: list[Transform]
    with isolate_ultralytics_environment(), translate_library_errors():
        if is_ultralytics and spec.task != "classify":
            name, transforms = "Ultralytics", _create_detector_transforms(spec)
        elif spec.channels not in _PILLOW_MODES or find_spec("torchvision") is None:
            return None
        elif stored_transforms and stored_transforms.size:
            # At the stored size, so that the reference does not depend on how we adapt the steps to --imgsz.
            size = stored_transforms.size
            name, transforms = "the checkpoint's transforms", _rebuild_steps(stored_transforms.steps, size)
        elif is_ultralytics:
            name, transforms = "Ultralytics", _create_classifier_transforms(size)
        elif model.timm_config and not spec.is_detector:
            name, transforms = "timm", _create_timm_transforms(model)
        else:
            return None

    is_normalization_external = model.normalization_source == "checkpoint" and stored_transforms is None
    if model.normalization_source == "option" or is_normalization_external:
        transforms = _replace_normalization(transforms, spec)
    return LibraryPreprocessing(
        name=name,
        size=size,
        decode_image=partial(_decode_with_ultralytics if is_ultralytics else _decode_with_pillow, spec.channels),
        transform_image=partial(_apply_transforms, transforms),
        applies_jpeg_orientation=is_ultralytics,
    )


def _decode_with_ultralytics(channel_count: int, path: Path) -> np.ndarray | None:
    import cv2
    from ultralytics.utils.patches import imread

    flags = {1: cv2.IMREAD_GRAYSCALE, 3: cv2.IMREAD_COLOR}.get(channel_count, cv2.IMREAD_UNCHANGED)
    pixels = imread(str(path), flags)
    if pixels is None:
        return None
    return pixels[..., ::-1] if channel_count == 3 else np.atleast_3d(pixels)  # it reverses only three channels


def _decode_with_pillow(channel_count: int, path: Path) -> np.ndarray:
    with open_image(path) as image:
        return np.atleast_3d(np.asarray(image.convert(_PILLOW_MODES[channel_count])))


def _apply_transforms(transforms: list[Transform], pixels: np.ndarray) -> np.ndarray:
    value: Any = pixels
    for transform in transforms:
        value = transform(value)
    return np.asarray(value.float())


def _convert_to_pillow(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _convert_to_tensor(pixels: Any) -> torch.Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(pixels))).permute(2, 0, 1) / 255


def _create_detector_transforms(spec: ModelSpec) -> list[Transform]:
    from ultralytics.data.augment import LetterBox

    letterbox = LetterBox(spec.imgsz, scale_fill=spec.has_normalized_boxes)
    return [lambda pixels: letterbox(image=pixels), _convert_to_tensor]


def _create_classifier_transforms(size: Size) -> list[Transform]:
    from ultralytics.data.augment import DEFAULT_MEAN, DEFAULT_STD, classify_transforms

    return [_convert_to_pillow, *classify_transforms(size, DEFAULT_MEAN[:1], DEFAULT_STD[:1]).transforms]


def _create_timm_transforms(model: LoadedModel) -> list[Transform]:
    from timm.data import create_transform

    spec = model.spec
    config = dict(model.timm_config)
    if model.normalization_source in ("option", "checkpoint"):
        config["mean"] = spec.preprocessing.mean  # also the color of a border
    return [_convert_to_pillow, *create_transform((spec.channels, *spec.imgsz), **config).transforms]


def _rebuild_steps(steps: Sequence[TransformStep], size: Size) -> list[Transform]:
    """Construct the library's objects for `steps`, which `parse_stored_transforms` has accepted."""
    transforms: list[Transform] = [_convert_to_pillow]
    for step in steps:
        if step.kind == "ToTensor":  # YOLO's version also reverses the BGR order of its own decoder
            transforms.append(_convert_to_tensor)
        elif step.kind in ("SquareCrop", "LetterBox"):
            transforms += [np.asarray, _rebuild_yolo_step(step, size)]
        else:
            transforms.append(_rebuild_torchvision_step(step))
    return transforms


def _rebuild_yolo_step(step: TransformStep, size: Size) -> Transform:
    if callable(step.instance):  # from --code, or loaded with --trust
        return step.instance
    from ultralytics.data.augment import CenterCrop, ClassifyLetterBox

    return CenterCrop(size) if step.kind == "SquareCrop" else ClassifyLetterBox(size)


def _rebuild_torchvision_step(step: TransformStep) -> Transform:
    import torchvision.transforms.v2

    module = torchvision.transforms.v2 if ".v2." in step.qualified_name else torchvision.transforms
    transform_class = getattr(module, step.kind)
    parameters = inspect.signature(transform_class).parameters
    keywords = {name: value for name, value in step.attributes.items() if name in parameters}
    if "interpolation" in keywords:
        keywords["interpolation"] = torchvision.transforms.InterpolationMode(keywords["interpolation"])
        keywords["antialias"] = keywords.get("antialias") is True
    return transform_class(**keywords)


def _replace_normalization(transforms: list[Transform], spec: ModelSpec) -> list[Transform]:
    """Replace the library's normalization by that of `spec`, which does not come from the library."""
    mean = torch.tensor(spec.preprocessing.mean)[:, None, None]
    std = torch.tensor(spec.preprocessing.std)[:, None, None]
    retained_transforms = []
    for transform in transforms:
        if type(transform).__name__ == "ToDtype":
            transform.scale = True  # type: ignore[attr-defined]  # `mean` and `std` are for pixels in [0, 1]
        if type(transform).__name__ != "Normalize":
            retained_transforms.append(transform)

    def normalize_image(image: torch.Tensor) -> torch.Tensor:
        return ((image if image.is_floating_point() else image / 255) - mean) / std

    return [*retained_transforms, normalize_image]
