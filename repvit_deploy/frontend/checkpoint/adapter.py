"""Give the user's model one signature: an image batch in, a flat tuple of tensors out."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import INPUT_NAME, ModelSpec
from repvit_deploy.frontend.checkpoint.class_selector import ClassSelector
from repvit_deploy.frontend.checkpoint.yolo import run_with_dense_predictions
from repvit_deploy.tasks.decoders import get_decoder_class


class _Output(NamedTuple):
    key_path: tuple[str, ...]  # the dict keys and field names that lead to the tensor in the result of `forward`
    tensor: Tensor


class Adapter(nn.Module):
    """Wraps `model` with the input and output conversions that `spec` requires.

    With the NMS-free head, the last output is the dense tensor before top-k. It is verified but never exported.
    """

    def __init__(self, model: nn.Module, spec: ModelSpec, class_selector: ClassSelector | None = None) -> None:
        super().__init__()
        self.model = model
        self.spec = spec
        self.class_selector = class_selector
        self._returns_dense_predictions = get_decoder_class(spec.head).has_pre_top_k_output

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(output.tensor for output in self._compute_outputs(images))

    def compute_named_outputs(self, images: Tensor) -> dict[str, Tensor]:
        """Return each output under its dotted key path, or as output0, output1, ... if it has no key."""
        named_outputs: dict[str, Tensor] = {}
        for index, (key_path, tensor) in enumerate(self._compute_outputs(images)):
            name = ".".join(key_path) or f"output{index}"
            while name in named_outputs or name == INPUT_NAME:
                name = f"{name}.{index}"
            named_outputs[name] = tensor
        return named_outputs

    def _compute_outputs(self, images: Tensor) -> list[_Output]:
        if self.spec.channel_order:
            images = self._normalize_uint8_input(images)
        if self._returns_dense_predictions:
            result = run_with_dense_predictions(self.model, images, self.class_selector, self.spec.class_count)
            return list(_flatten_result(result))
        outputs = list(_flatten_result(self.model(images)))
        if self.spec.retained_output_indices:
            outputs = [outputs[index] for index in self.spec.retained_output_indices]
        if self.class_selector:
            outputs[0] = outputs[0]._replace(tensor=self.class_selector(outputs[0].tensor))
        if self.spec.is_converted_from_objectness:
            outputs[0] = outputs[0]._replace(tensor=self._convert_objectness_to_raw(outputs[0].tensor))
        return outputs

    def _convert_objectness_to_raw(self, predictions: Tensor) -> Tensor:
        """Convert N x anchors x (5 + classes + extras) to N x (4 + classes + extras) x anchors."""
        columns = predictions.transpose(1, 2)
        extras_start = 5 + self.spec.class_count
        # The order of these operations is part of the graph's fingerprint.
        extras = [columns[:, extras_start:]] if columns.shape[1] > extras_start else []
        boxes = columns[:, :4]
        scores = columns[:, 4:5] * columns[:, 5:extras_start]
        return torch.cat([boxes, scores, *extras], 1)

    def _normalize_uint8_input(self, pixels: Tensor) -> Tensor:
        """Convert NHWC uint8 `pixels` to the model's normalized NCHW RGB input."""
        # The cast precedes the transpose, because TensorRT accepts uint8 only as the input of a Cast.
        images = pixels.float().permute(0, 3, 1, 2)
        is_bgr = self.spec.channel_order == "bgr" and self.spec.channels == 3
        preprocessing = self.spec.preprocessing
        mean = _create_channel_constant(preprocessing.mean, reverse=is_bgr)
        std = _create_channel_constant(preprocessing.std, reverse=is_bgr)
        # The scale and the channel flip come last, because they fold into a padded convolution and the mean does not.
        if any(preprocessing.mean):
            images = images - mean
        images = images / std
        return images.flip(1) if is_bgr else images


def _create_channel_constant(values: tuple[float, ...], reverse: bool) -> Tensor:
    """Return per-channel `values` for the range [0, 1] as a C x 1 x 1 tensor for the range [0, 255]."""
    return 255 * torch.tensor(values[::-1] if reverse else values).reshape(-1, 1, 1)


def _flatten_result(result: Any, key_path: tuple[str, ...] = ()) -> Iterator[_Output]:
    """Yield every tensor and number in the nested `result` of a `forward`."""
    if isinstance(result, Tensor):
        yield _Output(key_path, result)
    elif isinstance(result, int | float | torch.SymInt | torch.SymFloat):
        yield _Output(key_path, torch.full((1,), result))
    elif isinstance(result, list | tuple) and not hasattr(result, "_fields"):
        for item in result:
            yield from _flatten_result(item, key_path)
    elif result is not None:
        for key, item in _get_members(result).items():
            yield from _flatten_result(item, (*key_path, str(key)))


def _get_members(result: Any) -> Mapping[Any, Any]:
    """Return the items of a mapping, or the fields of a named tuple, a dataclass or a plain object."""
    if isinstance(result, Mapping):
        return result
    if isinstance(result, tuple):
        return result._asdict()  # type: ignore[attr-defined]
    if is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in fields(result)}
    if hasattr(result, "__dict__") and not callable(result):
        return vars(result)
    raise UserError(
        f"The model's forward returns a {type(result).__name__}, which cannot be an ONNX output. Return tensors."
    )
