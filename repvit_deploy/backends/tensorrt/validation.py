"""Validation of the options that only an engine depends on."""

from repvit_deploy.backends.tensorrt.library import TensorRtLibrary
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import Axis, ModelSpec, ShapeBounds, check_shape


def check_shape_bounds(bounds: ShapeBounds, spec: ModelSpec, dynamic: tuple[Axis, ...]) -> None:
    minimum, optimal, maximum = bounds
    for batch, size in (minimum, maximum):
        if (batch != optimal.batch and "batch" not in dynamic) or (size != optimal.size and "size" not in dynamic):
            raise UserError("--min-shape and --max-shape can differ from --batch and --imgsz only on --dynamic axes.")
        check_shape(batch, size, spec.stride if "size" in dynamic else 1)
    dimensions = [(batch, *size) for batch, size in bounds]
    for min_value, optimal_value, max_value in zip(*dimensions, strict=True):
        if not min_value <= optimal_value <= max_value:
            raise UserError("--batch and --imgsz must lie between --min-shape and --max-shape.")
    if min(minimum.size) < spec.min_size:
        raise UserError(
            f"--min-shape needs a height and width of at least {spec.min_size} for this model. "
            "Its stride, and the candidates that any TopK needs, set that limit."
        )


def check_ultralytics_header(library: TensorRtLibrary, has_uint8_input: bool, dynamic: tuple[Axis, ...]) -> None:
    """Raise `UserError` if `YOLO()` could not use the engine that --ultralytics-header is requested for."""
    if library.is_rtx:
        raise UserError("--ultralytics-header is for YOLO(), which cannot load an engine of TensorRT-RTX's.")
    if has_uint8_input:
        raise UserError("--ultralytics-header is for YOLO(), which cannot feed --input uint8 or --frame.")
    if dynamic == ("batch",):
        raise UserError(
            "YOLO() sends images of any size to a dynamic engine. With --ultralytics-header, use --dynamic batch,size."
        )
