"""`optimize` from a checkpoint to a run, on the tiny trained models."""

import json
import re
import textwrap
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from repvit_deploy import CheckFailed, Predictor, UserError, export_model, optimize_model
from repvit_deploy.evaluation.accuracy.budget import is_within_budget
from repvit_deploy.storage.optimize_report import OptimizeReport
from repvit_deploy.workflows.optimize import timing
from repvit_deploy.workflows.optimize.search_state import SearchStateFile


@pytest.fixture(autouse=True)
def _shorten_timing(monkeypatch):
    monkeypatch.setattr(timing, "_COMPARISON_SECONDS", 0)
    monkeypatch.setattr(timing, "FINAL_SECONDS_PER_FILE", 0)


def optimize_classifier(classifier, **options):
    defaults = {"normalize": "none", "target": "ort", "threads": 1, "out": "run", "max_drop": 5}
    return optimize_model(classifier.checkpoint_path, data=classifier.data, **defaults | options)


def get_first_image(model):
    return next(model.images.rglob("*.png"))


def test_exact_model_that_meets_the_latency_wins_and_the_printed_code_runs_it(classifier, cli):
    options = ["--normalize", "none", "--target", "ort", "--threads", 1, "-o", "run", "--json", "report.json"]
    output = cli("optimize", classifier.checkpoint_path, "--data", classifier.data, "--max-latency", 1000, *options)
    report = OptimizeReport.read(Path("report.json"))
    assert report.winner == "model.onnx"
    assert [(model.exact, model.accuracy.drop) for model in report.models] == [(True, 0)]
    assert report.pruning is None
    assert Path("run/optimize.svg").is_file()

    Image.open(get_first_image(classifier)).save("image.jpg")
    variables = {}
    exec(textwrap.dedent("\n".join(re.findall(r"^    .*", output, re.MULTILINE))), variables)
    assert variables["prediction"].probabilities.shape == (3,)


def test_short_time_budget_is_rejected_before_any_export(classifier):
    steps = []
    with pytest.raises(UserError, match=r"The minimum is \d+ seconds"):
        optimize_classifier(classifier, time_budget=0.5, progress=steps.append)
    assert not any("ONNX" in step for step in steps)
    assert not Path("run").exists()


@pytest.mark.slow
def test_unreachable_latency_fails_and_names_the_closest_model(classifier):
    with pytest.raises(CheckFailed, match=r"No model meets both .* The closest is run.model") as error:
        optimize_classifier(classifier, max_latency=1e-6, steps=10)
    run = error.value.run
    assert json.loads(Path("run/optimize.json").read_text())["winner"] is None
    assert run.path.name == min(run.report.models, key=lambda model: model.latency_ms).file


@pytest.mark.slow
def test_search_with_a_step_count_is_reproducible(classifier):
    runs = [optimize_classifier(classifier, steps=20, seed=3, max_drop=30, out=out) for out in ("first", "second")]
    first_trials, second_trials = (
        [(trial.cost, trial.accuracy.value) for trial in run.report.pruning.trials] for run in runs
    )
    assert first_trials == second_trials != []


@pytest.mark.slow
def test_interrupted_search_resumes_after_its_stored_trial(classifier, monkeypatch):
    write_state = SearchStateFile.write_state
    interrupted_steps, resumed_steps = [], []

    def write_and_interrupt(*arguments):
        write_state(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(SearchStateFile, "write_state", write_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            optimize_classifier(classifier, steps=20, max_drop=30, progress=interrupted_steps.append)
    assert len(list(Path("run").glob("*.state"))) == 1
    run = optimize_classifier(classifier, steps=20, max_drop=30, progress=resumed_steps.append)

    assert run.report.resumed
    assert run.report.pruning.trials
    assert not list(Path("run").glob("*.state"))
    assert next(step for step in interrupted_steps if "trying" in step) not in resumed_steps


@pytest.mark.slow
def test_rectangular_images_give_a_rectangular_winner_and_earlier_files_are_retained(detector, tmp_path, cli):
    (tmp_path / "wide").mkdir()
    for index, path in enumerate(sorted(detector.images.rglob("*.png"))):
        Image.open(path).crop((0, 16, 64, 48)).save(tmp_path / "wide" / f"{index}.png")
    earlier_run = export_model(detector.checkpoint_path, out="run", input="uint8")
    earlier_content = earlier_run.path.read_bytes()

    run = optimize_model(detector.checkpoint_path, data="wide", out="run", threads=1, steps=5, max_drop=100)
    assert (run.folder / run.renamed_files["model.onnx"]).read_bytes() == earlier_content
    assert run.report.reference_size == (64, 64)
    winner = next(model for model in run.report.models if model.file == run.path.name)
    assert winner.size[0] == 32
    with Predictor("run") as predictor:
        assert (predictor.model_file.path, predictor.model_file.target) == (run.path.resolve(), winner.target)
    for model in run.report.models:
        assert is_within_budget(model.accuracy, 100)
        if model.on_front or model.exact:
            with Predictor(run.folder / model.file) as predictor:
                assert predictor.spec.imgsz == model.size
    cli("bench", "run", "--seconds", 0)

    # The run's size is now the winner's, and the reference must still be the checkpoint's own.
    second_run = optimize_model("run", data="wide", threads=1, target="ort", max_drop=0)
    assert [(model.exact, model.size) for model in second_run.report.models] == [(True, (64, 64))]


@pytest.mark.slow
def test_frame_and_nms_are_in_the_winner(detector):
    options = {"frame": "96x96", "nms": True, "target": "ort", "threads": 1, "steps": 5, "max_drop": 30}
    run = optimize_model(detector.checkpoint_path, data=detector.data, out="run", **options)
    assert len(run.report.models) > 1
    for model in run.report.models:
        if model.file:
            metadata = run.manifest.artifacts[model.file].onnx.metadata
            assert (metadata.input.size, metadata.nms.in_graph) == ((96, 96), True)
    frame = np.asarray(Image.open(get_first_image(detector)).resize((96, 96)))[..., ::-1]
    assert len(Predictor(run.path).predict_image(frame).boxes) > 0


@pytest.mark.slow
def test_compiled_target_returns_its_compiled_model(classifier):
    pytest.importorskip("pnnx")
    run = optimize_classifier(classifier, target="ncnn", steps=5, max_drop=30)
    assert list(run.path.glob("*.param"))
    assert Predictor("run").predict_image(get_first_image(classifier)).probabilities.shape == (3,)
