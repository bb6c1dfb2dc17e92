"""Inspect a detector's head layer, and control the anchor grid that it caches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from repvit_deploy.core.spec import ModelSpec, Size
from repvit_deploy.frontend.torch_internals import get_buffer_table
from repvit_deploy.tasks.decoders import infer_output_spec

_DYNAMIC_GRID_FLAGS = ("dynamic", "onnx_dynamic")


class TopKTracker(TorchFunctionMode):
    """Records whether a top-k or a sort runs inside the context."""

    has_top_k = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("topk", "sort", "argsort"):
            self.has_top_k = True
        return func(*args, **(kwargs or {}))


def get_head_layer(model: nn.Module) -> Any:
    """Return the last layer of `model.model`, where every YOLO repository stores its layers, or None."""
    layers = getattr(model, "model", None)
    if isinstance(layers, nn.Sequential | nn.ModuleList) and len(layers) > 0:
        return layers[-1]
    return None


def match_output_layout(spec: ModelSpec, head_layer: Any, outputs: list[Tensor], has_top_k: bool) -> ModelSpec | None:
    """Return `spec` with the task and the head of the output decoder that matches `outputs`, or None if none does.

    `head_layer` may be None. Its class is ignored, because forks rename and modify their heads. `has_top_k` is whether
    the forward pass ran a top-k or a sort.
    """
    # NumPy has no bfloat16.
    arrays = [(output.float() if output.dtype is torch.bfloat16 else output).numpy(force=True) for output in outputs]
    keypoint_shape = getattr(head_layer, "kpt_shape", None)
    return infer_output_spec(
        spec,
        arrays,
        has_top_k,
        keypoint_shape=tuple(keypoint_shape) if keypoint_shape else None,
        angle_count=getattr(head_layer, "ne", None) or 0,
    )


def cache_static_grid(head_layer: Any, spec: ModelSpec, run_forward: Callable[[], object]) -> None:
    """Make `head_layer` cache the grid for the input shape of `spec`, so that the grid is captured as constants.

    `run_forward` runs the model at `spec.imgsz`, with any batch size.
    """
    if _get_cached_image_size(head_layer) != spec.imgsz:
        run_forward()
    if isinstance(getattr(head_layer, "shape", None), tuple):
        # The head would recompute the grid if the cached shape had another batch size.
        head_layer.shape = torch.Size([spec.batch, *head_layer.shape[1:]])


@contextmanager
def set_grid_recomputation(head_layer: Any, is_enabled: bool) -> Iterator[None]:
    """Set whether `head_layer` recomputes its grid on every call, and restore its attributes on exit.

    A dynamic graph must neither use the cached grid nor leave its symbolic grid in the cache.
    """
    saved_attributes = {name: list(value) if type(value) is list else value for name, value in vars(head_layer).items()}
    saved_buffers = dict(get_buffer_table(head_layer))
    for flag in _DYNAMIC_GRID_FLAGS:
        if hasattr(head_layer, flag):
            setattr(head_layer, flag, is_enabled)
    try:
        yield
    finally:
        vars(head_layer).clear()
        vars(head_layer).update(saved_attributes)
        get_buffer_table(head_layer).update(saved_buffers)


def _get_cached_image_size(head_layer: Any) -> Size | None:
    """Return the image size of the cached grid. An Ultralytics head stores the shape of its first feature map."""
    feature_shape = getattr(head_layer, "shape", None)
    strides = getattr(head_layer, "stride", None)
    if not isinstance(feature_shape, tuple) or len(feature_shape) != 4:
        return None
    if not isinstance(strides, Tensor) or strides.ndim != 1:
        return None
    return int(strides[0]) * feature_shape[2], int(strides[0]) * feature_shape[3]
