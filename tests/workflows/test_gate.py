"""The gate on real files and profiles. Latencies are faked, so that no test depends on the clock."""

import json
from itertools import cycle
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest
import torch
from helpers import create_conv, create_tiny_classifier

from repvit_deploy import bench, export_model
from repvit_deploy.evaluation.latency.worker import WorkerResult, run_in_subprocess
from repvit_deploy.storage.reports import GateReport
from repvit_deploy.workflows import gate as gate_module


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A directory with the runs `old` and `new`, their checkpoints, and the bench report `old.json`."""
    directory = tmp_path_factory.mktemp("gate")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        for name, width in (("old", 16), ("new", 32)):
            torch.save(create_tiny_classifier(width=width), f"{name}.pt")
            export_model(f"{name}.pt", imgsz=32, out=name)
        bench("old/model.onnx", seconds=0, threads=1, device="cpu").save(Path("old.json"))
    return directory


@pytest.fixture
def latencies(monkeypatch):
    """The fake call durations in seconds, by run directory name. Successive processes cycle through each list."""
    durations = {"old": [0.010], "new": [0.010]}

    def run_fake_worker(request):
        if request.seconds is None:
            return run_in_subprocess(request)
        rounds = []
        for model_file in request.model_files:
            queue = durations.get(model_file.path.parent.name, [0.010])
            queue.append(queue.pop(0))
            rounds.append([[queue[0]]] * 4)
        return WorkerResult(rounds=rounds)

    monkeypatch.setattr(gate_module, "run_in_subprocess", run_fake_worker)
    return durations


def run_gate(cli, *arguments, code):
    return cli("gate", *arguments, "--device", "cpu", "--time-budget", 0, code=code)


def test_gate_attributes_subprocess_timings_to_the_right_model(cli):
    """The candidate has 4,000 times the FLOPs, which no load on the machine can hide."""
    for name, width in (("light", 1), ("heavy", 128)):
        model = torch.nn.Sequential(create_conv(3, width), torch.nn.ReLU(), create_conv(width, width))
        torch.save(model, f"{name}.pt")
    assert "FAIL" in cli("gate", "light.pt", "heavy.pt", "--imgsz", 96, "--device", "cpu", "--json", "a.json", code=1)
    report = GateReport.read(Path("a.json"))
    assert report.processes >= 4
    assert report.candidate.signals.flops > 1000 * report.baseline.signals.flops
    assert report.candidate.cuda_graph is None


def test_gate_reports_regression_in_every_format(runs, cli, latencies, monkeypatch):
    latencies["new"] = [0.012]
    Path("summary.md").write_text("earlier step")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    report_flags = "--json", "a.json", "--junit", "a.xml", "--markdown", "a.md"
    assert "FAIL: latency +20.0%" in run_gate(cli, runs / "old", runs / "new", *report_flags, code=1)
    report = GateReport.read(Path("a.json"))
    manifest = json.loads((runs / "new/manifest.json").read_text())
    assert report.candidate.signals.flops == manifest["fuse"]["fused"]["flops"]
    assert (report.baseline.median_ms, report.candidate.median_ms) == pytest.approx((10, 12))
    assert "3.m.0.mix.conv" in report.candidate.profile.layers
    suite = ElementTree.parse("a.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("1", "1", "0")
    assert "+20.0%" in suite.find(".//failure").get("message")
    assert Path("summary.md").read_text() == "earlier step\n" + Path("a.md").read_text()


def test_gate_fails_only_the_exceeded_budget(runs, cli, latencies):
    output = run_gate(cli, runs / "old", runs / "new", "--max-p99", 9, "--max-median", 11, code=1)
    assert "FAIL: over budget: p99 10.00 ms, budget 9 ms\n" in output


def test_gate_is_undecided_on_noisy_timings(runs, cli, latencies):
    latencies["new"] = [0.008, 0.013]
    assert "UNDECIDED" in run_gate(cli, runs / "old", runs / "new", code=3)


def test_gate_exports_checkpoint_without_leaving_files(runs, cli, latencies):
    assert "old.pt as ONNX" in run_gate(cli, runs / "old.pt", runs / "new", "--imgsz", 32, code=0)
    assert list(Path().iterdir()) == []


def test_gate_compares_against_stored_baseline(runs, cli, latencies):
    stored_report = json.loads((runs / "old.json").read_text())
    stored_report["rows"][0]["rounds_ms"] = [[10.0] * 8]
    Path("stored.json").write_text(json.dumps(stored_report), encoding="utf-8-sig")
    assert "PASS: latency" in run_gate(cli, "stored.json", runs / "new", code=0)
    latencies["new"] = [0.011]
    assert "FAIL: latency +10.0%" in run_gate(cli, "stored.json", runs / "new", code=1)


@pytest.mark.parametrize(
    "edit_report,expected_message",
    [
        (lambda report: report["machine"].update(cpu="Other"), "cpu: Other"),
        (lambda report: report.update(threads=999), "threads: 999"),
        (lambda report: report["machine"]["versions"].update(onnxruntime="0.1"), "onnxruntime version: 0.1"),
        (lambda report: report["rows"][0].update(shape=[2, 3, 32, 32]), "shape: (2, 3, 32, 32)"),
        (lambda report: report["rows"][0].update(precision="int8"), "precision: int8"),
        (lambda report: report["rows"][0].update(rounds_ms=[[0]]), "not a valid"),
    ],
)
def test_gate_rejects_stored_baseline_from_other_conditions(runs, cli, edit_report, expected_message):
    stored_report = json.loads((runs / "old.json").read_text())
    edit_report(stored_report)
    Path("stored.json").write_text(json.dumps(stored_report))
    assert expected_message in run_gate(cli, "stored.json", runs / "old", code=2)


def test_gate_rejects_invalid_arguments(runs, cli):
    assert "percentage" in run_gate(cli, runs / "old", runs / "new", "--max-slowdown", "nan", code=2)
    assert "would overwrite" in run_gate(cli, runs / "old.json", runs / "new", "--json", runs / "old.json", code=2)
    Path("invalid.onnx").write_text("junk")
    assert "invalid.onnx cannot be loaded" in run_gate(cli, "invalid.onnx", runs / "new", code=2)


@pytest.mark.parametrize("shape_options", [{"imgsz": 64}, {"imgsz": 32, "batch": 4}])
def test_gate_compares_different_shapes_only_with_flag(runs, cli, latencies, shape_options):
    export_model(runs / "old.pt", out="other", **shape_options)
    assert "--allow-other-shape" in run_gate(cli, "other", runs / "new", code=2)
    assert "The baseline takes" in run_gate(cli, "other", runs / "new", "--allow-other-shape", code=0)


@pytest.mark.slow
def test_gate_uses_int8_baseline_when_candidate_lacks_int8(classifier, cli, latencies):
    for run_directory in ("old", "new"):
        export_model(classifier.checkpoint_path, out=run_directory)
    export_model("old", precision="int8", data=classifier.data)
    run_gate(cli, "old", "new", "--json", "a.json", code=0)
    report = GateReport.read(Path("a.json"))
    assert (report.baseline.precision, report.candidate.precision) == ("int8", "fp32")
    assert "int8" in report.notes[0]
    run_gate(cli, "old", "new/model.onnx", "--json", "a.json", code=0)
    assert GateReport.read(Path("a.json")).baseline.precision == "fp32"  # the counterpart of a named file
    bench("old", seconds=0, threads=1, device="cpu").save(Path("old.json"))
    assert "precision: int8 in the baseline" in run_gate(cli, "old.json", "new", code=2)


def test_gate_error_removes_earlier_reports(runs, cli, latencies):
    report_flags = "--json", "a.json", "--junit", "a.xml", "--markdown", "a.md"
    run_gate(cli, runs / "old", runs / "new", *report_flags, code=0)
    assert len(list(Path().iterdir())) == 3
    run_gate(cli, runs / "old", "missing.onnx", *report_flags, code=2)
    assert list(Path().iterdir()) == []


def test_gate_medians_agree_with_verdict(runs, cli, monkeypatch):
    """The candidate is always 40% slower, but makes most of its calls in the fast processes."""
    processes = cycle([(0.001, 50, 1), (0.010, 1, 50)])

    def run_fake_worker(request):
        seconds, candidate_call_count, baseline_call_count = next(processes)
        calls = {"new": [1.4 * seconds] * candidate_call_count, "old": [seconds] * baseline_call_count}
        return WorkerResult(rounds=[[calls[model_file.path.parent.name]] * 4 for model_file in request.model_files])

    monkeypatch.setattr(gate_module, "run_in_subprocess", run_fake_worker)
    run_gate(cli, runs / "old", runs / "new", "--json", "a.json", code=1)
    report = GateReport.read(Path("a.json"))
    assert report.candidate.median_ms / report.baseline.median_ms == pytest.approx(1.4)


def test_gate_skips_layer_comparison_without_common_names(runs, cli, latencies):
    model = onnx.load(runs / "old/model.onnx")
    for index, node in enumerate(model.graph.node):
        node.name = f"/renamed.{index}/{node.op_type}"
    onnx.save(model, "renamed.onnx")
    latencies["new"] = [0.012]
    output = run_gate(cli, "renamed.onnx", runs / "new", code=1)
    assert "Layers are not compared" in output
    assert "Slower layers" not in output
