"""The options of `export`."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator
from typing_extensions import Self

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.options.base import (
    BUILTIN_TARGETS,
    DEFAULT_MAX_DROP,
    DEFAULT_TARGET,
    Confidence,
    Count,
    Flag,
    LoadOptions,
    Points,
    TimingThreads,
)
from repvit_deploy.core.spec import (
    MAX_TOP_K,
    OPSET,
    Axis,
    ChannelOrder,
    InputFormat,
    Nms,
    Precision,
    Shape,
    Size,
    check_shape,
    parse_size,
)

_DEFAULT_PRUNE_SECONDS = 600.0
MIN_OPSET = 11
_TRT_TARGET = "trt"  # the target that --trt selects


def _parse_axes(axes: str | tuple[str, ...]) -> tuple[Axis, ...]:
    entries = axes.split(",") if isinstance(axes, str) else axes
    names = {entry.strip().lower() for entry in entries} - {""}
    valid_axes: tuple[Axis, ...] = ("batch", "size")
    if not names <= set(valid_axes):
        raise UserError(f"--dynamic takes batch, size or batch,size, not '{','.join(sorted(names))}'.")
    return tuple(axis for axis in valid_axes if axis in names)


def _parse_shape(text: str) -> Shape:
    if not re.fullmatch(r"[1-9]\d{0,8}([xX,][1-9]\d{0,8}){2}", text):
        raise UserError(f"'{text}' is not a shape. --min-shape and --max-shape take batch x height x width: 8x640x640.")
    batch, height, width = map(int, re.split("[xX,]", text))
    check_shape(batch, (height, width))
    return Shape(batch, (height, width))


class OnnxOptions(LoadOptions):
    """The options that determine an ONNX file."""

    trt: Annotated[bool, Flag("Build a TensorRT engine too.")] = False
    target: Annotated[str | None, Flag(f"The target runtime: {BUILTIN_TARGETS}. By default, ort.", "NAME")] = None
    precision: Annotated[Precision | None, Flag("By default, fp32; with --trt, fp16.")] = None
    dynamic: Annotated[
        tuple[Axis, ...], BeforeValidator(_parse_axes), Flag("batch, size or batch,size.", "AXES", str | None)
    ] = ()
    opset: Annotated[
        int | None, Field(ge=MIN_OPSET), Flag(f"The ONNX opset, from {MIN_OPSET}. By default, {OPSET}.", "N")
    ] = None
    input: Annotated[InputFormat, Flag("uint8 takes NHWC bytes.")] = "float"
    channel_order: Annotated[ChannelOrder, Flag("The channel order of uint8 input.")] = "bgr"
    frame: Annotated[
        Size | None,
        BeforeValidator(parse_size),
        Flag("Take uint8 frames of this size, such as 720x1280, and output frame coordinates.", "HxW", str | None),
    ] = None
    nms: Annotated[bool, Flag("Put NMS in the graph: the output is final boxes.")] = False
    conf: Annotated[Confidence | None, Flag(f"With --nms, the confidence threshold. By default, {Nms.conf}.", "C")] = (
        None
    )
    iou: Annotated[
        float | None, Field(gt=0, lt=1), Flag(f"With --nms, the IoU threshold. By default, {Nms.iou}.", "I")
    ] = None
    max_det: Annotated[
        int | None, Field(ge=1, le=MAX_TOP_K), Flag(f"With --nms, the row count. By default, {Nms.max_det}.", "N")
    ] = None
    max_drop: Annotated[Points, Flag("Accuracy that pruning, FP16 and INT8 may lose.", "POINTS")] = DEFAULT_MAX_DROP
    calibration_images: Annotated[Count, Flag("The maximum number of images with which to calibrate.", "N")] = 128
    prune: Annotated[bool, Flag("Remove what --data does not need. Faster, and not equivalent.")] = False
    prune_seconds: Annotated[
        float | None,
        Field(gt=0, le=86400),
        Flag(f"The pruning time budget. By default, {_DEFAULT_PRUNE_SECONDS:g}.", "S"),
    ] = None
    prune_steps: Annotated[
        Count | None,
        Flag(
            "A number of training steps, in place of --prune-seconds. The result is then reproducible.", "N", int | None
        ),
    ] = None
    seed: Annotated[int, Field(ge=0, lt=2**32), Flag("The random seed of pruning.", "N")] = 0
    tune: Annotated[bool, Flag("Benchmark the optional rewrite rules on this machine, and use the fastest set.")] = (
        False
    )
    threads: TimingThreads = None

    @property
    def compile_requested(self) -> bool:
        """Whether the backend of `resolved_target` is to compile the ONNX file."""
        return self.trt

    @property
    def resolved_target(self) -> str:
        if self.target:
            return self.target
        return _TRT_TARGET if self.trt else DEFAULT_TARGET

    @property
    def resolved_precision(self) -> Precision:
        return self.precision or ("fp16" if self.trt else "fp32")

    @property
    def resolved_prune_seconds(self) -> float:
        return self.prune_seconds or _DEFAULT_PRUNE_SECONDS

    @property
    def uint8_channel_order(self) -> ChannelOrder | None:
        return self.channel_order if self.input == "uint8" or self.frame else None

    @property
    def resolved_nms(self) -> Nms | None:
        if not self.nms:
            return None
        return Nms(**self.model_dump(include={"conf", "iou", "max_det"}, exclude_none=True))

    @property
    def onnx_build_options(self) -> dict[str, Any]:
        """The options that the ONNX file depends on, besides the run's settings and the dataset."""
        excluded = {*LoadOptions.model_fields, "trt", "threads", "conf", "iou", "max_det"}
        excluded |= {"prune", "prune_seconds", "prune_steps", "seed"}
        if self.opset is None:  # so that the build keys of stored files remain valid
            excluded.add("opset")
        values = self.model_dump(include=set(OnnxOptions.model_fields) - excluded)
        return values | {"target": self.resolved_target, "precision": self.resolved_precision, "nms": self.resolved_nms}

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.trt and self.resolved_target != _TRT_TARGET:
            raise UserError(f"--trt builds a TensorRT engine, which is incompatible with --target {self.target}.")
        if not self.nms and (self.conf, self.iou, self.max_det) != (None, None, None):
            raise UserError("--conf, --iou and --max-det need --nms.")
        if self.frame:
            check_shape(self.batch or 1, self.frame)
            if "size" in self.dynamic:
                raise UserError("--frame fixes the input's size, so it is compatible only with --dynamic batch.")
        if self.prune_seconds and not self.prune:
            raise UserError("--prune-seconds needs --prune.")
        if self.prune_steps and not self.prune:
            raise UserError("--prune-steps needs --prune.")
        if self.prune_steps and self.prune_seconds:
            raise UserError("--prune-steps and --prune-seconds are mutually exclusive.")
        return self

    def require_data(self) -> None:
        """Raise UserError if a lossy file is to be built without `data`. Reusing a stored file needs no data."""
        if self.prune and not self.data:
            raise UserError(
                "--prune needs real images for distillation and validation. Add --data DIR or --data data.yaml."
            )
        if self.precision == "int8" and not self.data:
            raise UserError(
                "INT8 needs real images for calibration and validation. Add --data DIR or --data data.yaml."
            )


class ExportOptions(OnnxOptions):
    min_shape: Annotated[
        Shape | None,
        BeforeValidator(_parse_shape),
        Flag("A dynamic engine's minimum input shape.", "BxHxW", str | None),
    ] = None
    max_shape: Annotated[
        Shape | None,
        BeforeValidator(_parse_shape),
        Flag("A dynamic engine's maximum input shape.", "BxHxW", str | None),
    ] = None
    workspace: Annotated[float | None, Field(gt=0, le=1024), Flag("TensorRT's workspace limit.", "GIB")] = None
    ultralytics_header: Annotated[bool, Flag("For YOLO('model.engine').")] = False
    keep_images: Annotated[bool, Flag("Store two images of --data in the run, for verification elsewhere.")] = False
    triton: Annotated[Path | None, Flag("Add the file to this Triton model repository, as a new version.", "DIR")] = (
        None
    )
    triton_name: Annotated[str | None, Flag("The model's name in Triton. By default, the checkpoint's.", "NAME")] = None

    @property
    def engine_build_options(self) -> dict[str, Any]:
        """The options that only an engine depends on."""
        return self.model_dump(include={"min_shape", "max_shape", "workspace", "ultralytics_header"})

    @model_validator(mode="after")
    def _check_export_combinations(self) -> Self:
        if any(self.engine_build_options.values()) and not self.trt:
            raise UserError("--min-shape, --max-shape, --workspace and --ultralytics-header need --trt.")
        if self.keep_images and not self.data:
            raise UserError("--keep-images needs --data.")
        if self.triton_name and not (self.triton and re.fullmatch(r"[A-Za-z0-9][\w.-]*", self.triton_name, re.ASCII)):
            raise UserError("--triton-name needs --triton, and takes letters, digits, '_', '.' and '-'.")
        return self
