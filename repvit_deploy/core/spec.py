"""The specification of a model's input and outputs, and the types and limits that the options share."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from repvit_deploy.core.errors import UserError

HeadOption = Literal["raw", "nms-free"]
DEFAULT_HEAD_OPTION: HeadOption = "raw"
FoldIdentity = Literal["auto", "all", "none"]
Precision = Literal["fp32", "fp16", "int8"]
ActivationName = Literal["gelu", "relu", "silu", "hardswish"]
TaskOption = Literal["classify", "other"]
InputFormat = Literal["float", "uint8"]
ChannelOrder = Literal["bgr", "rgb"]
ImageLoader = Literal["opencv", "unknown"]
Device = Literal["cpu", "cuda"]
Axis = Literal["batch", "size"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
# How an image is resized before its center is cropped. "center" covers `resize_size`, "squash" stretches to it, and
# "border" fits inside it. "square" crops the largest square first, and stretches that.
CropMode = Literal["center", "squash", "border", "square"]
Size = tuple[int, int]
Box = tuple[float, float, float, float]  # x1, y1, x2, y2
ProgressCallback = Callable[[str], None]

NORMALIZATIONS = {"none": "0/1", "imagenet": "0.485,0.456,0.406/0.229,0.224,0.225"}
INPUT_NAME = "images"
OPSET = 18  # onnxruntime's CUDA provider lacks kernels above it
LETTERBOX_PAD_VALUE = 114
MAX_TOP_K = 3840  # TensorRT's limit
DETECTION_TASKS = ("detect", "segment", "pose", "obb")
MAX_PIXELS = 2**27  # batch x height x width: 327 images of 640 px
PERCENT_PER_POINT = 5.0  # the allowed change of one class, one output part or the scores, per point of --max-drop
DEFAULT_MAX_BATCH = 8
MIN_NORMAL_FP16 = 2**-14
MAX_DYNAMIC_BATCH = 1024
MAX_DYNAMIC_DIMENSION = 8192
MAX_SAFE_FP16 = 65504 / 8  # the margin is for images whose activations exceed the measured range


class Shape(NamedTuple):
    batch: int
    size: Size


def is_in_fp16_range(max_abs: float) -> bool:
    """Return False if a tensor could overflow, or is entirely subnormal (such as an epsilon) and would lose bits."""
    return max_abs == 0 or MIN_NORMAL_FP16 <= max_abs <= MAX_SAFE_FP16


def ignore_progress(step: str) -> None:
    """Do nothing: the default progress callback."""


@dataclass(frozen=True)
class CenterCrop:
    """A resize to `resize_size`, followed by a center crop to `crop_size`, as torchvision and timm compute them."""

    mode: CropMode
    resize_size: Size
    crop_size: Size
    interpolation: Interpolation = "bilinear"
    antialias: bool = True  # False only with bilinear interpolation

    def get_resize_size(self, input_size: Size) -> Size:
        """Return `resize_size` for a network whose `input_size` may differ from `crop_size`."""
        height, width = (max(self.resize_size[axis] * input_size[axis] // self.crop_size[axis], 1) for axis in (0, 1))
        return height, width


@dataclass(frozen=True)
class Preprocessing:
    """The conversion of an RGB image in [0, 1] to the network's input."""

    resize_method: Literal["letterbox", "crop", "stretch"] = "crop"
    crop_fraction: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    # Without it, "stretch" is not antialiased, and "crop" resamples a fractional box, as in files of release 0.2.0.
    crop: CenterCrop | None = None

    @classmethod
    def from_center_crop(cls, crop: CenterCrop, crop_fraction: float | None = None) -> "Preprocessing":
        crop_fraction = crop_fraction or crop.crop_size[0] / crop.resize_size[0]
        return cls("stretch" if crop.mode == "squash" else "crop", crop_fraction, crop=crop)

    @classmethod
    def create_ultralytics_classifier_default(cls, size: Size) -> "Preprocessing":
        """Ultralytics crops for a square input, and stretches for any other."""
        return cls.from_center_crop(CenterCrop("center" if size[0] == size[1] else "squash", size, size))

    def replace_normalization(self, text: str, channels: int) -> "Preprocessing":
        """Return a copy with the mean and std of `text`, a value of `--normalize`."""
        try:
            mean_text, std_text = NORMALIZATIONS.get(text, text).split("/")
            mean = tuple(map(float, mean_text.split(",")))
            std = tuple(map(float, std_text.split(",")))
        except ValueError:
            mean = std = ()
        if text in NORMALIZATIONS and channels != 3:
            mean, std = mean[:1], std[:1]
        is_valid = all(map(math.isfinite, mean + std)) and all(value > 0 for value in std)
        if not is_valid or not {len(mean), len(std)} <= {1, channels}:
            raise UserError(
                f"--normalize takes imagenet, none, or MEAN/STD with 1 or {channels} numbers each, not '{text}'."
            )
        return replace(self, mean=mean, std=std)

    @property
    def normalization(self) -> str:
        """The value of `--normalize` that selects this mean and std."""
        text = "/".join(",".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        return next((name for name, definition in NORMALIZATIONS.items() if definition == text), text)


@dataclass(frozen=True)
class Letterbox:
    """An image that is resized to `content_size` and centered on a padded canvas."""

    image_size: Size
    content_size: Size
    canvas_size: Size

    @classmethod
    def fit_image(cls, image_size: Size, canvas_size: Size) -> "Letterbox":
        """Return the letterbox with the largest content that preserves the aspect ratio of `image_size`."""
        height, width = image_size
        scale = min(canvas_size[0] / height, canvas_size[1] / width)
        content_size = max(round(height * scale), 1), max(round(width * scale), 1)
        return cls(image_size, content_size, canvas_size)

    def trim_padding(self, stride: int) -> "Letterbox":
        """Return a copy with the smallest canvas whose height and width are multiples of `stride`."""
        height, width = (stride * math.ceil(length / stride) for length in self.content_size)
        return replace(self, canvas_size=(height, width))

    @property
    def top(self) -> int:
        return (self.canvas_size[0] - self.content_size[0]) // 2

    @property
    def left(self) -> int:
        return (self.canvas_size[1] - self.content_size[1]) // 2

    @property
    def scales(self) -> tuple[float, float]:
        """Image pixels per canvas pixel, along x and y."""
        return self.image_size[1] / self.content_size[1], self.image_size[0] / self.content_size[0]

    def map_box_to_image(self, box: Box) -> Box:
        """Convert `box` from canvas pixels to image pixels."""
        x1, y1, x2, y2 = box
        x_scale, y_scale = self.scales
        left, top = self.left, self.top
        return (x1 - left) * x_scale, (y1 - top) * y_scale, (x2 - left) * x_scale, (y2 - top) * y_scale


@dataclass(frozen=True)
class Nms:
    """NMS within each class, on each anchor's best class. The defaults are Ultralytics' for prediction."""

    conf: float = 0.25
    iou: float = 0.7
    max_det: int = 300
    # The limits of the in-graph matrix form. The NonMaxSuppression operator has none, and Fast NMS has no rounds.
    candidates: int | None = None
    rounds: int | None = None


@dataclass(frozen=True)
class ModelSpec:
    task: str  # one of DETECTION_TASKS, "classify", or "other"
    imgsz: Size
    batch: int = 1
    channels: int = 3
    stride: int = 1
    min_size: int = 1  # the minimum height and width of a dynamic input
    head: str = "plain"  # the name of an output decoder in tasks.decoders
    class_count: int = 0
    class_names: tuple[str, ...] = ()
    # With --classes: the index of each class in the checkpoint, and the checkpoint's class count.
    original_class_ids: tuple[int, ...] | None = None
    original_class_count: int | None = None
    output_names: tuple[str, ...] = ()
    keypoint_shape: tuple[int, int] | None = None
    # The box format of a model that selects its own detections. The default is corners, in pixels.
    has_centered_boxes: bool = False
    has_normalized_boxes: bool = False
    retained_output_indices: tuple[int, ...] | None = None  # into the outputs of `forward`; None for all
    is_converted_from_objectness: bool = False  # the "raw" head is computed from the model's "objectness" head
    preprocessing: Preprocessing = Preprocessing()
    image_loader: ImageLoader = "unknown"  # decoded the training images: determines 16-bit scaling, and BGRA or RGBA
    channel_order: ChannelOrder | None = None  # set when the input is NHWC uint8
    metadata: dict[str, str] = field(default_factory=dict)
    nms: Nms = Nms()  # the NMS that the "nms" head has applied, or that the "raw" head needs
    letterbox: Letterbox | None = None  # an in-graph letterbox; `imgsz` is then the frame size

    @property
    def is_detector(self) -> bool:
        return self.task in DETECTION_TASKS

    @property
    def is_yolo(self) -> bool:
        """Whether the model is from a YOLO repository: only those have `metadata`."""
        return bool(self.metadata)

    @property
    def canvas_box(self) -> Box:
        """The extent of the network's input, and of the mask prototypes, in the pixels of the file's input."""
        height, width = self.letterbox.canvas_size if self.letterbox else self.imgsz
        box = 0.0, 0.0, width, height
        return self.letterbox.map_box_to_image(box) if self.letterbox else box

    def select_classes(self, class_ids: tuple[int, ...]) -> "ModelSpec":
        """Return a copy that has only `class_ids`, renumbered from 0 in that order."""
        original_ids = self.original_class_ids or range(self.class_count)
        return replace(
            self,
            class_count=len(class_ids),
            class_names=tuple(self.class_names[class_id] for class_id in class_ids) if self.class_names else (),
            original_class_ids=tuple(original_ids[class_id] for class_id in class_ids),
            original_class_count=self.original_class_count or self.class_count,
        )

    def get_input_shape(self, batch: int, size: Size) -> tuple[int, ...]:
        return (batch, *size, self.channels) if self.channel_order else (batch, self.channels, *size)


def parse_size(size: str | int | tuple[int, ...] | list[int]) -> Size:
    """Parse 640, "640", "480x640", "480,640" or (480, 640) as (height, width)."""
    text = ",".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    match = re.fullmatch(r"\s*0*([1-9]\d{0,8})\s*(?:[xX,\u00d7]\s*0*([1-9]\d{0,8})\s*)?", text)
    if not match:
        raise UserError(f"'{text}' is not an image size. Expected one dimension (640) or height x width (480x640).")
    return int(match[1]), int(match[2] or match[1])


def check_shape(batch: int, size: Size, stride: int = 1) -> None:
    height, width = size
    if batch * height * width > MAX_PIXELS:
        raise UserError(f"Batch {batch} at {height}x{width} is over the limit of {MAX_PIXELS:,} pixels in one batch.")
    if height % stride or width % stride:
        suggestion = "x".join(str(math.ceil(length / stride) * stride) for length in size)
        raise UserError(
            f"{height}x{width} is not a multiple of the model's stride, {stride}. Try --imgsz {suggestion}."
        )


class ShapeBounds(NamedTuple):
    minimum: Shape
    optimal: Shape
    maximum: Shape


def compute_shape_bounds(
    spec: ModelSpec, dynamic: tuple[Axis, ...], min_shape: Shape | None = None, max_shape: Shape | None = None
) -> ShapeBounds:
    """Return the range of input shapes that a file is built for. Only an engine enforces the maximum."""
    optimal = minimum = maximum = Shape(spec.batch, spec.imgsz)
    if "batch" in dynamic:
        minimum = minimum._replace(batch=1)
        maximum = maximum._replace(batch=max(spec.batch, DEFAULT_MAX_BATCH))
    if "size" in dynamic:
        max_dimension = 2 * max(spec.imgsz)
        minimum = minimum._replace(size=(spec.min_size, spec.min_size))
        maximum = maximum._replace(size=(max_dimension, max_dimension))
    return ShapeBounds(min_shape or minimum, optimal, max_shape or maximum)


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
