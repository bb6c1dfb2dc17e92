"""Place Q/DQ as NVIDIA recommends for TensorRT: symmetric int8, so that no layer has to reformat a tensor.

- The input and weight of each convolution are quantized, except in the final ones, which produce boxes and logits.
- The skip connection of a residual Add is quantized, so that the Add can fuse with the preceding convolution.
- The inputs and outputs of a Concat, Split, MaxPool or nearest Resize share one scale.
- All consumers of a quantized tensor read the quantized value.
- All other nodes are FP16, as in an FP16 file, because a strongly typed engine computes in the graph's types.
"""

from functools import partial

import numpy as np
import onnx_ir as ir
from scipy.cluster.hierarchy import DisjointSet

from repvit_deploy.core.spec import MIN_NORMAL_FP16, is_in_fp16_range
from repvit_deploy.onnx_passes.editor import GraphEditor, parse_model, serialize_model
from repvit_deploy.onnx_passes.fp16 import convert_to_fp16, find_fp32_nodes
from repvit_deploy.onnx_passes.quantization.calibrated_model import CalibratedModel, QuantizationConfig
from repvit_deploy.onnx_passes.quantization.rounding import QuantizationParameters
from repvit_deploy.onnx_passes.queries import (
    filter_activations,
    get_attribute,
    get_dimensions,
    get_input,
    get_name,
    get_single_consumer,
)

_MAX_LEVEL = 127
_FP16_SCALE_OPSET = 19  # Allows FP16 scales, and is backward compatible with the operators of opset 18.


def quantize_with_shared_scales(calibrated_model: CalibratedModel, config: QuantizationConfig) -> ir.Model:
    convs = calibrated_model.convs
    fp32_node_names, _ = find_fp32_nodes(calibrated_model.model, calibrated_model.statistics)
    # A float convolution needs an unquantized input, so other convolutions with the same input also remain float.
    float_inputs = {get_input(convs[name]) for name in config.float_convs}
    int8_conv_names = [
        name
        for name in calibrated_model.hidden_conv_names
        if name not in fp32_node_names and get_input(convs[name]) not in float_inputs
    ]
    pending_parameters: dict[str, QuantizationParameters] = {}
    for group in _find_scale_groups(calibrated_model, int8_conv_names, float_inputs):
        max_abs = max(abs(bound) for value in group for bound in calibrated_model.compute_range(value, config))
        scale = max(max_abs / _MAX_LEVEL, MIN_NORMAL_FP16)
        pending_parameters |= dict.fromkeys(map(get_name, group), QuantizationParameters(scale, 0, np.int8))

    editor = GraphEditor(calibrated_model.model)
    for node in editor.iterate_nodes():
        for value in filter_activations(node.inputs):
            if parameters := pending_parameters.pop(get_name(value), None):
                editor.insert_after(value, partial(parameters.add_qdq_pair, editor))
        if node.name in int8_conv_names:
            weight, bias = calibrated_model.add_quantized_weight_and_bias(
                editor, get_name(node), config, _MAX_LEVEL, MIN_NORMAL_FP16
            )
            editor.update_node(node, get_input(node), weight, bias)
    quantized_model = editor.build_model()
    quantized_model.opset_imports[""] = _FP16_SCALE_OPSET
    return convert_to_fp16(parse_model(serialize_model(quantized_model)), fp32_node_names)


def _find_scale_groups(
    calibrated_model: CalibratedModel, int8_conv_names: list[str], float_inputs: set[ir.Value]
) -> list[set[ir.Value]]:
    """Return the tensors to quantize, partitioned into groups that share one scale."""
    graph = calibrated_model.model.graph
    statistics = calibrated_model.statistics

    def is_quantizable(value: ir.Value) -> bool:
        return (
            value not in float_inputs and value.name in statistics and is_in_fp16_range(statistics[value.name].max_abs)
        )

    groups = DisjointSet(get_input(calibrated_model.convs[name]) for name in int8_conv_names)
    conv_outputs = _find_conv_outputs(calibrated_model, int8_conv_names)
    for node in graph:
        if node.name in calibrated_model.body_node_names:
            skip_input = _find_skip_input(node, conv_outputs)
            if skip_input is not None and is_quantizable(skip_input):
                groups.add(skip_input)
    for node in reversed(graph):
        if _is_scale_preserving(node) and all(output in groups for output in node.outputs):
            data_inputs = node.inputs if node.op_type == "Concat" else node.inputs[:1]
            for value in filter(is_quantizable, filter_activations(data_inputs)):
                groups.add(value)
                for output in node.outputs:
                    groups.merge(value, output)
    return list(groups.subsets())


def _find_conv_outputs(calibrated_model: CalibratedModel, conv_names: list[str]) -> set[ir.Value]:
    """Return the outputs of the convolutions in `conv_names`, before and after their activations."""
    outputs = {calibrated_model.convs[name].outputs[0] for name in conv_names}
    activations = calibrated_model.activations
    outputs |= {activations[name].output for name in conv_names if name in activations}
    relu_nodes = [node for node in calibrated_model.model.graph if node.op_type in ("Relu", "LeakyRelu")]
    return outputs | {node.outputs[0] for node in relu_nodes if get_input(node) in outputs}


def _find_skip_input(node: ir.Node, conv_outputs: set[ir.Value]) -> ir.Value | None:
    """If `node` is an Add and the only consumer of a value in `conv_outputs`, return its other input."""
    inputs = filter_activations(node.inputs)
    if node.op_type != "Add" or len(inputs) != 2 or get_dimensions(inputs[0]) != get_dimensions(inputs[1]):
        return None
    for branch_input, skip_input in (inputs, inputs[::-1]):
        if branch_input in conv_outputs and get_single_consumer(branch_input) is node:
            return skip_input
    return None


def _is_scale_preserving(node: ir.Node) -> bool:
    """Return True if each output element of `node` is a copy of an input element."""
    if node.op_type == "Resize":
        return get_attribute(node, "mode", "nearest") == "nearest"
    return node.op_type in ("Concat", "Split", "MaxPool")
