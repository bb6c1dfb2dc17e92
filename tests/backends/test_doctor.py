"""`doctor`, on fakes."""

import re
import sys
from pathlib import Path

import pytest
import torch
from fakes import FakeTensorRt, clear_hardware_caches, install_fake_cuda, install_fake_nvidia_smi

from repvit_deploy import UserError
from repvit_deploy.backends.cuda import gpu_info
from repvit_deploy.backends.onnxruntime import diagnostics
from repvit_deploy.backends.tensorrt import library
from repvit_deploy.core import installation
from repvit_deploy.workflows import doctor

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")


@pytest.fixture(autouse=True)
def fake_onnxruntime(monkeypatch, tmp_path):
    clear_hardware_caches()
    install_fake_nvidia_smi(monkeypatch, tmp_path)
    yield install_fake_cuda(monkeypatch)
    clear_hardware_caches()


@pytest.fixture(autouse=True)
def fake_tensorrt(monkeypatch):
    return FakeTensorRt().install(monkeypatch)


def get_diagnoses():
    return {diagnosis.subject: diagnosis for diagnosis in doctor.run_diagnostics()}


def test_doctor_runs_a_conv_on_each_runtime_and_detects_a_wrong_result(fake_tensorrt):
    diagnoses = get_diagnoses()
    assert all(diagnosis.passed for diagnosis in diagnoses.values()), diagnoses
    fake_tensorrt.corrupt_outputs = lambda engine, outputs: [0 * outputs[0]]
    assert "should give 8" in get_diagnoses()["Running engines"].detail


def test_doctor_reports_different_cuda_versions_of_onnxruntime_and_torch(fake_onnxruntime, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    fake_onnxruntime.missing_libraries = ["libcublas.so.13"]
    detail = get_diagnoses()["onnxruntime on the GPU"].detail
    assert "built for CUDA 13, and torch for CUDA 12" in detail
    assert '".[cu12]"' in detail


def test_doctor_reports_two_onnxruntime_builds(cli, monkeypatch):
    monkeypatch.setattr(diagnostics, "find_package_version", lambda _: "1.0")
    assert "pip uninstall -y onnxruntime onnxruntime-gpu" in cli("doctor")


def test_doctor_reports_a_hidden_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES='' hides" in get_diagnoses()["GPU and driver"].detail


@pytest.mark.parametrize("driver_version", ["470.82", "550.54", "580.65"])
def test_doctor_on_a_device_never_advises_installing_torch(fake_onnxruntime, monkeypatch, tmp_path, driver_version):
    install_fake_nvidia_smi(monkeypatch, tmp_path, driver_version=driver_version)
    for module in (doctor, installation):
        monkeypatch.setattr(module, "has_torch", lambda: False)
    monkeypatch.setattr(library, "list_installed_libraries", list)
    monkeypatch.setattr(diagnostics, "find_package_version", lambda _: "1.0")
    monkeypatch.setitem(sys.modules, "openvino", None)
    fake_onnxruntime.missing_libraries = ["libcurand.so.10"]
    output = "\n".join(f"{subject}: {diagnosis.detail}" for subject, diagnosis in get_diagnoses().items())
    assert "torch" not in output
    assert set(re.findall(r"""pip install ["']?([./\w]+)""", output)) == {"./server"}  # onnxruntime-gpu is installed


@pytest.mark.parametrize("library_name", [None, "tensorrt"])
def test_jetson_is_never_told_to_install_tensorrt_with_pip(monkeypatch, library_name):
    monkeypatch.setattr(gpu_info, "_JETSON_RELEASE", Path())
    monkeypatch.setattr(library, "list_installed_libraries", list)
    with pytest.raises(UserError, match="JetPack") as raised:
        library.find_library(library_name)
    assert "pip install" not in str(raised.value)
