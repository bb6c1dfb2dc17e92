"""Search for the cheapest model within the accuracy budget.

The descent prunes in steps, with a short distillation after each. It does not wait for a model to be accepted: it
continues while longer training is projected to bring the model within the budget. The rest of the budget goes to long
distillations, because a small model trains fast. Every decision follows from `trials`, so a search can resume.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import combinations

from repvit_deploy.evaluation.accuracy.budget import compute_budget_usage
from repvit_deploy.frontend.pruning.budget import Budget, BudgetExhausted
from repvit_deploy.frontend.pruning.channel_pruner import ChannelPruner
from repvit_deploy.frontend.pruning.distillation import Distiller
from repvit_deploy.frontend.pruning.network import PrunedModel
from repvit_deploy.frontend.pruning.search_state import Trial
from repvit_deploy.storage.manifest import Accuracy

# Fractions of the budget.
_DESCENT_FRACTION = 0.42
_SHORT_DISTILLATION_FRACTION = 0.035
_LAST_DISTILLATION_FRACTION = 0.28  # a distillation that starts with less than this left takes all of it
_MIN_DISTILLATION_FRACTION = 0.01
# Fractions of what is left.
_LONG_DISTILLATION_SHARE = 0.62
_CONTINUATION_SHARE = 0.3

# The fraction of the cost that a step retains, by the largest usage after a long distillation that allows it.
_STEP_FRACTIONS = ((0.2, 0.64), (0.7, 0.74), (math.inf, 0.85))
_MAX_STEP_FRACTION = 0.95
_MAX_DESCENT_STEP_FRACTION = 0.9
_MAX_DESCENT_FAILURE_COUNT = 2
_RELU_COST_THRESHOLD = 0.55  # a model that can be pruned this far has the spare capacity for ReLU

# A long distillation divides the usage by about this. With labels it gains more, because a model that deviates from
# the checkpoint can be as accurate.
_LABELED_RECOVERY_FACTOR = 3.3
_UNLABELED_RECOVERY_FACTOR = 1.4
_MAX_USAGE_TO_CONTINUE = 1.3  # after a long distillation
_SIMILAR_LOSS_RATIO = 1.15
_SPEEDUP_MARGIN = 0.97


@dataclass
class PruningSearch:
    pruner: ChannelPruner
    distiller: Distiller
    measure_accuracy: Callable[[PrunedModel], Accuracy]
    measure_speedup: Callable[[PrunedModel], float]
    save_trials: Callable[[list[Trial]], None]
    budget: Budget
    max_drop: float
    usable_fraction: float  # of the accuracy budget
    target_speedup: float | None = None
    trials: list[Trial] = field(default_factory=list)
    is_interrupted: bool = False
    _evaluation_fraction: float = 0.0  # of the budget, that the last evaluation took
    _pruning_fraction: float = 0.0

    def generate_trials(self) -> None:
        """Extend `trials` until the search converges, the budget is exhausted, or the user presses Ctrl-C."""
        try:
            while self._is_descending() and self._run_pruning_step(is_long=False):
                pass
            while self._get_available_fraction() > _MIN_DISTILLATION_FRACTION and self._run_long_distillation():
                pass
        except BudgetExhausted:
            pass
        except KeyboardInterrupt:
            self.is_interrupted = True

    def _is_descending(self) -> bool:
        if self.budget.used_fraction >= _DESCENT_FRACTION or any(trial.is_long for trial in self.trials):
            return False
        # Once a model is promising, more failures would take time from its long distillation.
        failure_count = sum(not self._is_promising(trial) for trial in self.trials)
        return failure_count < _MAX_DESCENT_FAILURE_COUNT or failure_count == len(self.trials)

    def _run_long_distillation(self) -> bool:
        """Distill the cheapest promising model, after pruning it if it is accepted. Return False if nothing is left."""
        trial = self._find_promising_trial()
        if (trial is None or trial.is_accepted) and self._run_pruning_step(is_long=True):
            return True
        if trial is None or (trial.is_accepted and trial.is_long):
            return False
        self._add_trial(trial.model, is_long=True, is_continued=trial.is_long)
        return True

    def _run_pruning_step(self, is_long: bool) -> bool:
        """Add a trial that is cheaper than the cheapest promising one. Return False if there is none to try."""
        if self._get_available_fraction() < 1.5 * self._pruning_fraction:
            return False
        source = self._find_promising_trial()
        if source and self._is_fast_enough(source):
            return False
        model = source.model if source else self.pruner.unpruned_model
        cost = source.cost if source else 1.0
        step_fraction = self._select_step_fraction(source)
        has_converged = step_fraction > (
            _MAX_STEP_FRACTION if is_long or self.target_speedup else _MAX_DESCENT_STEP_FRACTION
        )
        is_relu_untried = self.pruner.has_smooth_activations and not any(trial.model.use_relu for trial in self.trials)
        if is_relu_untried and (has_converged or cost <= _RELU_COST_THRESHOLD):
            self.budget.report_progress("trying ReLU")
            self._add_trial(self.pruner.convert_to_relu(model), is_long)
            return True
        if has_converged:
            return False
        self.budget.report_progress(f"trying {cost * step_fraction:.0%} of the cost")
        start_fraction = self.budget.used_fraction
        pruned_model = self.pruner.prune_model(model, step_fraction)
        self._pruning_fraction = self.budget.used_fraction - start_fraction
        pruned_cost = self.pruner.compute_relative_cost(pruned_model)
        # Channels are pruned in blocks, so a smaller step can give a model that has already been tried.
        is_repeated = any(trial.architecture == (pruned_cost, model.use_relu) for trial in self.trials)
        if is_repeated or pruned_cost > cost * math.sqrt(_MAX_STEP_FRACTION):
            return False
        self._add_trial(pruned_model, is_long)
        return True

    def _select_step_fraction(self, source: Trial | None) -> float:
        """The step stops halfway to a cheaper model that has failed, and does not overshoot `target_speedup`."""
        usage = self._project_usage(source) if source else 0.0
        step_fraction = next(fraction for max_usage, fraction in _STEP_FRACTIONS if usage <= max_usage)
        cost = source.cost if source else 1.0
        use_relu = bool(source and source.model.use_relu)
        failed_costs = [trial.cost for trial in self.trials if trial.cost < cost and trial.model.use_relu == use_relu]
        if failed_costs:
            step_fraction = max(step_fraction, math.sqrt(max(failed_costs) / cost))
        if self.target_speedup:
            speedup = self.measure_speedup(source.model) if source else 1.0
            required_fraction = _SPEEDUP_MARGIN * speedup / self.target_speedup
            step_fraction = max(step_fraction, min(required_fraction, _MAX_STEP_FRACTION))
        return step_fraction

    def _add_trial(self, model: PrunedModel, is_long: bool, is_continued: bool = False) -> None:
        cost = self.pruner.compute_relative_cost(model)
        if not is_long and self.budget.step_count == 0:
            # The first steps often need only the refit, and a model that is still large trains slowly.
            trial = self._evaluate_model(model, cost, self.distiller.compute_validation_loss(model), is_long)
            if trial.is_accepted:
                self._store_trial(trial)
                return
        fraction = self._get_available_fraction()
        if not is_long:
            fraction = min(fraction, _SHORT_DISTILLATION_FRACTION)
        elif is_continued:
            fraction *= _CONTINUATION_SHARE
        elif fraction > _LAST_DISTILLATION_FRACTION:
            fraction *= _LONG_DISTILLATION_SHARE
        self.budget.report_progress(f"distilling the model at {cost:.0%} of the cost")
        model, loss = self.distiller.distill_model(model, cost, fraction, is_continued)
        self._store_trial(self._evaluate_model(model, cost, loss, is_long))

    def _evaluate_model(self, model: PrunedModel, cost: float, loss: float, is_long: bool) -> Trial:
        start_fraction = self.budget.used_fraction
        accuracy = self.measure_accuracy(model)
        usage = compute_budget_usage(accuracy, self.max_drop) / self.usable_fraction
        self._evaluation_fraction = self.budget.used_fraction - start_fraction
        return Trial(model=model, cost=cost, loss=loss, accuracy=accuracy, usage=usage, is_long=is_long)

    def _store_trial(self, trial: Trial) -> None:
        self.trials.append(trial)
        self.save_trials(self.trials)

    def _find_promising_trial(self) -> Trial | None:
        """Return the cheapest trial that is accepted or projected to be. ReLU is cheaper at an equal modeled cost."""
        latest_trials = {trial.architecture: trial for trial in self.trials}
        promising_trials = [trial for trial in latest_trials.values() if self._is_promising(trial)]
        promising_trials += [trial for trial in self.trials if trial.is_accepted]
        return min(
            promising_trials,
            key=lambda trial: (trial.cost, not trial.model.use_relu, not trial.is_accepted, trial.loss),
            default=None,
        )

    def _is_promising(self, trial: Trial) -> bool:
        if trial.is_long:
            long_count = sum(other.is_long and other.architecture == trial.architecture for other in self.trials)
            return long_count == 1 and trial.usage <= _MAX_USAGE_TO_CONTINUE
        return self._project_usage(trial) <= 1

    def _project_usage(self, trial: Trial) -> float:
        """Estimate the usage of `trial` after a long distillation. One that failed makes the estimate cautious."""
        if trial.is_long:
            return trial.usage
        has_labels = bool(trial.accuracy.drops_by_class)
        recovery_factor = _LABELED_RECOVERY_FACTOR if has_labels else _UNLABELED_RECOVERY_FACTOR
        for before, after in combinations(self.trials, 2):
            if before.architecture == after.architecture and not before.is_long and after.usage > 1:
                recovery_factor = min(recovery_factor, max(self._smooth_usage(before) / after.usage, 1))
        return self._smooth_usage(trial) / recovery_factor

    def _smooth_usage(self, trial: Trial) -> float:
        """Average out the noise of validation, over the trials whose distillation loss is near that of `trial`."""
        usages = [
            other.usage * trial.loss / other.loss
            for other in self.trials
            if not other.is_long and other.loss / _SIMILAR_LOSS_RATIO < trial.loss < other.loss * _SIMILAR_LOSS_RATIO
        ]
        return statistics.fmean(usages or [trial.usage])

    def _is_fast_enough(self, trial: Trial) -> bool:
        return self.target_speedup is not None and self.measure_speedup(trial.model) >= self.target_speedup

    def _get_available_fraction(self) -> float:
        """Return the remaining budget, less what the evaluation of one more model needs."""
        return self.budget.remaining_fraction - self._evaluation_fraction
