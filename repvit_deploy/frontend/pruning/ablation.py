"""Measure the loss that removing a layer causes, after its consumers have compensated for it.

Each value that the removal changes is replaced by its linear regression on the values that remain. That is what the
refit can reach, so the result is comparable with the importance of a channel.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from repvit_deploy.frontend.graph.graph import Graph
from repvit_deploy.frontend.graph.mixed_precision import build_device_module
from repvit_deploy.frontend.pruning.budget import Budget
from repvit_deploy.frontend.pruning.layer_removal import LayerRemoval
from repvit_deploy.frontend.pruning.losses import Loss
from repvit_deploy.frontend.pruning.network import map_module_nodes, sample_positions
from repvit_deploy.frontend.pruning.workers import Workers

_RIDGE_FRACTION = 1e-4  # of each source channel's second moment


class AblationEvaluator:
    def __init__(self, graph: Graph, loss: Loss, budget: Budget, workers: Workers, device: str) -> None:
        self._module = build_device_module(graph, device, channels_last=True)
        self._module_nodes = map_module_nodes(graph, self._module)
        self._loss = loss
        self._budget = budget
        self._workers = workers

    def measure_losses(
        self, removals: list[LayerRemoval], regression_batches: Iterable[Tensor], batches: list[Tensor]
    ) -> dict[LayerRemoval, float]:
        """Return the mean curvature-weighted squared error of the outputs on `batches`, for each removal."""
        coefficients = self._fit_regressions(removals, regression_batches)
        losses = dict.fromkeys(removals, 0.0)
        for images in batches:
            values, expected_outputs = self._compute_values(images)
            curvatures = self._loss.compute_curvature(expected_outputs)
            measure_loss = partial(self._measure_loss, values, expected_outputs, curvatures, coefficients)
            for removal, loss in zip(removals, self._workers.map(measure_loss, removals), strict=True):
                losses[removal] += loss / len(batches)
        return losses

    def _measure_loss(
        self,
        values: dict[fx.Node, Any],
        expected_outputs: list[Tensor],
        curvatures: list[Tensor],
        coefficients: dict[tuple[LayerRemoval, fx.Node], Tensor],
        removal: LayerRemoval,
    ) -> float:
        self._budget.raise_if_exhausted()
        estimates = {}
        for node, sources in removal.substitutions.items():
            features = self._stack_features(values, node, sources)
            estimates[self._module_nodes[node]] = functional.conv2d(features, coefficients[removal, node])
        terms = zip(self._recompute_outputs(values, estimates), expected_outputs, curvatures, strict=True)
        return sum(float((curvature * (actual - expected) ** 2).sum()) for actual, expected, curvature in terms)

    def _compute_values(self, images: Tensor) -> tuple[dict[fx.Node, Any], list[Tensor]]:
        interpreter = fx.Interpreter(self._module, garbage_collect_values=False)
        outputs = interpreter.run(images)
        return interpreter.env, list(outputs)

    def _stack_features(self, values: dict[fx.Node, Any], node: fx.Node, sources: list[fx.Node]) -> Tensor:
        """Return the channels of `sources`, and a channel of ones for the intercept."""
        ones = torch.ones_like(values[self._module_nodes[node]][:, :1])
        return torch.cat([*(values[self._module_nodes[source]] for source in sources), ones], 1)

    def _fit_regressions(
        self, removals: list[LayerRemoval], batches: Iterable[Tensor]
    ) -> dict[tuple[LayerRemoval, fx.Node], Tensor]:
        """Return each regression as the weight of a 1x1 convolution."""
        grams: dict[tuple[LayerRemoval, fx.Node], Any] = defaultdict(int)
        cross_products: dict[tuple[LayerRemoval, fx.Node], Any] = defaultdict(int)
        for images in batches:
            values, _ = self._compute_values(images)
            for removal in removals:
                for node, sources in removal.substitutions.items():
                    y = sample_positions(values[self._module_nodes[node]])
                    columns = [sample_positions(values[self._module_nodes[source]]) for source in sources]
                    x = torch.cat([*columns, torch.ones_like(y[:, :1])], 1)
                    grams[removal, node] += (x.T @ x).double().cpu()
                    cross_products[removal, node] += (x.T @ y).double().cpu()
        coefficients = {}
        for key, gram in grams.items():
            ridge = _RIDGE_FRACTION * gram.diag() + 1e-9
            ridge[-1] = 0
            solution = torch.linalg.solve(gram + ridge.diag(), cross_products[key])
            coefficients[key] = solution.T[:, :, None, None].to(images)
        return coefficients

    def _recompute_outputs(self, values: dict[fx.Node, Any], estimates: dict[fx.Node, Tensor]) -> list[Tensor]:
        """Run only the nodes that depend on `estimates`."""
        changed_nodes = set(estimates)
        for node in self._module.graph.nodes:
            if node.op == "output" or not changed_nodes.isdisjoint(node.all_input_nodes):
                changed_nodes.add(node)
        environment = {node: value for node, value in values.items() if node not in changed_nodes} | estimates
        return list(fx.Interpreter(self._module).run(initial_env=environment))
