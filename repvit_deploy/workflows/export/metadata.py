"""The metadata of an exported file: our `ModelMetadata`, and the properties that Ultralytics reads."""

from typing import Any

import numpy as np
import onnx_ir as ir

from repvit_deploy.core.metadata import (
    METADATA_KEY,
    InputMetadata,
    ModelMetadata,
    NmsMetadata,
    NormalizationMetadata,
    OutputMetadata,
    ResizeMetadata,
)
from repvit_deploy.core.options.export import OnnxOptions
from repvit_deploy.core.spec import LETTERBOX_PAD_VALUE, CenterCrop, ModelSpec, Size
from repvit_deploy.onnx_passes.queries import get_dimensions, get_name
from repvit_deploy.tasks.decoders import create_decoder
from repvit_deploy.tasks.registry import create_detection_task
from repvit_deploy.workflows.export.context import ExportContext


def create_metadata(model: ir.Model, spec: ModelSpec, context: ExportContext, options: OnnxOptions) -> ModelMetadata:
    has_dynamic_batch = "batch" in context.dynamic_axes
    return ModelMetadata(
        task=spec.task,
        head=spec.head,
        class_names=spec.class_names,
        class_count=spec.class_count,
        original_class_indices=spec.original_class_ids,
        original_class_count=spec.original_class_count,
        keypoint_shape=spec.keypoint_shape,
        has_centered_boxes=spec.has_centered_boxes,
        has_normalized_boxes=spec.has_normalized_boxes,
        input=_describe_input(model.graph.inputs[0], spec, has_dynamic_batch),
        resize=_describe_resize(spec),
        normalization=NormalizationMetadata(
            in_graph=spec.channel_order is not None,
            mean=spec.preprocessing.mean,
            std=spec.preprocessing.std,
            is_guess=context.model.normalization_source == "guessed",
        ),
        outputs=_describe_outputs(model, spec, context, has_dynamic_batch),
        nms=_describe_nms(spec),
        precision=options.resolved_precision,
        target=options.resolved_target,
        pruned=context.is_pruned,
        opset=model.opset_imports[""],
        checkpoint_sha256=context.checkpoint_sha256,
    )


def create_metadata_properties(metadata: ModelMetadata, context: ExportContext) -> dict[str, str]:
    spec = context.spec
    channel_order = metadata.input.channel_order.upper()
    if spec.channel_order:
        input_format = f"uint8 NHWC {channel_order}"
    else:
        normalization = metadata.normalization
        input_format = (
            f"float32 NCHW {channel_order}, (x / 255 - {list(normalization.mean)}) / {list(normalization.std)}"
        )
    ultralytics_arguments = {
        "batch": spec.batch,
        "dynamic": context.dynamic_axes == ("batch", "size"),  # if False, Ultralytics pads its batches to our shape
        "nms": metadata.nms is not None and metadata.nms.in_graph,
    }
    properties = {
        "batch": spec.batch,
        "imgsz": list(metadata.input.size),
        "channels": spec.channels,
        "stride": spec.stride,
        "args": ultralytics_arguments,
        "precision": metadata.precision,
        "target": metadata.target,
        "input": input_format,
        METADATA_KEY: metadata.model_dump_json(),
    }
    if "size" in context.dynamic_axes:
        properties["min_size"] = spec.min_size
    if metadata.pruned:
        properties["pruned"] = True
    return spec.metadata | {key: str(value) for key, value in properties.items()}


def _describe_input(value: ir.Value, spec: ModelSpec, has_dynamic_batch: bool) -> InputMetadata:
    is_opencv = spec.image_loader == "opencv"
    channel_orders: dict[int, Any] = {1: "grey", 3: spec.channel_order or "rgb", 4: "bgra" if is_opencv else "rgba"}
    return InputMetadata(
        name=get_name(value),
        dtype="uint8" if spec.channel_order else "float32",
        shape=_describe_shape(value, has_dynamic_batch),
        layout="NHWC" if spec.channel_order else "NCHW",
        channel_order=channel_orders.get(spec.channels, "pages" if is_opencv else "unknown"),
        image_loader=spec.image_loader,
        batch=spec.batch,
        size=spec.imgsz,
        stride=spec.stride,
        min_size=spec.min_size,
    )


def _describe_outputs(
    model: ir.Model, spec: ModelSpec, context: ExportContext, has_dynamic_batch: bool
) -> list[OutputMetadata]:
    decoder = create_decoder(spec)
    examples = context.reference.expected_outputs[0][: context.exported_output_count]
    if decoder.has_nms:
        examples[0] = np.zeros((1, *get_dimensions(model.graph.outputs[0])[1:]), np.float32)
    semantics = decoder.describe_outputs(examples)
    outputs = []
    for name, value, example, fields in zip(spec.output_names, model.graph.outputs, examples, semantics, strict=False):
        shape = _describe_shape(value, has_dynamic_batch)
        outputs.append(OutputMetadata(name=name, dtype=example.dtype.name, shape=shape, **fields))
    return outputs


def _describe_shape(value: ir.Value, has_dynamic_batch: bool) -> tuple[int | str, ...]:
    shape: list[int | str] = []
    for axis, dimension in enumerate(value.shape or ()):
        if isinstance(dimension, int):
            shape.append(dimension)
        elif dimension.value in ("batch", "height", "width"):
            shape.append(dimension.value)
        elif axis == 0 and has_dynamic_batch:
            shape.append("batch")
        else:
            shape.append("varies")
    return tuple(shape)


def _describe_resize(spec: ModelSpec) -> ResizeMetadata:
    preprocessing = spec.preprocessing
    method = preprocessing.resize_method
    crop = preprocessing.crop
    size = spec.letterbox.canvas_size if spec.letterbox else spec.imgsz
    size_text = f"{size[0]}x{size[1]}"
    if crop:
        summary = _summarize_center_crop(crop, size)
    elif method == "stretch":
        summary = f"stretch to {size_text} (bilinear, not antialiased)"
    else:
        summary = f"scale to fit {size_text} (bilinear, not antialiased), centre, and pad with {LETTERBOX_PAD_VALUE}"
    return ResizeMetadata(
        in_graph=spec.letterbox is not None,
        method=method,
        size=size,
        content_size=spec.letterbox.content_size if spec.letterbox else None,
        pad_value=LETTERBOX_PAD_VALUE if method == "letterbox" else None,
        crop_fraction=preprocessing.crop_fraction if crop else None,
        interpolation=crop.interpolation if crop else "bilinear",
        antialias=crop is not None and crop.antialias,
        crop_mode=crop.mode if crop else None,
        resize_size=crop.get_resize_size(size) if crop else None,
        summary=summary,
    )


def _summarize_center_crop(crop: CenterCrop, size: Size) -> str:
    height, width = crop.get_resize_size(size)
    target = f"{height}x{width} ({crop.interpolation}, {'antialiased' if crop.antialias else 'not antialiased'})"
    if crop.mode == "square":
        return f"crop the largest central square, and resize it to {target}"
    if crop.mode == "squash" and (height, width) == size:
        return f"stretch to {target}"
    resize_steps = {
        "center": f"scale to cover {target}",
        "squash": f"stretch to {target}",
        "border": f"scale to fit {target}, pad with the mean color",
    }
    return f"{resize_steps[crop.mode]}, and crop the central {size[0]}x{size[1]}"


def _describe_nms(spec: ModelSpec) -> NmsMetadata | None:
    decoder = create_decoder(spec)
    if not decoder.needs_nms and not decoder.has_nms:
        return None
    task = create_detection_task(spec)
    return NmsMetadata(
        in_graph=decoder.has_nms, overlap=task.overlap_metric, algorithm=task.nms_algorithm, **vars(spec.nms)
    )
