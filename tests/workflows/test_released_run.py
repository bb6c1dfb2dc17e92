"""tests/stored/run-3 was written by release 0.2.0, with pruned, INT8 and `--frame --nms` files."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import read_files

from repvit_deploy import UserError, export_model, gate, predict
from repvit_deploy.frontend.pruning import pruner
from repvit_deploy.storage import transaction
from repvit_deploy.storage.manifest import Manifest

STORED_RUN = Path(__file__).parents[1] / "stored" / "run-3"


class SearchStartedError(Exception):
    pass


@pytest.fixture(autouse=True)
def _copy_stored_run(monkeypatch):
    def reject_search(*_):
        raise SearchStartedError

    shutil.copytree(STORED_RUN, ".", dirs_exist_ok=True)
    monkeypatch.setattr(pruner, "prune_model", reject_search)


def test_manifest_opens_whole_and_every_file_predicts(detector):
    stored = json.loads(Path("run/manifest.json").read_text())
    assert stored["settings"].pop("code_sha256") is None  # a version 1 key, which the migration drops
    assert Manifest.read(Path("run/manifest.json")).model_dump(mode="json", exclude_unset=True) == stored
    expected_class = int((detector.data.parent / "labels/val/0.txt").read_text().split()[0])
    for name in ("model.onnx", "model.int8.onnx", "model.pruned.onnx"):
        detections = predict(f"run/{name}", detector.images / "val/0.png").images[0].detections
        assert expected_class in {detection.class_id for detection in detections}


def test_gate_accepts_the_run_only_while_it_matches_its_checkpoint():
    options = {"code": "detector.py", "time_budget": 0, "device": "cpu"}
    assert not any("not checked" in note for note in gate("run", "run", **options).notes)
    Path("detector.py").write_text(Path("detector.py").read_text().replace("+ 0.5", "+ 0.25"))
    with pytest.raises(UserError, match="changed since"):
        gate("run", "run", **options)


def test_new_precision_reuses_pruned_weights_in_any_release(detector, monkeypatch):
    monkeypatch.setattr(transaction, "__version__", "9.0.0")
    files_before = read_files("run")
    run = export_model("run", code="detector.py", prune=True, precision="fp16", data=detector.data, max_drop=5)
    assert run.path.name == "model.pruned.fp16.onnx"
    files_after = read_files("run")
    changed_files = {name for name, content in files_before.items() if files_after[name] != content}
    assert changed_files <= {"run/manifest.json", "run/fused.pt2"}


def test_pruned_weights_that_exceed_a_smaller_budget_are_not_reused(detector):
    with pytest.raises(SearchStartedError):
        export_model("run", code="detector.py", prune=True, data=detector.data, max_drop=1)
