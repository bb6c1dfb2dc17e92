"""The metadata of an exported file: everything that a consumer needs. docs/consuming.md explains each field."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from repvit_deploy.core.records import Document, Record
from repvit_deploy.core.spec import (
    Box,
    CenterCrop,
    ChannelOrder,
    CropMode,
    Interpolation,
    Letterbox,
    ModelSpec,
    Nms,
    Precision,
    Preprocessing,
    Size,
)

METADATA_KEY = "repvit_deploy"
ScoreKind = Literal["probabilities", "logits"]


def get_sidecar_path(engine_path: Path) -> Path:
    """Return the path of an engine's metadata file. The engine format has no metadata field."""
    return engine_path.with_name(f"{engine_path.name}.json")


class TensorMetadata(Record):
    name: str
    dtype: str
    shape: tuple[int | str, ...]  # a string is the name of a dynamic axis


class InputMetadata(TensorMetadata):
    layout: Literal["NCHW", "NHWC"]
    channel_order: Literal["rgb", "bgr", "grey", "rgba", "bgra", "pages", "unknown"]
    image_loader: Literal["opencv", "unknown"] = "unknown"
    batch: int  # for dynamic axes, `batch` and `size` are the values at export
    size: Size
    stride: int  # a dynamic height or width must be a multiple of it
    min_size: int


class ResizeMetadata(Record):
    in_graph: bool
    method: Literal["letterbox", "crop", "stretch"]  # letterbox and crop preserve the aspect ratio, and are centered
    size: Size  # the network's input size
    content_size: Annotated[Size | None, Field(alias="content")]  # the size of a resized frame, without padding
    pad_value: int | None
    crop_fraction: float | None
    interpolation: Interpolation = "bilinear"
    antialias: bool
    # None for a letterbox, a detector's stretch, and the crop of release 0.2.0, which resamples a fractional box.
    crop_mode: CropMode | None = None
    resize_size: Size | None = None  # the target of the resize that precedes the crop to `size`
    summary: Annotated[str, Field(alias="steps")]  # the fields above, as text


class NormalizationMetadata(Record):
    """(pixel / divide_by - mean) / std, with `mean` and `std` in RGB order."""

    in_graph: bool
    divide_by: int = 255
    mean: tuple[float, ...]
    std: tuple[float, ...]
    is_guess: bool


class OutputMetadata(TensorMetadata):
    meaning: str
    column_axis: int | None = None
    columns: list[str] | None = None
    units: str | None = None
    scores: ScoreKind | None = None
    covers: Box | None = None  # the extent of mask prototypes, in input pixels


class NmsMetadata(Record):
    """NMS within each class, on each anchor's best class."""

    in_graph: bool
    conf: float
    iou: float
    max_det: int
    overlap: Literal["IoU", "ProbIoU"]
    candidates: int | None  # None: no limit
    rounds: int | None
    algorithm: Literal["greedy", "fast"] = "greedy"  # in Fast NMS, a suppressed box still suppresses others


class ModelMetadata(Document):
    task: str
    head: str
    class_names: tuple[str, ...]
    class_count: Annotated[int, Field(alias="classes")]
    # With --classes: the index of each class in the checkpoint, and the checkpoint's class count.
    original_class_indices: tuple[int, ...] | None = None
    original_class_count: int | None = None
    keypoint_shape: tuple[int, int] | None
    # The box format of a model that selects its own detections.
    has_centered_boxes: Annotated[bool, Field(alias="centred_boxes")]
    has_normalized_boxes: Annotated[bool, Field(alias="fractional_boxes")]
    input: InputMetadata
    resize: ResizeMetadata
    normalization: NormalizationMetadata
    outputs: list[OutputMetadata]
    nms: NmsMetadata | None  # None if the outputs need no NMS
    precision: Precision
    target: str
    pruned: bool
    opset: int
    checkpoint_sha256: str
    engine_sha256: str | None = None  # in a sidecar file, the hash of its engine

    def convert_to_spec(self) -> ModelSpec:
        resize = self.resize
        channel_order: ChannelOrder | None = None
        channel_axis = 1
        if self.input.layout == "NHWC":
            channel_order = "bgr" if self.input.channel_order == "bgr" else "rgb"
            channel_axis = 3
        crop = None
        if resize.crop_mode and resize.resize_size:
            crop = CenterCrop(resize.crop_mode, resize.resize_size, resize.size, resize.interpolation, resize.antialias)
        nms = Nms(**self.nms.model_dump(exclude={"in_graph", "overlap", "algorithm"})) if self.nms else Nms()
        letterbox = Letterbox(self.input.size, resize.content_size, resize.size) if resize.content_size else None
        return ModelSpec(
            task=self.task,
            imgsz=self.input.size,
            batch=self.input.batch,
            channels=int(self.input.shape[channel_axis]),
            stride=self.input.stride,
            min_size=self.input.min_size,
            head=self.head,
            class_count=self.class_count,
            class_names=self.class_names,
            original_class_ids=self.original_class_indices,
            original_class_count=self.original_class_count,
            output_names=tuple(output.name for output in self.outputs),
            keypoint_shape=self.keypoint_shape,
            has_centered_boxes=self.has_centered_boxes,
            has_normalized_boxes=self.has_normalized_boxes,
            preprocessing=Preprocessing(
                resize.method, resize.crop_fraction or 1.0, self.normalization.mean, self.normalization.std, crop
            ),
            image_loader=self.input.image_loader,
            channel_order=channel_order,
            nms=nms,
            letterbox=letterbox,
        )
