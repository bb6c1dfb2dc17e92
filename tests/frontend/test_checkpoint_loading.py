"""Checkpoint formats, state dicts, invalid files, and the hash of the loaded bytes."""

import argparse
import pickle
import sys
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import (
    CUSTOM_MODEL_SOURCE,
    SAMPLES_DIRECTORY,
    create_conv,
    create_tiny_classifier,
    load_model,
    randomize_batch_norms,
    save_custom_model,
)
from safetensors.torch import save_file
from torch import nn

from repvit_deploy import UserError, fuse
from repvit_deploy.core.files import compute_file_sha256, compute_sha256
from repvit_deploy.core.options.base import LoadOptions
from repvit_deploy.frontend.checkpoint import model as checkpoint_model
from repvit_deploy.frontend.checkpoint import unpickle
from repvit_deploy.frontend.checkpoint.user_code import UserCode
from repvit_deploy.storage import checkpoint_file

IMAGES = torch.rand(1, 3, 32, 32)
save_legacy_format = partial(torch.save, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("module_name", ["lab.nets", "__main__"])
@pytest.mark.parametrize("trust", [False, True])
def test_code_file_provides_classes_for_any_module_name(module_name, trust):
    model = save_custom_model("user.pt", module_name)
    with pytest.raises(UserError, match=rf"(?s)user\.pt.*{module_name}\.Inner.*{module_name}\.Mine.*--code"):
        load_model(Path("user.pt"), trust=trust)
    loaded = load_model(Path("user.pt"), code=[Path("model.py")], trust=trust)
    assert torch.equal(loaded.original_module(IMAGES), model(IMAGES))


def test_code_directory_provides_its_packages(monkeypatch):
    model = save_custom_model("user.pt", "forked.nets")
    Path("fork/forked").mkdir(parents=True)
    Path("model.py").rename("fork/forked/nets.py")
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert torch.equal(load_model(Path("user.pt"), code=[Path("fork")]).original_module(IMAGES), model(IMAGES))


def add_key_prefix(state_dict, prefix):
    return {prefix + key: value for key, value in state_dict.items()}


SAVE_FUNCTIONS = {
    "bare.pth": torch.save,
    "我的 模型.PT": lambda weights, path: torch.save({"model": add_key_prefix(weights, "module.")}, path),
    "a.pth.tar": lambda weights, path: torch.save(
        {"state_dict": weights, "args": argparse.Namespace(lr=1), "best": np.float64(1)}, path
    ),
    "lightning.ckpt": lambda weights, path: torch.save(
        {"state_dict": add_key_prefix(weights, "model._orig_mod.")}, path
    ),
    "ema.pt": lambda weights, path: torch.save(
        {"model": {key: value * 0 for key, value in weights.items()}, "model_ema": weights}, path
    ),
    "legacy.pth": save_legacy_format,
    "a.safetensors": save_file,
}


@pytest.mark.parametrize("filename", SAVE_FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_state_dict_loads_from_every_container(filename, dtype):
    model = save_custom_model("user.pt").to(dtype)
    SAVE_FUNCTIONS[filename](model.state_dict(), filename)
    loaded = load_model(Path(filename), code=[Path("model.py")], arch="Mine")
    assert torch.equal(loaded.original_module(IMAGES), model.float()(IMAGES))


def test_data_parallel_module_loads_from_legacy_format():
    save_legacy_format(nn.DataParallel(create_tiny_classifier()), "legacy.pt")
    module = load_model(Path("legacy.pt")).original_module
    assert type(module) is nn.Sequential
    assert torch.equal(module(IMAGES), create_tiny_classifier()(IMAGES))


def test_legacy_format_preserves_dtypes_and_shared_storage():
    dtypes = (torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float64, torch.complex64)
    tensors = {str(dtype): torch.arange(5).to(dtype) for dtype in dtypes}
    base = torch.rand(4, 6)
    tensors |= {"base": base, "view": base[1:, ::2], "empty": torch.empty(0)}
    save_legacy_format(tensors, "legacy.pt")
    loaded = unpickle.read_checkpoint(Path("legacy.pt"), UserCode([]), trust=False)
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    assert loaded["view"].untyped_storage().data_ptr() == loaded["base"].untyped_storage().data_ptr()


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("save", [torch.save, save_legacy_format, save_file], ids=["zip", "legacy", "safetensors"])
def test_load_model_deserializes_only_bytes_with_expected_sha256(monkeypatch, save, trust):
    model = save_custom_model("user.pt")
    path = Path("weights.bin")
    save({key: value * 2 for key, value in model.state_dict().items()}, path)
    next_epoch_content = path.read_bytes()
    save(model.state_dict(), path)
    expected_sha256 = compute_file_sha256(path)
    options = LoadOptions.parse({"code": "model.py", "arch": "Mine", "imgsz": 32, "trust": trust})

    def hash_and_overwrite(content):
        path.write_bytes(next_epoch_content)
        return compute_sha256(content)

    monkeypatch.setattr(unpickle, "compute_sha256", hash_and_overwrite)
    loaded = checkpoint_model.load_model(path, options, expected_sha256)
    assert path.read_bytes() == next_epoch_content
    assert torch.equal(loaded.original_module(IMAGES), model(IMAGES))
    with pytest.raises(UserError, match=rf"weights\.bin changed.*{expected_sha256[:12]}"):
        checkpoint_model.load_model(path, options, expected_sha256)


def test_sync_batch_norm_saved_on_cuda_is_fused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        torch.save(nn.SyncBatchNorm.convert_sync_batchnorm(create_tiny_classifier()), "cuda.pt")
    report = fuse("cuda.pt", imgsz=32).manifest.fuse
    assert (report.as_trained.batch_norm_count, report.fused.batch_norm_count) == (6, 0)


@pytest.mark.parametrize("legacy,distillation", [(False, True), (True, False)])
def test_repvit_architecture_is_inferred_from_state_dict(legacy, distillation):
    config = {"embed_dim": (16, 32), "depth": (2, 3), "num_classes": 7}
    model = randomize_batch_norms(timm.models.repvit.RepVit(legacy=legacy, distillation=distillation, **config))
    torch.save(model.state_dict(), "repvit.pth")
    torch.testing.assert_close(load_model(Path("repvit.pth")).original_module(IMAGES), model(IMAGES))
    fused_counts = fuse("repvit.pth", imgsz=32).manifest.fuse.fused
    model.fuse()
    assert fused_counts.batch_norm_count == 0
    assert fused_counts.operators["linear"] == 1
    assert fused_counts.operators["conv2d"] <= sum(isinstance(layer, nn.Conv2d) for layer in model.modules())


@pytest.mark.skipif(not SAMPLES_DIRECTORY.exists(), reason="the samples directory is missing")
def test_official_repvit_weights_give_reference_logits():
    expected = np.load(SAMPLES_DIRECTORY / "repvit_m0_9_official_expected.npz")
    module = load_model(SAMPLES_DIRECTORY / "repvit_m0_9_official.pth").original_module
    np.testing.assert_allclose(module(torch.from_numpy(expected["input"]).float()), expected["logits"], atol=1e-4)


def test_timm_state_dict_loads_strictly_with_custom_class_count():
    model = randomize_batch_norms(timm.create_model("test_resnet", num_classes=3))
    torch.save(model.state_dict(), "a.pth")
    assert torch.equal(load_model(Path("a.pth"), arch="test_resnet").original_module(IMAGES), model(IMAGES))
    torch.save(model.state_dict() | {"stray": torch.ones(1)}, "a.pth")
    with pytest.raises(UserError, match=r"(?s)test_resnet.*1 unexpected, such as stray"):
        load_model(Path("a.pth"), arch="test_resnet")


def test_fuse_leaves_already_fused_model_unchanged():
    torch.save(nn.Sequential(create_conv(3, 4), nn.SiLU(), create_conv()), "fused.pt")
    report = fuse("fused.pt", imgsz=16).manifest.fuse
    assert report.folds == []
    assert report.fused == report.as_trained


def save_diverged_model(path):
    model = create_tiny_classifier()
    model[3].cv1.bn.running_var[0] = float("nan")
    torch.save(model, path)


def save_torchscript_archive(path):
    """Write the entries that identify TorchScript. torch 2.16 can no longer create such a file."""
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("data.pkl", "constants.pkl"):
            archive.writestr(f"model/{name}", pickle.dumps((), protocol=2))


def save_truncated_legacy_format(path):
    save_legacy_format(nn.Linear(100, 100), path)
    path.write_bytes(path.read_bytes()[:-100])


def save_with_flipped_bit(path):
    torch.save(nn.Linear(100, 100), path)
    content = bytearray(path.read_bytes())
    content[20_000] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "write_file,expected_message",
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.write_bytes(Path("tiny.pt").read_bytes()[:-100]), "truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: path.write_text("\n\n<!DOCTYPE html><html>"), "HTML page"),
        (save_torchscript_archive, "TorchScript"),
        (lambda path: path.write_bytes(b"\x08\x0a\x12\x07pytorch"), "ONNX"),
        (lambda path: torch.save([1, 2], path), "neither a model"),
        (lambda path: torch.save({"a": torch.ones(1)}, path), "--arch"),
        (save_diverged_model, "3.cv1.bn.running_var"),
        (save_truncated_legacy_format, "bad.pt is truncated or"),
        (lambda path: path.write_bytes(pickle.dumps({}, protocol=2)), "torch.save"),
        (save_with_flipped_bit, "bad.pt is truncated or"),
    ],
)
def test_fuse_rejects_invalid_file_with_cause(checkpoint, cli, write_file, expected_message):
    write_file(Path("bad.pt"))
    assert expected_message in cli("fuse", "bad.pt", code=2)
    assert not Path("deploy").exists()


def test_fuse_rejects_file_over_size_limit(cli, monkeypatch):
    monkeypatch.setattr(checkpoint_file, "MAX_CHECKPOINT_BYTES", 2**20)
    with zipfile.ZipFile("compressed.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", bytes(2**21))
    Path("large.pt").write_bytes(bytes(2**21))
    assert "unpacks to more" in cli("fuse", "compressed.pt", code=2)
    assert "over the limit" in cli("fuse", "large.pt", code=2)


def test_capture_error_shows_line_of_user_code(cli):
    branching_return = "        if x.sum() > 0:\n            x = -x\n        return"
    save_custom_model("user.pt", source=CUSTOM_MODEL_SOURCE.replace("        return", branching_return))
    assert "model.py:13: if x.sum() > 0:" in cli("fuse", "user.pt", "--code", "model.py", "--imgsz", 16, code=2)
