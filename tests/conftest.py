# ruff: noqa: E402  (the environment must be set before the libraries are imported)
import gc
import os
import shutil
import signal
import tempfile
from functools import cache
from pathlib import Path

_HOME = tempfile.mkdtemp(prefix="repvit-deploy-tests-")
os.environ.update(YOLO_AUTOINSTALL="false", YOLO_OFFLINE="true", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=_HOME)
os.environ.update(XDG_STATE_HOME=_HOME, XDG_CACHE_HOME=_HOME, OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")
os.environ.pop("GITHUB_STEP_SUMMARY", None)
gc.set_threshold(200_000)  # tracing makes so many objects that scanning them takes much of the time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job that a shell starts in the background ignores Ctrl-C

import pytest
import torch
from export_cache import install_export_cache
from fakes import (
    FakeTensorRt,
    clear_hardware_caches,
    install_fake_cuda,
    install_fake_nvidia_smi,
)
from helpers import (
    create_tiny_classifier,
    save_images,
)
from torch._export import utils as export_utils
from torch.onnx._internal.exporter._registration import ONNXRegistry
from trained import (
    load_shared_model,
    train_classifier,
    train_detector,
)

from repvit_deploy.backends.onnxruntime import runner
from repvit_deploy.cli.app import run_cli
from repvit_deploy.evaluation.latency import sampling
from repvit_deploy.workflows.export import compilation, precision

# torch builds the same tables for every export, which is an eighth of all the time.
ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))
export_utils._materialize_cpp_cia_ops = cache(export_utils._materialize_cpp_cia_ops)
_create_original_session_options = runner.create_session_options


def _create_session_options(thread_count=0, profile_directory=None):
    """Two workers share the cores, and onnxruntime's threads would spin while they wait for one."""
    options = _create_original_session_options(thread_count or 1, profile_directory)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


runner.create_session_options = _create_session_options


def pytest_unconfigure():
    gc.unfreeze()  # nanobind would report the frozen objects as leaks at exit
    shutil.rmtree(_HOME, ignore_errors=True)


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` must work without the development dependencies, which other test modules import."""
    if config.option.markexpr == "gpu" and collection_path.suffix == ".py":
        return "pytest.mark.gpu" not in collection_path.read_text()
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Remove repeated work from a test and from the fixtures that it creates. Slow and GPU tests run unchanged."""
    # A collection then scans only the objects of one test, and not the millions that the libraries hold.
    gc.collect()
    gc.freeze()
    if item.get_closest_marker("slow") or item.get_closest_marker("gpu"):
        return (yield)
    with pytest.MonkeyPatch.context() as monkeypatch:
        if item.path.parent != Path(__file__).parent / "frontend":
            install_export_cache(monkeypatch)
        # No test asserts a measured time, so the minimum number of short rounds is enough.
        monkeypatch.setattr(sampling, "_TIME_SLICE_SECONDS", 0.004)
        for module in (compilation, precision):
            monkeypatch.setattr(module, "_TIMING_SECONDS", 0)
        return (yield)


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def empty_hardware_caches():
    clear_hardware_caches()
    yield
    clear_hardware_caches()


@pytest.fixture
def trt(monkeypatch, tmp_path, empty_hardware_caches):
    """A working fake GPU, with a fake TensorRT."""
    if torch.cuda.is_available():
        pytest.skip("there is a real GPU")
    install_fake_nvidia_smi(monkeypatch, tmp_path)
    install_fake_cuda(monkeypatch)
    return FakeTensorRt().install(monkeypatch)


@pytest.fixture
def checkpoint(tmp_path):
    torch.save({"model": create_tiny_classifier(), "imgsz": 32}, tmp_path / "tiny.pt")
    return tmp_path / "tiny.pt"


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return save_images(tmp_path_factory.mktemp("images"), 24)


@pytest.fixture(scope="session")
def detector(tmp_path_factory):
    return load_shared_model("detector", train_detector, tmp_path_factory)


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    return load_shared_model("classifier", train_classifier, tmp_path_factory)


@pytest.fixture
def cli(capsys):
    """A function that runs a command, asserts its exit code, and returns its output."""

    def run_command(*arguments, code=0):
        actual = run_cli([str(argument) for argument in arguments])
        output = "".join(capsys.readouterr())
        assert actual == code, output
        return output

    return run_command
