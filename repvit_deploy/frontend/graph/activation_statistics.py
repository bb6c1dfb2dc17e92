"""Collect per-channel activation statistics on real images, and report anomalies in them and in the graph's shapes."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from repvit_deploy.core.spec import MAX_SAFE_FP16
from repvit_deploy.frontend.graph.graph import (
    Graph,
    aten,
    get_arguments,
    get_constant,
    get_example_shape,
    get_layer_name,
    is_tensor,
)
from repvit_deploy.frontend.graph.matchers import is_activation, match_concat, match_sum
from repvit_deploy.storage.reports import Activations, Finding

_MAX_OUTPUT_VARIANCE = 10.0
_MAX_MEAN_SHIFT = 1.0  # in the batch norm's running standard deviations
_MAX_VARIANCE_RATIO = 4.0  # between the observed and the running variance, in either direction
_MAX_CONCAT_RATIO = 2.5  # of a concat's channel count to that of its module's output
_DEAD_CHANNEL_STD_RATIO = 1e-4  # of a channel's standard deviation to that of the whole tensor
_MIN_SAMPLE_COUNT = 32  # values per channel, below which a channel's variance is not evaluated


@dataclass
class ChannelMoments:
    """The running first and second moments of each channel of a tensor."""

    sample_count: int = 0
    value_sums: Any = 0
    squared_sums: Any = 0
    max_abs: float = 0

    def accumulate_batch(self, batch: Tensor) -> None:
        channel_values = batch.transpose(0, 1).reshape(batch.shape[1], -1)
        variance, mean = (moment.double() for moment in torch.var_mean(channel_values, dim=1, correction=0))
        sample_count = channel_values.shape[1]
        self.sample_count += sample_count
        self.value_sums += sample_count * mean
        self.squared_sums += sample_count * (variance + mean**2)
        self.max_abs = max(self.max_abs, float(channel_values.abs().max().nan_to_num(torch.finfo().max)))

    @property
    def mean(self) -> Tensor:
        return self.value_sums / self.sample_count

    @property
    def variance(self) -> Tensor:
        return (self.squared_sums / self.sample_count - self.mean**2).clamp(min=0)

    def summarize_channels(self) -> Activations:
        """Return the statistics of all channels together."""
        variance = self.variance.mean() + self.mean.var(correction=0)
        return Activations(mean=float(self.mean.mean()), variance=float(variance), maximum=self.max_abs)


def collect_activation_moments(graph: Graph, batches: Iterable[np.ndarray]) -> dict[fx.Node, ChannelMoments]:
    """Run `graph` on `batches`, and return the moments of each floating-point activation that has a channel axis."""
    module = graph.build_module()
    original_nodes = dict(zip(module.graph.nodes, graph.nodes, strict=True))
    moments_by_node: dict[fx.Node, ChannelMoments] = {}

    class MomentObserver(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            value = super().run_node(node)
            if node.op != "get_attr" and isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 1:
                moments_by_node.setdefault(original_nodes[node], ChannelMoments()).accumulate_batch(value)
            return value

    with torch.no_grad():
        for batch in batches:
            MomentObserver(module).run(torch.from_numpy(batch))
    return moments_by_node


def find_activation_anomalies(
    moments_by_node: dict[fx.Node, ChannelMoments], block_outputs: Collection[fx.Node]
) -> Iterator[Finding]:
    """Report high variance in sums and `block_outputs`, FP16 overflow, stale BN statistics and dead channels."""
    overflowing_nodes = {node for node, moments in moments_by_node.items() if moments.max_abs > MAX_SAFE_FP16}
    for node, moments in moments_by_node.items():
        layer_name = get_layer_name(node)
        variance = moments.summarize_channels().variance
        is_feature_map = node.meta["val"].ndim == 4
        if is_feature_map and (node in block_outputs or match_sum(node)) and variance > _MAX_OUTPUT_VARIANCE:
            yield Finding(kind="variance", layer=layer_name, detail=f"its output has variance {variance:.3g}")
        if node in overflowing_nodes and overflowing_nodes.isdisjoint(node.all_input_nodes):
            detail = f"values reach {moments.max_abs:.3g}; the FP16 maximum is 65504"
            yield Finding(kind="FP16 overflow", layer=layer_name, detail=detail)
        if node.target is aten.batch_norm.default and node.all_input_nodes[0] in moments_by_node:
            yield from _find_stale_statistics(node, moments_by_node[node.all_input_nodes[0]])
        if is_feature_map and is_activation(node) and moments.sample_count >= _MIN_SAMPLE_COUNT:
            dead_count = int((moments.variance <= _DEAD_CHANNEL_STD_RATIO**2 * variance).sum())
            if dead_count:
                detail = f"{dead_count} of {len(moments.mean)} never vary"
                yield Finding(kind="dead channels", layer=layer_name, detail=detail)


def _find_stale_statistics(batch_norm: fx.Node, input_moments: ChannelMoments) -> Iterator[Finding]:
    """Report running statistics of `batch_norm` that differ from `input_moments`."""
    arguments = get_arguments(batch_norm)
    running_mean = get_constant(arguments["running_mean"])
    running_variance = get_constant(arguments["running_var"])
    if running_mean is None or running_variance is None or input_moments.sample_count < _MIN_SAMPLE_COUNT:
        return
    epsilon = arguments["eps"]
    mean_shift = float(((input_moments.mean - running_mean).abs() / (running_variance + epsilon).sqrt()).median())
    variance_ratio = float(((input_moments.variance + epsilon) / (running_variance + epsilon)).median())
    if mean_shift > _MAX_MEAN_SHIFT or not 1 / _MAX_VARIANCE_RATIO < variance_ratio < _MAX_VARIANCE_RATIO:
        detail = (
            f"the data's mean is {mean_shift:.1f} standard deviations from the running mean, "
            f"and its variance is {variance_ratio:.2g}x the running variance"
        )
        yield Finding(kind="BN statistics", layer=get_layer_name(batch_norm), detail=detail)


def is_channel_concat(node: fx.Node) -> bool:
    return is_tensor(node) and node.meta["val"].ndim == 4 and match_concat(node, -3) is not None


def find_wide_concats(graph: Graph) -> Iterator[Finding]:
    """Report each concat that has far more channels than the output of the module that contains it."""
    module_outputs: dict[str, fx.Node] = {}  # the last tensor of each module
    for node in filter(is_tensor, graph.nodes):
        path_components = get_layer_name(node).split(".")
        for depth in range(len(path_components)):
            module_outputs[".".join(path_components[: depth + 1])] = node
    for node in filter(is_channel_concat, graph.nodes):
        layer_name = get_layer_name(node)
        channel_count = get_example_shape(node)[1]
        output_shape = get_example_shape(module_outputs[layer_name])
        if len(output_shape) == 4 and channel_count > _MAX_CONCAT_RATIO * output_shape[1]:
            detail = f"{channel_count} channels are concatenated to produce {output_shape[1]}"
            yield Finding(kind="wide concat", layer=layer_name, detail=detail)
