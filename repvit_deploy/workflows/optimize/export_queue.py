"""Exports the models of a search best first: the likely winner, and then the rest of the front while time remains."""

import math
import time
from dataclasses import dataclass, field

from repvit_deploy.core.errors import NOTHING_WRITTEN, DeployError
from repvit_deploy.core.spec import ProgressCallback
from repvit_deploy.evaluation.accuracy.shared_budget import TimeBudgetExceeded
from repvit_deploy.storage.optimize_report import RejectedModel
from repvit_deploy.workflows.export.checkpoint_stages import GraphArtifact
from repvit_deploy.workflows.optimize.models import ExportedModel, SearchModel, export_variant
from repvit_deploy.workflows.optimize.selection import (
    REPRODUCIBLE_TIE_FACTOR,
    Tradeoff,
    is_dominated,
    is_within_latency,
    rank_tradeoff,
    select_fastest,
)
from repvit_deploy.workflows.optimize.time_budget import TimeBudget
from repvit_deploy.workflows.optimize.timing import FINAL_SECONDS_PER_FILE, LatencyMeter
from repvit_deploy.workflows.optimize.variants import Variant

_ESTIMATE_ERROR = 1.05  # a model whose estimated latency is within this factor of the best one may still win
_INT8_DROP_FRACTION = 0.2  # the expected loss of INT8, as a fraction of the budget
_WRITE_FRACTION = 0.25  # of the duration of an export: what remains after the lowering
_MAX_USAGE_FOR_INT8 = 0.85  # a model that has used more of the budget in FP32 is not quantized
_FIRST_ATTEMPT_FRACTION = 0.6  # of the remaining time
# A compiled model has no cheap preview. Its lower precisions are assumed to be faster until they are timed.
_COMPILED_LATENCY_FACTORS = {"fp32": 1.0, "fp16": 0.7, "int8": 0.5}

Export = tuple[SearchModel, Variant]


def _has_accuracy_to_spare(export: Export) -> bool:
    model, variant = export
    return variant.precision != "int8" or model.budget_usage <= _MAX_USAGE_FOR_INT8


@dataclass
class ExportQueue:
    variants: list[Variant]
    meter: LatencyMeter
    time_budget: TimeBudget
    max_drop: float
    max_latency: float | None
    progress: ProgressCallback
    export_seconds: float = 0.0  # the expected duration of one export of a model that has not been lowered
    overhead_ms: float = 0.0  # of --frame and --nms, which a probe omits
    tradeoffs: dict[ExportedModel, Tradeoff] = field(default_factory=dict)  # the verified files; an exact one first
    rejected: list[RejectedModel] = field(default_factory=list)
    _attempts: set[Export] = field(default_factory=set)

    @property
    def tie_factor(self) -> float:
        return 1.0 if self.time_budget.seconds else REPRODUCIBLE_TIE_FACTOR

    @property
    def best_tradeoff(self) -> Tradeoff:
        return min(self.tradeoffs.values(), key=self._rank_tradeoff)

    @property
    def meets_latency(self) -> bool:
        return self.max_latency is not None and is_within_latency(self.best_tradeoff.latency_ms, self.max_latency)

    def export_exact_models(self, model: SearchModel, graph: GraphArtifact) -> None:
        """Export the fastest FP32 variant of the checkpoint at its own size, and one for each compiled target."""
        self._probe_model(model)
        variants = [variant for variant in self.variants if variant.precision == "fp32"]
        probed_latencies = {variant: model.latencies_ms[variant] for variant in variants if not variant.is_compiled}
        fastest_variant = select_fastest(probed_latencies, self.tie_factor) if probed_latencies else None
        self._attempts.update((model, variant) for variant in variants)
        for variant in variants:
            if variant in probed_latencies and variant is not fastest_variant:
                continue
            latency_ms = self._add_file(export_variant(model, variant, graph))
            if not variant.is_compiled:
                if variant.options.frame or variant.options.nms:
                    self.overhead_ms = max(latency_ms - model.latencies_ms[variant], 0)
                continue
            for other in self.variants:
                if other.backend is variant.backend:
                    model.latencies_ms[other] = latency_ms * _COMPILED_LATENCY_FACTORS[other.precision]

    def export_models(self, models: list[SearchModel]) -> None:
        """Export each variant of `models` that may win, and then those that may be on the front."""
        while export := self._select_export(models):
            model, variant = export
            may_win = self._may_win(export)
            if may_win and not model.is_probed:
                self._refine_estimates(model, models)
                continue
            if may_win and model.trial and not self._has_pruned_file():
                # FP32 is already known to be within the budget, so the search has a result if INT8 runs out of time.
                fp32_variants = [other for other in model.latencies_ms if other.precision == "fp32"]
                fp32_variant = min(fp32_variants, key=model.latencies_ms.__getitem__)
                if (model, fp32_variant) not in self._attempts:
                    variant = fp32_variant
            model.budget.deadline = self._get_deadline(may_win)
            if variant.precision == "int8" and any(self._is_int8_alternative(other, model) for other in models):
                # A search for the layers to keep in float can take all the time, and then fail.
                now = time.monotonic()
                model.budget.deadline = now + _FIRST_ATTEMPT_FRACTION * (model.budget.deadline - now)
            self._try_export(model, variant)

    def _is_int8_alternative(self, other: SearchModel, model: SearchModel) -> bool:
        exports = [(other, variant) for variant in other.latencies_ms if variant.precision == "int8"]
        return other is not model and any(export not in self._attempts and self._may_win(export) for export in exports)

    def _refine_estimates(self, model: SearchModel, models: list[SearchModel]) -> None:
        """Probe `model`. The fastest variant of a narrow model can differ from that of the checkpoint."""
        try:
            self._probe_model(model)
        except DeployError as error:
            self._reject_model(model.name, error)
            model.latencies_ms.clear()
            model.is_probed = True
            return
        for other in models:
            if not other.is_probed and bool(other.trial) == bool(model.trial):
                other.estimate_latencies(model)

    def _get_deadline(self, may_win: bool) -> float:
        """Leave time to benchmark and write the files."""
        final_seconds = FINAL_SECONDS_PER_FILE * (len(self.tradeoffs) + 1) + _WRITE_FRACTION * self.export_seconds
        return self.time_budget.get_deadline(allow_overtime=may_win) - final_seconds

    def _select_export(self, models: list[SearchModel]) -> Export | None:
        exports = [(model, variant) for model in models for variant in model.latencies_ms]
        exports = [export for export in exports if export not in self._attempts and _has_accuracy_to_spare(export)]
        exports = list(filter(self._has_time, exports))
        exports.sort(key=lambda export: self._rank_tradeoff(self._estimate_tradeoff(export)))
        return next(filter(self._may_win, exports), None) or next(filter(self._may_be_on_front, exports), None)

    def _has_time(self, export: Export) -> bool:
        may_win = self._may_win(export)
        if may_win and export[0].trial and not self._has_pruned_file():
            return True  # otherwise all the time that pruning took would be lost
        model = export[0]
        seconds = model.budget.evaluation_seconds + self.export_seconds * (_WRITE_FRACTION if model.is_probed else 1)
        return time.monotonic() + seconds < self._get_deadline(may_win)

    def _has_pruned_file(self) -> bool:
        return any(exported.model.trial for exported in self.tradeoffs)

    def _may_win(self, export: Export) -> bool:
        latency_ms, drop = self._estimate_tradeoff(export)
        if self.meets_latency and self._has_equivalent_file(export):
            return False  # another backend changes the latency, and not the accuracy
        optimistic_rank = self._rank_tradeoff(Tradeoff(latency_ms / (_ESTIMATE_ERROR * self.tie_factor), drop))
        return optimistic_rank < self._rank_tradeoff(self.best_tradeoff)

    def _may_be_on_front(self, export: Export) -> bool:
        if self._has_equivalent_file(export):
            return False
        return not is_dominated(self._estimate_tradeoff(export), self.tradeoffs.values())

    def _has_equivalent_file(self, export: Export) -> bool:
        model, variant = export
        return any(other.model is model and other.variant.precision == variant.precision for other in self.tradeoffs)

    def _estimate_tradeoff(self, export: Export) -> Tradeoff:
        model, variant = export
        int8_drop = _INT8_DROP_FRACTION * self.max_drop if variant.precision == "int8" else 0
        return Tradeoff(model.latencies_ms[variant] + self.overhead_ms, model.drop + int8_drop)

    def _rank_tradeoff(self, tradeoff: Tradeoff) -> tuple[float, ...]:
        return rank_tradeoff(tradeoff, self.max_latency)

    def _probe_model(self, model: SearchModel) -> None:
        variants = [variant for variant in self.variants if not variant.is_compiled]
        model.latencies_ms |= self.meter.probe_variants(model, variants)
        model.is_probed = True

    def _try_export(self, model: SearchModel, variant: Variant) -> None:
        name = f"{model.name}, {variant.name}"
        self.progress(f"Exporting {name}")
        self._attempts.add((model, variant))
        try:
            self._add_file(export_variant(model, variant))
        except TimeBudgetExceeded:
            self.rejected.append(RejectedModel(name=name, reason="The time budget ended before it met --max-drop."))
        except DeployError as error:  # the other variants and the exact model remain valid results
            self._reject_model(name, error)
        finally:
            model.budget.deadline = math.inf

    def _reject_model(self, name: str, error: DeployError) -> None:
        self.rejected.append(RejectedModel(name=name, reason=str(error).partition(NOTHING_WRITTEN)[0].strip()))

    def _add_file(self, exported: ExportedModel) -> float:
        latency_ms = self.meter.measure_file(exported)
        self.tradeoffs[exported] = Tradeoff(latency_ms, exported.accuracy.drop)
        return latency_ms
