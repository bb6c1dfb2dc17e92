"""Measure the latency of the pruning trials on the target, and select the one to export."""

import numpy as np

from repvit_deploy.backends.runner import Runner
from repvit_deploy.core.spec import ModelSpec, ignore_progress
from repvit_deploy.evaluation.latency.benchmark import BenchmarkCase, measure_speedups, run_benchmark
from repvit_deploy.frontend.fusion.driver import Phase, rewrite_graph
from repvit_deploy.frontend.graph.graph import Graph
from repvit_deploy.frontend.graph.mixed_precision import build_device_module, select_fp16_nodes
from repvit_deploy.frontend.lowering.onnx_lowering import lower_to_onnx, simplify_onnx
from repvit_deploy.frontend.pruning.device import is_timed_on_gpu
from repvit_deploy.frontend.pruning.network import PrunedModel, build_pruned_graph, get_conv_weights
from repvit_deploy.frontend.pruning.request import PruningRequest
from repvit_deploy.frontend.pruning.search_state import Trial
from repvit_deploy.frontend.runners import cuda_status
from repvit_deploy.frontend.runners.cuda import TorchCudaRunner
from repvit_deploy.onnx_passes.editor import serialize_model
from repvit_deploy.storage.manifest import PruningTrial

BENCHMARK_SECONDS = 1.0
_MIN_SPEEDUP = 1.05
_DENSE_TRIAL_COUNT = 3
_MIN_COST_RATIO = 1.5


class LatencyMeter:
    """Times pruned forms of `export_graph`: in FP32 on the target's CPU runtime, or in FP16 torch on the GPU."""

    def __init__(
        self, export_graph: Graph, spec: ModelSpec, phases: list[Phase], request: PruningRequest, images: np.ndarray
    ) -> None:
        self._export_graph = export_graph
        self._spec = spec
        self._phases = phases
        self._request = request
        self._images = images
        self._runners: dict[object, Runner] = {}  # by architecture, because weights do not affect latency
        self._unpruned_runner = self._get_runner(PrunedModel(get_conv_weights(export_graph)))
        self.device = self._unpruned_runner.device
        self._speedups: dict[Runner, float] = {}

    def measure_speedup(self, model: PrunedModel) -> float:
        runner = self._get_runner(model)
        if runner not in self._speedups:
            speedups = measure_speedups([self._unpruned_runner, runner], self._images, BENCHMARK_SECONDS)
            self._speedups[runner] = speedups[1].value
        return self._speedups[runner]

    def benchmark_trials(self, trials: list[Trial]) -> tuple[float, list[PruningTrial]]:
        """Return the unpruned latency in ms, and the record of each trial."""
        runners = [self._unpruned_runner, *(self._get_runner(trial.model) for trial in trials)]
        cases = [BenchmarkCase("", "fp32", runner, self._images) for runner in runners]
        unpruned_timing, *timings = run_benchmark(cases, self._request.thread_count, BENCHMARK_SECONDS, ignore_progress)
        records = [
            PruningTrial(
                cost=trial.cost,
                relu=trial.model.use_relu,
                latency_ms=timing.median_ms,
                speedup=timing.speedup,
                accuracy=trial.accuracy,
                accepted=trial.is_accepted,
            )
            for trial, timing in zip(trials, timings, strict=True)
        ]
        return unpruned_timing.median_ms, records

    def _get_runner(self, model: PrunedModel) -> Runner:
        key = model.use_relu, frozenset((index, weight.shape) for index, (weight, _) in model.weights.items())
        if key not in self._runners:
            self._runners[key] = self._create_runner(model)
        return self._runners[key]

    def _create_runner(self, model: PrunedModel) -> Runner:
        graph = rewrite_graph(build_pruned_graph(self._export_graph, model), self._phases).graph
        backend = self._request.backend
        if is_timed_on_gpu(backend):
            module = build_device_module(graph, cuda_status.DEVICE, select_fp16_nodes(graph, {}))
            return TorchCudaRunner(module, use_cuda_graph=True)
        onnx_content = serialize_model(simplify_onnx(lower_to_onnx(graph, self._spec, ())))
        return backend.create_deployed_runner(onnx_content, "fp32", self._request.thread_count)


def select_reported_trials(trials: list[Trial]) -> list[Trial]:
    """Return the trials that are worth timing, costliest first: the best of each architecture, thinned out.

    Those near the accuracy limit are all retained, because INT8 can push the cheapest ones over it.
    """
    best_trials = {}
    for trial in sorted(trials, key=lambda trial: (trial.is_accepted, -trial.loss)):
        best_trials[trial.cost, not trial.model.use_relu] = trial
    cheapest_first = [best_trials[key] for key in sorted(best_trials)]
    accepted_trials: list[Trial] = []
    for trial in cheapest_first:
        if not trial.is_accepted:
            continue
        if len(accepted_trials) < _DENSE_TRIAL_COUNT or trial.cost >= _MIN_COST_RATIO * accepted_trials[-1].cost:
            accepted_trials.append(trial)
    limit_index = cheapest_first.index(accepted_trials[0]) if accepted_trials else len(cheapest_first)
    rejected_trials = cheapest_first[max(limit_index - 2, 0) : limit_index]
    return [*rejected_trials, *accepted_trials][::-1]


def select_fastest_trial(trials: list[PruningTrial], is_reproducible: bool) -> int | None:
    """Return the index of the fastest accepted trial, or None if none has a speedup of at least `_MIN_SPEEDUP`.

    If `is_reproducible`, go by the order of `select_reported_trials` and the modeled cost, and ignore the timings.
    """
    indices = [index for index, trial in enumerate(trials) if trial.accepted]
    if is_reproducible:
        return max(
            (index for index in indices if trials[index].relu or trials[index].cost <= 1 / _MIN_SPEEDUP), default=None
        )
    indices = [index for index in indices if trials[index].speedup.value >= _MIN_SPEEDUP]
    return max(indices, key=lambda index: trials[index].speedup.value, default=None)
