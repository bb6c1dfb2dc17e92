"""`bench --end-to-end` and `gate --end-to-end` on real files. The clock is faked, and advances only with their work."""

import gc
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from fakes import install_in_process_worker
from PIL import Image

from repvit_deploy import UserError, bench, export_model, gate
from repvit_deploy.backends.onnxruntime.runner import OrtRunner
from repvit_deploy.core.metadata import METADATA_KEY
from repvit_deploy.data.dataset import open_dataset
from repvit_deploy.data.input_buffer import InputBuffer
from repvit_deploy.evaluation.latency.end_to_end import compute_mean_latency
from repvit_deploy.evaluation.latency.frame_set import create_frame_set
from repvit_deploy.inference.model_inspection import inspect_model_file
from repvit_deploy.inference.pipeline import Pipeline
from repvit_deploy.storage.reports import BenchReport, GateReport

STORED_RUN = Path(__file__).parents[1] / "stored" / "run-3"
PLAIN_FILE = STORED_RUN / "run/model.pruned.onnx"  # 64x64
FRAME_FILE = STORED_RUN / "run/model.onnx"  # --frame 48x64 --nms
ANCHOR_COUNT = 16
PREPROCESS_MS = 2  # per frame
INFERENCE_MS = 10  # per batch
DETECTION_MS = 1  # per detection
BENCH_OPTIONS = {"seconds": 0, "threads": 1, "device": "cpu"}
BENCH_FLAGS = "--seconds", 0, "--threads", 1, "--device", "cpu"
GATE_FLAGS = "--time-budget", 0, "--device", "cpu"


@pytest.fixture
def fake_clock(monkeypatch):
    install_in_process_worker(monkeypatch)
    monkeypatch.setattr(gc, "collect", lambda: 0)  # slow in a process that has loaded torch
    durations_ms = [0.0]

    def add_duration(owner, method_name, compute_duration_ms):
        method = getattr(owner, method_name)

        def call_method(*arguments, **keywords):
            result = method(*arguments, **keywords)
            durations_ms[0] += compute_duration_ms(result)
            return result

        monkeypatch.setattr(owner, method_name, call_method)

    add_duration(InputBuffer, "write_frame", lambda _: PREPROCESS_MS)
    add_duration(OrtRunner, "__call__", lambda _: INFERENCE_MS)
    add_duration(Pipeline, "decode_outputs", lambda prediction: DETECTION_MS * len(prediction))
    monkeypatch.setattr(time, "perf_counter", lambda: durations_ms[0] / 1000)


def save_variant(source_path, path, edit_metadata):
    """Save the graph of `source_path` with edited metadata, so that its inference does not change."""
    model = onnx.load(source_path)
    (entry,) = [entry for entry in model.metadata_props if entry.key == METADATA_KEY]
    metadata = json.loads(entry.value)
    edit_metadata(metadata)
    entry.value = json.dumps(metadata)
    onnx.save(model, path)
    return path


def save_unfiltered_file():
    """Save a file that reports every anchor as a detection."""
    return save_variant(PLAIN_FILE, "unfiltered.onnx", lambda metadata: metadata["nms"].update(conf=0, iou=1))


def test_bench_reports_the_stages_in_every_format(detector, cli, fake_clock):
    flags = "--end-to-end", "--data", detector.data, "--json", "a.json", "--html", "a.html", *BENCH_FLAGS
    output = cli("bench", PLAIN_FILE, save_unfiltered_file(), *flags)
    plain, unfiltered = (row.end_to_end for row in BenchReport.read(Path("a.json")).rows)
    assert 0 < plain.detections_per_frame < unfiltered.detections_per_frame
    for stages in (plain, unfiltered):
        expected_ms = PREPROCESS_MS, INFERENCE_MS, DETECTION_MS * stages.detections_per_frame
        assert (stages.preprocess_ms, stages.inference_ms, stages.postprocess_ms) == pytest.approx(expected_ms)
        assert stages.mean_ms == pytest.approx(sum(expected_ms))
    for text in (output, Path("a.html").read_text()):
        assert "End to end, on 16 frames of 720x1280" in text
        assert "Post-processing" in text
        assert f"{unfiltered.postprocess_ms:.2f}" in text


def test_gate_rejects_slower_postprocessing_with_equal_inference(cli, fake_clock):
    files = PLAIN_FILE, save_unfiltered_file()
    assert "PASS: latency" in cli("gate", *files, *GATE_FLAGS)
    report_flags = "--json", "a.json", "--junit", "a.xml", "--markdown", "a.md"
    output = cli("gate", *files, "--end-to-end", "--frame", 64, *report_flags, *GATE_FLAGS, code=1)
    report = GateReport.read(Path("a.json"))
    baseline, candidate = report.baseline.end_to_end, report.candidate.end_to_end
    assert (baseline.inference_ms, candidate.inference_ms) == pytest.approx((INFERENCE_MS, INFERENCE_MS))
    assert candidate.postprocess_ms == pytest.approx(ANCHOR_COUNT * DETECTION_MS)
    assert report.ratio.value == pytest.approx(candidate.mean_ms / baseline.mean_ms)
    assert report.candidate.profile is None
    failure_message = ElementTree.parse("a.xml").find(".//failure").get("message")
    for text in (output, Path("a.md").read_text(), failure_message):
        assert "end-to-end latency +" in text
        assert f"post-processing takes {candidate.postprocess_ms - baseline.postprocess_ms:.2f} ms longer" in text
    # The reversed pair passes, and its reports replace the earlier ones.
    assert "PASS: end-to-end" in cli("gate", *files[::-1], "--end-to-end", "--frame", 64, *report_flags, *GATE_FLAGS)


def test_gate_rejects_a_slowdown_on_a_minority_of_frames(detector, fake_clock):
    Path("images").mkdir()
    for index in range(16):
        image = Image.open(detector.images / f"val/{index}.png") if index < 5 else Image.new("RGB", (64, 64))
        image.save(f"images/{index}.png")
    silent_file = save_variant(PLAIN_FILE, "silent.onnx", lambda metadata: metadata["nms"].update(conf=0.99999))
    options = {"end_to_end": True, "frame": 64, "data": "images"}
    bench(silent_file, **options, **BENCH_OPTIONS).save(Path("stored.json"))
    report = gate("stored.json", PLAIN_FILE, max_slowdown=1, time_budget=0, **options)
    assert report.candidate.median_ms == pytest.approx(report.baseline.median_ms)
    assert report.verdict == "fail"


def test_stages_add_up_when_interruptions_hit_different_stages(fake_clock, monkeypatch):
    """Each call has one interruption, so the median of each stage has none, and the median of the total has one."""
    predict_frames = Pipeline.predict_frames
    read_fake_clock = time.perf_counter
    interrupted_stages = []

    def predict_with_interruption(pipeline, frames):
        (prediction,) = predict_frames(pipeline, frames)
        stage = prediction.timing._fields[len(interrupted_stages) // 2 % 3]
        interrupted_stages.append(stage)
        prediction.timing = prediction.timing._replace(**{stage: getattr(prediction.timing, stage) + 0.02})
        return [prediction]

    monkeypatch.setattr(Pipeline, "predict_frames", predict_with_interruption)
    monkeypatch.setattr(time, "perf_counter", lambda: read_fake_clock() + 0.02 * len(interrupted_stages))
    stages = bench(PLAIN_FILE, end_to_end=True, frame=64, **BENCH_OPTIONS).rows[0].end_to_end
    assert stages.mean_ms >= 20 + PREPROCESS_MS + INFERENCE_MS
    assert stages.preprocess_ms + stages.inference_ms + stages.postprocess_ms == pytest.approx(stages.mean_ms)


def test_mean_latency_ignores_an_outlier_call():
    rounds = [[0.001], [0.005], [0.001], [0.900], [0.001], [0.005]]
    assert compute_mean_latency(rounds, cycle_length=2) == pytest.approx(0.003)


def test_gate_applies_budgets_to_the_whole_call(cli, fake_clock):
    arguments = "gate", PLAIN_FILE, PLAIN_FILE, "--max-median", INFERENCE_MS + 1, *GATE_FLAGS
    cli(*arguments)
    assert "over budget: end-to-end median" in cli(*arguments, "--end-to-end", "--frame", 64, code=1)


def test_frame_file_is_comparable_with_a_plain_file_only_end_to_end(cli, fake_clock):
    arguments = "gate", PLAIN_FILE, FRAME_FILE, "--max-slowdown", 1000, *GATE_FLAGS
    assert "--allow-other-shape" in cli(*arguments, code=2)
    assert "synthetic frames of 48x64" in cli(*arguments, "--end-to-end", "--imgsz", 64)
    # The plain file receives a square frame at 64x64, and the other file at 48x48.
    assert "resized to 48x48" in cli(*arguments, "--end-to-end", "--frame", 128, code=2)
    assert "resizes frames twice" in cli(*arguments, "--end-to-end", "--frame", 128, "--allow-other-shape")

    bench(PLAIN_FILE, end_to_end=True, frame=(48, 64), **BENCH_OPTIONS).save(Path("stored.json"))
    assert gate("stored.json", FRAME_FILE, end_to_end=True, time_budget=0).candidate.shape == (1, 48, 64, 3)


def test_stored_baseline_requires_the_same_mode_and_frames(detector, images, cli, fake_clock):
    shutil.copytree(detector.images / "val", "original")
    bench(PLAIN_FILE, **BENCH_OPTIONS).save(Path("inference.json"))
    bench(PLAIN_FILE, end_to_end=True, frame=64, **BENCH_OPTIONS).save(Path("synthetic.json"))
    bench(PLAIN_FILE, end_to_end=True, frame=64, data="original", **BENCH_OPTIONS).save(Path("stored.json"))
    Path("original").rename("moved")
    format_versions = [BenchReport.read(Path(name)).format_version for name in ("inference.json", "stored.json")]
    assert format_versions == [1, 2]  # release 0.2.0 reads only version 1

    def run_gate(baseline, *flags, code=2, candidate=PLAIN_FILE):
        return cli("gate", baseline, candidate, *flags, *GATE_FLAGS, code=code)

    assert "provided only the frames" in run_gate("stored.json", "--end-to-end", "--data", "moved", code=0)
    assert "FAIL" in run_gate("synthetic.json", "--end-to-end", code=1, candidate=save_unfiltered_file())
    assert "times only inference" in run_gate("inference.json", "--end-to-end")
    assert "Add --end-to-end" in run_gate("stored.json")
    assert "other frames" in run_gate("stored.json", "--end-to-end")
    assert "other frames" in run_gate("stored.json", "--end-to-end", "--data", images)
    assert "synthetic frames" in run_gate("synthetic.json", "--end-to-end", "--data", "moved")
    assert "frames of 64x64" in run_gate("synthetic.json", "--end-to-end", "--frame", 128)
    assert "no model to evaluate" in run_gate("stored.json", "--end-to-end", "--data", "moved", "--max-drop", 1)


@pytest.mark.parametrize(
    "edit_report,expected_message",
    [
        (lambda report: report["machine"]["versions"].update(opencv="0.1"), "opencv version: 0.1"),
        (lambda report: report["machine"]["versions"].update({"repvit-deploy": "0.1"}), "repvit-deploy version: 0.1"),
        (lambda report: report["rows"][0].update(shape=[2, 3, 64, 64]), "batch: 2"),
        (lambda report: report["rows"][0]["end_to_end"].update(resized_size=[32, 32]), "resized frame: (32, 32)"),
        (lambda report: report["rows"][0]["end_to_end"]["frames"].update(count=0), "not a valid"),
    ],
)
def test_gate_rejects_stored_baseline_from_other_conditions(cli, fake_clock, edit_report, expected_message):
    report = bench(PLAIN_FILE, end_to_end=True, frame=64, **BENCH_OPTIONS).model_dump(mode="json")
    edit_report(report)
    Path("stored.json").write_text(json.dumps(report))
    assert expected_message in cli("gate", "stored.json", PLAIN_FILE, "--end-to-end", *GATE_FLAGS, code=2)


def test_bench_exports_a_checkpoint_and_times_every_frame_of_a_batch(detector, fake_clock):
    options = {"end_to_end": True, "frame": 64, "data": detector.data, **BENCH_OPTIONS}
    report = bench(STORED_RUN / "best.pt", code=STORED_RUN / "detector.py", batch=[1, 6], **options)
    assert [row.name for row in report.rows] == ["ONNX (not saved)"] * 2
    single, batched = (row.end_to_end for row in report.rows)
    assert batched.detections_per_frame == pytest.approx(single.detections_per_frame)
    assert (batched.preprocess_ms, batched.inference_ms) == pytest.approx((6 * PREPROCESS_MS, INFERENCE_MS))
    assert batched.postprocess_ms == pytest.approx(6 * single.postprocess_ms)


@pytest.mark.slow
def test_bench_reports_no_detections_for_a_classifier(checkpoint, cli):
    output = cli("bench", export_model(checkpoint).folder, "--end-to-end", *BENCH_FLAGS)
    assert "Preprocessing" in output
    assert "etections" not in output


def test_frames_are_bgr_crops_of_the_readable_images(tmp_path):
    Path("images").mkdir()
    pixels = np.zeros((90, 40, 3), np.uint8)
    pixels[30:60] = 255, 0, 0
    Image.fromarray(pixels).save("images/red.png")
    Path("images/corrupt.png").write_text("junk")
    model_files = [inspect_model_file(PLAIN_FILE)]
    frame_set = create_frame_set(model_files, (60, 80), open_dataset(Path("images")), tmp_path)
    (frame,) = frame_set.load_frames(3)
    np.testing.assert_array_equal(frame, np.full((60, 80, 3), (0, 0, 255)))
    assert "corrupt.png" in frame_set.notes[0]
    Path("images/red.png").unlink()
    with pytest.raises(UserError, match="cannot be read as frames"):
        create_frame_set(model_files, None, open_dataset(Path("images")), tmp_path)


def test_invalid_end_to_end_arguments_are_rejected(cli):
    for command in (("bench", PLAIN_FILE), ("gate", PLAIN_FILE, PLAIN_FILE)):
        assert "--frame needs --end-to-end" in cli(*command, "--frame", 64, code=2)
        assert "over the limit" in cli(*command, "--end-to-end", "--frame", 99999, code=2)
    assert "only exported files" in cli("bench", PLAIN_FILE, "--end-to-end", "--compile", code=2)
    assert "is not one" in cli("bench", STORED_RUN / "run/fused.pt2", "--end-to-end", *BENCH_FLAGS, code=2)
    model = onnx.load(PLAIN_FILE)
    del model.metadata_props[:]
    onnx.save(model, "bare.onnx")
    assert "input and outputs are unknown" in cli("bench", "bare.onnx", "--end-to-end", *BENCH_FLAGS, code=2)


def test_different_exported_frame_sizes_need_the_frame_option(tmp_path):
    model_file = inspect_model_file(FRAME_FILE)
    spec = model_file.spec
    other_spec = replace(spec, letterbox=replace(spec.letterbox, image_size=(96, 128)))
    model_files = [model_file, model_file.model_copy(update={"spec": other_spec})]
    with pytest.raises(UserError, match="48x64 and 96x128"):
        create_frame_set(model_files, None, None, tmp_path)


def test_worker_processes_need_neither_torch_nor_opencv(monkeypatch):
    for name in ("torch", "cv2"):
        Path(f"{name}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)
    arguments = "gate", PLAIN_FILE, save_unfiltered_file(), "--end-to-end", "--max-slowdown", "1e6", "--json", "a.json"
    subprocess.run([sys.executable, "-m", "repvit_deploy", *arguments, "--frame", "64", "--device", "cpu"], check=True)
    report = GateReport.read(Path("a.json"))
    assert report.machine.versions["opencv"] == "not installed"
    assert report.baseline.end_to_end.detections_per_frame < report.candidate.end_to_end.detections_per_frame
