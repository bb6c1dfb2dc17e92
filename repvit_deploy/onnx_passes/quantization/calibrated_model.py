"""The quantizable convolutions of a model and their statistics, computed once for all configurations of a search."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from repvit_deploy.onnx_passes.calibration import RunnerFactory, collect_tensor_statistics
from repvit_deploy.onnx_passes.editor import GraphEditor
from repvit_deploy.onnx_passes.quantization.activations import Activation, find_activation
from repvit_deploy.onnx_passes.quantization.hard_swish import HardSwishFit, fit_hard_swish
from repvit_deploy.onnx_passes.quantization.rounding import (
    add_dequantized_constant,
    compute_bias_correction,
    quantize_weights,
)
from repvit_deploy.onnx_passes.queries import find_onnx_regions, get_constant_array, get_input, get_name, is_constant

# A range is this quantile of the per-batch extremes, so that one outlier image does not determine the scale.
_RANGE_QUANTILE = 0.9


@dataclass(frozen=True)
class QuantizationConfig:
    float_convs: frozenset[str] = frozenset()  # names of the convolutions that are not quantized
    hard_swish_convs: frozenset[str] = frozenset()  # those whose activation is replaced by a fitted hard swish
    use_full_ranges: bool = False  # use the minimum and maximum over all batches instead of a quantile


class CalibratedModel:
    """An FP32 model with its calibration results. These are keyed by name, so they apply to any copy of `model`."""

    def __init__(self, model: ir.Model, batches: Iterable[np.ndarray], create_runner: RunnerFactory) -> None:
        self.model = model
        self.create_runner = create_runner
        regions = find_onnx_regions(model.graph)
        self.body_node_names = set(map(get_name, regions.body_nodes))
        self.convs = {
            get_name(node): node for node in model.graph if node in regions.learned_nodes and _is_conv2d(node)
        }
        # Excludes the final convolutions, which produce boxes and logits.
        self.hidden_conv_names = [name for name in self.convs if name in self.body_node_names]
        self.activations: dict[str, Activation] = {}
        for name in self.hidden_conv_names:
            if activation := find_activation(self.convs[name].outputs[0]):
                self.activations[name] = activation
        sampled_names = {get_name(get_input(conv)) for conv in self.convs.values()}
        sampled_names.update(get_name(conv.outputs[0]) for conv in self.convs.values())
        self.statistics = collect_tensor_statistics(model, batches, create_runner, sampled_names)
        self._feature_names: set[str] = set()  # tensors downstream of a convolution
        for node in model.graph:
            if node.name in self.convs or any(value and value.name in self._feature_names for value in node.inputs):
                self._feature_names.update(map(get_name, node.outputs))

    @cached_property
    def hard_swish_fits(self) -> dict[str, HardSwishFit]:
        """The fit for each convolution whose activation a hard swish approximates well."""
        fits = {}
        for name, activation in self.activations.items():
            if fit := fit_hard_swish(activation, self.statistics[get_name(activation.input)], self.create_runner):
                fits[name] = fit
        return fits

    def compute_range(self, value: ir.Value, config: QuantizationConfig) -> tuple[float, float]:
        """Return the lower and upper bound of the quantization range of `value`. The input image is never clipped."""
        statistics = self.statistics[get_name(value)]
        is_image = value.name not in self._feature_names
        quantile = 1.0 if is_image or config.use_full_ranges else _RANGE_QUANTILE
        lower_bound = np.quantile(statistics.batch_minimums, 1 - quantile)
        upper_bound = np.quantile(statistics.batch_maximums, quantile)
        return float(lower_bound), float(upper_bound)

    def compute_weight_and_bias(self, conv_name: str, config: QuantizationConfig) -> tuple[np.ndarray, np.ndarray]:
        """Return both in float64, with the slope and offset of a hard swish folded in if `config` selects one."""
        conv = self.convs[conv_name]
        weight = get_constant_array(get_input(conv, 1)).astype(np.float64)
        has_bias = len(conv.inputs) > 2
        bias = get_constant_array(get_input(conv, 2)).astype(np.float64) if has_bias else np.zeros(len(weight))
        if conv_name not in config.hard_swish_convs:
            return weight, bias
        fit = self.hard_swish_fits[conv_name]
        return weight * fit.slope[:, None, None, None], bias * fit.slope + fit.offset

    def compute_input_mean(self, conv_name: str) -> np.ndarray:
        """Return the mean of each input channel of the convolution."""
        samples = self.statistics[get_name(get_input(self.convs[conv_name]))].samples
        return np.concatenate(samples, axis=1).mean(axis=1, dtype=np.float64)

    def add_quantized_weight_and_bias(
        self, editor: GraphEditor, conv_name: str, config: QuantizationConfig, max_level: int, min_scale: float = 1e-12
    ) -> tuple[ir.Value, ir.Value]:
        """Add the INT8 weight with its DequantizeLinear, and the corrected FP32 bias, to `editor`."""
        weight, bias = self.compute_weight_and_bias(conv_name, config)
        quantized_weight, scale = quantize_weights(weight, max_level, min_scale)
        input_mean = self.compute_input_mean(conv_name)
        bias = bias + compute_bias_correction(self.convs[conv_name], weight, quantized_weight, scale, input_mean)
        return add_dequantized_constant(editor, quantized_weight, scale), editor.add_constant(bias, np.float32)


def _is_conv2d(node: ir.Node) -> bool:
    """Return True for a 2-D Conv whose bias, if any, is constant."""
    if node.op_type != "Conv":
        return False
    return get_constant_array(get_input(node, 1)).ndim == 4 and all(map(is_constant, node.inputs[2:]))
