"""--classes from the checkpoint to the file, the run, `compare` and `gate`."""

import numpy as np
import onnxruntime
import pytest

from repvit_deploy import compare, export_model, gate
from repvit_deploy.core.errors import UserError

pytestmark = pytest.mark.slow


def run_onnx_file(path):
    images = np.random.default_rng(0).random((1, 3, 64, 64), np.float32)
    return onnxruntime.InferenceSession(path).run(None, {"images": images})[0]


def get_metadata(run):
    return run.manifest.artifacts[run.path.name].onnx.metadata


def test_class_lists_stay_apart_in_one_run_and_compare_with_full_model(detector):
    from ultralytics import YOLO

    run = export_model(detector.checkpoint_path, classes="ring,disc", out="run")
    assert (get_metadata(run).class_names, get_metadata(run).original_class_indices) == (("ring", "disc"), (2, 0))
    assert YOLO(run.path, task="detect").names == {0: "ring", 1: "disc"}
    subset_output = run_onnx_file(run.path)

    nms_run = export_model("run", nms=True)
    assert nms_run.inherited_settings["classes"] == (2, 0)
    assert get_metadata(nms_run).class_names == ("ring", "disc")

    full_run = export_model(detector.checkpoint_path, out="run")
    assert get_metadata(full_run).original_class_indices is None
    expected_output = run_onnx_file(full_run.path)[:, [0, 1, 2, 3, 6, 4]]
    np.testing.assert_allclose(subset_output, expected_output, rtol=1e-4, atol=1e-7)

    report = compare("run", data=detector.data, seconds=0)
    full_row, *subset_rows = report.models
    assert full_row.name == "model.onnx" and len(subset_rows) == 2
    exact_row = next(row for row in subset_rows if ".nms." not in row.name)
    assert exact_row.drop == pytest.approx(0, abs=1e-6) and exact_row.accuracy > 30 and len(exact_row.classes) == 2
    assert full_row.accuracy == pytest.approx(exact_row.accuracy)  # the reference is scored on the same classes
    assert any("2 of 3 classes" in note for note in report.notes)

    accuracy = gate(full_run.path, f"run/{exact_row.name}", data=detector.data, time_budget=1).accuracy
    assert accuracy.verdict == "pass" and accuracy.baseline == pytest.approx(exact_row.accuracy)

    with pytest.raises(UserError, match="--classes needs the checkpoint"):
        export_model(full_run.path, classes="ring", triton="repository")


def test_nms_free_head_ranks_only_retained_classes_in_int8(detector):
    run = export_model(
        detector.checkpoint_path, classes=[1], head="nms-free", precision="int8", data=detector.data, max_drop=5
    )
    assert set(run_onnx_file(run.path)[0, :, 5]) == {0}
    assert [result.name for result in run.manifest.artifacts[run.path.name].onnx.int8.accuracy.classes] == ["square"]


def test_pruned_weights_are_not_reused_for_other_classes(detector):
    options = {"prune": True, "prune_steps": 40, "data": detector.data, "max_drop": 5, "out": "run"}
    for class_name in ("ring", "disc"):
        run = export_model(detector.checkpoint_path, classes=class_name, **options)
        assert "pruned.safetensors" in run.written
        assert get_metadata(run).class_names == (class_name,)
        assert run_onnx_file(run.path).shape[1] == 5
