"""Split a top-k over a long axis into groups, which a GPU processes in parallel.

topk(x)  =  topk(cat(topk(x_1), ..., topk(x_g))), where x_1 to x_g are equal-sized groups of x
"""

import operator
from functools import partial

from torch import fx

from repvit_deploy.frontend.fusion.rule import MatchFailure, require_condition
from repvit_deploy.frontend.graph.graph import Graph, aten, get_arguments, get_layer_name, get_shape
from repvit_deploy.storage.manifest import Fold

_GROUP_COUNTS = (8, 4, 2, 7, 5, 3)  # in order of preference


def group_top_k(graph: Graph, node: fx.Node) -> Fold | None:
    """Replace the top-k `node` with a top-k within each group, followed by a top-k over all groups' results."""
    if node.target is not aten.topk.default or node.meta.get("grouped"):
        return None
    arguments = get_arguments(node)
    k = arguments["k"]
    input_shape = get_shape(arguments["input"])
    require_condition(len(input_shape) == 2 and arguments["dim"] % 2 == 1, "it is not over the last axis of a matrix")
    row_length = input_shape[1]
    require_condition(isinstance(row_length, int) and isinstance(k, int), "its row length or k is dynamic")
    group_count = _select_group_count(row_length, k)
    group_size = row_length // group_count
    fold = Fold(rule="top-k in groups", layer=get_layer_name(node))
    insert_call = partial(graph.insert_call, before=node)

    def insert_top_k(source: fx.Node) -> tuple[fx.Node, fx.Node]:
        top_k = insert_call(aten.topk.default, source, k, -1, arguments["largest"], True)
        top_k.meta["grouped"] = True  # prevents this rule from matching its own output
        return insert_call(operator.getitem, top_k, 0), insert_call(operator.getitem, top_k, 1)

    groups = insert_call(aten.reshape.default, arguments["input"], [-1, group_count, group_size])
    candidate_values, indices_in_group = insert_top_k(groups)
    index_dtype = indices_in_group.meta["val"].dtype
    group_offsets = graph.add_constant(group_size * aten.arange(group_count)[:, None], node, index_dtype)
    indices_in_row = insert_call(aten.add.Tensor, indices_in_group, group_offsets)
    candidate_indices = insert_call(aten.reshape.default, indices_in_row, [-1, group_count * k])
    values, selected_candidates = insert_top_k(
        insert_call(aten.reshape.default, candidate_values, [-1, group_count * k])
    )
    indices = insert_call(aten.gather.default, candidate_indices, 1, selected_candidates)
    for consumer in list(node.users):
        graph.replace_node(consumer, values if consumer.args[1] == 0 else indices)
    graph.erase_unused_nodes(values)
    graph.erase_unused_nodes(indices)
    return fold


def _select_group_count(row_length: int, k: int) -> int:
    for group_count in _GROUP_COUNTS:
        if row_length % group_count == 0 and group_count * k < row_length:
            return group_count
    raise MatchFailure(f"its row length {row_length} does not divide into groups larger than k = {k}")
