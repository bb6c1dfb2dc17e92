"""The order of the search: the exact model, the input size, pruning, and then precision and backend."""

import math
import time
from dataclasses import dataclass, field
from functools import partial

from repvit_deploy.backends.registry import get_backend, get_reference_backend
from repvit_deploy.core.arrays import ForwardFunction
from repvit_deploy.core.options.optimize import OptimizeOptions
from repvit_deploy.core.spec import Size
from repvit_deploy.evaluation.accuracy.budget import compute_budget_usage, describe_budget_violations
from repvit_deploy.evaluation.accuracy.shared_budget import SharedBudget
from repvit_deploy.frontend.pruning.request import PruningRequest
from repvit_deploy.onnx_passes.editor import serialize_model
from repvit_deploy.storage.manifest import Accuracy, Pruning
from repvit_deploy.storage.optimize_report import RejectedModel
from repvit_deploy.workflows.export import pruning
from repvit_deploy.workflows.export.checkpoint_stages import GraphArtifact
from repvit_deploy.workflows.export.context import ExportContext
from repvit_deploy.workflows.export.fp32 import export_fp32_model
from repvit_deploy.workflows.optimize.durations import (
    allocate_pruning_seconds,
    estimate_min_search_seconds,
    find_pruning_problem,
)
from repvit_deploy.workflows.optimize.export_queue import ExportQueue
from repvit_deploy.workflows.optimize.input_size import list_input_sizes, measure_content_size, screen_input_size
from repvit_deploy.workflows.optimize.models import ModelLoader, SearchModel
from repvit_deploy.workflows.optimize.search_state import PruningPlan, SearchStateFile
from repvit_deploy.workflows.optimize.selection import LATENCY_MARGIN, is_within_latency
from repvit_deploy.workflows.optimize.variants import Variant

# The fractions of the accuracy budget that the input size may use if the model is pruned as well. The rectangle
# removes only padding, so most of what it appears to lose is noise.
_RECTANGLE_BUDGET_FRACTION = 0.8
_SMALLER_SIZE_BUDGET_FRACTION = 0.4
_SIZE_SEARCH_TIME_FRACTION = 0.1
# Pruning aims beyond the required speedup, because its own timing is noisy. The steps make the target reproducible.
_TARGET_SPEEDUP_STEP = 1.1


@dataclass
class Search:
    """`run_search` fills `queue.tradeoffs` with verified files."""

    options: OptimizeOptions
    loader: ModelLoader
    queue: ExportQueue
    state_file: SearchStateFile
    models: list[SearchModel] = field(default_factory=list)  # the checkpoint at its own size is the first
    pruning_report: Pruning | None = None
    is_resumed: bool = False
    notes: list[str] = field(default_factory=list)

    def run_search(self, graph: GraphArtifact, capture_seconds: float) -> None:
        """`graph` is the checkpoint at its own size, whose loading and capture took `capture_seconds`."""
        stored_state = self.state_file.read_state()
        self.is_resumed = stored_state is not None
        if self.queue.time_budget.seconds:
            required_seconds = estimate_min_search_seconds(graph.static_context, capture_seconds)
            self.queue.time_budget.require_seconds(required_seconds)
        self._export_exact_model(graph)
        if self.options.max_drop == 0 or self.queue.meets_latency:
            return
        if stored_state:
            self.loader.progress("Resuming the interrupted search")
            plan, state = stored_state
            if plan.size != self.models[0].size:
                self._add_model(plan.size, self.models[0].budget.reference_accuracy)
            self._prune_model(plan, state)
        elif new_plan := self._plan_pruning(self._select_input_size()):
            self._prune_model(new_plan, None)
        self.queue.export_models(self.models)

    def _export_exact_model(self, graph: GraphArtifact) -> None:
        start_time = time.monotonic()
        context = graph.context
        reference = self._create_fp32_runner(context)
        self.loader.progress("Evaluating the checkpoint, as the accuracy reference")
        budget_start_time = time.monotonic()
        calibration_count = self.loader.variants[0].options.calibration_images
        budget = SharedBudget(context.spec, self.loader.dataset, reference, calibration_count, self.options.max_drop)
        budget_seconds = time.monotonic() - budget_start_time
        self.loader.add_lossy_graph(graph, budget)
        self.models.append(SearchModel(self.loader, budget, context.spec.imgsz, drop=0.0, budget_usage=0.0))
        self.queue.export_exact_models(self.models[0], graph)
        self.queue.export_seconds = time.monotonic() - start_time - budget_seconds

    def _create_fp32_runner(self, context: ExportContext) -> ForwardFunction:
        """The verified FP32 model stands for the checkpoint, and runs several times as fast."""
        network, _ = export_fp32_model(context, self.loader.variants[0].backend.get_rewrite_rules("fp32"))
        return get_reference_backend().create_runner(serialize_model(network))

    def _add_model(self, size: Size, accuracy: Accuracy) -> SearchModel:
        usage = compute_budget_usage(accuracy, self.options.max_drop)
        model = SearchModel(self.loader, self.models[0].budget, size, accuracy.drop, usage)
        model.estimate_latencies(self.models[0])
        self.models.append(model)
        return model

    def _select_input_size(self) -> SearchModel:
        """Add a model for each size that is within the budget. Return the smallest one that leaves most of it."""
        selected_model = own_model = self.models[0]
        context = own_model.graph.static_context
        content_size = measure_content_size(context.spec, self.loader.dataset, self.options.frame)
        rectangle, *smaller_sizes = list_input_sizes(context.spec, content_size)
        deadline = time.monotonic() + _SIZE_SEARCH_TIME_FRACTION * (self.queue.time_budget.seconds or math.inf)
        if rectangle != own_model.size:
            model = self._screen_size(rectangle)
            if model and model.budget_usage <= _RECTANGLE_BUDGET_FRACTION:
                selected_model = model

        economical_models = []
        for size in smaller_sizes:
            if (
                self._meets_latency_in_fp32(self.models[-1])
                or time.monotonic() + own_model.budget.evaluation_seconds > deadline
            ):
                break
            model = self._screen_size(size)
            if model is None:
                break
            if model.budget_usage <= _SMALLER_SIZE_BUDGET_FRACTION:
                economical_models.append(model)
            elif not self.options.max_latency:
                break
        return next(filter(self._confirm_size, reversed(economical_models)), selected_model)

    def _screen_size(self, size: Size) -> SearchModel | None:
        """Add the unpruned model at `size` and return it, if it is within the budget on the unperturbed images."""
        own_model = self.models[0]
        self.loader.progress("Measuring the accuracy at {}x{}".format(*size))
        accuracy = screen_input_size(own_model.graph.static_context.model, size, own_model.budget)
        if accuracy is None or not self._check_size_accuracy(size, accuracy):
            return None
        return self._add_model(size, accuracy)

    def _confirm_size(self, model: SearchModel) -> bool:
        """Return True if `model` leaves most of the budget on the perturbed images too, whose objects are smaller."""
        self.loader.progress(f"Confirming the accuracy at {model.name} on perturbed images")
        context = model.graph.context
        accuracy = model.budget.create_validator(context.spec).measure_accuracy(self._create_fp32_runner(context))
        model.budget_usage = compute_budget_usage(accuracy, self.options.max_drop)
        if not self._check_size_accuracy(model.size, accuracy):
            self.models.remove(model)
        return model.budget_usage <= _SMALLER_SIZE_BUDGET_FRACTION

    def _check_size_accuracy(self, size: Size, accuracy: Accuracy) -> bool:
        """Return True if `accuracy` is within the budget. Otherwise record `size` as rejected."""
        violations = describe_budget_violations(accuracy, self.options.max_drop)
        if violations:
            self.queue.rejected.append(RejectedModel(name="{}x{}".format(*size), reason=f"It {violations[0]}."))
        return not violations

    def _estimate_fp32_latency(self, model: SearchModel) -> float:
        return model.latencies_ms[self._find_fastest_fp32_variant(model)]

    def _find_fastest_fp32_variant(self, model: SearchModel) -> Variant:
        variants = [variant for variant in model.latencies_ms if variant.precision == "fp32"]
        return min(variants, key=model.latencies_ms.__getitem__)

    def _meets_latency_in_fp32(self, model: SearchModel) -> bool:
        max_latency = self.options.max_latency
        latency_ms = self._estimate_fp32_latency(model) + self.queue.overhead_ms
        return max_latency is not None and is_within_latency(latency_ms * _TARGET_SPEEDUP_STEP, max_latency)

    def _plan_pruning(self, model: SearchModel) -> PruningPlan | None:
        """Return None if `model` already meets --max-latency."""
        if self._meets_latency_in_fp32(model):
            return None
        target_speedup = None
        if self.options.max_latency:
            # The target is for FP32, so that INT8 is not required, and can still bridge what pruning does not reach.
            available_ms = self.options.max_latency / LATENCY_MARGIN - self.queue.overhead_ms
            if available_ms > 0:
                step_count = math.ceil(
                    math.log(self._estimate_fp32_latency(model) / available_ms, _TARGET_SPEEDUP_STEP)
                )
                target_speedup = _TARGET_SPEEDUP_STEP ** (step_count + 1)
        # With --steps, the weights must not depend on which backend happened to be timed as the fastest.
        variant = self.loader.variants[0] if self.options.steps else self._find_fastest_fp32_variant(model)
        return PruningPlan(size=model.size, target=variant.backend.name, target_speedup=target_speedup)

    def _prune_model(self, plan: PruningPlan, state: bytes | None) -> None:
        """Add a model for each accepted trial."""
        unpruned_model = next(model for model in self.models if model.size == plan.size)
        context = unpruned_model.graph.static_context
        if problem := find_pruning_problem(context):
            self.notes.append(f"The model was not pruned, because {problem}.")
            return
        seconds = None
        if self.queue.time_budget.seconds:
            min_seconds = pruning.estimate_min_pruning_seconds(context)
            remaining_seconds = self.queue.time_budget.remaining_seconds
            evaluation_seconds = unpruned_model.budget.evaluation_seconds
            seconds = allocate_pruning_seconds(
                remaining_seconds, min_seconds, self.queue.export_seconds, evaluation_seconds
            )
            if seconds is None:
                self.notes.append("The model was not pruned, because --time-budget left too little time for a trial.")
                return
        request = PruningRequest(
            backend=get_backend(plan.target),
            max_drop=self.options.max_drop,
            seconds=seconds,
            step_count=self.options.steps,
            seed=self.options.seed,
            thread_count=self.queue.meter.thread_count,
            target_speedup=plan.target_speedup,
            state=state,
            save_state=partial(self.state_file.write_state, plan),
        )
        result = pruning.search_pruned_models(context, request, self.loader.progress)
        if result.report.interrupted:
            self.loader.progress("Interrupted. The same command resumes the search")
            raise KeyboardInterrupt
        self.pruning_report = result.report
        for index, trial in enumerate(result.report.trials):
            if trial.accepted:
                model = self._add_model(plan.size, trial.accuracy)
                model.trial = trial
                model.weights = pruning.get_trial_weights(result, index)
                model.estimate_latencies(unpruned_model)
