"""The entry points of pruning: search for pruned weights, and apply stored weights to a graph."""

import math
import time
from dataclasses import replace

import numpy as np
import torch

from repvit_deploy.backends.base import Backend
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import FoldIdentity, ModelSpec, ProgressCallback
from repvit_deploy.data.dataset import Dataset
from repvit_deploy.evaluation.accuracy.shared_budget import SharedBudget
from repvit_deploy.frontend.checkpoint.model import LoadedModel
from repvit_deploy.frontend.fusion.driver import rewrite_graph
from repvit_deploy.frontend.fusion.phases import create_phases
from repvit_deploy.frontend.graph.graph import Graph
from repvit_deploy.frontend.pruning.budget import Budget, StepBudget, TimeBudget
from repvit_deploy.frontend.pruning.cost_measurement import measure_cost_coefficients
from repvit_deploy.frontend.pruning.cost_model import CostCoefficients
from repvit_deploy.frontend.pruning.device import disable_tf32, select_training_device
from repvit_deploy.frontend.pruning.network import build_pruned_graph, get_convs, index_convs
from repvit_deploy.frontend.pruning.request import PruningRequest, PruningResult
from repvit_deploy.frontend.pruning.search_setup import SearchSetup
from repvit_deploy.frontend.pruning.search_state import (
    SearchState,
    deserialize_search_state,
)
from repvit_deploy.frontend.pruning.serialization import deserialize_pruned_model, serialize_pruned_model
from repvit_deploy.frontend.pruning.trials import (
    BENCHMARK_SECONDS,
    LatencyMeter,
    select_fastest_trial,
    select_reported_trials,
)
from repvit_deploy.frontend.pruning.workers import start_workers
from repvit_deploy.storage.manifest import Pruning
from repvit_deploy.tasks.decoders import create_decoder

_BASE_RULES = ("split",)  # A remaining split would freeze the channels of its input.
_TRAINING_PIXELS_PER_BATCH = 3 * 2**17
_MIN_TRAINING_BATCH_SIZE = 2
_MAX_TRAINING_BATCH_SIZE = 16
_RESERVED_EXPORT_COUNT = 3  # timing the trials takes as long as this many exports of the unpruned model
_NARROW_ALIGNMENT = 8
_AVX512_ALIGNMENT = 16
_MIN_WIDE_CHANNEL_COUNT = 32


def prune_model(
    model: LoadedModel,
    graph: Graph,
    exported_output_count: int,
    dataset: Dataset,
    fold_identity: FoldIdentity,
    shared_budget: SharedBudget | None,
    request: PruningRequest,
    example_input: np.ndarray,
    progress: ProgressCallback,
) -> PruningResult:
    """Search for the fastest pruned model within `request.max_drop`.

    `graph` is the captured graph of `model`, with a float input of static shape such as `example_input`. The report's
    `selected_index` is None if no trial was both accepted and faster.
    """
    budget = _create_budget(request, progress)
    device = select_training_device()
    budget.report_progress("capturing the graph for training")
    spec, training_graph = _capture_training_graph(model, graph)
    base_graph = build_base_graph(training_graph, fold_identity)
    if not get_convs(base_graph):
        raise UserError("--prune needs a model with at least one 2-D convolution, and this model has none.")

    start_time = time.monotonic()
    export_graph = build_base_graph(graph, fold_identity)
    export_graph.select_outputs(range(exported_output_count))
    export_phases = create_phases(fold_identity, request.backend.get_rewrite_rules("fp32"))
    meter = LatencyMeter(export_graph, model.spec, export_phases, request, example_input)
    budget.reserve_time(_RESERVED_EXPORT_COUNT * (time.monotonic() - start_time) + BENCHMARK_SECONDS)

    state = _create_initial_state(base_graph, model.spec.batch, request)
    budget.add_usage(state.elapsed_seconds, state.step_count)
    with disable_tf32(device), start_workers(device) as workers:
        budget.report_progress("evaluating the unpruned model")
        setup = SearchSetup(base_graph, spec, dataset, request, budget, workers, device)
        search = setup.create_search(state, meter, shared_budget)
        search.generate_trials()

    budget.report_progress("timing the trials")
    trials = select_reported_trials(search.trials)
    unpruned_ms, records = meter.benchmark_trials(trials)
    report = Pruning(
        unpruned_ms=unpruned_ms,
        trials=records,
        selected_index=select_fastest_trial(records, is_reproducible=request.step_count is not None),
        time_budget_seconds=request.seconds or 0,
        elapsed_seconds=budget.elapsed_seconds,
        interrupted=search.is_interrupted,
        device="cpu" if device == "cpu" else "cuda",
        max_drop=request.max_drop,
        step_budget=request.step_count,
        step_count=budget.step_count,
        seed=request.seed,
        timing_device=meter.device,
        thread_count=request.thread_count,
    )
    return PruningResult(report, [serialize_pruned_model(base_graph, trial.model) for trial in trials])


def load_pruned_graph(graph: Graph, fold_identity: FoldIdentity, weights: bytes) -> Graph:
    """Return a fused copy of `graph` with `weights` from `prune_model`. `graph` may have any input format."""
    base_graph = build_base_graph(graph, fold_identity)
    return build_pruned_graph(base_graph, deserialize_pruned_model(base_graph, weights))


def build_base_graph(graph: Graph, fold_identity: FoldIdentity) -> Graph:
    """Return a fused copy of `graph` with indexed convolutions. Stored weights refer to these indices."""
    return index_convs(rewrite_graph(graph, create_phases(fold_identity, _BASE_RULES)).graph)


def _capture_training_graph(model: LoadedModel, graph: Graph) -> tuple[ModelSpec, Graph]:
    """Return the spec and the graph of `model` at the training batch size, in the output layout of the losses."""
    raw_model = replace(model, spec=create_decoder(model.spec).get_raw_spec())
    batch_size = _TRAINING_PIXELS_PER_BATCH // math.prod(model.spec.imgsz)
    training_model = raw_model.with_batch_size(min(max(batch_size, _MIN_TRAINING_BATCH_SIZE), _MAX_TRAINING_BATCH_SIZE))
    try:
        training_graph, _ = training_model.capture_graph()
    except UserError:  # The forward method supports only the exported batch size.
        if raw_model.spec != model.spec:
            graph, _ = raw_model.capture_graph()
        return raw_model.spec, graph
    return training_model.spec, training_graph


def _select_channel_alignment(base_graph: Graph, backend: Backend) -> int:
    """Return the multiple to round channel counts to. In a narrow model, a large one would leave little to prune."""
    if np.median([layer.out_channels for layer in get_convs(base_graph).values()]) < _MIN_WIDE_CHANNEL_COUNT:
        return _NARROW_ALIGNMENT
    if backend.channel_alignment is not None:
        return backend.channel_alignment
    return _AVX512_ALIGNMENT if torch.backends.cpu.get_cpu_capability() == "AVX512" else _NARROW_ALIGNMENT


def _create_budget(request: PruningRequest, progress: ProgressCallback) -> Budget:
    if request.step_count is not None:
        return StepBudget(request.step_count, progress)
    assert request.seconds is not None
    return TimeBudget(request.seconds, progress)


def _create_initial_state(base_graph: Graph, batch_size: int, request: PruningRequest) -> SearchState:
    if request.state is not None:
        return deserialize_search_state(base_graph, request.state)
    channel_alignment = _select_channel_alignment(base_graph, request.backend)
    if request.step_count is None:
        coefficients = measure_cost_coefficients(request, batch_size, channel_alignment)
    else:  # Measurements are not reproducible.
        coefficients = CostCoefficients(channel_alignment)
    return SearchState([], coefficients, 0, 0)
