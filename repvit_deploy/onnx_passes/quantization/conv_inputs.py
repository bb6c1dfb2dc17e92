"""Place Q/DQ only on the input and weight of each convolution. OpenVINO fuses the other operators itself."""

import numpy as np
import onnx_ir as ir

from repvit_deploy.onnx_passes.editor import GraphEditor
from repvit_deploy.onnx_passes.quantization.activations import find_activation
from repvit_deploy.onnx_passes.quantization.calibrated_model import CalibratedModel, QuantizationConfig
from repvit_deploy.onnx_passes.quantization.rounding import CPU_MAX_WEIGHT_LEVEL, compute_uint8_parameters
from repvit_deploy.onnx_passes.queries import get_input, get_name


def quantize_conv_inputs(calibrated_model: CalibratedModel, config: QuantizationConfig) -> ir.Model:
    editor = GraphEditor(calibrated_model.model)
    qdq_outputs: dict[ir.Value, ir.Value] = {}
    for node in editor.iterate_nodes():
        name = get_name(node)
        if name not in calibrated_model.convs or name in config.float_convs:
            continue
        conv_input = get_input(node)
        if conv_input not in qdq_outputs:
            # `conv_input` may be a new hard swish output, which has no statistics: use the original input's range.
            input_range = calibrated_model.compute_range(get_input(calibrated_model.convs[name]), config)
            qdq_outputs[conv_input] = compute_uint8_parameters(*input_range).add_qdq_pair(editor, conv_input)
        weight, bias = calibrated_model.add_quantized_weight_and_bias(editor, name, config, CPU_MAX_WEIGHT_LEVEL)
        conv_output = editor.update_node(node, qdq_outputs[conv_input], weight, bias)
        if name in config.hard_swish_convs and (activation := find_activation(conv_output)):
            gain = editor.add_constant(calibrated_model.hard_swish_fits[name].gain, np.float32)
            replacement = editor.add_node("Mul", editor.add_node("HardSwish", conv_output), gain)
            activation.output.replace_all_uses_with(replacement, replace_graph_outputs=True)
    return editor.build_model()
