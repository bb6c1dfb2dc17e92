"""Count the parameters, operators and FLOPs of a graph."""

from collections import Counter
from collections.abc import Iterable

from torch import fx

from repvit_deploy.core.flops import ProductKind, count_product_flops
from repvit_deploy.frontend.graph.graph import get_constant, get_example_shape, is_tensor
from repvit_deploy.storage.manifest import GraphCounts

_UNCOUNTED_PREFIXES = ("getitem", "sym_size", "assert", "clone", "detach", "alias", "contiguous", "dropout")
_CANONICAL_NAMES = {"view": "reshape", "unsafe_view": "reshape", "chunk": "split", "split_with_sizes": "split"}
_PRODUCT_KINDS: dict[str, ProductKind] = {
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), "conv"),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), "transposed conv"),
    **dict.fromkeys(("linear", "matmul", "bmm", "mm"), "matrix"),
}


def get_operator_name(node: fx.Node) -> str:
    """Return the name of the operator of `node`, the same for all overloads and equivalent operators."""
    name = getattr(node.target, "__name__", str(node.target)).split(".")[0].strip("_")
    if "batch_norm" in name:
        return "batch_norm"
    return _CANONICAL_NAMES.get(name, name)


def compute_graph_counts(graph: fx.Graph, parameter_count: int | None = None) -> GraphCounts:
    """Count `graph`. FLOPs are twice the multiply-adds of convolutions and matrix products, per image."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    names = [get_operator_name(node) for node in calls if _has_tensor_output(node)]
    operator_counts = Counter(name for name in names if not name.startswith(_UNCOUNTED_PREFIXES))
    batch_size = get_example_shape(graph.find_nodes(op="placeholder")[-1])[0]
    return GraphCounts(
        parameters=count_parameters(graph.nodes) if parameter_count is None else parameter_count,
        operators=dict(operator_counts.most_common()),
        flops=sum(map(count_node_flops, calls)) // batch_size,
    )


def _has_tensor_output(node: fx.Node) -> bool:
    return is_tensor(node) or isinstance(node.meta.get("val"), list | tuple)


def count_parameters(nodes: Iterable[fx.Node]) -> int:
    """Count the weights that `nodes` use as `module.parameters()` would, without running statistics."""
    operands: set[object] = set()
    for node in nodes:
        name = get_operator_name(node)
        if name == "batch_norm":
            operands.update(node.args[1:3])
        elif name.startswith(("conv", "linear", "prelu")) or name.endswith("norm"):
            operands.update(node.all_input_nodes)
    return sum(weight.numel() for weight in map(get_constant, operands) if weight is not None)


def count_node_flops(node: fx.Node) -> int:
    """Return the FLOPs of `node` for the whole traced batch."""
    name = get_operator_name(node)
    if name == "scaled_dot_product_attention":
        query_shape, key_shape, value_shape = map(get_example_shape, node.args[:3])
        score_shape = [*query_shape[:-1], key_shape[-2]]
        score_flops = count_product_flops("matrix", query_shape, key_shape, score_shape)
        return score_flops + count_product_flops("matrix", score_shape, value_shape, get_example_shape(node))
    if name not in _PRODUCT_KINDS:
        return 0
    input_shape, weight_shape = map(get_example_shape, node.args[:2])
    return count_product_flops(_PRODUCT_KINDS[name], input_shape, weight_shape, get_example_shape(node))
