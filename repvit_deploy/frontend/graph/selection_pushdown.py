"""Move a selection of output columns back into the layers that compute them, which then lose their other rows.

f(W x + b)[indices]  =  f(W[indices] x + b[indices]), where f does not mix columns

A backward pass finds the part of each tensor that is read, and a forward pass rebuilds those parts.
"""

from collections import defaultdict
from itertools import groupby

import torch
from torch import Tensor, fx

from repvit_deploy.core.errors import UserError, escape_newlines
from repvit_deploy.frontend.graph.graph import Graph, aten, get_constant, get_layer_name, get_shape, is_erased
from repvit_deploy.frontend.graph.selection_rules import (
    Plan,
    Request,
    Selection,
    insert_concat,
    match_slice,
    plan_selection,
    plan_softmax,
)


def push_selection_into_layers(graph: Graph, columns: Tensor, has_softmax: bool = False) -> None:
    """Replace the last `index_select` of `columns` in `graph`. Raise `UserError` if an operator needs other columns.

    With `has_softmax`, its operand is a softmax, which then normalizes over `columns` only.
    """
    candidates = graph.fx.find_nodes(op="call_function", target=aten.index_select.default)
    root = [node for node in candidates if _has_indices(node, columns)][-1]
    _Pushdown(graph, root, tuple(columns.tolist()), has_softmax).rewrite_graph()


def _has_indices(node: fx.Node, columns: Tensor) -> bool:
    indices = get_constant(node.args[2])
    return indices is not None and torch.equal(indices, columns)


class _Pushdown:
    def __init__(self, graph: Graph, root: fx.Node, columns: tuple[int, ...], has_softmax: bool) -> None:
        source, axis = root.all_input_nodes[0], root.args[1]
        assert isinstance(axis, int)
        rank = len(get_shape(root))
        self._graph = graph
        self._root = root
        self._root_request = source, Selection(axis % rank - rank, columns)
        self._softmax_node = source if has_softmax else None
        self._reads: dict[fx.Node, dict[Selection | None, fx.Node]] = defaultdict(dict)  # each part, and a consumer
        self._traced_nodes: set[fx.Node] = set()  # those that the root's selection reaches
        self._plans: dict[fx.Node, tuple[Selection, Plan]] = {}
        self._slices: dict[fx.Node, Request] = {}  # those that are retained whole, and read a part of their source
        self._selected_nodes: dict[fx.Node, fx.Node] = {}

    def rewrite_graph(self) -> None:
        nodes = self._graph.nodes
        for node in reversed(nodes):
            self._plan_node(node)
        replacements = {}
        for node in nodes:
            if node in self._plans:
                _, plan = self._plans[node]
                parts = [self._insert_part(*request, before=node) for request in plan.requests]
                self._selected_nodes[node] = plan.emit(parts)
            elif node in self._slices and self._slices[node][0] in self._plans:
                replacements[node] = self._insert_slice(node)
        replacements[self._root] = self._insert_part(*self._root_request, before=self._root)
        for node, replacement in reversed(replacements.items()):  # a replacement can be an earlier key
            if not is_erased(node):
                self._graph.replace_node(node, replacement)

    def _plan_node(self, node: fx.Node) -> None:
        if node is self._root:
            self._add_requests(node, [self._root_request])
        elif node.op == "get_attr" or (node.op == "call_function" and node not in self._reads):
            return  # a constant is indexed directly, and the parts of a split read its source
        elif node in self._traced_nodes and (selection := self._merge_reads(node)):
            plan_node = plan_softmax if node is self._softmax_node else plan_selection
            plan = plan_node(self._graph, node, selection)
            if plan is None:
                raise _create_unsupported_error(node)
            self._plans[node] = selection, plan
            self._add_requests(node, plan.requests)
        elif match := match_slice(node):
            source, axis, indices = match
            self._slices[node] = source, Selection(axis, tuple(indices))
            self._reads[source][self._slices[node][1]] = node
        else:
            for operand in node.all_input_nodes:
                self._reads[operand][None] = node

    def _add_requests(self, consumer: fx.Node, requests: list[Request]) -> None:
        for operand, selection in requests:
            self._reads[operand][selection] = consumer
            if not _is_whole(operand, selection):
                self._traced_nodes.add(operand)

    def _merge_reads(self, node: fx.Node) -> Selection | None:
        """Return the union of the parts that consumers read, with each part contiguous, or None if it is everything."""
        selections: list[Selection] = []
        for selection, consumer in self._reads[node].items():
            if selection is None or (selections and selection.axis != selections[0].axis):
                raise _create_unsupported_error(consumer)
            selections.append(selection)
        selections.sort(key=lambda selection: min(selection.indices, default=0))
        indices = dict.fromkeys(index for selection in selections for index in selection.indices)
        if len(indices) == get_shape(node)[selections[0].axis]:
            self._require_no_score_consumer(node)
        merged_selection = Selection(selections[0].axis, tuple(indices))
        return None if _is_whole(node, merged_selection) else merged_selection

    def _require_no_score_consumer(self, node: fx.Node) -> None:
        """Raise `UserError` if a slice of `node` that is retained whole includes more than the selected columns."""
        reads = {consumer: set(selection.indices) for selection, consumer in self._reads[node].items() if selection}
        selected_indices = set().union(
            *(indices for consumer, indices in reads.items() if consumer not in self._slices)
        )
        for consumer, indices in reads.items():
            if consumer in self._slices and indices & selected_indices and indices - selected_indices:
                raise _create_unsupported_error(next(iter(consumer.users)))

    def _insert_slice(self, node: fx.Node) -> fx.Node:
        part = self._insert_part(*self._slices[node], before=node)
        if node.target is aten.select.int:
            return self._graph.insert_call(aten.select.int, part, node.args[1], 0, before=node)
        return part

    def _insert_part(self, node: fx.Node, selection: Selection | None, before: fx.Node) -> fx.Node:
        """Insert `selection` of the original `node`, from its selected replacement if it has one."""
        if selection is None:
            return node
        axis, indices = selection
        if node in self._plans:
            new_indices = {index: new_index for new_index, index in enumerate(self._plans[node][0].indices)}
            node, indices = self._selected_nodes[node], tuple(new_indices[index] for index in indices)
        if _is_whole(node, Selection(axis, indices)):
            return node
        if (constant := get_constant(node)) is not None:
            return self._graph.add_constant(constant.index_select(axis, torch.tensor(indices)), node)
        parts = []
        for _, group in groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0]):  # runs of consecutive indices
            run = [index for _, index in group]
            bounds = axis + len(get_shape(node)), run[0], run[-1] + 1
            parts.append(self._graph.insert_call(aten.slice.Tensor, node, *bounds, before=before))
        return insert_concat(self._graph, parts, axis, before)


def _is_whole(node: fx.Node, selection: Selection | None) -> bool:
    return selection is None or selection.indices == tuple(range(get_shape(node)[selection.axis]))


def _create_unsupported_error(node: fx.Node) -> UserError:
    operator_name = getattr(node.target, "__name__", node.op).partition(".")[0]
    return UserError(
        f"--classes cannot remove classes from this model: '{operator_name}' in "
        f"{escape_newlines(get_layer_name(node))} needs the scores of all classes.\n"
        "Export without --classes, and filter the predictions by class."
    )
