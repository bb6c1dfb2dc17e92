"""Propagate all-zero convolution outputs through a graph, to remove whole branches, blocks and detection levels.

x + 0 = x        conv(cat(x, 0)) = conv'(x)        conv(0) is approximated by 0
"""

from collections.abc import Collection

from torch import fx

from repvit_deploy.frontend.graph.graph import Graph, aten, get_arguments, get_shape, is_erased
from repvit_deploy.frontend.graph.matchers import has_broadcast, match_concat, match_sum

_ZERO_PRESERVING_OPERATORS = (
    *(aten.silu, aten.relu, aten.relu6, aten.gelu, aten.leaky_relu, aten.hardswish, aten.mish),
    *(aten.max_pool2d, aten.avg_pool2d, aten.upsample_nearest2d, aten.upsample_bilinear2d),
)


class ZeroPropagation:
    def __init__(self, graph: Graph, zeroed_convs: Collection[fx.Node], hidden_convs: Collection[fx.Node] = ()) -> None:
        """Find the nodes that are zero if `zeroed_convs` are. Zeros also propagate through `hidden_convs`."""
        self._graph = graph
        self.zero_nodes = set(zeroed_convs)
        for node in graph.nodes:
            if self._has_zero_output(node, hidden_convs):
                self.zero_nodes.add(node)

    def find_live_nodes(
        self, dense_convs: Collection[fx.Node], constant_convs: Collection[fx.Node]
    ) -> set[fx.Node] | None:
        """Return the nodes that the outputs still depend on, or None if one of them has an irremovable zero input.

        A zero input can be removed from an add, and from a concat that only `dense_convs` consume. `constant_convs`
        do not depend on their inputs.
        """
        live_nodes = set()
        pending_nodes = [self._graph.output]
        while pending_nodes:
            node = pending_nodes.pop()
            if node in live_nodes or node in constant_convs:
                continue
            live_nodes.add(node)
            nonzero_inputs = self._filter_nonzero(node.all_input_nodes)
            if len(nonzero_inputs) < len(node.all_input_nodes) and not _is_zero_input_removable(node, dense_convs):
                return None
            pending_nodes += nonzero_inputs
        return live_nodes

    def find_nonzero_input_channels(self, conv: fx.Node) -> list[int]:
        conv_input = conv.all_input_nodes[0]
        parts = match_concat(conv_input, -3) or [conv_input]
        channel_producers = [part for part in parts for _ in range(get_shape(part)[1])]
        return [channel for channel, producer in enumerate(channel_producers) if producer not in self.zero_nodes]

    def remove_zero_nodes(self) -> None:
        """Edit the graph in place. The caller must update the shapes of concats, and the weights of their consumers."""
        for node in self._graph.nodes:
            if is_erased(node) or node in self.zero_nodes or self.zero_nodes.isdisjoint(node.all_input_nodes):
                continue
            input_nodes = node.all_input_nodes
            if _is_simple_add(node):
                node.replace_all_uses_with(self._filter_nonzero(input_nodes)[0])
                self._graph.erase_unused_nodes(node)
                continue
            if parts := match_concat(node, -3):
                node.args = (self._filter_nonzero(parts), 1)
                node.kwargs = {}
            for input_node in input_nodes:
                self._graph.erase_unused_nodes(input_node)

    def _filter_nonzero(self, nodes: Collection[fx.Node]) -> list[fx.Node]:
        return [node for node in nodes if node not in self.zero_nodes]

    def _has_zero_output(self, node: fx.Node, hidden_convs: Collection[fx.Node]) -> bool:
        input_nodes = node.all_input_nodes
        if not input_nodes or input_nodes[0] not in self.zero_nodes:
            return False
        if node in hidden_convs or getattr(node.target, "overloadpacket", None) in _ZERO_PRESERVING_OPERATORS:
            return True
        is_merge = node.target is aten.cat.default or (node.target is aten.add.Tensor and len(input_nodes) > 1)
        return is_merge and self.zero_nodes.issuperset(input_nodes)


def _is_zero_input_removable(node: fx.Node, dense_convs: Collection[fx.Node]) -> bool:
    if _is_simple_add(node):
        return True
    return all(consumer in dense_convs for consumer in node.users) and bool(match_concat(node, -3))


def _is_simple_add(node: fx.Node) -> bool:
    """Return True for a sum of two tensors with no scaling and no broadcasting."""
    if node.target is not aten.add.Tensor or not match_sum(node):
        return False
    return get_arguments(node)["alpha"] == 1 and not has_broadcast(node)
