"""Infer the spec of a model that is not from a YOLO repository. Each assumption is printed and stored."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.options.base import LoadOptions
from repvit_deploy.core.spec import CenterCrop, Interpolation, ModelSpec, Preprocessing, Size, parse_size
from repvit_deploy.frontend.checkpoint.detector import match_output_layout
from repvit_deploy.frontend.checkpoint.repvit import compute_activation_errors, is_rebuilt_repvit
from repvit_deploy.frontend.checkpoint.timm_config import create_timm_preprocessing, find_timm_config
from repvit_deploy.storage.checkpoint_source import HUB_PREFIX
from repvit_deploy.tasks.decoders import create_decoder

_DEFAULT_IMAGE_SIZE = 224
_IMAGENET_CROP_FRACTION = 0.875
_MIN_LIBRARY_CLASS_COUNT = 10  # A library model with fewer outputs may be a regressor.
_MAX_ACTIVATION_ERROR = 0.1  # of `compute_activation_errors`, for the activation to count as a match
# An activation rules out GELU if its error is below this fraction of GELU's. Training makes the distributions
# heavy-tailed, which resembles a smoother activation but never ReLU.
_MAX_ERROR_RATIO_TO_GELU = {"relu": 0.7, "silu": 0.3, "hardswish": 0.3}


def is_hub_model(options: LoadOptions) -> bool:
    return (options.arch or "").startswith(HUB_PREFIX)


def infer_input_spec(
    model: nn.Module, checkpoint: Mapping[str, Any], options: LoadOptions, channel_count: int
) -> ModelSpec:
    """Return a spec that describes only the input: its size, stride and preprocessing."""
    config = getattr(model, "pretrained_cfg", None) or {}
    image_size = options.imgsz or parse_size(_get_training_size(checkpoint, config))
    stride = math.gcd(32, *image_size)
    return ModelSpec(
        task="other",
        imgsz=image_size,
        batch=options.batch or 1,
        channels=channel_count,
        stride=stride,
        min_size=min(2 * stride, *image_size),
        preprocessing=_infer_preprocessing(model, checkpoint, image_size, channel_count),
    )


def complete_spec(
    model: nn.Module,
    checkpoint: Mapping[str, Any],
    spec: ModelSpec,
    outputs: list[Tensor],
    has_top_k: bool,
    options: LoadOptions,
) -> tuple[ModelSpec, dict[str, str]]:
    """Return `spec` with the task and the head that match `outputs`, and every assumption except the normalization."""
    assumptions = _describe_input_assumptions(model, spec, options)
    if matched_spec := match_output_layout(spec, None, outputs, has_top_k):
        assumptions["output"] = create_decoder(matched_spec).layout_summary
        if matched_spec.is_detector:
            height, width = spec.imgsz
            assumptions["model"] = f"{type(model).__name__}, so images are letterboxed to {height}x{width}"
            class_count = getattr(model, "nc", None) or getattr(model, "num_classes", None) or matched_spec.class_count
            preprocessing = replace(matched_spec.preprocessing, resize_method="letterbox", crop=None)
            matched_spec = replace(matched_spec, class_count=class_count, preprocessing=preprocessing)
        return matched_spec, assumptions

    is_vector = len(outputs) == 1 and outputs[0].ndim == 2 and outputs[0].is_floating_point()
    is_declared_classifier = options.task == "classify"
    if is_declared_classifier and not is_vector:
        shapes = ", ".join(str(list(output.shape)) for output in outputs)
        raise UserError(f"--task classify requires one float vector for each image, and the model returns {shapes}.")
    is_inferred_classifier = is_vector and options.task is None and _is_classifier(model, outputs[0], options)
    if is_declared_classifier or is_inferred_classifier:
        assumptions["output"] = "class scores; --task other overrides this"
        class_count = outputs[0].shape[1]
        class_names = _find_class_names(model, checkpoint, class_count, options)
        spec = replace(spec, task="classify", head="classifier", class_count=class_count, class_names=class_names)
    elif is_vector:
        assumptions["output"] = "of unknown meaning, so each value is validated; --task classify declares class scores"
        spec = replace(spec, head="vector", class_count=outputs[0].shape[1])
    elif is_rebuilt_repvit(model):
        assumptions["output"] = "the last feature map: there is no classifier"
    else:
        assumptions["output"] = "of unknown meaning"
    return spec, assumptions


def _infer_preprocessing(
    model: nn.Module, checkpoint: Mapping[str, Any], size: Size, channel_count: int
) -> Preprocessing:
    if timm_config := find_timm_config(model, checkpoint, channel_count):
        return create_timm_preprocessing(timm_config, size)
    if not is_rebuilt_repvit(model) and not _has_layers_from(model, "torchvision"):
        return Preprocessing.from_center_crop(CenterCrop("center", size, size))
    interpolation: Interpolation = "bicubic" if is_rebuilt_repvit(model) else "bilinear"
    resize_size = int(size[0] / _IMAGENET_CROP_FRACTION), int(size[1] / _IMAGENET_CROP_FRACTION)
    crop = CenterCrop("center", resize_size, size, interpolation)
    return Preprocessing.from_center_crop(crop, _IMAGENET_CROP_FRACTION).replace_normalization(
        "imagenet", channel_count
    )


def _has_layers_from(model: nn.Module, library: str) -> bool:
    return any(type(layer).__module__.startswith(f"{library}.models.") for layer in model.modules())


def _is_library_model(model: nn.Module) -> bool:
    return is_rebuilt_repvit(model) or _has_layers_from(model, "timm") or _has_layers_from(model, "torchvision")


def _get_training_size(checkpoint: Mapping[str, Any], timm_config: Mapping[str, Any]) -> Any:
    """Return the recorded image size in a form that `parse_size` accepts."""
    size = (
        getattr(checkpoint.get("args"), "input_size", None)
        or (timm_config and getattr(checkpoint.get("args"), "img_size", None))
        or timm_config.get("input_size")
        or checkpoint.get("imgsz")
        or _DEFAULT_IMAGE_SIZE
    )
    return size[-2:] if isinstance(size, list | tuple) else size  # timm records (channels, height, width)


def _describe_input_assumptions(model: nn.Module, spec: ModelSpec, options: LoadOptions) -> dict[str, str]:
    assumptions = {
        "channels": f"{spec.channels}, which the model accepts",
        "stride": f"{spec.stride}, for --dynamic size",
    }
    if is_rebuilt_repvit(model):
        assumptions["activation"] = _validate_activation(model, options)
    elif not is_hub_model(options) and not _is_library_model(model):
        height, width = spec.imgsz
        assumptions["model"] = f"{type(model).__name__}, so images are scaled and cropped to {height}x{width} (--imgsz)"
    return assumptions


def _find_class_names(
    model: nn.Module, checkpoint: Mapping[str, Any], class_count: int, options: LoadOptions
) -> tuple[str, ...]:
    """Return `class_count` names from the keys that training scripts and timm use, or () if there are none."""
    config = getattr(model, "pretrained_cfg", None) or {}
    candidates = [checkpoint.get(key) for key in ("class_names", "classes", "names")]
    candidates += [getattr(model, "names", None), config.get("label_names")]
    index_by_name = checkpoint.get("class_to_idx")
    if isinstance(index_by_name, Mapping):
        candidates.append({index: name for name, index in index_by_name.items()})
    for names in candidates:
        name_by_index = dict(enumerate(names)) if isinstance(names, list | tuple) else names
        if isinstance(name_by_index, Mapping) and set(name_by_index) == set(range(class_count)):
            return tuple(str(name_by_index[index]) for index in range(class_count))
    return _find_imagenet_class_names(model, class_count) if is_hub_model(options) else ()


def _find_imagenet_class_names(model: nn.Module, class_count: int) -> tuple[str, ...]:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset(model)
    if subset is None:
        return ()
    dataset_info = ImageNetInfo(subset)
    return tuple(dataset_info.index_to_description(index).partition(",")[0] for index in range(class_count))


def _is_classifier(model: nn.Module, vectors: Tensor, options: LoadOptions) -> bool:
    """Return True if the N x C output `vectors` most likely contains class scores."""
    vector_length = vectors.shape[1]
    if vector_length > 1 and vectors.min() >= 0 and abs(float(vectors[0].sum()) - 1) < 1e-4:
        return True
    if vector_length > 1 and "transforms" in vars(model) and _count_names(model) == vector_length:
        return True  # YOLOv5 trains torchvision's classifiers too
    if _has_layers_from(model, "timm") and getattr(model, "num_classes", None) != vector_length:
        return False  # an embedding or a backbone
    return is_hub_model(options) or (_is_library_model(model) and vector_length >= _MIN_LIBRARY_CLASS_COUNT)


def _count_names(model: nn.Module) -> int:
    names = getattr(model, "names", None)
    return len(names) if isinstance(names, list | tuple | dict) else 0


def _validate_activation(model: nn.Module, options: LoadOptions) -> str:
    """Describe the activation of a rebuilt RepViT. Raise `UserError` if the BN statistics rule out the default."""
    if options.activation:
        return f"{options.activation}, from --activation"
    errors = compute_activation_errors(model)
    best_activation = min(errors, key=errors.__getitem__, default=None)
    if best_activation is not None and errors[best_activation] < _MAX_ACTIVATION_ERROR:
        if best_activation == "gelu":
            return "GELU, which matches the BN statistics best; --activation sets another"
        if errors[best_activation] < _MAX_ERROR_RATIO_TO_GELU[best_activation] * errors["gelu"]:
            raise UserError(
                f"RepViT uses GELU by default, but the BN statistics of these weights match {best_activation}.\n"
                f"Add --activation {best_activation}, or the training activation if you know it."
            )
    return "GELU, an unconfirmed guess; --activation sets another"
