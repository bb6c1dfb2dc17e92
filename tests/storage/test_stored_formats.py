"""Files from earlier releases remain readable. Add to tests/stored/, and never edit an existing file there."""

import json
import shutil
from pathlib import Path
from unittest.mock import ANY

import pytest
import torch
from helpers import load_model, read_files

from repvit_deploy import UserError, bench, export_model, gate, predict
from repvit_deploy.core.metadata import ModelMetadata
from repvit_deploy.storage.manifest import Manifest
from repvit_deploy.storage.migration import is_same_model
from repvit_deploy.storage.predictions import PredictReport
from repvit_deploy.storage.reports import BenchReport, CompareReport, GateReport, InspectReport

STORED = Path(__file__).parents[1] / "stored"
MANIFESTS = sorted(path.relative_to(STORED).as_posix() for path in STORED.rglob("manifest*.json"))
DOCUMENTS = {
    "bench-1.json": BenchReport,
    "gate-1.json": GateReport,
    "inspect-1.json": InspectReport,
    "compare-1.json": CompareReport,
    "description-1.json": ModelMetadata,
    "predict-1.json": PredictReport,
    "bench-0.2.0.json": BenchReport,
    "gate-0.2.0.json": GateReport,
    "inspect-0.2.0.json": InspectReport,
    "compare-0.2.0.json": CompareReport,
}


def test_version_1_run_is_benchmarked_gated_and_exported_with_its_settings():
    shutil.copytree(STORED / "run-1", ".", dirs_exist_ok=True)
    original_files = read_files("run")
    rows = bench("run", seconds=0, device="cpu").rows
    assert [row.name for row in rows] == ["train-mode", "fused", "model.onnx", "model.fp16.onnx"]
    assert gate("run", "run", time_budget=0, device="cpu").candidate.shape == (1, 16, 16, 3)
    run = export_model("run")
    assert run.manifest.settings.imgsz == (16, 16) and "model.fp16.onnx" in run.manifest.artifacts
    assert Path("run/model.fp16.onnx").read_bytes() == original_files["run/model.fp16.onnx"]


def test_stored_run_is_verified_and_run_without_its_checkpoint(images):
    shutil.copytree(STORED / "run-2/run", "run")
    original_files = read_files("run")
    run = export_model("run", triton="models")
    assert run.local_checks and all(check.passed and "reference outputs" in check.inputs for check in run.local_checks)
    assert Path("models/best/1/model.onnx").read_bytes() == original_files["run/model.onnx"]
    assert len(predict("run", images / "0.png").images[0].top_classes) == 3
    assert [row.name for row in bench("run", seconds=0, device="cpu").rows] == ["model.onnx", "model.fp16.onnx"]


def read_json(name):
    return json.loads((STORED / name).read_text())


@pytest.mark.parametrize("name,document_class", DOCUMENTS.items())
def test_stored_document_retains_every_field(name, document_class):
    assert document_class.read(STORED / name).model_dump(mode="json", exclude_unset=True) == read_json(name)


@pytest.mark.parametrize("name", MANIFESTS)
def test_stored_manifest_retains_every_field_except_the_migrated_ones(name):
    expected = read_json(name) | {"format_version": 2}
    actual = Manifest.read(STORED / name).model_dump(mode="json", exclude_unset=True)
    for record in (expected, *expected["artifacts"].values()):
        if record.get("settings"):
            record["settings"].pop("code_sha256", None)
    expected["settings"].setdefault("graph_sha256", ANY)
    assert actual == expected


@pytest.mark.parametrize("name,document_class", [*DOCUMENTS.items(), ("manifest-2.json", Manifest)])
def test_newer_format_version_is_rejected(name, document_class):
    Path("newer.json").write_text(json.dumps(read_json(name) | {"format_version": 99}))
    with pytest.raises(UserError, match=r"newer\.json has format version 99"):
        document_class.read(Path("newer.json"))


@pytest.mark.parametrize("text", ["[]", '{"settings": 1, "fuse": 1, "artifacts": {"model.onnx": 1}}'])
def test_malformed_manifest_is_rejected(text):
    with pytest.raises(UserError, match="is not a valid Manifest"):
        Manifest.parse(text, "manifest.json")


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_version_1_manifest_identifies_its_model_by_counts_and_settings(is_rewritten):
    manifest = Manifest.read(STORED / "manifest-1.json")
    if is_rewritten:
        manifest = Manifest.parse(manifest.serialize_json().decode(), "manifest.json")
    settings = manifest.settings.model_copy(update={"graph_sha256": "0" * 64})
    counts = manifest.fuse.unused_removed
    reordered_counts = counts.model_copy(update={"operators": dict(reversed(counts.operators.items()))})
    assert is_same_model(manifest, settings, reordered_counts)
    assert not is_same_model(manifest, settings, manifest.fuse.fused)
    assert not is_same_model(manifest, settings.model_copy(update={"batch": 2}), counts)


def test_version_2_manifest_identifies_its_model_by_graph_hash():
    manifest = Manifest.read(STORED / "manifest-2.json")
    counts = manifest.fuse.unused_removed
    assert is_same_model(manifest, manifest.settings, counts)
    assert not is_same_model(manifest, manifest.settings.model_copy(update={"graph_sha256": "0" * 64}), counts)


def test_stored_checkpoint_of_every_block_reproduces_its_outputs():
    images, expected = torch.load(STORED / "blocks-1.pt", weights_only=False)["example"]
    torch.testing.assert_close(load_model(STORED / "blocks-1.pt", imgsz=(8, 8)).original_module(images), expected)
