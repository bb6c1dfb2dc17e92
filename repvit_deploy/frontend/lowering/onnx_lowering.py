"""Lower a rewritten graph to ONNX, and simplify the result."""

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, LiftConstantsToInitializersPass, OutputFixPass
from onnxscript.optimizer import fold_constants, remove_unused_nodes

from repvit_deploy.core.errors import UserError, summarize_error
from repvit_deploy.core.spec import INPUT_NAME, Axis, ModelSpec
from repvit_deploy.frontend.graph.capture import suppress_torch_output
from repvit_deploy.frontend.graph.graph import Graph
from repvit_deploy.frontend.lowering.operator_fusion import apply_fusion_patterns
from repvit_deploy.frontend.lowering.program import build_program
from repvit_deploy.frontend.lowering.translation import translate_program
from repvit_deploy.onnx_passes.editor import parse_model
from repvit_deploy.onnx_passes.queries import get_inputs, get_name


class NotExportableError(UserError):
    """An operator has no working ONNX translation."""


def lower_to_onnx(graph: Graph, spec: ModelSpec, dynamic_axes: tuple[Axis, ...]) -> ir.Model:
    """Translate `graph` to an ONNX model whose nodes are named after the user's layers."""
    program = build_program(graph, spec, dynamic_axes)
    try:
        with suppress_torch_output():
            model = translate_program(program)
    except torch.onnx.errors.OnnxExporterError as error:
        raise NotExportableError(summarize_error(error.__cause__ or error)) from error
    with suppress_torch_output():
        # The exporter translates a split to sequence operators, which TensorRT rejects and onnxsim does not remove.
        fold_constants(model, onnx_shape_inference=False)
        apply_fusion_patterns(model)
        remove_unused_nodes(model)
        LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    _remove_stack_traces(model)
    _name_dynamic_axes(model.graph, spec)
    _name_nodes(model.graph, graph.get_buffer_layer_names())
    return model


def simplify_onnx(model: ir.Model) -> ir.Model:
    """Return a copy of `model` simplified by onnxsim."""
    import onnxsim

    try:
        simplified_model = parse_model(onnxsim.simplify(ir.to_proto(model), certify=False)[0])
    except Exception as error:
        raise NotExportableError(f"onnxsim failed: {summarize_error(error)}") from error
    OutputFixPass()(simplified_model)  # a tensor that is returned twice needs two names
    simplified_model.graph.inputs[0].name = INPUT_NAME  # the pass renames an input that is also an output
    for index, node in enumerate(simplified_model.graph):
        if "/" not in get_name(node):
            node.name = f"/{node.op_type}_added{index}"
    return simplified_model


def _list_values(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]


def _remove_stack_traces(model: ir.Model) -> None:
    """Remove the exporter's metadata from all nodes and values, because its stack traces contain local paths."""
    ClearMetadataAndDocStringPass()(model)
    for graph in model.graphs():
        for value in _list_values(graph):
            value.metadata_props.clear()
            value.doc_string = None


def _name_dynamic_axes(graph: ir.Graph, spec: ModelSpec) -> None:
    """Rename the input's symbolic dimensions to "batch", "height" and "width" in all values of `graph`."""
    axis_names = ("batch", "height", "width", "") if spec.channel_order else ("batch", "", "height", "width")
    input_dimensions = zip(graph.inputs[0].shape or (), axis_names, strict=True)
    symbol_names = {dimension: name for dimension, name in input_dimensions if isinstance(dimension, ir.SymbolicDim)}
    for value in _list_values(graph):
        if value.shape is not None:
            sizes = [size if isinstance(size, int) else symbol_names.get(size, size) for size in value.shape]
            value.shape = ir.Shape(sizes)


def _name_nodes(graph: ir.Graph, weight_layer_names: dict[str, str]) -> None:
    """Name each node after the user's layer that owns its weights, or else after the layer that produces its input."""
    value_layer_names = dict(weight_layer_names)
    for index, node in enumerate(graph):
        input_names = sorted(map(get_name, get_inputs(node)), key=lambda name: name not in weight_layer_names)
        layer_name = next((value_layer_names[name] for name in input_names if value_layer_names.get(name)), "")
        for output in node.outputs:
            value_layer_names[get_name(output)] = layer_name
        node.name = f"{layer_name}/{node.op_type}_{index}"
