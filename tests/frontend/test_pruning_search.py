"""The schedule of the pruning search, on a simulated model whose loss follows from its cost and its training."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from repvit_deploy import UserError, export_model
from repvit_deploy.backends.registry import get_backend
from repvit_deploy.core.spec import ignore_progress
from repvit_deploy.frontend.pruning import pruner
from repvit_deploy.frontend.pruning.budget import StepBudget
from repvit_deploy.frontend.pruning.cost_measurement import fit_cost_coefficients, measure_cost_coefficients
from repvit_deploy.frontend.pruning.cost_model import CostCoefficients
from repvit_deploy.frontend.pruning.request import PruningRequest
from repvit_deploy.frontend.pruning.search import PruningSearch
from repvit_deploy.frontend.pruning.trials import select_reported_trials
from repvit_deploy.storage.manifest import Accuracy

STEP_COUNT = 10_000


@dataclass(frozen=True)
class FakeModel:
    cost: float = 1.0
    use_relu: bool = False
    step_count: int = 0  # since the last change of the architecture


@dataclass
class FakeTrainer:
    """After 3000 steps, a model at `limit_cost` loses one point."""

    limit_cost: float
    relu_loss: float
    budget: StepBudget
    has_smooth_activations = True
    unpruned_model = FakeModel()

    def compute_relative_cost(self, model):
        return model.cost

    def prune_model(self, model, cost_fraction):
        return replace(model, cost=model.cost * cost_fraction, step_count=0)

    def convert_to_relu(self, model):
        return replace(model, use_relu=True, step_count=0)

    def compute_validation_loss(self, model):
        final_loss = (1 / model.cost - 1) / (1 / self.limit_cost - 1) + self.relu_loss * model.use_relu
        return final_loss * (3050 / (model.step_count + 50)) ** 0.15

    def distill_model(self, model, relative_cost, budget_fraction, is_continued):
        step_count = round(budget_fraction * STEP_COUNT)
        self.budget.step_count += step_count
        model = replace(model, step_count=model.step_count + step_count)
        return model, self.compute_validation_loss(model)

    def measure_accuracy(self, model):
        value = 60 - self.compute_validation_loss(model)
        return Accuracy(metric="mAP50-95", image_count=100, reference=60, value=value, score_drift=0)


def create_search(limit_cost, relu_loss=0.0, **settings):
    budget = StepBudget(STEP_COUNT, ignore_progress)
    trainer = FakeTrainer(limit_cost, relu_loss, budget)
    return PruningSearch(
        pruner=trainer,
        distiller=trainer,
        measure_accuracy=trainer.measure_accuracy,
        measure_speedup=lambda model: model.cost**-0.9,
        budget=budget,
        max_drop=1,
        usable_fraction=1,
        **{"save_trials": lambda trials: None} | settings,
    )


def find_cheapest_accepted_trial(search):
    search.generate_trials()
    assert search.budget.step_count <= STEP_COUNT
    return [trial for trial in select_reported_trials(search.trials) if trial.is_accepted][-1]


@pytest.mark.parametrize("limit_cost", [0.05, 0.1, 0.2, 0.35, 0.6, 0.8])
def test_search_finds_the_cost_at_which_the_budget_is_used(limit_cost):
    trial = find_cheapest_accepted_trial(create_search(limit_cost))
    assert trial.accuracy.drop <= 1
    assert trial.cost < 1.2 * limit_cost


def test_search_abandons_relu_that_training_does_not_recover():
    trial = find_cheapest_accepted_trial(create_search(0.2, relu_loss=3))
    assert not trial.model.use_relu
    assert trial.cost < 0.25


def test_search_accepts_nothing_for_a_model_without_spare_capacity():
    search = create_search(0.995, relu_loss=3)
    search.generate_trials()
    assert search.trials
    assert not any(trial.is_accepted for trial in search.trials)


def test_search_with_target_speedup_prunes_no_further_and_trains_the_result():
    trial = find_cheapest_accepted_trial(create_search(0.05, target_speedup=3))
    assert 3 <= trial.cost**-0.9 < 3.3
    assert trial.model.step_count > 0.5 * STEP_COUNT


def test_resumed_search_gives_the_trials_of_an_uninterrupted_one():
    def interrupt_after_five_trials(trials):
        if len(trials) == 5:
            raise KeyboardInterrupt

    uninterrupted_search = create_search(0.1)
    uninterrupted_search.generate_trials()
    interrupted_search = create_search(0.1, save_trials=interrupt_after_five_trials)
    interrupted_search.generate_trials()
    assert interrupted_search.is_interrupted

    resumed_search = create_search(0.1, trials=interrupted_search.trials)
    resumed_search.budget.add_usage(0, interrupted_search.budget.step_count)
    resumed_search.generate_trials()

    assert [trial.model for trial in resumed_search.trials] == [trial.model for trial in uninterrupted_search.trials]


def test_cost_coefficients_are_recovered_from_latencies():
    work = np.array([[1, 1e3, 3e4, 0], [1, 6e4, 2e6, 0], [1, 2e4, 2e7, 0], [1, 3e4, 0, 6e5]])
    latencies = work @ [4e5, 50, 1, 7] * 1e-8

    coefficients = fit_cost_coefficients(work, latencies, 2, 16)

    assert vars(coefficients) == pytest.approx(vars(CostCoefficients(16, 2e5, 50, 7)))
    assert fit_cost_coefficients(work, latencies[::-1], 1, 16) == CostCoefficients(16)


def test_cost_probes_run_on_the_target():
    coefficients = measure_cost_coefficients(PruningRequest(get_backend("ort"), 1), 1, 8)
    assert coefficients.channel_alignment == 8
    assert coefficients.launch_cost > 0


def test_time_budget_below_one_trial_is_rejected_before_the_search(detector, monkeypatch):
    monkeypatch.setattr(pruner, "prune_model", lambda *_: pytest.fail("The search started."))
    with pytest.raises(UserError, match=r"One pruning trial .* --prune-seconds is 0\.1"):
        export_model(detector.checkpoint_path, prune=True, prune_seconds=0.1, data=detector.data)


@pytest.mark.slow
def test_step_count_and_seed_determine_the_weights(classifier):
    def prune_classifier(run_name, seed):
        options = {"data": classifier.images, "task": "classify", "max_drop": 3, "out": run_name}
        run = export_model(classifier.checkpoint_path, prune=True, prune_steps=150, seed=seed, **options)
        assert run.path.name == "model.pruned.onnx"
        return (run.folder / "pruned.safetensors").read_bytes()

    assert prune_classifier("first", 0) == prune_classifier("second", 0) != prune_classifier("third", 1)
