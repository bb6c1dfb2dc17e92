"""Index the convolutions of a graph, and rebuild the graph with narrower weights."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from repvit_deploy.frontend.graph.canonicalize import derive_size_from_input
from repvit_deploy.frontend.graph.graph import Graph, aten, get_shape, is_erased, is_tensor
from repvit_deploy.frontend.graph.matchers import Layer, find_graph_regions, is_activation, match_layer
from repvit_deploy.frontend.pruning.zero_propagation import ZeroPropagation

# The weight and bias of each convolution, by its index. An omitted convolution outputs zeros unless it is bypassed,
# and one with an empty weight outputs its bias.
type ConvWeights = dict[int, tuple[Tensor, Tensor]]

_CONV_INDEX_KEY = "conv_index"
_SAMPLED_POSITION_COUNT = 2048
_SMOOTH_ACTIVATIONS = (aten.silu.default, aten.gelu.default, aten.hardswish.default, aten.mish.default)


@dataclass(frozen=True, eq=False)
class PrunedModel:
    weights: ConvWeights
    use_relu: bool = False  # ReLU replaces the smooth activations
    bypassed_indices: frozenset[int] = frozenset()  # these convolutions and their activations pass their input on


def index_convs(graph: Graph) -> Graph:
    """Return a copy of `graph` in which each learned dense or depthwise 2-D convolution has a persistent index."""
    graph = graph.copy()
    learned_nodes = find_graph_regions(graph).learned_nodes
    index = 0
    for node in graph.nodes:
        if node not in learned_nodes or node.target is not aten.conv2d.default:
            continue
        layer = match_layer(node)
        if layer and (layer.is_dense or layer.groups == layer.in_channels == layer.out_channels):
            node.meta[_CONV_INDEX_KEY] = index
            index += 1
    return graph


def get_convs(graph: Graph) -> dict[int, Layer]:
    """Return the convolutions that `index_convs` has indexed, by index."""
    convs = {}
    for node in graph.nodes:
        if _CONV_INDEX_KEY in node.meta and (layer := match_layer(node)):
            convs[node.meta[_CONV_INDEX_KEY]] = layer
    return convs


def get_conv_weights(graph: Graph) -> ConvWeights:
    return {index: (layer.weight.float(), layer.bias.float()) for index, layer in get_convs(graph).items()}


def find_stem_indices(graph: Graph) -> set[int]:
    """Return the indices of the convolutions that consume the image.

    Their filters may be removed but never modified, because a uint8 input folds its scale into them.
    """
    stem_indices = set()
    image_nodes = {graph.input}
    for node in graph.nodes:
        if any(input_node in image_nodes and is_tensor(input_node) for input_node in node.all_input_nodes):
            if _CONV_INDEX_KEY in node.meta:
                stem_indices.add(node.meta[_CONV_INDEX_KEY])
            else:
                image_nodes.add(node)
    return stem_indices


def find_smooth_activations(graph: Graph) -> list[fx.Node]:
    """Return the activations that ReLU could replace. Runtimes fuse ReLU into the convolution at no cost."""
    return [
        node
        for node in graph.nodes
        if node.target in _SMOOTH_ACTIVATIONS and _CONV_INDEX_KEY in node.all_input_nodes[0].meta
    ]


def map_module_nodes(graph: Graph, module: fx.GraphModule) -> dict[fx.Node, fx.Node]:
    """Map each node of `graph` to its copy in `module`, which was built from `graph`."""
    return dict(zip(graph.nodes, module.graph.nodes, strict=True))


def flatten_positions(feature_maps: Tensor) -> Tensor:
    """Reshape NCHW `feature_maps` to positions x channels."""
    return feature_maps.permute(0, 2, 3, 1).flatten(0, 2)


def sample_positions(feature_maps: Tensor) -> Tensor:
    """Return evenly spaced rows of `flatten_positions`."""
    rows = flatten_positions(feature_maps)
    odd_step = (len(rows) // _SAMPLED_POSITION_COUNT) | 1  # An even step would skip whole columns.
    return rows[::odd_step].clone()


def get_activated_output(conv: fx.Node) -> fx.Node:
    """Return the activation that is the only consumer of the values of `conv`, or else `conv`."""
    consumers = [consumer for consumer in conv.users if consumer.target is not aten.sym_size.int]
    return consumers[0] if len(consumers) == 1 and is_activation(consumers[0]) else conv


def bypass_conv(graph: Graph, conv: fx.Node) -> None:
    """Give the consumers of `conv` and its activation the input of `conv`. The caller must update their shapes."""
    conv_input = conv.all_input_nodes[0]
    for node in dict.fromkeys([get_activated_output(conv), conv]):
        if not is_erased(node):
            node.replace_all_uses_with(conv_input)
            graph.erase_unused_nodes(node)


def build_pruned_graph(base_graph: Graph, model: PrunedModel) -> Graph:
    """Return a copy of `base_graph`, a result of `index_convs`, with the weights and activations of `model`."""
    graph = base_graph.copy()
    weights = model.weights
    if model.use_relu:
        for node in find_smooth_activations(graph):
            node.target = aten.relu.default
            node.args = node.args[:1]
            node.kwargs = {}
    convs = get_convs(graph)
    for index, layer in convs.items():
        if index in weights and not is_erased(layer.node):
            weight, bias = weights[index]
            if weight.numel() == 0:
                _replace_with_bias(graph, layer.node, bias)
    bypassed_convs = [convs[index].node for index in sorted(model.bypassed_indices)]
    removed_convs = {layer.node for index, layer in convs.items() if index not in weights}.difference(bypassed_convs)
    transparent_nodes = {*bypassed_convs, *map(get_activated_output, bypassed_convs)}
    ZeroPropagation(graph, removed_convs, transparent_nodes).remove_zero_nodes()

    resized_nodes: set[fx.Node] = set()
    for conv in bypassed_convs:
        if not is_erased(conv):
            resized_nodes.add(conv.all_input_nodes[0])
            bypass_conv(graph, conv)
    for node in graph.nodes:
        has_resized_input = node.op == "call_function" and not resized_nodes.isdisjoint(node.all_input_nodes)
        if _CONV_INDEX_KEY in node.meta:
            index = node.meta[_CONV_INDEX_KEY]
            _set_conv_weights(graph, convs[index], *weights[index])
        elif node.target is not aten.cat.default and not has_resized_input:
            continue
        previous_shape = get_shape(node) if is_tensor(node) else None
        graph.infer_shape(node)
        if not is_tensor(node) or get_shape(node) != previous_shape:
            resized_nodes.add(node)
    return graph


def _set_conv_weights(graph: Graph, layer: Layer, weight: Tensor, bias: Tensor) -> None:
    node = layer.node
    previous_constants = node.all_input_nodes[1:]
    constants: list[Any] = [graph.add_constant(value.detach(), node) for value in (weight, bias)]
    groups = 1 if layer.is_dense else len(weight)
    node.args = (node.args[0], *constants, list(layer.stride), list(layer.padding), list(layer.dilation), groups)
    node.kwargs = {}
    for constant in previous_constants:
        graph.erase_unused_nodes(constant)


def _replace_with_bias(graph: Graph, conv: fx.Node, bias: Tensor) -> None:
    """Replace `conv` with `bias`, broadcast to the output shape, which may be dynamic."""
    next_node = conv.next
    dimensions = [
        dimension if isinstance(dimension, int) else graph.insert_call(aten.sym_size.int, conv, axis, before=next_node)
        for axis, dimension in enumerate(get_shape(conv))
    ]
    bias_node = graph.add_constant(bias[None, :, None, None], conv)
    expanded_bias = graph.insert_call(aten.expand.default, bias_node, dimensions, before=next_node)
    conv.replace_all_uses_with(expanded_bias, lambda consumer: consumer.target is not aten.sym_size.int)
    for size_node in list(conv.users):
        derive_size_from_input(graph, size_node)
    if not is_erased(conv):
        graph.erase_unused_nodes(conv)
