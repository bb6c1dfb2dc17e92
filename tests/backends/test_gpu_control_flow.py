"""The commands on a GPU machine, on fakes. Only the tests marked `gpu` are evidence about real hardware."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from fakes import (
    FAKE_GPU_NAME,
    clear_hardware_caches,
    install_fake_cuda,
    install_fake_nvidia_smi,
    install_in_process_worker,
)
from helpers import INT8_MARKER, LambdaModule, create_box_shift, create_conv
from platformdirs import user_cache_path

from repvit_deploy import CheckFailed, Predictor, bench, compare, export_model, gate
from repvit_deploy.backends.cuda import driver
from repvit_deploy.backends.tensorrt import library
from repvit_deploy.backends.tensorrt.engine_file import strip_header
from repvit_deploy.frontend.runners import benchmark_runners
from repvit_deploy.frontend.runners.cuda import TorchCudaRunner
from repvit_deploy.workflows.doctor import run_diagnostics

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")
FP16_ROW_NAMES = ["fused, FP16", "unfused, FP16, CUDA graph", "fused, FP16, CUDA graph"]


@pytest.fixture(autouse=True)
def isolate_hardware_caches():
    clear_hardware_caches()
    yield
    clear_hardware_caches()


def test_export_verifies_an_engine_and_bench_times_every_row(trt, detector, cli):
    cli("fuse", detector.checkpoint_path)
    assert f"verified on the {FAKE_GPU_NAME}" in cli("export", "--trt")
    assert trt.plugins_loaded
    assert "cuda" in cli("bench", "--seconds", 0, "--json", "bench.json")
    rows = json.loads(Path("bench.json").read_text())["rows"]
    expected_names = ["train-mode", "unused head removed", "fused", *FP16_ROW_NAMES]
    assert [row["name"] for row in rows] == [*expected_names, "model.fp16.onnx", "model.fp16.engine"]
    assert [row["cuda_graph"] for row in rows] == [False] * 4 + [True] * 4
    assert all(row["with_copies_ms"] for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"frame": "96x128", "nms": True}])
def test_predictor_gives_the_same_results_on_an_engine_as_on_its_onnx_file(trt, detector, options):
    engine_path = export_model(detector.checkpoint_path, trt=True, precision="fp32", **options).path
    image_paths = sorted(Path(detector.data).parent.rglob("*.png"))[:6]
    expected_predictions = Predictor(engine_path.with_name("model.onnx")).predict_batch(image_paths)
    assert sum(map(len, expected_predictions)) > 0
    allocation_count = len(driver.import_driver().allocations)
    with Predictor(engine_path) as predictor:
        predictions = predictor.predict_batch(image_paths)
        assert predictor.pipeline.runner.uses_cuda_graph is True
    assert len(driver.import_driver().allocations) <= allocation_count
    for actual, expected in zip(predictions, expected_predictions, strict=True):
        np.testing.assert_array_equal(actual.boxes, expected.boxes)


def test_engine_that_cannot_be_captured_is_verified_and_timed_without_a_graph(trt, checkpoint):
    trt.synchronizes_stream = True
    run = export_model(checkpoint, trt=True)
    assert run.manifest.artifacts[run.path.name].engine.status == "verified"
    assert bench(run.path, seconds=0).rows[0].cuda_graph is False


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_wrong_engine_is_rejected_and_nothing_is_written(trt, detector, precision):
    trt.corrupt_outputs = lambda engine, outputs: create_box_shift(3.0)(outputs)
    with pytest.raises(CheckFailed, match="engine"):
        export_model(detector.checkpoint_path, trt=True, precision=precision)
    assert not Path("deploy").exists()


def test_engine_is_verified_at_its_maximum_batch(trt, checkpoint):
    trt.corrupt_outputs = lambda engine, outputs: [outputs[0] * 1.2] if len(outputs[0]) == 8 else outputs
    with pytest.raises(CheckFailed, match="the fp16 engine"):
        export_model(checkpoint, trt=True, dynamic="batch")


@pytest.mark.slow
def test_int8_engine_over_the_budget_gets_more_float_layers_and_is_timed(trt, detector, cli):
    def corrupt_first_engine(engine, outputs):
        return (
            create_box_shift(1.0)(outputs)
            if engine.count(INT8_MARKER) == trt.built_engines[0].count(INT8_MARKER)
            else outputs
        )

    trt.corrupt_outputs = corrupt_first_engine
    output = cli(
        "export", detector.checkpoint_path, "--trt", "--precision", "int8", "--data", detector.data, "-o", "run"
    )
    assert "Kept out of INT8" in output
    assert "than the FP16 engine on this machine" in output
    first_engine, *_, accepted_engine, fp16_engine = trt.built_engines
    assert first_engine.count(INT8_MARKER) > accepted_engine.count(INT8_MARKER) > fp16_engine.count(INT8_MARKER) == 0
    assert Path("run/model.int8.engine").read_bytes() == Path("run/model.int8.onnx").read_bytes() == accepted_engine


def test_int8_engine_that_never_meets_the_budget_is_rejected(trt, detector):
    trt.corrupt_outputs = lambda engine, outputs: create_box_shift(1.0)(outputs)
    with pytest.raises(CheckFailed, match="The INT8 engine"):
        export_model(detector.checkpoint_path, trt=True, precision="int8", data=detector.data)
    assert len(trt.built_engines) > 2
    assert not Path("deploy").exists()


def test_timing_cache_from_another_device_is_replaced(trt, checkpoint):
    shutil.rmtree(user_cache_path("repvit-deploy"), ignore_errors=True)
    export_model(checkpoint, trt=True, out="first")
    (cache_path,) = user_cache_path("repvit-deploy").glob("timing-*.cache")
    cache_path.write_bytes(b"another device")
    export_model(checkpoint, trt=True, out="second")
    assert cache_path.read_bytes() == b"timed"
    export_model(checkpoint, trt=True, out="third")
    assert cache_path.read_bytes() == b"timedtimed"


def test_header_is_written_only_where_ultralytics_can_use_it(trt, detector, cli):
    content = export_model(detector.checkpoint_path, trt=True, ultralytics_header=True).path.read_bytes()
    assert json.loads(content[4 : 4 + int.from_bytes(content[:4], "little")])["imgsz"] == "[64, 64]"
    assert strip_header(content) == strip_header(trt.built_engines[0]) == trt.built_engines[0]
    assert "cannot feed" in cli("export", "--trt", "--ultralytics-header", "--input", "uint8", code=2)
    assert "batch,size" in cli("export", "--trt", "--ultralytics-header", "--dynamic", "batch", code=2)


@pytest.mark.slow
def test_each_file_is_timed_on_its_target_device(trt, classifier):
    export_model(classifier.checkpoint_path, out="float", precision="fp16")
    export_model(classifier.checkpoint_path, out="run", precision="fp16")
    export_model("run", target="openvino")
    export_model("run", precision="int8", data=classifier.data)
    rows = [row for row in bench("run", seconds=0).rows if row.signals]
    assert {row.name: (row.device, row.runtime, row.cuda_graph) for row in rows} == {
        "model.fp16.onnx": ("cuda", "onnxruntime", True),
        "model.onnx": ("cpu", "openvino", None),
        "model.int8.onnx": ("cpu", "onnxruntime", None),
    }
    report = gate("run", "float", time_budget=0)  # a GPU must not hide the regression from INT8 to FP16
    assert (report.baseline.precision, report.baseline.device, report.candidate.device) == ("int8", "cpu", "cpu")


@pytest.mark.parametrize("fault,expected_note", [("wrong output", "relative error"), ("memory", "out of memory")])
def test_failing_fp16_row_becomes_a_note(trt, checkpoint, monkeypatch, fault, expected_note):
    def create_faulty_runner(module, use_cuda_graph=False, use_torch_compile=False):
        if not use_cuda_graph:
            return TorchCudaRunner(module)
        if fault == "memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
        return TorchCudaRunner(LambdaModule(lambda self, images: [2 * self.inner(images)[0]], inner=module))

    monkeypatch.setattr(benchmark_runners, "TorchCudaRunner", create_faulty_runner)
    report = bench(checkpoint, seconds=0)
    assert [row.name for row in report.rows] == ["train-mode", "fused", "fused, FP16"]
    assert len(report.notes) == 2
    assert all(expected_note in note for note in report.notes)
    assert compare(checkpoint, seconds=0).device == "cuda"


def test_fp16_rows_retain_fp32_for_layers_that_would_overflow(trt):
    model = torch.nn.Sequential(create_conv(3, 4))
    for _ in range(3):
        model.extend([torch.nn.ReLU(), create_conv()])
    with torch.no_grad():
        for index, factor in ((0, 1e3), (2, 3e3), (4, 1e-3)):
            model[index].weight *= factor
    torch.save(model, "overflow.pt")
    report = bench("overflow.pt", imgsz=16, seconds=0)
    assert report.notes == []
    assert [row.name for row in report.rows[2:]] == FP16_ROW_NAMES


def test_torch_runner_disables_tf32(monkeypatch):
    install_fake_cuda(monkeypatch)
    runner = TorchCudaRunner(LambdaModule(lambda self, images: [torch.tensor(torch.backends.cudnn.allow_tf32)]))
    assert not runner(torch.zeros(1).numpy())[0]


def test_gpu_benchmark_omits_only_the_row_of_a_failing_peer(trt, checkpoint, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import gpu

    def raise_import_error(*_):
        raise ModuleNotFoundError("No module named 'modelopt'")

    monkeypatch.setattr(gpu, "create_untrained_checkpoint", lambda *_: (checkpoint, {}))
    monkeypatch.setattr(gpu, "load_peer_yolo", raise_import_error)
    assert [case.name for case in gpu.create_engine_cases("yolo26s", 1, Path("work"))] == ["repvit-deploy engine"]
    assert "modelopt" in capsys.readouterr().out


@pytest.mark.parametrize(
    "driver_version,capability,torch_cuda_version,expected_cause,expected_fix",
    [
        ("550.54", "8.6", "13.0", "needs driver 580, and this is 550.54", "--torch-backend cu126 torch torchvision"),
        ("581.15", "8.9", None, "is a CPU build", "--torch-backend cu130"),
        ("580.65", "6.1", "13.0", "a conv fails on it", "--torch-backend cu126"),
        ("570.10", "12.0", "12.6", "a conv fails on it", "Install driver 580"),
        ("470.82", "", "12.6", "needs driver 525", "Install driver 525"),
    ],
)
def test_unusable_gpu_is_reported_with_its_fix(
    checkpoint, cli, monkeypatch, tmp_path, driver_version, capability, torch_cuda_version, expected_cause, expected_fix
):
    install_fake_nvidia_smi(monkeypatch, tmp_path, driver_version=driver_version, capability=capability)
    install_in_process_worker(monkeypatch)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda_version)
    messages = [
        next(diagnosis.detail for diagnosis in run_diagnostics() if diagnosis.subject == "torch on the GPU"),
        cli("bench", checkpoint, "--seconds", 0),
        cli("bench", checkpoint, "--device", "cuda", code=2),
    ]
    for message in messages:
        assert expected_cause in message
        assert expected_fix in message


def test_files_run_on_the_cpu_if_the_driver_is_too_old_for_onnxruntime(trt, checkpoint, cli, monkeypatch, tmp_path):
    install_fake_nvidia_smi(monkeypatch, tmp_path, driver_version="550.54")
    path = export_model(checkpoint).path
    for message in (" ".join(gate(path, path, time_budget=0).notes), cli("bench", path, "--device", "cuda", code=2)):
        assert "needs driver 580" in message
        assert '".[cu12]"' in message


def test_tensorrt_that_does_not_suit_the_driver_or_gpu_is_rejected(checkpoint, trt, cli, monkeypatch, tmp_path):
    install_fake_nvidia_smi(monkeypatch, tmp_path, driver_version="550.54")
    monkeypatch.setattr(library, "list_installed_packages", lambda: ["tensorrt", "tensorrt-cu13", "tensorrt-rtx"])
    output = cli("export", checkpoint, "--trt", code=2)
    assert "pip uninstall -y tensorrt tensorrt-cu13\n" in output
    assert '".[trt-cu12]"' in output
    install_fake_nvidia_smi(monkeypatch, tmp_path, capability="6.1")
    assert "needs a Turing card" in cli("export", checkpoint, "--trt", code=2)


def test_cuda_error_35_is_reported_when_it_is_the_cause(checkpoint, trt, cli, monkeypatch):
    def create_null_builder(logger):
        logger.log(trt.ILogger.Severity.ERROR, "CUDA initialization failure with cudaError 35")
        raise TypeError("pybind11::init(): factory function returned nullptr")

    monkeypatch.setattr(trt, "Builder", create_null_builder)
    output = cli("export", checkpoint, "--trt", code=2)
    assert "cudaError 35" in output
    assert "rtx" not in output


def test_broken_driver_is_reported(checkpoint, cli, monkeypatch, tmp_path):
    script = install_fake_nvidia_smi(monkeypatch, tmp_path)
    script.write_text("#!/bin/sh\necho Driver/library version mismatch; exit 18")
    assert "version mismatch" in cli("bench", export_model(checkpoint).path, "--seconds", 0)
