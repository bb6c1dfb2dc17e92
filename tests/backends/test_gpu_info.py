"""The GPU query, on a fake nvidia-smi."""

import pytest
from fakes import install_fake_gpu_list

from repvit_deploy.backends.cuda import gpu_info

GPUS = [("GTX 1080", "6.1", "GPU-aa11"), ("RTX 3080", "8.6", "GPU-ab22"), ("RTX 3080 Ti", "8.6", "GPU-cc33")]


@pytest.fixture(autouse=True)
def install_three_gpus(monkeypatch, tmp_path):
    install_fake_gpu_list(monkeypatch, tmp_path, GPUS)
    monkeypatch.setattr(gpu_info, "_query_cuda_device_name", lambda: None)


@pytest.mark.parametrize(
    "visible_devices,expected_index",
    [("0", 0), ("1", 1), ("2,0", 2), (" 1, 7", 1), ("GPU-cc33", 2), ("GPU-ab,GPU-aa", 1)],
)
def test_find_gpu_returns_the_first_visible_device(monkeypatch, visible_devices, expected_index):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    gpu = gpu_info.find_gpu()
    assert (gpu.name, "{}.{}".format(*gpu.capability)) == GPUS[expected_index][:2]


@pytest.mark.parametrize("visible_devices", ["", "-1", "3", "3,0", "none", "GPU-a", "GPU-dd"])
def test_hidden_gpus_are_not_found_and_the_variable_is_named(monkeypatch, visible_devices):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert gpu_info.find_gpu() is None
    assert f"CUDA_VISIBLE_DEVICES='{visible_devices}' hides" in gpu_info.explain_gpu_failure(str)


@pytest.mark.parametrize(
    "visible_devices,cuda_name,expected_name",
    [(None, "RTX 3080 Ti", "RTX 3080 Ti"), ("2", "GTX 1080", "GTX 1080"), ("MIG-ee", "RTX 3080 MIG 1g", "RTX 3080")],
)
def test_cuda_device_order_overrides_the_pci_order(monkeypatch, visible_devices, cuda_name, expected_name):
    if visible_devices:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    monkeypatch.setattr(gpu_info, "_query_cuda_device_name", lambda: cuda_name)
    assert gpu_info.find_gpu().name == expected_name
