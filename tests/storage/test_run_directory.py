import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import create_tiny_classifier, read_files, save_custom_model

from repvit_deploy import export_model, fuse
from repvit_deploy.storage import run_directory
from repvit_deploy.storage.commit import commit_artifacts
from repvit_deploy.storage.reports import BenchReport

STORED = Path(__file__).parents[1] / "stored"


def test_export_and_bench_default_to_the_last_run(cli):
    save_custom_model("best.pt")
    assert "BN into the layer before" in cli("fuse", "best.pt", "--code", "model.py", "--imgsz", "16x24")
    assert "Run: deploy/best-" in cli("export")
    assert "Up to date" in cli("export")
    output = cli("bench", "--seconds", 0, "--device", "cpu", "--json", "bench.json")
    assert "Using the last run: deploy/best-" in output and "\x1b" not in output
    rows = BenchReport.read(Path("bench.json")).rows
    assert [(row.name, row.shape) for row in rows] == [
        (name, (1, 3, 16, 24)) for name in ("train-mode", "fused", "model.onnx")
    ]


def test_copied_run_imports_no_code_without_the_code_option(cli):
    save_custom_model("best.pt")
    cli("fuse", "best.pt", "--code", "model.py", "--imgsz", 16, "-o", "original")
    shutil.copytree("original", "copy")
    assert "--code" in cli("export", "copy", code=2)
    cli("export", "copy", "--code", "model.py")


@pytest.mark.parametrize("arch", ["hf-hub:a/b", "hf_hub:a/b"])
def test_copied_run_does_not_download_its_architecture(cli, arch):
    manifest = json.loads((STORED / "manifest-1.json").read_text())
    manifest["settings"]["arch"] = arch
    Path("manifest.json").write_text(json.dumps(manifest))
    assert "would download" in cli("export", ".", code=2)


def test_displaced_artifact_is_archived_under_a_descriptive_name(checkpoint, cli):
    ort_content = export_model(checkpoint, out="run").path.read_bytes()
    openvino_content = export_model(target="openvino", dynamic="batch").path.read_bytes()
    output = cli("fuse", checkpoint, "--imgsz", 64, "-o", "run")
    manifest = run_directory.read_manifest(Path("run"))
    archived = {
        name.rsplit(".", 2)[0]: Path("run", name).read_bytes() for name in manifest.artifacts if name.endswith("onnx")
    }
    assert archived == {"model.ort.32x32": ort_content, "model.openvino.32x32.dynamic-batch": openvino_content}
    assert "Kept the earlier model.onnx as run/model.openvino.32x32" in output and not Path("run/model.onnx").exists()
    assert all(run_directory.is_artifact_intact(Path("run"), manifest, name) for name in manifest.artifacts)
    assert "earlier settings" in cli("gate", "run", "run", code=2)
    for _ in range(2):  # switching back and forth archives no duplicate
        export_model(imgsz=32)
        export_model(imgsz=64)
    assert len(list(Path("run").glob("*.onnx"))) == 4


def test_export_of_a_checkpoint_inherits_the_settings_of_its_run(checkpoint, cli):
    cli("fuse", checkpoint, "--imgsz", "16x24", "--normalize", "imagenet")
    output = cli("export", checkpoint, "--batch", 2)
    assert "batch 2 at 16x24" in output and "--imgsz 16x24 --normalize imagenet" in output


@pytest.mark.parametrize("is_path_passed", [True, False])
def test_moved_checkpoint_is_found_by_hash(checkpoint, is_path_passed):
    original_run = export_model(checkpoint, imgsz=16)
    Path("models").mkdir()
    new_path = checkpoint.rename("models/renamed.pt")
    run = export_model(new_path if is_path_passed else None)
    assert (run.path, run.written) == (original_run.path, []) and run.manifest.checkpoint.path.endswith(
        "models/renamed.pt"
    )


def test_modified_artifact_is_preserved_and_deleted_artifact_is_rebuilt(checkpoint, cli):
    path = export_model(checkpoint).path
    path.write_bytes(b"edited by its user")
    for arguments in (["export"], ["fuse", checkpoint, "--imgsz", 64]):
        assert "has changed since it was verified" in cli(*arguments, code=2)
    assert path.read_bytes() == b"edited by its user"
    path.unlink()
    assert export_model().written == ["model.onnx.npz", "model.onnx"]


def test_foreign_files_in_a_run_directory_are_preserved(checkpoint, cli):
    fuse(checkpoint, out="run")
    for name in ("model.onnx", ".download.partial"):
        Path("run", name).write_text("user data")
    assert "did not write" in cli("export", code=2)
    cli("export", "--precision", "fp16")
    assert Path("run/model.onnx").read_text() == Path("run/.download.partial").read_text() == "user data"


def test_run_rejects_a_changed_checkpoint(checkpoint, cli):
    cli("fuse", checkpoint, "-o", "run")
    torch.save(create_tiny_classifier(seed=1), checkpoint)
    for command in (["export"], ["bench"], ["gate", "run"]):
        assert "has changed since it was fused" in cli(*command, code=2)
    assert "another checkpoint" in cli("fuse", checkpoint, "-o", "run", code=2)


def test_foreign_model_onnx_is_not_overwritten(checkpoint, cli):
    Path("model.onnx").write_text("user data")
    assert "did not write" in cli("export", checkpoint, "-o", ".", code=2)
    assert Path("model.onnx").read_text() == "user data"


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_failed_write_leaves_the_run_unchanged(checkpoint, monkeypatch, failure):
    export_model(checkpoint)
    original_files = read_files()
    outcomes = iter([None, failure])

    def fail_second_fsync(_):
        if outcome := next(outcomes):
            raise outcome

    monkeypatch.setattr(os, "fsync", fail_second_fsync)
    with pytest.raises(type(failure), match="Cannot write deploy/tiny.*: No space" if failure.args else None):
        export_model(checkpoint, imgsz=64)
    assert read_files() == original_files


def test_concurrent_commits_retain_all_artifacts(checkpoint):
    run = fuse(checkpoint)
    names = ["model.onnx", "model.fp16.onnx", "model.int8.onnx"]

    def commit_artifact(name):
        artifacts = {name: run.manifest.artifacts["fused.pt2"]}
        commit_artifacts(run.folder, run.manifest.model_copy(update={"artifacts": artifacts}), {name: b"x"})

    with ThreadPoolExecutor() as pool:
        list(pool.map(commit_artifact, names))
    assert set(run_directory.read_manifest(run.folder).artifacts) == {"fused.pt2", *names}


@pytest.mark.parametrize(
    "name,expected",
    [
        ("model.onnx", True),
        ("model.pruned.int8.onnx.npz", True),
        ("model.fp16.engine.json", True),
        ("model.fp32.bin", True),
        ("pruned.svg", True),
        ("model.ort.32x32.3f70724b.onnx", False),
        ("model.fp16.32x32.3f70724b.engine.json", False),
        ("fused.32x32.3f70724b.pt2", False),
    ],
)
def test_canonical_filenames_are_distinguished_from_archive_names(name, expected):
    assert run_directory.is_canonical_filename(name) == expected
