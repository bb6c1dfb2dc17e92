"""Estimate the loss increase from removing an input channel of a convolution, after the others compensate for it.

Let S be the covariance of the convolution's inputs, G that of the loss gradient at its output, and Q = Wᵀ G W summed
over the kernel positions. The importance of input j is Q[j, j] / S⁻¹[j, j]. After a removal, Q and S⁻¹ are updated as
in Optimal Brain Surgeon.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.nn import functional

from repvit_deploy.frontend.graph.graph import Graph
from repvit_deploy.frontend.graph.matchers import Layer
from repvit_deploy.frontend.graph.mixed_precision import build_device_module
from repvit_deploy.frontend.pruning.losses import Loss
from repvit_deploy.frontend.pruning.network import flatten_positions, map_module_nodes

_RIDGE_FRACTION = 1e-3  # of each channel's variance; the refit is regularized too, and will not reach a closer fit


@dataclass(frozen=True)
class InputImportance:
    """The importance of the input channels of one dense convolution."""

    inverse_covariance: np.ndarray  # S⁻¹
    hessian: np.ndarray  # Q

    def compute_scores(self) -> np.ndarray:
        return np.diag(self.hessian) / np.diag(self.inverse_covariance).clip(min=1e-30)

    def remove_channel(self, channel: int) -> "InputImportance":
        """Return the importances after `channel` is replaced by its linear regression on the other channels."""
        inverse = self.inverse_covariance
        coefficients = inverse[:, channel] / max(inverse[channel, channel], 1e-30)
        update = np.outer(coefficients, self.hessian[channel] - self.hessian[channel, channel] * coefficients / 2)
        return InputImportance(inverse - np.outer(coefficients, inverse[channel]), self.hessian - update - update.T)


@dataclass(frozen=True)
class ConvImportance:
    input_importance: InputImportance
    total_importance: float  # the estimated loss increase from replacing the output with `output_mean`
    output_mean: Tensor


def estimate_conv_importances(
    graph: Graph, convs: dict[int, Layer], loss: Loss, batches: Iterable[Tensor], device: str
) -> dict[int, ConvImportance]:
    """Return the importance of each dense convolution in `convs`.

    G comes from backpropagating Gaussian noise from the outputs, weighted by the curvature of `loss`.
    """
    module = build_device_module(graph, device, channels_last=True)
    module_nodes = map_module_nodes(graph, module)
    generator = torch.Generator().manual_seed(0)
    dense_convs = {index: layer for index, layer in convs.items() if layer.is_dense}
    conv_nodes = [module_nodes[layer.node] for layer in dense_convs.values()]
    input_grams: dict[int, Any] = dict.fromkeys(dense_convs, 0)
    gradient_grams: dict[int, Any] = dict.fromkeys(dense_convs, 0)
    batch_count = 0
    for images in batches:
        batch_count += 1
        values, gradients = compute_noise_gradients(module, conv_nodes, images, loss, generator)
        for (index, layer), gradient in zip(dense_convs.items(), gradients, strict=True):
            inputs = flatten_positions(values[module_nodes[layer.input]].detach())
            # With a column of ones, the Gram matrix also contains the sums and the sample count.
            input_grams[index] += _compute_gram_matrix(functional.pad(inputs, (0, 1), value=1))
            gradient_grams[index] += _compute_gram_matrix(flatten_positions(gradient))
    return {
        index: _compute_conv_importance(layer, input_grams[index], gradient_grams[index] / batch_count)
        for index, layer in dense_convs.items()
    }


@torch.enable_grad()
def compute_noise_gradients(
    module: fx.GraphModule, nodes: list[fx.Node], images: Tensor, loss: Loss, generator: torch.Generator
) -> tuple[dict[fx.Node, Any], Sequence[Tensor]]:
    """Return all values of `module`, and gradients at `nodes` whose covariance is the curvature of `loss`."""
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    outputs = interpreter.run(images.detach().requires_grad_())
    curvatures = loss.compute_curvature([output.detach() for output in outputs])
    terms = []
    for output, curvature in zip(outputs, curvatures, strict=True):
        noise = torch.randn(output.shape, generator=generator).to(output.device)
        terms.append((output * curvature.sqrt() * noise).sum())
    node_values = [interpreter.env[node] for node in nodes]
    return interpreter.env, torch.autograd.grad(torch.stack(terms).sum(), node_values, materialize_grads=True)


def _compute_gram_matrix(rows: Tensor) -> Tensor:
    return (rows.T @ rows).double().cpu()


def _compute_conv_importance(layer: Layer, input_gram: Tensor, gradient_covariance: Tensor) -> ConvImportance:
    moments = input_gram / input_gram[-1, -1]
    input_mean = moments[-1, :-1]
    covariance = moments[:-1, :-1] - torch.outer(input_mean, input_mean)
    # The second term covers the rounding error of the moments, which is the entire variance of a constant channel.
    ridge = _RIDGE_FRACTION * covariance.diag().abs() + 1e-5 * moments.diag()[:-1] + 1e-12
    inverse_covariance = torch.linalg.inv(covariance + ridge.diag())
    weights = layer.weight.flatten(2).permute(2, 0, 1)  # kernel positions x outputs x inputs
    hessian = (weights.mT @ gradient_covariance @ weights).sum(0)
    output_mean = weights.sum(0) @ input_mean + layer.bias
    return ConvImportance(
        InputImportance(inverse_covariance.numpy(), hessian.numpy()),
        float((hessian * covariance).sum()),
        output_mean.float(),
    )
