"""Remove in-place operators from a traced program, because they hide the consumers of a value."""

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from repvit_deploy.frontend.graph.graph import aten, get_arguments
from repvit_deploy.frontend.torch_internals import get_operator_schema

# Operators whose output never aliases an input.
_ALLOCATING_OPERATORS = (
    *(aten.conv1d, aten.conv2d, aten.conv_transpose2d, aten.linear, aten.batch_norm),
    *(aten.cat, aten.add, aten.mul),
)
_OUT_OF_PLACE_VARIANTS = {
    aten.silu_.default: aten.silu.default,
    aten.relu_.default: aten.relu.default,
    aten.relu6_.default: aten.relu6.default,
    aten.leaky_relu_.default: aten.leaky_relu.default,
    aten.hardswish_.default: aten.hardswish.default,
    aten.hardtanh_.default: aten.hardtanh.default,
    aten.add_.Tensor: aten.add.Tensor,
}


def functionalize_program(program: ExportedProgram) -> ExportedProgram:
    """Return `program` without mutations. `run_decompositions` retraces it, so it runs only if substitution fails."""
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    if not any(map(_has_observable_mutation, calls)):
        for node in calls:
            node.target = _OUT_OF_PLACE_VARIANTS.get(node.target, node.target)
        return program
    for node in calls:
        if node.target is aten.meshgrid.default:  # torch cannot retrace this overload
            node.target = aten.meshgrid.indexing
            node.kwargs = {"indexing": "ij"}
    program.graph_module.recompile()
    return program.run_decompositions({})


def _has_observable_mutation(node: fx.Node) -> bool:
    """Return False only if `node` mutates nothing, or only a newly allocated tensor that has no other consumer."""
    target: Any = node.target
    if target in _OUT_OF_PLACE_VARIANTS:
        return not _is_replaceable_in_place_call(node)
    if target is aten.batch_norm.default:
        return get_arguments(node)["training"]
    if target is aten.dropout.default:
        return get_arguments(node)["train"]
    if target is aten.chunk.default or getattr(target, "__module__", "") == "_operator":
        return False
    if getattr(target, "namespace", "") != "aten" or target is aten.narrow.default:
        return True
    schema = get_operator_schema(target)
    return schema is None or schema.is_mutable or torch.Tag.maybe_aliasing_or_mutating in target.tags


def _is_replaceable_in_place_call(node: fx.Node) -> bool:
    """Return True if the out-of-place variant of `node` gives the same dtype and leaves all other values unchanged."""
    mutated_node: Any = node.args[0]
    dtypes = {getattr(operand.meta["val"], "dtype", None) for operand in node.all_input_nodes}
    is_newly_allocated = (
        mutated_node.target in _OUT_OF_PLACE_VARIANTS
        or getattr(mutated_node.target, "overloadpacket", None) in _ALLOCATING_OPERATORS
    )
    return len(dtypes) == 1 and is_newly_allocated and len(mutated_node.users) == 1
