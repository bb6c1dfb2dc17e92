"""Fold constants and convert each operation to one canonical form, so that rewrite rules match only that form."""

import operator
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import torch
from torch import fx

from repvit_deploy.frontend.graph.adaptive_pools import decompose_adaptive_pool, has_uniform_windows
from repvit_deploy.frontend.graph.evaluate import (
    NotConstantError,
    evaluate_node,
    find_input_dependent_nodes,
    is_random_operator,
)
from repvit_deploy.frontend.graph.graph import Graph, aten, get_arguments, get_constant, get_shape, is_erased, is_tensor
from repvit_deploy.frontend.graph.matchers import is_layer
from repvit_deploy.frontend.torch_internals import get_size_expression

_COPY_OPERATORS = (aten.clone.default, aten.alias.default, aten.detach.default, aten.contiguous.default)
_CAST_OPERATORS = (aten._to_copy.default, aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten.type_as.default)
_FILL_VALUES = {aten.new_zeros.default: 0, aten.new_ones.default: 1, aten.new_full.default: None}
_SIZE_OPERATORS = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv, "Mod": operator.mod}
_NUMERIC_PADDING_OVERLOADS = {
    aten.conv1d.padding: aten.conv1d.default,
    aten.conv2d.padding: aten.conv2d.default,
    aten.conv3d.padding: aten.conv3d.default,
}


def canonicalize_graph(graph: Graph) -> None:
    """Canonicalize `graph` in place. The graph fingerprint hashes the result, node order included."""
    for node in reversed(graph.nodes):
        graph.erase_unused_nodes(node)
    for node in graph.nodes:
        if is_erased(node) or node.op != "call_function":
            continue
        if node.target is aten.sym_size.int:
            derive_size_from_input(graph, node)
        elif is_tensor(node):
            replacement = _fold_constant(graph, node)
            if replacement is None:
                replacement = _insert_canonical_form(graph, node)
            if replacement is not None:
                graph.replace_node(node, replacement)
    _fold_layer_weights(graph)
    for node in graph.fx.find_nodes(op="call_function", target=aten.view_as_complex.default):
        # Only this operator depends on the memory layout, which removed copies and rewrites change.
        copy = graph.insert_call(aten.clone.default, node.args[0], memory_format=torch.contiguous_format, before=node)
        node.update_arg(0, copy)


def _fold_layer_weights(graph: Graph) -> None:
    """Fold all input-independent weights and BN statistics, even those built from splits, `eye` or `expand`."""
    input_dependent_nodes = find_input_dependent_nodes(graph.nodes)
    node_values: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        if is_erased(node) or not (is_layer(node) or node.target is aten.batch_norm.default):
            continue
        for weight in node.all_input_nodes[1:]:
            if weight not in input_dependent_nodes and weight.op != "get_attr":
                with suppress(NotConstantError):
                    graph.replace_node(weight, graph.add_constant(evaluate_node(weight, node_values), weight))


def _fold_constant(graph: Graph, node: fx.Node) -> fx.Node | None:
    """Insert the value of `node` if all its operands are constants, as in a reshaped layer scale."""
    operands = node.all_input_nodes
    if not operands or any(get_constant(operand) is None for operand in operands):
        return None
    if is_random_operator(node) or node.target is aten.expand.default:
        return None
    if node.meta["val"].is_complex():  # complex constants cannot be exported to ONNX
        return None
    return graph.add_constant(evaluate_node(node, {}), node)


def _insert_canonical_form(graph: Graph, node: fx.Node) -> fx.Node | None:
    """Return the canonical replacement for `node`, or None if it needs none."""
    source: Any = node.args[0] if node.args else None
    dtype = node.meta["val"].dtype
    if node.target in _COPY_OPERATORS:
        return source
    if node.target is aten.dropout.default and not get_arguments(node)["train"]:
        return source
    if node.target in (aten.view.default, aten._unsafe_view.default):
        # Unlike a view, a reshape does not depend on the memory layout, which rewrites change.
        return graph.insert_call(aten.reshape.default, *node.args, before=node)
    if node.target in _CAST_OPERATORS:
        if source.meta["val"].dtype == dtype:
            return source
        return graph.insert_call(aten._to_copy.default, source, dtype=dtype, before=node)
    if node.target in _FILL_VALUES:  # these use only the dtype of `source`, but would count as its consumers
        fill_value = get_arguments(node).get("fill_value", _FILL_VALUES[node.target])
        return graph.insert_call(aten.full.default, node.args[1], fill_value, dtype=dtype, before=node)
    if node.target is operator.getitem and source.target is aten._native_batch_norm_legit_no_training.default:
        *tensors, momentum, epsilon = source.args
        return graph.insert_call(aten.batch_norm.default, *tensors, False, momentum, epsilon, False, before=node)
    if node.target is operator.getitem and source.target is aten.adaptive_max_pool2d.default and node.args[1] == 0:
        return decompose_adaptive_pool(graph, node, source.args[0], is_max=True)
    if node.target is aten.adaptive_avg_pool2d.default and not _is_exportable_average_pool(node, source):
        return decompose_adaptive_pool(graph, node, source, is_max=False)
    if node.target in _NUMERIC_PADDING_OVERLOADS:
        return _insert_conv_with_numeric_padding(graph, node)
    return None


def _is_exportable_average_pool(pool: fx.Node, source: fx.Node) -> bool:
    """Return True for the adaptive average pools that torch's exporter supports: global, or with uniform windows."""
    return has_uniform_windows(pool, source) or get_shape(pool)[-2:] == (1, 1)


def _insert_conv_with_numeric_padding(graph: Graph, node: fx.Node) -> fx.Node:
    """Insert the equivalent of a convolution whose padding is "same" or "valid"."""
    target: Any = node.target
    arguments = get_arguments(node)
    kernel_size = get_shape(arguments["weight"])[2:]
    dilation = list(arguments["dilation"]) * (len(kernel_size) // len(arguments["dilation"]))
    total_padding = [0] * len(kernel_size)
    if arguments["padding"] == "same":
        total_padding = [step * (size - 1) for size, step in zip(kernel_size, dilation, strict=True)]
    source = arguments["input"]
    if any(total % 2 for total in total_padding):  # with an even kernel, the extra pixel goes at the end
        extra_padding = [width for total in reversed(total_padding) for width in (0, total % 2)]
        source = graph.insert_call(aten.pad.default, source, extra_padding, before=node)
    return graph.insert_call(
        _NUMERIC_PADDING_OVERLOADS[target],
        source,
        arguments["weight"],
        arguments["bias"],
        arguments["stride"],
        [total // 2 for total in total_padding],
        dilation,
        arguments["groups"],
        before=node,
    )


def derive_size_from_input(graph: Graph, node: fx.Node) -> None:
    """Compute the size query `node` from the input's shape, so that it is not a consumer of a foldable layer."""
    if node.args[0] is graph.input or isinstance(node.meta["val"], int):
        return
    insert_call = partial(graph.insert_call, before=node)
    input_symbols = {}  # the size of the input along `axis` is `factor * symbol`
    for axis, size in enumerate(graph.input.meta["val"].shape):
        if not isinstance(size, int):
            factor, symbol = get_size_expression(size).as_coeff_Mul()
            input_symbols[symbol] = (axis, int(factor))

    def is_derivable(term: Any) -> bool:
        if term.is_Integer or term in input_symbols:
            return True
        return type(term).__name__ in _SIZE_OPERATORS and all(map(is_derivable, term.args))

    def insert_term(term: Any) -> Any:
        if term.is_Integer:
            return int(term)
        if term in input_symbols:
            axis, factor = input_symbols[term]
            size = insert_call(aten.sym_size.int, graph.input, axis)
            return insert_call(operator.floordiv, size, factor) if factor > 1 else size
        return reduce(partial(insert_call, _SIZE_OPERATORS[type(term).__name__]), map(insert_term, term.args))

    expression = get_size_expression(node.meta["val"])
    if is_derivable(expression) and not expression.is_Integer:
        node.replace_all_uses_with(insert_term(expression))
        graph.erase_unused_nodes(node)
