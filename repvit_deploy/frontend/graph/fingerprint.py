"""Hash and compare graphs by their operators and weights, ignoring node names, source files and library versions."""

import hashlib
from typing import Any

import torch
from torch import fx

from repvit_deploy.frontend.graph.graph import Graph, get_constant, get_example_shape


def compute_graph_fingerprint(graph: Graph) -> str:
    """Return the SHA-256 of `graph`. Manifests store a hash of it, so the hashed bytes must not change."""
    digest = hashlib.sha256()
    node_indices = {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        constant = get_constant(node)
        if constant is not None:
            # Hash the exported dtype: the last bits of a weight computed in float64 depend on the machine.
            _hash_tensor(digest, constant.to(node.meta["val"].dtype))
        elif node.op == "get_attr":  # a branch of torch.cond
            digest.update(node.meta["constant"].code.encode())
        else:
            operator_name = getattr(node.target, "__name__", node.op)
            arguments = fx.map_arg(_get_sorted_arguments(node), lambda operand: f"%{node_indices[operand]}")
            digest.update(repr((operator_name, arguments)).encode())
    return digest.hexdigest()


def is_equal_except_batch_size(graph: Graph, other_graph: Graph) -> bool:
    """Return True if operators and weights are equal, and each integer is equal or proportional to the batch size."""
    if len(graph.nodes) != len(other_graph.nodes):
        return False
    node_pairs = dict(zip(graph.nodes, other_graph.nodes, strict=True))
    batch_size = get_example_shape(graph.input)[0]
    other_batch_size = get_example_shape(other_graph.input)[0]

    def is_matching_argument(argument: Any, other_argument: Any) -> bool:
        if isinstance(argument, fx.Node):
            return node_pairs[argument] is other_argument
        if isinstance(argument, list | tuple) and isinstance(other_argument, list | tuple):
            return len(argument) == len(other_argument) and all(map(is_matching_argument, argument, other_argument))
        if argument == other_argument:
            return True
        is_integer_pair = type(argument) is int and type(other_argument) is int
        return is_integer_pair and argument * other_batch_size == other_argument * batch_size

    def is_matching_node(node: fx.Node, other_node: fx.Node) -> bool:
        if node.op == "placeholder":
            return True
        if node.op == "get_attr":
            constant = get_constant(node)
            other_constant = get_constant(other_node)
            return constant is not None and other_constant is not None and torch.equal(constant, other_constant)
        if node.target != other_node.target:
            return False
        return is_matching_argument(_get_sorted_arguments(node), _get_sorted_arguments(other_node))

    return all(is_matching_node(node, other_node) for node, other_node in node_pairs.items())


def _get_sorted_arguments(node: fx.Node) -> tuple[Any, Any]:
    return node.args, sorted(node.kwargs.items())


def _hash_tensor(digest: "hashlib._Hash", tensor: torch.Tensor) -> None:
    digest.update(repr((tensor.dtype, tuple(tensor.shape))).encode())
    digest.update(tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data)
