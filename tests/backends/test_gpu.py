"""Tests on a real GPU. They import only the runtime dependencies, pytest and Ultralytics."""

import gc
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import create_tiny_classifier, create_tiny_yolo, save_yolo

import repvit_deploy
from repvit_deploy import bench, export_model, load_tuned
from repvit_deploy.backends.cuda import driver
from repvit_deploy.backends.cuda.driver import DeviceBuffer
from repvit_deploy.backends.cuda.runner import CudaRunner, IOBinding, measure_gpu_peak_mib
from repvit_deploy.backends.registry import get_backend, get_reference_backend
from repvit_deploy.backends.tensorrt.library import list_installed_libraries
from repvit_deploy.frontend.runners.cpu import TorchRunner
from repvit_deploy.frontend.runners.cuda import TorchCudaRunner
from repvit_deploy.workflows.doctor import run_diagnostics

pytestmark = pytest.mark.gpu

GPU_QUERY_SCRIPT = """
import gc
import json
from repvit_deploy.backends.cuda import driver, gpu_info
gpu = gpu_info.find_gpu()
print(json.dumps({"name": gpu and gpu.name, "problem": driver.find_gpu_problem()}))
"""


@pytest.fixture
def ort_backend():
    backend = get_reference_backend()
    if problem := backend.find_gpu_problem():
        pytest.skip(problem)
    return backend


@pytest.fixture
def tensorrt_backend():
    backend = get_backend("trt")
    if not list_installed_libraries() or backend.find_compiled_runtime_problem():
        pytest.skip("no TensorRT that runs on this GPU")
    return backend


def create_inputs(shape):
    random = np.random.default_rng(0)
    return [scale * random.random(shape, np.float32) for scale in (1, -1, 0.5)]


def assert_matches_cpu(gpu_runner, cpu_runner, shape, rtol=1e-3, atol=1e-4):
    """Compare on several inputs, so that a result from an earlier call fails."""
    for images in create_inputs(shape):
        for actual, expected in zip(gpu_runner(images), cpu_runner(images), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def view_as_tensor(buffer):
    interface = {"shape": buffer.shape, "typestr": buffer.dtype.str, "data": (buffer.address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


class KernelRunner(CudaRunner):
    """Computes sin(x) + x with torch's kernels on the runner's stream."""

    runtime = "kernel"

    def __init__(self, synchronizes):
        super().__init__()
        self.synchronizes = synchronizes

    def bind_buffers(self, images, input_buffer):
        output_buffer = DeviceBuffer(images.shape, images.dtype)
        input_tensor = view_as_tensor(input_buffer)
        output_tensor = view_as_tensor(output_buffer)
        stream = torch.cuda.ExternalStream(int(self.stream))

        def launch_kernels():
            with torch.cuda.stream(stream):
                torch.sin(input_tensor, out=output_tensor)
                if self.synchronizes:
                    driver.call_driver("cuStreamSynchronize", self.stream)
                output_tensor.add_(input_tensor)

        return IOBinding(input_buffer, [output_buffer], launch_kernels)


@pytest.mark.parametrize("synchronizes", [False, True])
def test_cuda_runner_with_real_kernels_matches_numpy(synchronizes):
    runner = KernelRunner(synchronizes)
    for shape in [(1, 3, 32, 32), (4, 3, 64, 48)]:
        assert_matches_cpu(runner, lambda images: [np.sin(images) + images], shape, rtol=1e-5, atol=1e-6)
        assert runner.uses_cuda_graph is not synchronizes
        assert 0 < runner.create_timer(create_inputs(shape)[0])() < math.inf


def test_gpu_memory_measurement_includes_an_allocation():
    gc.collect()  # no buffer of an earlier test may be freed during the measurement
    assert measure_gpu_peak_mib(lambda: DeviceBuffer((256, 2**20), np.dtype(np.uint8))) >= 256


def test_driver_and_torch_report_the_same_gpu():
    assert driver.find_gpu_problem() is None
    assert driver.get_gpu_name() == torch.cuda.get_device_name(0)
    assert driver.get_compute_capability() == torch.cuda.get_device_capability(0)


@pytest.mark.parametrize(
    "visible_devices,is_visible",
    [("0", True), ("{uuid}", True), ("{uuid:.12}", True), ("", False), ("-1", False), ("99,0", False)],
)
def test_gpu_query_agrees_with_cuda_on_visible_devices(visible_devices, is_visible):
    gpu_name = torch.cuda.get_device_name(0)
    if "MIG" in gpu_name:
        pytest.skip("a MIG instance has its own UUID")
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": visible_devices.format(uuid=uuid),
        "PYTHONPATH": os.pathsep.join([str(Path(repvit_deploy.__file__).parents[1]), *sys.path]),
    }
    process = subprocess.run([sys.executable, "-c", GPU_QUERY_SCRIPT], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    if is_visible:
        assert result == {"name": gpu_name, "problem": None}
    else:
        assert result["name"] is None
        assert "CUDA_VISIBLE_DEVICES" in result["problem"]


def test_doctor_passes_the_gpu_checks():
    diagnoses = {diagnosis.subject: diagnosis for diagnosis in run_diagnostics()}
    for subject in ("GPU and driver", "torch on the GPU", "onnxruntime"):
        assert diagnoses[subject].passed, diagnoses[subject].detail
    assert torch.cuda.get_device_name(0) in diagnoses["torch on the GPU"].detail
    provider = diagnoses["onnxruntime on the GPU"]
    assert provider.passed == (get_reference_backend().find_gpu_problem() is None), provider.detail
    assert provider.passed or "pip install" in provider.detail


@pytest.mark.parametrize("use_cuda_graph", [False, True])
def test_torch_runner_matches_the_cpu(use_cuda_graph):
    runner = TorchCudaRunner(create_tiny_classifier(), use_cuda_graph)
    cpu_runner = TorchRunner(create_tiny_classifier())
    for shape in [(1, 3, 32, 32), (3, 3, 48, 32)]:
        for images in create_inputs(shape):
            actual = runner.run_on_device(torch.from_numpy(images).cuda()).cpu()
            np.testing.assert_allclose(actual.numpy(), cpu_runner(images)[0], rtol=1e-3, atol=1e-4)
    assert runner.uses_cuda_graph is use_cuda_graph


def test_tuned_model_follows_each_new_input(checkpoint):
    model = load_tuned(checkpoint)
    for images in (torch.rand(1, 3, 32, 32), -torch.rand(1, 3, 32, 32)):
        expected = create_tiny_classifier()(images)
        torch.testing.assert_close(model(images.cuda())[0].cpu(), expected, rtol=0.02, atol=0.01)


def test_bench_verifies_and_times_every_torch_row():
    report = bench(save_yolo(create_tiny_yolo()), device="cuda", seconds=0)
    assert report.notes == []  # an FP16 row that differs from the CPU becomes a note
    rows = {row.name: row for row in report.rows}
    assert {"train-mode", "fused", "fused, FP16", "fused, FP16, CUDA graph"} <= rows.keys()
    for name, row in rows.items():
        assert row.device == "cuda"
        assert row.cuda_graph is ("CUDA graph" in name)
        assert 0 < row.with_copies_ms < math.inf


def test_onnxruntime_graph_replay_matches_the_cpu(ort_backend, checkpoint):
    path = export_model(checkpoint).path
    runner = ort_backend.create_runner(path, device="cuda")
    assert_matches_cpu(runner, TorchRunner(create_tiny_classifier()), (1, 3, 32, 32))
    assert runner.uses_cuda_graph is True


def test_onnxruntime_dynamic_model_matches_the_cpu_at_each_shape(ort_backend, checkpoint):
    runner = ort_backend.create_runner(export_model(checkpoint, dynamic="batch").path, device="cuda")
    for batch_size in (1, 3, 1):
        assert_matches_cpu(runner, TorchRunner(create_tiny_classifier()), (batch_size, 3, 32, 32))


def test_onnxruntime_runs_the_nms_operator_without_a_graph(ort_backend):
    path = export_model(save_yolo(create_tiny_yolo()), nms=True).path
    runner = ort_backend.create_runner(path, device="cuda")
    assert_matches_cpu(runner, ort_backend.create_runner(path), (1, 3, 64, 64), atol=0.01)
    assert runner.create_timer(create_inputs((1, 3, 64, 64))[0])() > 0
    assert runner.uses_cuda_graph is False


def test_fp32_engine_matches_the_cpu(tensorrt_backend, checkpoint):
    runner = tensorrt_backend.create_compiled_runner(export_model(checkpoint, trt=True, precision="fp32").path)
    assert_matches_cpu(runner, TorchRunner(create_tiny_classifier()), (1, 3, 32, 32))


@pytest.mark.parametrize("head,dynamic", [("raw", ""), ("nms-free", "batch,size")])
def test_engine_is_verified_and_profiled(tensorrt_backend, head, dynamic):
    run = export_model(save_yolo(create_tiny_yolo()), trt=True, head=head, dynamic=dynamic)
    assert run.manifest.artifacts[run.path.name].engine.status == "verified"
    assert bench(run.path, seconds=0).rows[0].profile.layers
