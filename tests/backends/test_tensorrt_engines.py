"""Engine builds with the real TensorRT-RTX, which needs no GPU."""

import os
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from helpers import create_tiny_yolo, load_onnx_graph, save_yolo

from repvit_deploy import UserError, export_model
from repvit_deploy.backends.cuda import driver
from repvit_deploy.backends.tensorrt import library

requires_rtx = pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="TensorRT-RTX is not installed")
requires_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


@requires_rtx
@pytest.mark.parametrize(
    "head,precision,dynamic,input_format",
    [
        pytest.param("raw", "fp32", "", "float", marks=pytest.mark.slow),
        ("raw", "fp16", "batch,size", "uint8"),
        ("nms-free", "fp16", "", "float"),
        pytest.param("nms-free", "fp32", "batch,size", "float", marks=pytest.mark.slow),
        ("raw", "int8", "", "float"),
        pytest.param("nms-free", "int8", "batch", "uint8", marks=pytest.mark.slow),
    ],
)
def test_engine_builds_from_the_exported_onnx_file(detector, head, precision, dynamic, input_format):
    options = {"head": head, "precision": precision, "dynamic": dynamic, "input": input_format}
    run = export_model(detector.checkpoint_path, trt=True, data=detector.data, **options)
    report = run.manifest.artifacts[run.path.name].engine
    assert run.path.name == f"model.{precision}.engine"
    assert run.path.stat().st_size > 20_000
    assert [report.onnx_sha256] == [artifact.sha256 for artifact in run.manifest.artifacts.values() if artifact.onnx]
    assert (report.shapes[0] != report.shapes[2]) == bool(dynamic)


@requires_rtx
@requires_no_gpu
def test_engine_is_marked_not_run_and_survives_a_new_onnx_export(checkpoint, cli):
    assert "built, not run" in cli("export", checkpoint, "--trt", "-o", "run")
    assert "model.fp16.engine was not timed" in cli("bench", "--seconds", 0)
    assert "built, not run" in Path("run/manifest.json").read_text()
    assert "Kept the earlier model.fp16.onnx" in cli("export", "--precision", "fp16", "--dynamic", "batch")
    assert Path("run/model.fp16.engine").exists()


@requires_rtx
def test_version_mismatch_names_both_versions(checkpoint):
    report = export_model(checkpoint, trt=True).manifest.artifacts["model.fp16.engine"].engine
    with pytest.raises(UserError, match=r"needs tensorrt\S* 0\.1, and .* is installed"):
        library.find_library_for_engine(report.model_copy(update={"version": "0.1"}))


@requires_rtx
def test_top_k_above_the_candidate_count_or_the_tensorrt_limit_is_rejected(cli):
    model = create_tiny_yolo()
    options = "--trt", "--head", "nms-free", "--precision", "fp32"
    assert "TopK" in cli("export", save_yolo(model), *options, "--dynamic", "size", "--min-shape", "1x32x32", code=2)
    model.model[-1].max_det = 4000
    assert "allows 3840" in cli("export", save_yolo(model), *options, "--imgsz", 512, code=2)


def test_missing_tensorrt_is_reported_before_the_checkpoint_is_loaded(checkpoint, cli, monkeypatch):
    monkeypatch.setattr(library, "list_installed_libraries", list)
    monkeypatch.setattr(library, "find_gpu", lambda: None)
    output = cli("export", checkpoint, "--trt", code=2)
    assert "pip install '.[trt]'" in output
    assert "Loading" not in output


@requires_no_gpu
def test_device_cuda_never_falls_back_to_the_cpu(checkpoint, cli):
    assert "CUDA was asked for" in cli("bench", checkpoint, "--device", "cuda", code=2)


@requires_rtx
def test_ctrl_c_stops_a_build_and_nothing_is_written(checkpoint):
    phases = []

    def interrupt_build(step):
        if step.startswith("TensorRT:"):
            phases.append(step)
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        export_model(checkpoint, trt=True, progress=interrupt_build)
    assert len(phases) == 1
    assert not Path("deploy").exists()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@requires_rtx
@requires_no_gpu
def test_rtx_engine_targets_turing_only_on_a_turing_gpu(checkpoint, monkeypatch):
    module = library.find_library().module
    set_compute_capability = module.IBuilderConfig.set_compute_capability
    requested_capabilities = []

    def record_capability(config, capability, index):
        requested_capabilities.append(capability)
        return set_compute_capability(config, capability, index)

    monkeypatch.setattr(module.IBuilderConfig, "set_compute_capability", record_capability)
    for capability in ((8, 6), (7, 5)):
        monkeypatch.setattr(driver, "get_compute_capability", lambda capability=capability: capability)
        assert export_model(checkpoint, trt=True, out=str(capability)).path.stat().st_size > 20_000
    assert requested_capabilities == [module.ComputeCapability.SM75]


@requires_rtx
@requires_no_gpu
def test_ultralytics_header_is_rejected_for_an_rtx_engine(checkpoint, cli):
    assert "cannot load an engine of TensorRT-RTX" in cli("export", checkpoint, "--trt", "--ultralytics-header", code=2)


def test_static_top_k_is_split_into_groups_as_in_ultralytics_engines():
    """The 8,000 anchors form 8 groups, and the 900 scores of the best 300 form 2."""
    path = export_model(save_yolo(create_tiny_yolo()), target="trt", head="nms-free", imgsz=640).path
    input_shapes = [tuple(node.inputs[0].shape) for node in load_onnx_graph(path) if node.op_type == "TopK"]
    assert input_shapes == [(1, 8, 1000), (1, 2400), (1, 2, 450), (1, 600)]
