"""A trainable form of a pruned graph, in coordinates in which Adam converges quickly."""

import math
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, fx

from repvit_deploy.frontend.graph.graph import Graph
from repvit_deploy.frontend.graph.matchers import find_graph_regions
from repvit_deploy.frontend.graph.mixed_precision import build_device_module
from repvit_deploy.frontend.pruning.importance import compute_noise_gradients
from repvit_deploy.frontend.pruning.losses import Loss
from repvit_deploy.frontend.pruning.network import (
    ConvWeights,
    find_stem_indices,
    get_convs,
    map_module_nodes,
    sample_positions,
)
from repvit_deploy.frontend.torch_internals import has_bf16_instructions

_VARIANCE_FLOOR_FRACTION = 0.03  # of the mean variance; it bounds the step size in low-variance directions


class Student:
    """Without batch normalization, the inputs of a convolution are neither centered nor decorrelated.

    So each convolution learns a delta along the whitened principal directions of its inputs, W = W₀ + Δ Λ^(-1/2) Uᵀ,
    and its bias compensates for the input mean. The statistics come from `sample_batches`.
    """

    def __init__(self, graph: Graph, loss: Loss, sample_batches: list[Tensor], device: str) -> None:
        self._graph = graph
        self._device = device
        module = build_device_module(graph, device, channels_last=True)
        self._uses_bf16 = _can_train_in_bf16(module, sample_batches[0])
        module_nodes = map_module_nodes(graph, module)
        stem_indices = find_stem_indices(graph)
        convs = {index: layer for index, layer in get_convs(graph).items() if index not in stem_indices}
        conv_nodes = [module_nodes[layer.node] for layer in convs.values()]
        sampled_nodes = {*conv_nodes, *(module_nodes[layer.input] for layer in convs.values())}
        samples: dict[fx.Node, list[Tensor]] = defaultdict(list)
        squared_norms = dict.fromkeys(convs, 0.0)
        generator = torch.Generator().manual_seed(0)
        for images in sample_batches:
            values, gradients = compute_noise_gradients(module, conv_nodes, images, loss, generator)
            for node in sampled_nodes:
                samples[node].append(sample_positions(values[node].detach()))
            for index, gradient in zip(convs, gradients, strict=True):
                squared_norms[index] += float(gradient.square().sum()) / len(sample_batches)

        # The loss that noise at every convolution would add, if it were as large as that convolution's outputs.
        self.sensitivity = 0.0
        self._buffer_names: dict[int, list[str]] = {}
        self._convs: dict[int, _WhitenedConv] = {}
        for index, layer in convs.items():
            self._buffer_names[index] = [str(module_nodes[node].target) for node in layer.node.all_input_nodes[1:]]
            weight, bias = (getattr(module, name) for name in self._buffer_names[index])
            inputs, outputs = (torch.cat(samples[module_nodes[node]]) for node in (layer.input, layer.node))
            self._convs[index] = _WhitenedConv(weight, bias, inputs, outputs, layer.is_dense)
            self.sensitivity += squared_norms[index] * float(self._convs[index].output_std) ** 2
        self.parameters = [delta for conv in self._convs.values() for delta in (conv.weight_delta, conv.bias_delta)]

    def create_replica(self) -> Callable[[Tensor], list[Tensor]]:
        """Return a forward function for one thread. All replicas share `parameters`."""
        module = build_device_module(self._graph, self._device, channels_last=True)
        if self._uses_bf16:
            _decode_in_fp32(self._graph, module)

        def run_replica(images: Tensor) -> list[Tensor]:
            for index, conv in self._convs.items():
                for name, value in zip(self._buffer_names[index], conv.compute_weight_and_bias(), strict=True):
                    setattr(module, name, value)
            with torch.autocast("cpu", torch.bfloat16, enabled=self._uses_bf16):
                return [output.float() for output in module(images)]

        return run_replica

    def export_weights(self) -> ConvWeights:
        """Return the current weights of the trained convolutions, on the CPU."""
        weights = {}
        for index, conv in self._convs.items():
            weight, bias = conv.compute_weight_and_bias()
            weights[index] = weight.detach().cpu().contiguous(), bias.detach().cpu()
        return weights


def _can_train_in_bf16(module: fx.GraphModule, images: Tensor) -> bool:
    """BF16 instructions make a step half again as fast."""
    if not images.is_cpu or not has_bf16_instructions():
        return False
    try:
        with torch.autocast("cpu", torch.bfloat16):
            module(images)
    except RuntimeError:  # an operator that requires operands of one dtype
        return False
    return True


def _decode_in_fp32(graph: Graph, module: fx.GraphModule) -> None:
    """Cast the outputs of the last layers, because BF16 would round a coordinate by several pixels."""
    regions = find_graph_regions(graph)
    for node, module_node in map_module_nodes(graph, module).items():
        if node in regions.learned_nodes and node not in regions.body_nodes:
            with module.graph.inserting_after(module_node):
                cast = module.graph.call_method("float", (module_node,))
            for consumer in set(module_node.users) - {cast}:
                consumer.replace_input_with(module_node, cast)
    module.recompile()


class _WhitenedConv:
    """The parameters of one convolution. `inputs` and `outputs` are samples, as positions x channels."""

    def __init__(self, weight: Tensor, bias: Tensor, inputs: Tensor, outputs: Tensor, is_dense: bool) -> None:
        self._initial_weight = weight
        self._initial_bias = bias
        self._is_dense = is_dense
        self._input_mean = inputs.mean(0)
        self.output_std = outputs.var(0, correction=0).mean().sqrt().clamp(min=1e-3)
        whitening = _compute_whitening(inputs - self._input_mean, is_dense)
        self._whitening = whitening * self.output_std / math.sqrt(weight[0].numel())
        self.weight_delta = torch.zeros_like(weight).requires_grad_()
        self.bias_delta = torch.zeros_like(bias).requires_grad_()

    def compute_weight_and_bias(self) -> tuple[Tensor, Tensor]:
        if self._is_dense:
            weight_change = (self.weight_delta.permute(0, 2, 3, 1) @ self._whitening).permute(0, 3, 1, 2)
            mean_shift = weight_change.sum((2, 3)) @ self._input_mean
        else:
            weight_change = self.weight_delta * self._whitening
            mean_shift = weight_change.sum((1, 2, 3)) * self._input_mean
        bias = self._initial_bias + self.output_std * self.bias_delta - mean_shift
        return self._initial_weight + weight_change, bias


def _compute_whitening(centered_inputs: Tensor, is_dense: bool) -> Tensor:
    """Return Λ^(-1/2) Uᵀ for a dense convolution, and one factor per filter for a depthwise one."""
    if not is_dense:
        return _add_variance_floor(centered_inputs.square().mean(0)).rsqrt()[:, None, None, None]
    covariance = centered_inputs.T @ centered_inputs / len(centered_inputs)
    # On the CPU: cuSOLVER's FP32 solver can fail to converge on repeated eigenvalues, which constant channels cause.
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance.double().cpu())
    return (eigenvectors * _add_variance_floor(eigenvalues).rsqrt()).T.to(covariance)


def _add_variance_floor(variances: Tensor) -> Tensor:
    return variances.clamp(min=0) + _VARIANCE_FLOOR_FRACTION * variances.mean() + 1e-8
