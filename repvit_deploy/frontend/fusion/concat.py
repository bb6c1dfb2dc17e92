"""Represent a pointwise layer on a concat as one weight block for each operand: [A B]·cat(a, b) = A a + B b."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx

from repvit_deploy.frontend.fusion.algebra import compose_pointwise
from repvit_deploy.frontend.fusion.rule import MatchFailure
from repvit_deploy.frontend.graph.graph import Graph, aten, get_layer_name, get_shape
from repvit_deploy.frontend.graph.matchers import Layer, match_concat, match_layer


@dataclass
class ConcatProjection:
    """An editable copy of the pointwise `layer`: `bias` plus the sum of each weight block applied to its operand."""

    layer: Layer
    weight_blocks: dict[fx.Node, Tensor]
    bias: Tensor

    @property
    def weight_count(self) -> int:
        """The number of weights, which equals the multiplications for each output position."""
        return sum(weight_block.numel() for weight_block in self.weight_blocks.values())

    def add_operand(self, operand: fx.Node, weight_block: Tensor) -> None:
        """Add the term `weight_block · operand`, combining it with an existing term of the same `operand`."""
        if operand in self.weight_blocks:
            weight_block = self.weight_blocks[operand] + weight_block
        self.weight_blocks[operand] = weight_block

    def inline_producer(self, producer: Layer) -> None:
        """Replace the operand that the pointwise layer `producer` computes with the input of `producer`."""
        composed_layer = compose_pointwise(producer, self.weight_blocks.pop(producer.node))
        self.add_operand(producer.input, composed_layer.weight)
        self.bias = self.bias + composed_layer.bias

    def create_layer(self, operands: list[fx.Node], source: fx.Node, include_bias: bool = True) -> Layer:
        """Return the layer that applies the weight blocks of `operands` to `source`, their concatenation."""
        weight = torch.cat([self.weight_blocks[operand] for operand in operands], dim=1)
        bias = self.bias if include_bias else torch.zeros_like(self.bias)
        return replace(self.layer, input=source, weight=weight, bias=bias)


def match_concat_projections(concat: fx.Node) -> list[ConcatProjection]:
    """Match all consumers of `concat`. Raise `MatchFailure` unless each is a pointwise layer over the concat's axis."""
    projections = []
    for consumer in concat.users:
        layer = match_layer(consumer)
        operands = None
        if layer is not None and layer.is_pointwise:
            operands = match_concat(concat, layer.channel_axis)
        if layer is None or operands is None:
            raise MatchFailure(
                f"the concat's consumer {get_layer_name(consumer)} is not a pointwise conv over the concatenated axis"
            )
        projection = ConcatProjection(layer, {}, layer.bias)
        channel_counts = [get_shape(operand)[layer.channel_axis] for operand in operands]
        for operand, weight_block in zip(operands, layer.weight.split(channel_counts, dim=1), strict=True):
            projection.add_operand(operand, weight_block)
        projections.append(projection)
    return projections


def insert_concat(graph: Graph, operands: list[fx.Node], axis: int, before: fx.Node) -> fx.Node:
    """Concatenate `operands` along the negative index `axis`. A single operand is returned unchanged."""
    if len(operands) == 1:
        return operands[0]
    return graph.insert_call(aten.cat.default, operands, len(get_shape(before)) + axis, before=before)


def replace_concat_projections(graph: Graph, concat: fx.Node, projections: list[ConcatProjection]) -> None:
    """Replace `concat` and its consumers with a new concat and the edited `projections`, which share their operands."""
    operands = list(projections[0].weight_blocks)
    new_concat = insert_concat(graph, operands, projections[0].layer.channel_axis, concat)
    for projection in projections:
        old_node = projection.layer.node
        graph.replace_node(old_node, projection.create_layer(operands, new_concat).emit_node(graph, old_node))
