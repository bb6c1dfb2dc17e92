"""Find the channels that must be retained or pruned together, from the data flow alone.

A dense convolution creates channel IDs. A per-channel operator propagates them, a concat joins them, and elementwise
arithmetic merges them. Any other consumer freezes them, which protects attention and the decode with no special case.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from torch import fx

from repvit_deploy.frontend.graph.graph import Graph, aten, get_arguments, get_constant, get_shape, is_tensor
from repvit_deploy.frontend.graph.matchers import Layer, is_activation, match_concat
from repvit_deploy.frontend.pruning.network import ConvWeights

_PER_CHANNEL_OPERATORS = (
    *(aten.max_pool2d, aten.avg_pool2d, aten.adaptive_avg_pool2d),
    *(aten.upsample_nearest2d, aten.upsample_bilinear2d),
)
_ELEMENTWISE_OPERATORS = (aten.add, aten.sub, aten.mul, aten.div)
_FROZEN_ID = -1


@dataclass(frozen=True)
class DependencyGraph:
    input_ids: dict[int, np.ndarray]  # the ID of each input channel, by convolution index
    output_ids: dict[int, np.ndarray]
    groups: list[np.ndarray]  # prunable IDs; those in a group have the same producers and consumers

    def slice_weights(self, convs: dict[int, Layer], pruned_ids: set[int]) -> ConvWeights:
        """Return the weights of `convs` without the channels in `pruned_ids`."""
        weights = {}
        for index, layer in convs.items():
            output_channels = get_retained_indices(self.output_ids[index], pruned_ids)
            weight = layer.weight[output_channels]
            if layer.is_dense:
                weight = weight[:, get_retained_indices(self.input_ids[index], pruned_ids)]
            weights[index] = weight.float(), layer.bias[output_channels].float()
        return weights


def get_retained_indices(channel_ids: np.ndarray, pruned_ids: set[int]) -> list[int]:
    return [index for index, channel_id in enumerate(channel_ids.tolist()) if channel_id not in pruned_ids]


def build_dependency_graph(graph: Graph, convs: dict[int, Layer]) -> DependencyGraph:
    layers_by_node = {layer.node: layer for layer in convs.values()}
    id_counter = itertools.count()
    merged_ids = DisjointSet([_FROZEN_ID])
    ids_by_node: dict[fx.Node, list[int]] = {}

    def get_channel_ids(node: fx.Node) -> list[int]:
        return ids_by_node.get(node) or [_FROZEN_ID] * get_shape(node)[1]

    for node in graph.nodes:
        tracked_inputs = [input_node for input_node in node.all_input_nodes if input_node in ids_by_node]
        if node in layers_by_node and layers_by_node[node].is_dense:
            ids_by_node[node] = list(itertools.islice(id_counter, layers_by_node[node].out_channels))
            for channel_id in ids_by_node[node]:
                merged_ids.add(channel_id)
        elif not tracked_inputs or _is_non_channel_size_query(node):
            continue
        elif node in layers_by_node or is_per_channel(node):
            ids_by_node[node] = ids_by_node[tracked_inputs[0]]
        elif parts := match_concat(node, -3):
            ids_by_node[node] = [channel_id for part in parts for channel_id in get_channel_ids(part)]
        elif operands := _match_elementwise_operands(node):
            ids_by_node[node] = get_channel_ids(operands[0])
            for operand in operands[1:]:
                for first_id, second_id in zip(ids_by_node[node], get_channel_ids(operand), strict=True):
                    merged_ids.merge(first_id, second_id)
        else:
            for input_node in tracked_inputs:
                for channel_id in ids_by_node[input_node]:
                    merged_ids.merge(channel_id, _FROZEN_ID)

    def get_canonical_ids(node: fx.Node) -> np.ndarray:
        return np.array(
            [
                _FROZEN_ID if merged_ids.connected(channel_id, _FROZEN_ID) else merged_ids[channel_id]
                for channel_id in get_channel_ids(node)
            ]
        )

    input_ids = {index: get_canonical_ids(layer.input) for index, layer in convs.items()}
    output_ids = {index: get_canonical_ids(layer.node) for index, layer in convs.items()}
    return DependencyGraph(input_ids, output_ids, _group_channel_ids([*input_ids.values(), *output_ids.values()]))


def _group_channel_ids(ids_by_tensor: list[np.ndarray]) -> list[np.ndarray]:
    """Group the prunable IDs that occur in the same tensors, the same number of times."""
    tensor_indices_by_id = defaultdict(list)
    for tensor_index, channel_ids in enumerate(ids_by_tensor):
        for channel_id in channel_ids[channel_ids != _FROZEN_ID].tolist():
            tensor_indices_by_id[channel_id].append(tensor_index)
    groups = defaultdict(list)
    for channel_id, tensor_indices in tensor_indices_by_id.items():
        groups[tuple(tensor_indices)].append(channel_id)
    return [np.array(group) for group in groups.values()]


def _is_non_channel_size_query(node: fx.Node) -> bool:
    return node.target is aten.sym_size.int and node.args[1] not in (1, -3)


def is_per_channel(node: fx.Node) -> bool:
    """Return True if `node` processes each channel of an NCHW tensor independently."""
    if not is_tensor(node) or len(get_shape(node)) != 4:
        return False
    if node.target is aten.mean.dim:
        axes = get_arguments(node)["dim"]
        return bool(axes) and all(axis % 4 >= 2 for axis in axes)
    if node.target is aten.pad.default:
        return len(get_arguments(node)["pad"]) <= 4
    return is_activation(node) or getattr(node.target, "overloadpacket", None) in _PER_CHANNEL_OPERATORS


def _match_elementwise_operands(node: fx.Node) -> list[fx.Node]:
    """Return the non-constant operands of an elementwise `node`.

    Return an empty list unless each operand is either a scalar constant or a feature map with all channels of `node`.
    """
    if getattr(node.target, "overloadpacket", None) not in _ELEMENTWISE_OPERATORS or len(get_shape(node)) != 4:
        return []
    operands = []
    for operand in filter(is_tensor, node.all_input_nodes):
        constant = get_constant(operand)
        if constant is None and len(get_shape(operand)) == 4 and get_shape(operand)[1] == get_shape(node)[1]:
            operands.append(operand)
        elif constant is None or constant.numel() > 1:
            return []
    return operands
