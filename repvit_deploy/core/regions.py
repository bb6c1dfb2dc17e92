"""Separate a network's layers from its output decoding. Shared by the FX graph and the ONNX graph."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

Node = TypeVar("Node")
NodeRole = Literal["weighted", "reshape", "softmax", "other"]


@dataclass(frozen=True)
class Regions(Generic[Node]):
    learned_nodes: set[Node]  # the layers with trained weights
    body_nodes: set[Node]  # their ancestors

    def is_decode(self, node: Node) -> bool:
        return node not in self.learned_nodes and node not in self.body_nodes


def find_regions(
    nodes: Iterable[Node], get_role: Callable[[Node], NodeRole], get_producers: Callable[[Node], Sequence[Node]]
) -> Regions[Node]:
    """Classify `nodes`. `get_producers` returns the producers of a node's inputs, with that of its data input first."""

    def has_softmax_input(node: Node) -> bool:
        producers = get_producers(node)
        while producers and get_role(producers[0]) == "reshape":
            producers = get_producers(producers[0])
        return bool(producers) and get_role(producers[0]) == "softmax"

    # A convolution of a softmax has fixed weights: it decodes box distributions (DFL).
    learned_nodes = {node for node in nodes if get_role(node) == "weighted" and not has_softmax_input(node)}
    body_nodes: set[Node] = set()
    pending_nodes = list(learned_nodes)
    while pending_nodes:
        for producer in get_producers(pending_nodes.pop()):
            if producer not in body_nodes:
                body_nodes.add(producer)
                pending_nodes.append(producer)
    return Regions(learned_nodes, body_nodes)
