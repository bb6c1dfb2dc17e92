"""The rules of `optimize` that need no export: selection, input sizes, budgets, stored state and options."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from helpers import save_images

from repvit_deploy import UserError, optimize_model
from repvit_deploy.core.errors import AccuracyBudgetExceeded
from repvit_deploy.core.options.base import LoadOptions
from repvit_deploy.core.options.optimize import OptimizeOptions
from repvit_deploy.core.spec import ModelSpec, Preprocessing, ignore_progress
from repvit_deploy.data.dataset import open_dataset
from repvit_deploy.evaluation.accuracy.budget import is_within_budget
from repvit_deploy.evaluation.accuracy.shared_budget import SharedBudget
from repvit_deploy.frontend.checkpoint.model import load_model
from repvit_deploy.frontend.runners.cpu import TorchRunner
from repvit_deploy.workflows.optimize import export_queue
from repvit_deploy.workflows.optimize.durations import allocate_pruning_seconds
from repvit_deploy.workflows.optimize.input_size import list_input_sizes, measure_content_size
from repvit_deploy.workflows.optimize.models import ExportedModel, SearchModel
from repvit_deploy.workflows.optimize.search_state import PruningPlan, SearchStateFile
from repvit_deploy.workflows.optimize.selection import Tradeoff, is_dominated, is_within_latency, select_best
from repvit_deploy.workflows.optimize.time_budget import TimeBudget
from repvit_deploy.workflows.optimize.variants import list_variants

DETECTOR_SPEC = ModelSpec("detect", (320, 320), stride=32, preprocessing=Preprocessing("letterbox"))
TRADEOFFS = {"fast": Tradeoff(2, 0.9), "middle": Tradeoff(4.8, 0.3), "exact": Tradeoff(10, 0)}


@pytest.mark.parametrize(
    ("max_latency", "expected"), [(None, "fast"), (20, "exact"), (6, "middle"), (5, "fast"), (1, "fast")]
)
def test_best_model_is_the_fastest_or_the_most_accurate_within_the_latency_and_its_margin(max_latency, expected):
    assert select_best(TRADEOFFS, "exact", max_latency, tie_factor=1) == expected


def test_latency_just_below_the_limit_lacks_the_margin():
    assert is_within_latency(9, 10)
    assert not is_within_latency(9.9, 10)


def test_exact_model_wins_unless_a_lossy_one_is_clearly_faster():
    assert select_best({"lossy": Tradeoff(9.8, 0.5), "exact": Tradeoff(10, 0)}, "exact", None, 1) == "exact"
    assert select_best({"lossy": Tradeoff(9, 0.5), "exact": Tradeoff(10, 0)}, "exact", None, 1) == "lossy"


@pytest.mark.parametrize(("second_ms", "expected"), [(4.9, "first"), (5.1, "first"), (4, "second")])
def test_tie_factor_makes_the_winner_independent_of_timing_noise(second_ms, expected):
    tradeoffs = {"first": Tradeoff(5, 0.5), "second": Tradeoff(second_ms, 0.5), "exact": Tradeoff(10, 0)}
    assert select_best(tradeoffs, "exact", None, tie_factor=1.1) == expected


def test_front_excludes_only_a_model_that_is_no_faster_and_no_more_accurate():
    assert not any(is_dominated(tradeoff, TRADEOFFS.values()) for tradeoff in TRADEOFFS.values())
    assert is_dominated(Tradeoff(5, 0.4), TRADEOFFS.values())


def test_rectangle_has_the_aspect_ratio_of_the_images_or_of_the_frame(tmp_path):
    dataset = open_dataset(save_images(tmp_path / "landscape", 6, (48, 64)))
    sizes = list_input_sizes(DETECTOR_SPEC, measure_content_size(DETECTOR_SPEC, dataset, None))
    assert sizes[:3] == [(256, 320), (224, 288), (192, 256)]
    assert list_input_sizes(DETECTOR_SPEC, measure_content_size(DETECTOR_SPEC, dataset, (720, 1280)))[0] == (192, 320)


def test_rectangle_is_the_square_if_some_images_are_portraits(tmp_path):
    save_images(tmp_path / "mixed" / "landscape", 12, (48, 64))
    save_images(tmp_path / "mixed" / "portrait", 2, (64, 48))
    assert measure_content_size(DETECTOR_SPEC, open_dataset(tmp_path / "mixed"), None) == (320, 320)


def test_size_is_not_searched_if_the_outputs_can_depend_on_it():
    assert list_input_sizes(ModelSpec("classify", (224, 224)), (224, 224))[:3] == [(224, 224), (192, 192), (160, 160)]
    assert list_input_sizes(ModelSpec("other", (224, 224)), (224, 224)) == [(224, 224)]


def test_shared_budget_rejects_the_loss_of_a_smaller_input_that_its_own_reference_would_hide(classifier):
    model = load_model(classifier.checkpoint_path, LoadOptions(normalize="none"))
    dataset = open_dataset(classifier.data)
    runner = TorchRunner(model.module)
    small_spec = replace(model.spec, imgsz=(8, 8))

    def measure_at(reference_spec, spec):
        budget = SharedBudget(reference_spec, dataset, runner, calibration_count=128, max_drop=2)
        return budget.create_validator(spec).measure_accuracy(TorchRunner(model.module))

    assert is_within_budget(measure_at(small_spec, small_spec), 2)
    assert measure_at(model.spec, small_spec).drop > 10


def test_short_time_budget_names_a_minimum_that_is_accepted():
    with pytest.raises(UserError, match=r"--time-budget 10 is too short .* The minimum is 135 seconds"):
        TimeBudget(10).require_seconds(100)
    TimeBudget(135).require_seconds(120)
    TimeBudget(None).require_seconds(1e9)


def test_pruning_gets_the_time_that_its_exports_leave():
    assert allocate_pruning_seconds(600, min_seconds=20, export_seconds=10, evaluation_seconds=5) == 565
    assert allocate_pruning_seconds(45, min_seconds=20, export_seconds=10, evaluation_seconds=5) == 20
    assert allocate_pruning_seconds(25, min_seconds=20, export_seconds=10, evaluation_seconds=5) is None


def test_state_file_is_read_back_unless_it_is_damaged(tmp_path):
    state_file = SearchStateFile(tmp_path / "run" / "optimize.state")
    assert state_file.read_state() is None
    plan = PruningPlan(size=(256, 320), target="ort", target_speedup=None)
    state_file.write_state(plan, b"first\nsecond")
    assert state_file.read_state() == (plan, b"first\nsecond")
    for length in (-1, 10):
        state_file.path.write_bytes(state_file.path.read_bytes()[:length])
        assert state_file.read_state() is None


def list_exports(monkeypatch, int8_factor, failing_names=(), time_budget=None):
    """Run the queue on two pruned models, with fake exports and timings. Return the exports in their order."""
    fp32, int8 = list_variants(OptimizeOptions(data="unused", target="ort"))
    budget = SimpleNamespace(evaluation_seconds=0)
    models = []
    for cost, drop in [(1, 0), (0.3, 0.2), (0.2, 0.6)]:
        trial = SimpleNamespace(cost=cost, speedup=SimpleNamespace(value=1 / cost)) if cost < 1 else None
        latencies_ms = {fp32: 10 * cost, int8: 7 * cost}
        models.append(SearchModel(None, budget, (64, 64), drop, drop, trial, latencies_ms=latencies_ms))
    names = []

    def export_variant(model, variant):
        names.append(f"{model.trial.cost if model.trial else 1} {variant.precision}")
        if names[-1] in failing_names:
            raise AccuracyBudgetExceeded("over the budget")
        drop = model.drop + (0.2 if variant is int8 else 0)
        return ExportedModel(model, variant, None, SimpleNamespace(drop=drop), is_exact=False)

    def probe_variants(model, variants):
        return {fp32: model.latencies_ms[fp32], int8: int8_factor * model.latencies_ms[fp32]}

    def measure_file(exported):
        return probe_variants(exported.model, [])[exported.variant]

    monkeypatch.setattr(export_queue, "export_variant", export_variant)
    meter = SimpleNamespace(probe_variants=probe_variants, measure_file=measure_file)
    queue = export_queue.ExportQueue([fp32, int8], meter, TimeBudget(time_budget or 1000), 1, None, ignore_progress)
    queue.tradeoffs[ExportedModel(models[0], fp32, None, None, is_exact=True)] = Tradeoff(10, 0)
    queue.export_seconds = 100
    queue.export_models(models)
    return names


def test_queue_exports_the_likely_winner_first_and_then_the_front(monkeypatch):
    assert list_exports(monkeypatch, int8_factor=0.7) == ["0.2 fp32", "0.2 int8", "0.3 int8", "0.3 fp32"]


def test_queue_does_not_quantize_a_pruned_model_whose_probe_is_slower(monkeypatch):
    assert list_exports(monkeypatch, int8_factor=1.5) == ["0.2 fp32", "0.3 fp32"]


def test_queue_quantizes_the_next_model_if_the_fastest_exceeds_the_budget(monkeypatch):
    names = list_exports(monkeypatch, int8_factor=0.5, failing_names=["0.2 int8"])
    assert names[:3] == ["0.2 fp32", "0.2 int8", "0.3 int8"]


def test_queue_without_time_still_exports_one_pruned_model(monkeypatch):
    assert list_exports(monkeypatch, int8_factor=0.7, time_budget=1) == ["0.2 fp32"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "Add --data"),
        ({"steps": 10, "time_budget": 100}, "--steps replaces --time-budget"),
        ({"target": ["ort", "tvm"]}, "There is no target 'tvm'"),
        ({"max_latency": 0}, "--max-latency should be greater than 0"),
        ({"conf": 0.5}, "need --nms"),
    ],
)
def test_invalid_options_are_rejected(checkpoint, images, options, message):
    with pytest.raises(UserError, match=message):
        optimize_model(checkpoint, **{"data": images} | options)


def test_foreign_file_with_the_name_of_the_report_is_rejected_before_the_search(checkpoint, images, tmp_path):
    (tmp_path / "optimize.json").write_text("mine")
    with pytest.raises(UserError, match="is not one of our reports"):
        optimize_model(checkpoint, data=images, out=tmp_path)
    assert (tmp_path / "optimize.json").read_text() == "mine"


def test_target_takes_a_name_or_a_list():
    assert OptimizeOptions(data="unused", target="ort").target == ["ort"]
    assert OptimizeOptions(data="unused", target=("openvino", "ort", "ort")).target == ["openvino", "ort"]
