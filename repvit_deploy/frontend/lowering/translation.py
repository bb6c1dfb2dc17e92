"""Translate a `torch.export` program to ONNX with torch's exporter."""

import operator

import onnx_ir as ir
import torch
from onnxscript.version_converter import convert_version
from torch.export import ExportedProgram

from repvit_deploy.core.spec import INPUT_NAME, OPSET
from repvit_deploy.frontend.graph.counts import get_operator_name
from repvit_deploy.frontend.graph.graph import aten
from repvit_deploy.frontend.torch_internals import translate_directly

_DEFORM_CONV_OPSET = 19
# Operators whose FP32 translation needs neither the exporter's decomposition pass nor its type promotion pass.
_DIRECT_OPERATORS = (
    *(aten.conv2d, aten.linear, aten.matmul, aten.add, aten.sub, aten.mul, aten.div, aten.mean, aten.softmax),
    *(aten.silu, aten.relu, aten.gelu, aten.sigmoid, aten.hardswish, aten.hardsigmoid, aten.leaky_relu),
    *(aten.cat, aten.split, aten.split_with_sizes, aten.chunk, aten.slice),
    *(aten.reshape, aten.flatten, aten.transpose, aten.permute, aten.unsqueeze),
    *(aten.max_pool2d, aten.avg_pool2d, aten.upsample_nearest2d),
)


def translate_program(program: ExportedProgram) -> ir.Model:
    """Translate `program`. Outputs are numbered, because the user's names could collide with the exporter's."""
    output_names = [f"output{index}" for index in range(len(program.graph_signature.user_outputs))]
    # Decomposition and type promotion take most of the exporter's time, and most CNNs need neither.
    model = translate_directly(program) if _is_directly_translatable(program) else None
    if model is not None:
        convert_version(model, OPSET)  # also inlines the exporter's functions
        ir.convenience.rename_values([*model.graph.inputs, *model.graph.outputs], [INPUT_NAME, *output_names])
        return model
    has_deform_conv = any(get_operator_name(node) == "deform_conv2d" for node in program.graph.nodes)
    onnx_program = torch.onnx.export(
        program,
        input_names=[INPUT_NAME],
        output_names=output_names,
        opset_version=_DEFORM_CONV_OPSET if has_deform_conv else OPSET,
        optimize=False,
        verbose=False,
    )
    assert onnx_program is not None
    return onnx_program.model


def _is_directly_translatable(program: ExportedProgram) -> bool:
    """Return True if `program` is static, has only FP32 tensors and `_DIRECT_OPERATORS`, and has distinct outputs."""
    outputs = program.graph_signature.user_outputs
    distinct_outputs = set(outputs) - set(program.graph_signature.user_inputs)
    if program.range_constraints or len(distinct_outputs) < len(outputs):
        return False
    for node in program.graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor) and value.dtype != torch.float32:
            return False
        if node.op != "call_function" or node.target is operator.getitem:
            continue
        if getattr(node.target, "overloadpacket", None) not in _DIRECT_OPERATORS:
            return False
    return True
