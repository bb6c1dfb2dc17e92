"""Evaluate a subgraph in float64 at the traced shape."""

from typing import Any

import torch
from torch import fx

from repvit_deploy.frontend.graph.float64 import Float64Mode
from repvit_deploy.frontend.torch_internals import get_size_hint


class NotConstantError(Exception):
    """The node's value depends on the model's input, or is random."""


def evaluate_node(node: fx.Node, node_values: dict[fx.Node, Any], use_traced_sizes: bool = False) -> Any:
    """Return the value of `node`, reading known values from `node_values` and caching computed ones in it.

    With `use_traced_sizes`, a dynamic size evaluates to the value it had during tracing.
    """
    if node in node_values:
        return node_values[node]
    if node.op == "get_attr":
        return node.meta["constant"]
    example_value = node.meta.get("val")
    if use_traced_sizes and isinstance(example_value, torch.SymInt):
        return get_size_hint(example_value)
    if node.op != "call_function" or is_random_operator(node):
        raise NotConstantError(node.name)
    target: Any = node.target
    args, kwargs = fx.map_arg(
        (node.args, node.kwargs), lambda operand: evaluate_node(operand, node_values, use_traced_sizes)
    )
    with Float64Mode():
        node_values[node] = target(*args, **kwargs)
    return node_values[node]


def is_random_operator(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def find_input_dependent_nodes(nodes: list[fx.Node]) -> set[fx.Node]:
    """Return those of the topologically sorted `nodes` that depend on the input's values or shape."""
    dependent_nodes: set[fx.Node] = set()
    for node in nodes:
        if node.op == "placeholder" or not dependent_nodes.isdisjoint(node.all_input_nodes):
            dependent_nodes.add(node)
    return dependent_nodes
