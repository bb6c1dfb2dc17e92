"""Infer the spec of a YOLO model: configure its head, and collect the metadata that `YOLO("model.onnx")` reads."""

import ast
import math
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.options.base import LoadOptions
from repvit_deploy.core.spec import CenterCrop, HeadOption, ModelSpec, Preprocessing, Size, parse_size
from repvit_deploy.frontend.checkpoint.channels import get_first_conv_channel_count
from repvit_deploy.frontend.checkpoint.detector import get_head_layer, match_output_layout
from repvit_deploy.tasks.decoders import create_decoder, get_decoder_class

_DEFAULT_CLASSIFIER_SIZE = 224
_DEFAULT_DETECTOR_SIZE = 640
_DEFAULT_MAX_DETECTIONS = 300


def is_yolo_model(model: nn.Module) -> bool:
    """Return True for an Ultralytics model, or one with the structure of the YOLOv5 repository and its descendants."""
    if is_ultralytics_model(model):
        return True
    if is_yolo_classifier(model):
        return True
    return hasattr(get_head_layer(model), "nc") and hasattr(model, "stride") and hasattr(model, "names")


def is_yolo_classifier(model: nn.Module) -> bool:
    head_layer = get_head_layer(model)
    has_linear_layer = isinstance(getattr(head_layer, "linear", None), nn.Linear)
    return _is_classification_head(head_layer) and has_linear_layer and hasattr(model, "stride")


def is_top_k_head(head: str | None) -> bool:
    """Return True if `head`, a head name or a `--head` value, selects its own detections and so needs no NMS."""
    return head is not None and get_decoder_class(head).has_top_k


def run_with_dense_predictions(
    model: Any, images: Tensor, class_selector: nn.Module | None, class_count: int
) -> tuple[Any, list[Tensor]]:
    """Return the outputs of an NMS-free `model`, and the dense predictions that are the input of its top-k.

    `class_selector` reduces those predictions to `class_count` classes, so that the top-k ranks only these.
    """
    head_layer = get_head_layer(model)
    postprocess = head_layer.postprocess
    original_class_count = head_layer.nc
    dense_predictions = []

    def record_and_postprocess(predictions: Tensor, *args: Any) -> Tensor:
        dense = predictions.transpose(1, 2)
        if class_selector:
            dense = class_selector(dense)
            predictions = dense.transpose(1, 2)
            head_layer.nc = class_count
            if len(args) == 2:  # earlier releases pass max_det and nc
                args = args[0], class_count
        dense_predictions.append(dense)
        return postprocess(predictions, *args)

    head_layer.postprocess = record_and_postprocess
    try:
        return model(images), dense_predictions
    finally:
        del head_layer.postprocess
        head_layer.nc = original_class_count


def prepare_for_export(model: Any, checkpoint: Mapping[str, Any], options: LoadOptions) -> ModelSpec:
    """Put the head in export mode, and return a provisional spec for `complete_spec`."""
    head_layer = get_head_layer(model)
    head = _configure_head(model, options.head)
    is_classifier = _is_classification_head(head_layer)
    default_size = _DEFAULT_CLASSIFIER_SIZE if is_classifier else _DEFAULT_DETECTOR_SIZE
    image_size = options.imgsz or parse_size(collect_training_args(model, checkpoint).get("imgsz") or default_size)
    strides = [int(stride) for stride in getattr(model, "stride", [32])]
    min_anchor_count = getattr(head_layer, "max_det", _DEFAULT_MAX_DETECTIONS) if is_top_k_head(head) else 0
    class_count = head_layer.linear.out_features if is_classifier else getattr(head_layer, "nc", 0)
    class_names = _get_class_names(model, class_count)
    # A YOLOv5 classifier retains the strides of its detector, but is trained at any size.
    stride = math.gcd(max(strides), *image_size) if is_classifier else max(strides)
    return ModelSpec(
        task="classify" if is_classifier else "other",
        imgsz=image_size,
        batch=options.batch or 1,
        stride=stride,
        min_size=min(_compute_min_size(strides, min_anchor_count), *image_size),
        head="classifier" if is_classifier else head,
        class_count=class_count,
        class_names=tuple(class_names.values()),
        preprocessing=_create_classifier_preprocessing(model, image_size)
        if is_classifier
        else Preprocessing("letterbox"),
        image_loader="opencv",
        metadata={"stride": str(stride), "names": str(class_names)},
    )


def complete_spec(
    model: Any, spec: ModelSpec, outputs: list[Tensor], has_top_k: bool, requested_head: HeadOption | None
) -> tuple[ModelSpec, dict[str, str]]:
    """Return `spec` with the task and the head that match `outputs`, and the assumptions to print."""
    head_layer = get_head_layer(model)
    assumptions = {}
    if not _is_classification_head(head_layer):
        if is_ultralytics_model(model):
            matched_spec = match_output_layout(spec, head_layer, outputs, has_top_k)
        else:
            matched_spec = _match_main_output(spec, head_layer, outputs, has_top_k)
        spec = matched_spec or replace(spec, head="plain")
        if matched_spec is None:
            assumptions["model"] = (
                f"the outputs of {type(head_layer).__name__}, so they are exported unchanged, with no boxes and no mAP"
            )
    _require_requested_head(spec, requested_head)
    if get_decoder_class(spec.head).has_pre_top_k_output and _has_one_to_many_branch(head_layer):
        assumptions["head"] = "NMS-free, which is not the head that YOLO().predict uses, and gives different boxes"
    if spec.has_normalized_boxes:  # RT-DETR is trained on stretched images.
        spec = replace(spec, preprocessing=replace(spec.preprocessing, resize_method="stretch"))
    if is_ultralytics_model(model):
        spec = replace(spec, metadata=spec.metadata | _create_ultralytics_metadata(model, spec))
    return spec, assumptions


def is_ultralytics_model(model: nn.Module) -> bool:
    return any(cls.__name__ == "BaseModel" and cls.__module__.startswith("ultralytics.") for cls in type(model).__mro__)


def _create_classifier_preprocessing(model: nn.Module, size: Size) -> Preprocessing:
    """Return the default of the classifier's repository, which the transforms in its checkpoint replace."""
    if is_ultralytics_model(model):
        return Preprocessing.create_ultralytics_classifier_default(size)
    crop = CenterCrop("square", size, size, antialias=False)
    return Preprocessing.from_center_crop(crop).replace_normalization("imagenet", get_first_conv_channel_count(model))


def _is_classification_head(head_layer: Any) -> bool:
    return any(cls.__name__ == "Classify" for cls in type(head_layer).__mro__)


def _has_one_to_many_branch(head_layer: Any) -> bool:
    """Return True if `head_layer` has the branch that gives the raw head. `.fuse()` removes it from YOLO26."""
    return getattr(head_layer, "cv2", None) is not None


def _configure_head(model: Any, requested_head: HeadOption | None) -> HeadOption:
    """Put the head layer in export mode and select its branch. A head without a choice is provisionally "raw"."""
    head_layer = get_head_layer(model)
    if not is_ultralytics_model(model):
        head_layer.export = False  # In other repositories, `export` can leave the boxes undecoded.
        return "raw"
    head_layer.export = True
    head_layer.format = "onnx"
    head_layer.dynamic = False
    head_layer.shape = None
    if getattr(head_layer, "one2one_cv2", None) is None or not hasattr(head_layer, "postprocess"):
        return "raw"
    has_raw_head = _has_one_to_many_branch(head_layer)
    head = requested_head or ("raw" if has_raw_head else "nms-free")
    if not is_top_k_head(head) and not has_raw_head:
        raise UserError("--head raw: `.fuse()` removed this model's raw head before it was saved. Use --head nms-free.")
    head_layer.end2end = is_top_k_head(head)
    return head


def _require_requested_head(spec: ModelSpec, requested_head: HeadOption | None) -> None:
    if requested_head is None or is_top_k_head(requested_head) == is_top_k_head(spec.head):
        return
    if is_top_k_head(requested_head):
        raise UserError(
            "--head nms-free: this model has no NMS-free head (YOLO26 has one until `.fuse()` removes it). "
            "Use --head raw."
        )
    raise UserError(
        f"--head raw: this model's {spec.head} head selects its own detections, and has no raw output. "
        "Use --head nms-free."
    )


def _match_main_output(spec: ModelSpec, head_layer: Any, outputs: list[Tensor], has_top_k: bool) -> ModelSpec | None:
    """Infer the spec of a model from the YOLOv5 family, retaining only its main output and any mask prototypes.

    These models also return their feature maps for the loss, and YOLOv9 returns an auxiliary head before the main one.
    """
    has_auxiliary_head = (
        len(outputs) > 1 and outputs[0].shape == outputs[1].shape and outputs[0].shape[1:2] == (4 + spec.class_count,)
    )
    main_index = 1 if has_auxiliary_head else 0
    matched_spec = match_output_layout(spec, head_layer, outputs[main_index:], has_top_k)
    if matched_spec is None:
        return None
    has_prototypes = create_decoder(matched_spec).task.has_masks
    retained_indices = (main_index, main_index + 1) if has_prototypes else (main_index,)
    return replace(matched_spec, retained_output_indices=retained_indices)


def _compute_min_size(strides: list[int], min_anchor_count: int) -> int:
    """Return the smallest square input size that has `min_anchor_count` anchors, so that a top-k has enough rows."""
    size = 2 * max(strides)
    while sum((size // stride) ** 2 for stride in strides) < min_anchor_count:
        size += max(strides)
    return size


def collect_training_args(model: Any, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the recorded training arguments. `train_args` overrides `opt`, which overrides `model.args`."""
    training_args: dict[str, Any] = {}
    for args in (getattr(model, "args", None), checkpoint.get("opt"), checkpoint.get("train_args")):
        training_args.update(args if isinstance(args, dict) else getattr(args, "__dict__", {}))
    return training_args


def update_class_metadata(spec: ModelSpec) -> ModelSpec:
    """Return `spec` with the properties for `YOLO()` renumbered to match the classes that `--classes` retains."""
    metadata = spec.metadata | {"names": str(dict(enumerate(spec.class_names)))}
    keypoint_names = ast.literal_eval(metadata.get("kpt_names", "None"))
    if isinstance(keypoint_names, dict):
        class_ids = enumerate(spec.original_class_ids or ())
        metadata["kpt_names"] = str({new: keypoint_names[old] for new, old in class_ids if old in keypoint_names})
    return replace(spec, metadata=metadata)


def _get_class_names(model: Any, class_count: int) -> dict[int, str]:
    """Return the class names by index, in index order."""
    names = getattr(model, "names", None) or [f"class{index}" for index in range(class_count)]
    items = names.items() if isinstance(names, dict) else enumerate(names)
    return {int(index): str(name) for index, name in sorted(items)}


def _create_ultralytics_metadata(model: Any, spec: ModelSpec) -> dict[str, str]:
    is_known_task = spec.is_detector or create_decoder(spec).task.is_classification
    metadata = {
        "task": spec.task if is_known_task else getattr(model, "task", spec.task),
        "head": type(get_head_layer(model)).__name__,
        "version": sys.modules["ultralytics"].__version__,
        "end2end": is_top_k_head(spec.head),
    }
    if spec.keypoint_shape:
        metadata["kpt_shape"] = list(spec.keypoint_shape)
        if getattr(model, "kpt_names", None):
            metadata["kpt_names"] = model.kpt_names
    return {key: str(value) for key, value in metadata.items()}
