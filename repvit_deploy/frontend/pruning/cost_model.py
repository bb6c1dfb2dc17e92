"""A latency model for pruning, in FLOP equivalents."""

import math
from dataclasses import dataclass

import numpy as np
from torch import fx

from repvit_deploy.frontend.graph.counts import count_node_flops
from repvit_deploy.frontend.graph.graph import Graph, get_example_shape, is_tensor
from repvit_deploy.frontend.graph.matchers import Layer, is_activation
from repvit_deploy.frontend.pruning.network import get_convs


@dataclass(frozen=True)
class CostCoefficients:
    """The costs that FLOPs do not count. The defaults describe one CPU thread."""

    channel_alignment: int  # runtimes compute this many channels at a time, so a partial block costs a full one
    launch_cost: float = 500_000  # per convolution
    output_cost: float = 80  # per element that a convolution writes, with its activation
    depthwise_factor: float = 6  # depthwise convolutions are memory-bound


_NON_CONV_LAUNCH_FRACTION = 0.25  # of the launch cost of a convolution
_NON_CONV_OUTPUT_COST = 20  # per element


class CostModel:
    """The cost of `graph` for one image, as a function of the channel counts of its convolutions."""

    def __init__(self, graph: Graph, coefficients: CostCoefficients) -> None:
        self.coefficients = coefficients
        self.convs = get_convs(graph)
        layers: list[Layer] = list(self.convs.values())
        # One row per convolution: input channels, output channels.
        self.channel_counts = np.array([(layer.in_channels, layer.out_channels) for layer in layers]).reshape(-1, 2)
        self._position_counts = np.array([math.prod(get_example_shape(layer.node)[2:]) for layer in layers], float)
        self._kernel_areas = np.array([math.prod(layer.kernel_size) for layer in layers])
        self._is_dense = np.array([layer.is_dense for layer in layers])
        conv_nodes = {layer.node for layer in layers}
        self.non_conv_costs = {node: self._estimate_node_cost(node) for node in graph.nodes if node not in conv_nodes}
        self._non_conv_total = sum(self.non_conv_costs.values())

    @property
    def total_cost(self) -> float:
        return self.compute_total_cost(self.channel_counts)

    def compute_total_cost(self, channel_counts: np.ndarray) -> float:
        return float(self.compute_conv_costs(channel_counts).sum()) + self._non_conv_total

    def compute_conv_costs(self, channel_counts: np.ndarray) -> np.ndarray:
        coefficients = self.coefficients
        in_channels, out_channels = channel_counts.T
        aligned_out_channels = np.ceil(out_channels / coefficients.channel_alignment) * coefficients.channel_alignment
        effective_in_channels = np.where(self._is_dense, in_channels, coefficients.depthwise_factor)
        cost_per_element = 2 * self._kernel_areas * effective_in_channels + coefficients.output_cost
        return self._position_counts * aligned_out_channels * cost_per_element + coefficients.launch_cost

    def _estimate_node_cost(self, node: fx.Node) -> float:
        """Return 0 for an activation, which its convolution's cost includes, and for a concat of one tensor."""
        if node.op != "call_function" or not is_tensor(node) or is_activation(node):
            return 0
        shape = get_example_shape(node)
        if not shape or [get_example_shape(operand) for operand in filter(is_tensor, node.all_input_nodes)] == [shape]:
            return 0
        work = (count_node_flops(node) + _NON_CONV_OUTPUT_COST * math.prod(shape)) / shape[0]
        return work + _NON_CONV_LAUNCH_FRACTION * self.coefficients.launch_cost
