"""Capture a module as a canonical, functional ATen graph."""

import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from repvit_deploy.core.errors import UserError, summarize_error
from repvit_deploy.core.installation import is_stdlib_or_own_file
from repvit_deploy.core.spec import MAX_DYNAMIC_BATCH, MAX_DYNAMIC_DIMENSION, Axis, ModelSpec
from repvit_deploy.frontend.graph.canonicalize import canonicalize_graph
from repvit_deploy.frontend.graph.counts import compute_graph_counts
from repvit_deploy.frontend.graph.functionalize import functionalize_program
from repvit_deploy.frontend.graph.graph import Graph
from repvit_deploy.frontend.graph.shape_guards import check_shape_guards
from repvit_deploy.storage.manifest import GraphCounts


def capture_graph(module: nn.Module, spec: ModelSpec, dynamic_axes: tuple[Axis, ...] = ()) -> tuple[Graph, GraphCounts]:
    """Return the graph of `module` without dead code, and the counts of the whole forward pass, dead code included."""
    try:
        program = trace_module(module, spec, dynamic_axes)
        traced_input = program.graph.find_nodes(op="placeholder")[-1].meta["val"]
        parameter_count = sum(parameter.numel() for parameter in module.parameters())
        original_counts = compute_graph_counts(program.graph, parameter_count)
        with suppress_torch_output():
            program = functionalize_program(program)
    except Exception as error:
        axes_clause = f" with dynamic {' and '.join(dynamic_axes)}" if dynamic_axes else ""
        raise UserError(f"The model's forward cannot be captured{axes_clause}.\n{format_user_error(error)}") from error
    if dynamic_axes:
        check_shape_guards(traced_input, spec, dynamic_axes)
    graph = _inline_constants(program)
    canonicalize_graph(graph)
    return graph, original_counts


def trace_module(module: nn.Module, spec: ModelSpec, dynamic_axes: tuple[Axis, ...] = ()) -> ExportedProgram:
    """Run `torch.export` on `module` with the input of `spec`."""
    batch_size = spec.batch
    height, width = spec.imgsz
    # torch specializes a dimension that is traced at size 1.
    if "batch" in dynamic_axes:
        batch_size = max(batch_size, 2)
    if "size" in dynamic_axes:
        height = max(height, 2 * spec.stride)
        width = max(width, 2 * spec.stride)
    dtype = torch.uint8 if spec.channel_order else torch.float32
    example_input = torch.zeros(spec.get_input_shape(batch_size, (height, width)), dtype=dtype)
    dynamic_shapes = _create_dynamic_shapes(spec, dynamic_axes)
    with suppress_torch_output(), torch.no_grad():
        return torch.export.export(module, (example_input,), dynamic_shapes=dynamic_shapes, strict=False)


def _create_dynamic_shapes(spec: ModelSpec, dynamic_axes: tuple[Axis, ...]) -> tuple[dict[int, Any]] | None:
    dimensions: dict[int, Any] = {}
    if "batch" in dynamic_axes:
        dimensions[0] = Dim("batch", min=1, max=MAX_DYNAMIC_BATCH)
    if "size" in dynamic_axes:
        height_axis = 1 if spec.channel_order else 2
        for axis, name in enumerate(("rows", "columns"), start=height_axis):
            cell_count = Dim(name, min=spec.min_size // spec.stride, max=MAX_DYNAMIC_DIMENSION // spec.stride)
            dimensions[axis] = spec.stride * cell_count if spec.stride > 1 else cell_count
    return (dimensions,) if dimensions else None


@contextmanager
def suppress_torch_output() -> Iterator[None]:
    """Discard the logs, warnings and stderr output of torch's tracers. Exceptions still propagate."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(previous_level)


def format_user_error(error: BaseException) -> str:
    """Summarize `error`, preceded by the innermost traceback line that is in user code."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.line and is_user_file(frame.filename):
            return f"{frame.filename}:{frame.lineno}: {frame.line}\n{summarize_error(error)}"
    return summarize_error(error)


def is_user_file(filename: str) -> bool:
    """Return True if `filename` is outside the standard library, torch and this package."""
    return not is_stdlib_or_own_file(filename) and not Path(filename).is_relative_to(Path(torch.__file__).parent)


def _inline_constants(program: ExportedProgram) -> Graph:
    """Copy the graph of `program`, replacing each lifted parameter or buffer with a node that holds its value."""
    signature = program.graph_signature
    tensors = {**program.state_dict, **program.constants}
    tensor_names = {
        input_spec.arg.name: str(input_spec.target)
        for input_spec in signature.input_specs
        if input_spec.kind != InputKind.USER_INPUT
    }

    def is_user_input(node: fx.Node) -> bool:
        return node.op == "placeholder" and node.name not in tensor_names

    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    # FX requires placeholders to precede all other nodes.
    for node in sorted(program.graph.nodes, key=is_user_input, reverse=True):
        if node.op == "output":
            outputs = zip(node.args[0], signature.output_specs, strict=True)
            user_outputs = [output for output, output_spec in outputs if output_spec.kind == OutputKind.USER_OUTPUT]
            graph.output(tuple(copies[output] for output in user_outputs))
            continue
        meta = {"val": node.meta.get("val"), "layer": _get_module_path(node)}
        if node.name in tensor_names:
            tensor_name = tensor_names[node.name]
            copies[node] = graph.create_node("get_attr", "constant")
            meta["constant"] = tensors[tensor_name].detach()
            meta["layer"] = _strip_adapter_prefix(tensor_name.rpartition(".")[0])
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.op == "get_attr":
                meta["constant"] = getattr(program.graph_module, node.target)
        copies[node].meta = meta
    return Graph(graph)


def _get_module_path(node: fx.Node) -> str:
    """Return the path, in the user's model, of the innermost module that created `node`."""
    module_stack = list(node.meta.get("nn_module_stack", {}).values())
    return _strip_adapter_prefix(module_stack[-1][0]) if module_stack else ""


def _strip_adapter_prefix(module_path: str) -> str:
    """Remove the first component of `module_path`: a captured module is an adapter with the model as its child."""
    return module_path.partition(".")[2]
