"""Compose two consecutive linear maps into one: V (W x + b) + c = (V W) x + (V b + c)."""

from dataclasses import replace

from torch import fx

from repvit_deploy.frontend.fusion.algebra import compose_pointwise
from repvit_deploy.frontend.fusion.rule import MatchFailure, require_condition, require_single_consumer
from repvit_deploy.frontend.graph.graph import Graph, aten, get_arguments, get_layer_name, get_shape
from repvit_deploy.frontend.graph.matchers import match_layer
from repvit_deploy.storage.manifest import Fold


def compose_layers(graph: Graph, node: fx.Node) -> Fold | None:
    """Fold the pointwise layer `node` into the dense layer that produces its input."""
    consumer = match_layer(node)
    if consumer is None:
        return None
    producer = match_layer(consumer.input)
    if producer is None:
        return None
    require_condition(
        producer.is_dense and consumer.is_pointwise and producer.channel_axis == consumer.channel_axis,
        "it is not a pointwise layer after a dense layer",
    )
    require_single_consumer(producer.node)
    composed_weight_count = consumer.out_channels * producer.weight[0].numel()
    require_condition(
        composed_weight_count <= producer.weight.numel() + consumer.weight.numel(),
        "the composed layer would cost more FLOPs than both layers",
    )
    composed_layer = compose_pointwise(producer, consumer.weight)
    composed_layer = replace(composed_layer, bias=composed_layer.bias + consumer.bias)
    fold = Fold(rule="1x1 into the layer before", layer=get_layer_name(node))
    graph.replace_node(node, composed_layer.emit_node(graph, node))
    return fold


def fold_channel_flip(graph: Graph, node: fx.Node) -> Fold | None:
    """Fold the channel flip `node`, such as BGR to RGB, by reversing the input channels of its consumers' weights."""
    if node.target is not aten.flip.default:
        return None
    source = node.all_input_nodes[0]
    rank = len(get_shape(node))
    flipped_axes = [axis % rank - rank for axis in get_arguments(node)["dims"]]
    layers = []
    for consumer in node.users:
        layer = match_layer(consumer)
        if layer is None or not layer.is_dense or flipped_axes != [layer.channel_axis]:
            raise MatchFailure("it is not a channel flip whose consumers are all dense layers")
        layers.append(layer)
    fold = Fold(rule="channel order into the layer after", layer=get_layer_name(layers[0].node))
    for layer in layers:
        flipped_layer = replace(layer, input=source, weight=layer.weight.flip(1))
        graph.replace_node(layer.node, flipped_layer.emit_node(graph, layer.node))
    return fold
