"""After pruning, fit each convolution in turn to reproduce its previous outputs from its new inputs.

W = argmin |W x - y|² + λ |W - W₀|², over sampled positions. This recovers most of the accuracy without training.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from repvit_deploy.frontend.graph.graph import Graph
from repvit_deploy.frontend.graph.matchers import Layer
from repvit_deploy.frontend.graph.mixed_precision import build_device_module
from repvit_deploy.frontend.pruning.budget import Budget
from repvit_deploy.frontend.pruning.network import ConvWeights, find_stem_indices, get_convs, map_module_nodes

_SAMPLES_PER_WEIGHT = 24
_MIN_SAMPLE_COUNT = 8192
_PRIOR_SAMPLES_PER_WEIGHT = 0.02  # the strength of λ, as an equivalent number of samples per weight of a filter


class _IncrementalInterpreter:
    """Runs `graph` on all `batches` one node at a time, and frees each value after its last use."""

    def __init__(self, graph: Graph, batches: list[Tensor], device: str) -> None:
        self._module = build_device_module(graph, device, channels_last=True)
        self._module_nodes = map_module_nodes(graph, self._module)
        self._interpreter = fx.Interpreter(self._module)
        self._pending_nodes = iter(self._module.graph.nodes)
        input_node = next(self._pending_nodes)
        self._environments: list[dict[fx.Node, Any]] = [{input_node: images} for images in batches]

    def compute_values(self, node: fx.Node) -> list[Tensor]:
        """Return the value of `node` for each batch, advancing to `node` if it has not run yet."""
        module_node = self._module_nodes[node]
        while module_node not in self._environments[0]:
            current_node = next(self._pending_nodes)
            for environment in self._environments:
                self._interpreter.env = environment
                environment[current_node] = self._interpreter.run_node(current_node)
                for dead_node in self._interpreter.user_to_last_uses.get(current_node, ()):
                    del environment[dead_node]
        return [environment[module_node] for environment in self._environments]

    def set_weights(self, layer: Layer, weight: Tensor, bias: Tensor) -> None:
        for node, value in zip(layer.node.all_input_nodes[1:], (weight, bias), strict=True):
            getattr(self._module, str(self._module_nodes[node].target)).copy_(value)


@torch.no_grad()
def refit_convs(
    reference_graph: Graph,
    pruned_graph: Graph,
    retained_channels: dict[int, list[int]],
    batches: list[Tensor],
    budget: Budget,
    device: str,
) -> ConvWeights:
    """Return new weights for the dense convolutions of `pruned_graph`, except the stems.

    `retained_channels` lists, for each convolution, its output channels in `reference_graph` that were retained.
    """
    reference_interpreter = _IncrementalInterpreter(reference_graph, batches, device)
    pruned_interpreter = _IncrementalInterpreter(pruned_graph, batches, device)
    reference_convs = get_convs(reference_graph)
    stem_indices = find_stem_indices(pruned_graph)
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for index, layer in get_convs(pruned_graph).items():
        if layer.is_dense and index not in stem_indices:
            budget.raise_if_exhausted()
            targets = reference_interpreter.compute_values(reference_convs[index].node)
            inputs = pruned_interpreter.compute_values(layer.input)
            weights[index] = _solve_least_squares(layer, inputs, targets, retained_channels[index], generator)
            pruned_interpreter.set_weights(layer, *weights[index])
    return weights


def _solve_least_squares(
    layer: Layer,
    input_batches: list[Tensor],
    target_batches: list[Tensor],
    target_channels: list[int],
    generator: torch.Generator,
) -> tuple[Tensor, Tensor]:
    """Return the fitted weight and bias of `layer`. The normal equations are solved in float64 on the CPU."""
    prior_weight = layer.weight.permute(0, 2, 3, 1).flatten(1)
    sample_count = max(_SAMPLES_PER_WEIGHT * prior_weight.shape[1], _MIN_SAMPLE_COUNT)
    samples_per_batch = sample_count // len(input_batches) + 1
    samples = [
        _sample_patches(layer, inputs, targets, samples_per_batch, generator)
        for inputs, targets in zip(input_batches, target_batches, strict=True)
    ]
    x = torch.cat([patches for patches, _ in samples])
    y = torch.cat([targets for _, targets in samples])[:, target_channels]
    x_mean = x.mean(0)
    y_mean = y.mean(0)
    x = x - x_mean
    y = y - y_mean
    gram = (x.T @ x).double().cpu()
    cross_product = (x.T @ y).double().cpu()
    variances = gram.diag() / len(x)
    ridge = _PRIOR_SAMPLES_PER_WEIGHT * len(gram) * (variances + 1e-2 * variances.mean()) + 1e-9
    weight = torch.linalg.solve(gram + ridge.diag(), cross_product + ridge[:, None] * prior_weight.T).T.float()
    bias = y_mean.cpu() - weight @ x_mean.cpu()
    return weight.unflatten(1, (*layer.kernel_size, -1)).permute(0, 3, 1, 2).contiguous(), bias


def _sample_patches(
    layer: Layer, inputs: Tensor, targets: Tensor, sample_count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return the input patches of `layer` at random positions, flattened channels-last, and their target outputs."""
    device = targets.device
    batch_size, _, height, width = targets.shape
    positions = torch.randperm(batch_size * height * width, generator=generator)[:sample_count].to(device)
    image_indices, rows, columns = torch.unravel_index(positions, (batch_size, height, width))
    pad_y, pad_x = layer.padding
    if pad_y or pad_x:
        inputs = functional.pad(inputs, (pad_x, pad_x, pad_y, pad_y))
    row_offsets = torch.arange(layer.kernel_size[0], device=device) * layer.dilation[0]
    column_offsets = torch.arange(layer.kernel_size[1], device=device) * layer.dilation[1]
    input_rows = (rows * layer.stride[0])[:, None, None] + row_offsets[:, None]
    input_columns = (columns * layer.stride[1])[:, None, None] + column_offsets
    patches = inputs.permute(0, 2, 3, 1)[image_indices[:, None, None], input_rows, input_columns]
    return patches.flatten(1), targets.permute(0, 2, 3, 1)[image_indices, rows, columns]
