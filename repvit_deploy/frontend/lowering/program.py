"""Convert a graph to a `torch.export` program, and serialize it as a `.pt2` file that needs only torch."""

from io import BytesIO

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)

from repvit_deploy.core.spec import Axis, ModelSpec
from repvit_deploy.frontend.graph.capture import suppress_torch_output, trace_module
from repvit_deploy.frontend.graph.graph import Graph, get_constant
from repvit_deploy.frontend.torch_internals import assemble_program


def build_program(
    graph: Graph, spec: ModelSpec, dynamic_axes: tuple[Axis, ...] = (), unwrap_single_output: bool = False
) -> ExportedProgram:
    """Convert `graph` to a program. Retracing is slow, and is required only by `dynamic_axes` and `torch.cond`."""
    module = graph.build_module(unwrap_single_output=unwrap_single_output)
    has_subgraphs = any(node.op == "get_attr" and get_constant(node) is None for node in graph.nodes)
    if not dynamic_axes and not has_subgraphs:
        program = _build_program_without_tracing(graph, dict(module.named_buffers()), unwrap_single_output)
        if program is not None:
            return program
    return trace_module(module, spec, dynamic_axes)


def _build_program_without_tracing(
    graph: Graph, buffers: dict[str, torch.Tensor], unwrap_single_output: bool
) -> ExportedProgram | None:
    """Lift the constants of `graph`, which correspond in order to `buffers`, to inputs, as `torch.export` does."""
    lifted_graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    input_specs = []
    constant_nodes = [node for node in graph.nodes if node.op == "get_attr"]
    for node, buffer_name in zip(constant_nodes, buffers, strict=True):
        copies[node] = lifted_graph.placeholder(f"b_{buffer_name}")
        input_specs.append(InputSpec(InputKind.BUFFER, TensorArgument(copies[node].name), buffer_name, persistent=True))
    copies[graph.input] = lifted_graph.placeholder("images")
    input_specs.append(InputSpec(InputKind.USER_INPUT, TensorArgument(copies[graph.input].name), None))
    for node in graph.nodes:
        if node.op == "call_function":
            copies[node] = lifted_graph.node_copy(node, copies.__getitem__)
    for node, node_copy in copies.items():
        node_copy.meta = {"val": node.meta["val"]}
    outputs = tuple(copies[node] for node in graph.output_nodes)
    lifted_graph.output(outputs)
    output_specs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(output.name), None) for output in outputs]
    signature = ExportGraphSignature(input_specs, output_specs)
    return assemble_program(
        lifted_graph, signature, buffers, returns_tuple=len(outputs) != 1 or not unwrap_single_output
    )


def serialize_program(graph: Graph, spec: ModelSpec) -> bytes:
    """Return `graph` as the content of a `.pt2` file."""
    program = build_program(graph, spec, unwrap_single_output=True)
    program.example_inputs = None
    for submodule in program.graph_module.modules():
        if isinstance(submodule, fx.GraphModule):
            for node in submodule.graph.nodes:  # metadata other than "val" contains local paths
                node.meta = {"val": node.meta["val"]} if "val" in node.meta else {}
    buffer = BytesIO()
    with suppress_torch_output():
        torch.export.save(program, buffer)
    return buffer.getvalue()


def deserialize_program(content: bytes) -> nn.Module:
    """Load a `.pt2` file. This unpickles without restriction, so `content` must be trusted or made by this process."""
    with suppress_torch_output():
        return torch.export.load(BytesIO(content)).module()
