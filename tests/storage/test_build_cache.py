"""The build cache skips loading the model only when no input can have changed."""

import importlib
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import create_tiny_yolo, load_model, run_onnx, save_images, save_yolo
from torch import nn

from repvit_deploy import export_model, fuse
from repvit_deploy.core.options.base import LoadOptions
from repvit_deploy.storage import build_cache
from repvit_deploy.storage.build_cache import find_cached_run, store_cached_run
from repvit_deploy.storage.checkpoint_source import resolve_checkpoint_source
from repvit_deploy.storage.manifest import Pruning

LAYER_SOURCE = """
from pathlib import Path
from torch import nn

class Layer(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 4, 1)

    def forward(self, x):
        return super().forward(x) * (2 if Path("double.txt").exists() else 1)
"""


def record_progress(command, *arguments, **options):
    steps = []
    command(*arguments, progress=steps.append, **options)
    return steps


def resolve_last_run(**options):
    return resolve_checkpoint_source(None, LoadOptions.parse(options))


@pytest.fixture
def run(checkpoint):
    return fuse(checkpoint)


@pytest.fixture
def import_layer(monkeypatch, tmp_path):
    """Return a function that imports LAYER_SOURCE from a directory, and returns its class."""

    def import_from_directory(directory):
        Path(directory).mkdir()
        Path(directory, "layer_library.py").write_text(LAYER_SOURCE)
        monkeypatch.syspath_prepend(tmp_path / directory)
        # The file counts as installed before this process started.
        monkeypatch.setattr(build_cache, "_IMPORT_TIME_NS", time.time_ns())
        return importlib.import_module("layer_library").Layer

    yield import_from_directory
    sys.modules.pop("layer_library", None)


@pytest.mark.parametrize("command", [fuse, export_model])
def test_repeated_command_does_not_load_the_model(checkpoint, command):
    assert record_progress(command, checkpoint)
    assert record_progress(command, checkpoint) == []
    assert record_progress(command, checkpoint, imgsz=16)


def test_ultralytics_model_is_cached():
    path = save_yolo(create_tiny_yolo())
    fuse(path)
    assert record_progress(fuse, path) == []


def test_changed_dataset_content_invalidates_the_entry(checkpoint):
    images = save_images(Path("images"), 3)
    fuse(checkpoint, data=images)
    assert record_progress(fuse, checkpoint, data=images) == []
    (images / "0.png").write_bytes((images / "1.png").read_bytes())
    assert fuse(checkpoint, data=images).written == ["fused.pt2"]


def test_remembered_code_is_always_captured_again():
    Path("layer.py").write_text(LAYER_SOURCE)
    layer = nn.Conv2d(3, 4, 1).requires_grad_(False)
    torch.save(layer.state_dict(), "layer.pt")
    export_model("layer.pt", code="layer.py", arch="Layer", imgsz=8)
    steps = []
    assert export_model(progress=steps.append).written == []
    assert steps
    Path("double.txt").touch()
    images = torch.rand(1, 3, 8, 8)
    torch.testing.assert_close(run_onnx(export_model().path, images), 2 * layer(images))


@pytest.fixture
def gain_helper(monkeypatch, tmp_path):
    """Write a model whose --code imports `gain_helper` from another directory, as with PYTHONPATH."""
    for directory in ("code", "library"):
        Path(directory).mkdir()
    Path("code/layer.py").write_text("from gain_helper import GAIN\n" + LAYER_SOURCE.replace("else 1", "else GAIN"))
    Path("library/gain_helper.py").write_text("GAIN = 1\n")
    monkeypatch.syspath_prepend(tmp_path / "library")
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    torch.save(nn.Conv2d(3, 4, 1).state_dict(), "layer.pt")
    yield Path("library/gain_helper.py")
    sys.modules.pop("gain_helper", None)


@pytest.mark.parametrize("importer", ["session", "earlier load"])
def test_edited_helper_is_imported_again(gain_helper, importer):
    def compute_output():
        model = load_model(Path("layer.pt"), code="code/layer.py", arch="Layer", imgsz=8)
        return model.original_module(torch.ones(1, 3, 8, 8))

    weights = torch.load("layer.pt")
    expected = nn.functional.conv2d(torch.ones(1, 3, 8, 8), weights["weight"], weights["bias"])
    if importer == "session":
        importlib.import_module("gain_helper")
    else:
        torch.testing.assert_close(compute_output(), expected)
    gain_helper.write_text("GAIN = 3.0\n")
    os.utime(gain_helper, (time.time() + 1,) * 2)  # file times are coarser than this test
    torch.testing.assert_close(compute_output(), 3 * expected)
    assert sys.modules["gain_helper"].GAIN == 1


def test_unedited_helper_retains_the_state_that_the_session_set(gain_helper):
    importlib.import_module("gain_helper").GAIN = 0
    model = load_model(Path("layer.pt"), code="code/layer.py", arch="Layer", imgsz=8)
    assert not model.original_module(torch.ones(1, 3, 8, 8)).any()


def test_class_names_in_code_invalidate_the_file():
    source = """from torch import nn
def create_model():
    model = nn.Sequential(nn.Conv2d(3, 2, 8), nn.Flatten(), nn.Softmax(1))
    model.pretrained_cfg = {{"label_names": {}}}
    return model
"""
    torch.save(nn.Sequential(nn.Conv2d(3, 2, 8)).state_dict(), "weights.pt")
    for names in (("cat", "dog"), ("dog", "cat")):
        Path("factory.py").write_text(source.format(names))
        run = export_model("weights.pt", code="factory.py", arch="create_model", imgsz=8)
        assert run.manifest.artifacts["model.onnx"].onnx.metadata.class_names == names


def test_patched_library_function_bypasses_the_cache(run, monkeypatch):
    store_cached_run(resolve_last_run(), "before", run, [nn.ReLU])
    with monkeypatch.context() as patch:
        patch.setattr(nn.functional, "relu", lambda x, inplace=False: x)
        assert find_cached_run(resolve_last_run(), "before") is None
        store_cached_run(resolve_last_run(), "during", run, [nn.ReLU])
    assert find_cached_run(resolve_last_run(), "before") is not None
    assert find_cached_run(resolve_last_run(), "during") is None


def test_entry_is_specific_to_its_request_and_requires_intact_artifacts(run):
    store_cached_run(resolve_last_run(), "request", run, [nn.Conv2d])
    cached_run = find_cached_run(resolve_last_run(), "request")
    assert (cached_run.path, cached_run.written) == (run.path, [])
    assert find_cached_run(resolve_last_run(), "other request") is None
    run.path.write_bytes(b"modified")
    assert find_cached_run(resolve_last_run(), "request") is None


def test_trusted_checkpoint_is_not_cached(run):
    store_cached_run(resolve_last_run(trust=True), "request", run, [nn.Conv2d])
    assert find_cached_run(resolve_last_run(trust=True), "request") is None


def test_class_outside_installed_libraries_is_not_cached(run, import_layer):
    store_cached_run(resolve_last_run(), "request", run, [nn.Conv2d, import_layer("fork")])
    assert find_cached_run(resolve_last_run(), "request") is None


@pytest.mark.parametrize("change", ["edited", "shadowed", "patched"])
def test_changed_library_invalidates_the_entry(run, import_layer, monkeypatch, change):
    layer_class = import_layer("site-packages")
    store_cached_run(resolve_last_run(), "request", run, [layer_class])
    assert find_cached_run(resolve_last_run(), "request") is not None
    if change == "edited":
        Path("site-packages/layer_library.py").write_text(LAYER_SOURCE + "# version 2\n")
    elif change == "shadowed":
        del sys.modules["layer_library"]
        import_layer("fork")
        del sys.modules["layer_library"]
    else:
        monkeypatch.setattr(layer_class, "forward", lambda self, x: x)
    assert find_cached_run(resolve_last_run(), "request") is None


def test_library_edited_after_its_import_is_not_cached(run, import_layer, monkeypatch):
    layer_class = import_layer("site-packages")
    modified_time_ns = Path("site-packages/layer_library.py").stat().st_mtime_ns
    monkeypatch.setattr(build_cache, "_IMPORT_TIME_NS", modified_time_ns - 1)
    store_cached_run(resolve_last_run(), "request", run, [layer_class])
    assert find_cached_run(resolve_last_run(), "request") is None


def test_interrupted_pruning_search_is_not_cached(run):
    for is_interrupted in (True, False):
        manifest = run.manifest.model_copy(deep=True)
        manifest.artifacts["fused.pt2"].pruning = Pruning.model_construct(interrupted=is_interrupted)
        store_cached_run(resolve_last_run(), "request", replace(run, manifest=manifest), [nn.Conv2d])
        assert (find_cached_run(resolve_last_run(), "request") is None) == is_interrupted
