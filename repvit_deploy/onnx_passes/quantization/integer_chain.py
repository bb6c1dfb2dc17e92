r"""Place Q/DQ for onnxruntime, which is fast only while tensors remain uint8 from one convolution to the next.

It fuses each `DQ -> operator -> Q` into one integer kernel, so every operator gets both. `=>` is a uint8 tensor:

    before:  x -> Conv -> Sigmoid -> Mul -> Split -> Concat -> Conv 1x1
                       \_____________/

    after:   x -> Q => [DQ Conv Q] => [DQ Sigmoid Q] => [DQ Mul Q] => Split => Concat => [DQ Conv 1x1 Q]
                                   \====================/

Operators that only copy elements, such as the Split, run directly on the uint8 tensor. An operator with no integer
kernel consumes a DQ and produces floats, which ends the chain until the next convolution.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from repvit_deploy.onnx_passes.editor import GraphEditor
from repvit_deploy.onnx_passes.quantization.activations import Activation, find_activation
from repvit_deploy.onnx_passes.quantization.calibrated_model import CalibratedModel, QuantizationConfig
from repvit_deploy.onnx_passes.quantization.channels_last import add_2x_upsample, add_channel_reshape, is_2x_upsample
from repvit_deploy.onnx_passes.quantization.rounding import (
    CPU_MAX_WEIGHT_LEVEL,
    QuantizationParameters,
    add_dequantized_constant,
    compute_bias_correction,
    compute_uint8_parameters,
    quantize_weights,
)
from repvit_deploy.onnx_passes.quantization.widen import widen_conv
from repvit_deploy.onnx_passes.queries import (
    filter_activations,
    get_attribute,
    get_constant_array,
    get_dimensions,
    get_input,
    get_inputs,
    get_name,
    get_single_consumer,
    is_constant,
)

_SCALE_PRESERVING_OPERATORS = ("MaxPool", "Split", "Slice", "Transpose")
_REQUANTIZING_OPERATORS = ("Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool")
_SILU_MIN_INPUT = -8.0  # Below this, SiLU is within 0.003 of zero, so the quantization range can start here.
_IDENTITY_PARAMETERS = QuantizationParameters(scale=1.0, zero_point=0)
_SIGMOID_PARAMETERS = QuantizationParameters(scale=1 / 255, zero_point=0)


@dataclass(frozen=True)
class QuantizedValue:
    value: ir.Value  # uint8
    parameters: QuantizationParameters


def quantize_integer_chain(calibrated_model: CalibratedModel, config: QuantizationConfig) -> ir.Model:
    return _IntegerChainBuilder(calibrated_model, config).build_model()


class _IntegerChainBuilder:
    def __init__(self, calibrated_model: CalibratedModel, config: QuantizationConfig) -> None:
        self._calibrated_model = calibrated_model
        self._config = config
        self._editor = GraphEditor(calibrated_model.model)
        # An integer convolution has an 8-bit output, which is too coarse for the final convolutions.
        self._int8_conv_names = set(calibrated_model.hidden_conv_names) - config.float_convs
        self._integer_values: dict[ir.Value, QuantizedValue] = {}  # tensors that exist only in quantized form
        self._quantized_copies: dict[ir.Value, QuantizedValue] = {}  # float tensors that an integer node consumes
        self._float_conv_outputs: set[ir.Value] = set()  # tensors computed only from `config.float_convs`
        self._mixed_scale_concats: dict[ir.Value, list[ir.Value]] = {}  # the inputs of each, by its output
        self._converted_nodes: set[ir.Node] = set()  # activation nodes, converted together with their producer

    def build_model(self) -> ir.Model:
        for node in self._editor.iterate_nodes():
            if node not in self._converted_nodes:
                self._convert_node(node)
        outputs = self._editor.graph.outputs
        for index, value in enumerate(outputs):
            if value in self._integer_values:
                outputs[index] = self._editor.add_node("Identity", self._add_dequantize(self._integer_values[value]))
        return self._editor.build_model()

    def _convert_node(self, node: ir.Node) -> None:
        operator = node.op_type
        if node.name in self._int8_conv_names:
            self._convert_conv(node)
        elif operator == "Cast" and get_input(node).dtype == ir.DataType.UINT8:
            self._integer_values[node.outputs[0]] = QuantizedValue(get_input(node), _IDENTITY_PARAMETERS)
        elif not self._is_in_chain(node):
            self._convert_float_node(node)
        elif _is_scale_preserving(node):
            self._convert_scale_preserving_node(node)
        elif operator == "Concat" and self._has_only_pointwise_conv_consumers(node):
            self._convert_mixed_scale_concat(node)
        elif operator in _REQUANTIZING_OPERATORS and len(filter_activations(node.inputs)) == len(node.inputs):
            inputs = [self._add_dequantize(self._get_quantized_value(value)) for value in get_inputs(node)]
            self._quantize_output(self._editor.update_node(node, *inputs))
        else:
            self._convert_float_node(node)

    def _is_in_chain(self, node: ir.Node) -> bool:
        inputs = filter_activations(node.inputs)
        return (
            node.name in self._calibrated_model.body_node_names
            and all(len(get_dimensions(value)) == 4 for value in inputs)
            and any(value in self._integer_values for value in inputs)
            and self._float_conv_outputs.isdisjoint(inputs)
        )

    def _has_only_pointwise_conv_consumers(self, concat: ir.Node) -> bool:
        """Return True if `concat` joins static channel axes, and only unpadded INT8 1x1 convolutions consume it."""
        output = concat.outputs[0]
        if get_attribute(concat, "axis") not in (1, -3) or output.is_graph_output():
            return False
        if any(is_constant(value) or not get_dimensions(value)[1] for value in get_inputs(concat)):
            return False
        return all(
            consumer.name in self._int8_conv_names
            and get_constant_array(get_input(consumer, 1)).shape[1:] == (get_dimensions(output)[1], 1, 1)
            and not any(get_attribute(consumer, "pads", ()))
            for consumer in output.consumers()
        )

    def _convert_float_node(self, node: ir.Node) -> None:
        """Dequantize the integer inputs of `node`, which continues to compute in float."""
        activations = filter_activations(node.inputs)
        if node.name in self._config.float_convs or (activations and self._float_conv_outputs.issuperset(activations)):
            self._float_conv_outputs.update(node.outputs)
        inputs = [
            self._add_dequantize(self._integer_values[value]) if value in self._integer_values else value
            for value in node.inputs
        ]
        if node.op_type in ("Conv", "ConvTranspose", "Gemm") and get_input(node) in self._integer_values:
            # onnxruntime quantizes any layer between a DQ and a Q, with weights that can saturate. A Sum prevents it.
            inputs[0] = self._editor.add_node("Sum", inputs[0])
        self._editor.update_node(node, *inputs)

    def _convert_scale_preserving_node(self, node: ir.Node) -> None:
        quantized_input = self._get_quantized_value(get_input(node))
        parameters = quantized_input.parameters
        output = node.outputs[0]
        channel_count = get_dimensions(get_input(node))[1]
        if is_2x_upsample(node) and channel_count:
            upsampled_value = add_2x_upsample(self._editor, quantized_input.value, channel_count)
            self._integer_values[output] = QuantizedValue(upsampled_value, parameters)
        elif node.op_type == "MaxPool":  # onnxruntime runs it channels-last only between a DQ and a Q.
            self._editor.update_node(node, self._add_dequantize(quantized_input))
            self._integer_values[output] = self._add_quantize(output, parameters)
        else:
            self._editor.update_node(node, quantized_input.value, *node.inputs[1:])
            self._integer_values |= {value: QuantizedValue(value, parameters) for value in node.outputs}

    def _convert_mixed_scale_concat(self, concat: ir.Node) -> None:
        """Concatenate the uint8 inputs without requantizing. `_convert_conv` folds their scales into each consumer."""
        inputs = get_inputs(concat)
        self._mixed_scale_concats[concat.outputs[0]] = inputs
        uint8_inputs = [self._get_quantized_value(value).value for value in inputs]
        uint8_output = self._editor.add_node("Concat", *uint8_inputs, axis=1)
        self._integer_values[concat.outputs[0]] = QuantizedValue(uint8_output, _IDENTITY_PARAMETERS)

    def _convert_conv(self, conv: ir.Node) -> None:
        name = get_name(conv)
        conv_input = get_input(conv)
        quantized_input = self._get_quantized_value(conv_input)
        input_scale = quantized_input.parameters.scale
        weight, bias = self._calibrated_model.compute_weight_and_bias(name, self._config)
        input_mean = self._calibrated_model.compute_input_mean(name)
        if conv_input in self._mixed_scale_concats:
            scales, zero_points = self._get_channel_parameters(self._mixed_scale_concats[conv_input])
            weight = weight * scales[:, None, None]
            bias = bias - weight[:, :, 0, 0] @ zero_points
            input_mean = input_mean / scales + zero_points

        # The bias of a channel with near-zero weights must still fit in int32.
        min_weight_scale = np.abs(bias) / (input_scale * 2**30) + 1e-12
        quantized_weight, weight_scale = quantize_weights(weight, CPU_MAX_WEIGHT_LEVEL, min_weight_scale)
        bias = bias + compute_bias_correction(conv, weight, quantized_weight, weight_scale, input_mean)
        bias_scale = weight_scale * np.float32(input_scale)
        quantized_bias = np.round(bias / bias_scale).astype(np.int32)

        block_size = 1
        attributes = {}
        if widened_conv := widen_conv(conv, quantized_weight):
            quantized_weight = widened_conv.quantized_weight
            block_size = widened_conv.output_block_size
            attributes = widened_conv.attributes
            if widened_conv.input_block_size > 1:
                channel_count = get_dimensions(conv_input)[1] * widened_conv.input_block_size
                quantized_input = self._reshape_channels(quantized_input, channel_count)
        weight_input = add_dequantized_constant(self._editor, quantized_weight, np.tile(weight_scale, block_size))
        bias_input = add_dequantized_constant(
            self._editor, np.tile(quantized_bias, block_size), np.tile(bias_scale, block_size)
        )
        data_input = self._add_dequantize(quantized_input)
        output = self._editor.update_node(conv, data_input, weight_input, bias_input, **attributes)
        if name in self._config.hard_swish_convs and (activation := find_activation(output)):
            self._replace_with_hard_swish(activation, self._calibrated_model.hard_swish_fits[name].gain, block_size)
        else:
            self._quantize_output(output, block_size)

    def _get_channel_parameters(self, concat_inputs: list[ir.Value]) -> tuple[np.ndarray, np.ndarray]:
        """Return the scale and the zero point of each channel of a mixed-scale Concat."""
        input_parameters = [self._get_quantized_value(value).parameters for value in concat_inputs]
        pairs = [(parameters.scale, parameters.zero_point) for parameters in input_parameters]
        channel_counts = [get_dimensions(value)[1] for value in concat_inputs]
        scales, zero_points = np.repeat(pairs, channel_counts, axis=0).T
        return scales, zero_points

    def _quantize_output(self, output: ir.Value, block_size: int = 1) -> None:
        """Quantize the `output` of an integer node, and convert the activation that follows it."""
        consumer = get_single_consumer(output)
        activation = find_activation(output)
        if consumer is not None and consumer.op_type in ("Relu", "Clip"):
            # Quantize after it instead. onnxruntime then removes it, because QuantizeLinear saturates.
            self._converted_nodes.add(consumer)
            output = consumer.outputs[0]
        lower_bound, upper_bound = self._calibrated_model.compute_range(output, self._config)
        slope = activation.find_sigmoid_slope(self._calibrated_model.create_runner) if activation else None
        if slope:
            lower_bound = max(lower_bound, _SILU_MIN_INPUT / slope)
        parameters = compute_uint8_parameters(lower_bound, upper_bound)
        quantized_output = self._quantize_and_unpack(output, parameters, block_size)
        self._integer_values[output] = quantized_output
        if activation and slope:
            scaled_output = QuantizedValue(quantized_output.value, replace(parameters, scale=slope * parameters.scale))
            sigmoid = self._editor.add_node("Sigmoid", self._add_dequantize(scaled_output))
            self._replace_with_product(activation, quantized_output, self._add_quantize(sigmoid, _SIGMOID_PARAMETERS))
        elif activation and len(activation.nodes) > 1:
            self._converted_nodes.update(activation.nodes)
            for node in activation.nodes:
                self._convert_float_node(node)

    def _replace_with_hard_swish(self, activation: Activation, gain: float, block_size: int) -> None:
        """Replace `activation` with gain * z * clip(z / 6 + 0.5, 0, 1).

        The quantization range of z starts at -3, so the last factor is the uint8 value of z, clipped and rescaled.
        """
        _, output_upper_bound = self._calibrated_model.compute_range(activation.output, self._config)
        upper_bound = max(output_upper_bound / gain, 3.0)
        zero_point = min(max(int(3 * 255 / (upper_bound + 3)), 1), 127)
        z = self._quantize_and_unpack(activation.input, QuantizationParameters(3 / zero_point, zero_point), block_size)
        clipped_z = self._editor.add_node("Clip", z.value, None, self._editor.add_constant(2 * zero_point, np.uint8))
        gate = QuantizedValue(clipped_z, QuantizationParameters(gain / (2 * zero_point), 0))
        self._replace_with_product(activation, z, gate)

    def _replace_with_product(self, activation: Activation, left: QuantizedValue, right: QuantizedValue) -> None:
        product = self._editor.add_node("Mul", self._add_dequantize(left), self._add_dequantize(right))
        self._integer_values[activation.output] = self._add_quantize(
            product, self._compute_parameters(activation.output)
        )
        self._converted_nodes.update(activation.nodes)

    def _compute_parameters(self, value: ir.Value) -> QuantizationParameters:
        return compute_uint8_parameters(*self._calibrated_model.compute_range(value, self._config))

    def _get_quantized_value(self, value: ir.Value) -> QuantizedValue:
        """Return the quantized form of `value`. For a float tensor, the first call adds a QuantizeLinear."""
        if value in self._integer_values:
            return self._integer_values[value]
        if value not in self._quantized_copies:
            self._quantized_copies[value] = self._add_quantize(value, self._compute_parameters(value))
        return self._quantized_copies[value]

    def _quantize_and_unpack(
        self, output: ir.Value, parameters: QuantizationParameters, block_size: int
    ) -> QuantizedValue:
        """Quantize `output`, which packs `block_size` pixels into one, and restore its original shape."""
        quantized_output = self._add_quantize(output, parameters)
        if block_size == 1:
            return quantized_output
        return self._reshape_channels(quantized_output, get_dimensions(output)[1])

    def _reshape_channels(self, quantized_value: QuantizedValue, channel_count: int) -> QuantizedValue:
        return replace(quantized_value, value=add_channel_reshape(self._editor, quantized_value.value, channel_count))

    def _add_quantize(self, value: ir.Value, parameters: QuantizationParameters) -> QuantizedValue:
        scale, zero_point = parameters.add_constants(self._editor)
        return QuantizedValue(self._editor.add_node("QuantizeLinear", value, scale, zero_point), parameters)

    def _add_dequantize(self, quantized_value: QuantizedValue) -> ir.Value:
        scale, zero_point = quantized_value.parameters.add_constants(self._editor)
        return self._editor.add_node("DequantizeLinear", quantized_value.value, scale, zero_point)


def _is_scale_preserving(node: ir.Node) -> bool:
    """Return True if each output element of `node` is a copy of an element of its first input."""
    if node.op_type == "Resize":
        return get_attribute(node, "mode", "nearest") == "nearest"
    return node.op_type in _SCALE_PRESERVING_OPERATORS
