"""The 8-bit quantization arithmetic that all placement strategies share."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from repvit_deploy.onnx_passes.editor import GraphEditor
from repvit_deploy.onnx_passes.queries import get_attribute

# Without VNNI, x86 adds two u8 x s8 products in 16 bits. 2 * 255 * 127 saturates, and 2 * 255 * 63 does not.
CPU_MAX_WEIGHT_LEVEL = 63


@dataclass(frozen=True)
class QuantizationParameters:
    """real_value = scale * (quantized_value - zero_point)"""

    scale: float
    zero_point: int
    dtype: type = np.uint8

    def add_constants(self, editor: GraphEditor) -> tuple[ir.Value, ir.Value]:
        """Add the scale and the zero point as constants, and return them."""
        return editor.add_constant(self.scale, np.float32), editor.add_constant(self.zero_point, self.dtype)

    def add_qdq_pair(self, editor: GraphEditor, value: ir.Value) -> ir.Value:
        """Quantize and dequantize `value`, and return the dequantized value."""
        scale, zero_point = self.add_constants(editor)
        quantized_value = editor.add_node("QuantizeLinear", value, scale, zero_point)
        return editor.add_node("DequantizeLinear", quantized_value, scale, zero_point)


def compute_uint8_parameters(lower_bound: float, upper_bound: float) -> QuantizationParameters:
    scale = max(upper_bound - lower_bound, 1e-6) / 255
    return QuantizationParameters(float(np.float32(scale)), round(-lower_bound / scale))


def quantize_weights(
    weight: np.ndarray, max_level: int, min_scale: np.ndarray | float = 1e-12
) -> tuple[np.ndarray, np.ndarray]:
    """Quantize `weight` symmetrically to [-max_level, max_level]. Return it as int8, with per-output-channel scales."""
    scale = np.maximum(np.abs(weight).max(axis=(1, 2, 3)) / max_level, min_scale).astype(np.float32)
    return np.round(weight / scale[:, None, None, None]).astype(np.int8), scale


def compute_bias_correction(
    conv: ir.Node, weight: np.ndarray, quantized_weight: np.ndarray, scale: np.ndarray, input_mean: np.ndarray
) -> np.ndarray:
    """Return the bias increment that cancels the shift of each output channel's mean caused by weight quantization."""
    group_count = get_attribute(conv, "group", 1)
    weight_error = (weight - quantized_weight * scale[:, None, None, None]).sum(axis=(2, 3))
    return (weight_error.reshape(group_count, -1, weight.shape[1]) @ input_mean.reshape(group_count, -1, 1)).ravel()


def add_dequantized_constant(editor: GraphEditor, quantized_array: np.ndarray, scale: np.ndarray) -> ir.Value:
    """Add `quantized_array` as a constant, followed by a DequantizeLinear with one `scale` per index of axis 0."""
    zero_points = editor.add_constant(np.zeros(len(scale), quantized_array.dtype))
    constant = editor.add_constant(quantized_array)
    return editor.add_node("DequantizeLinear", constant, editor.add_constant(scale, np.float32), zero_points, axis=0)
