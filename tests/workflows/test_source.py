"""The classification of SOURCE arguments."""

from pathlib import Path

import pytest

from repvit_deploy import UserError, fuse
from repvit_deploy.workflows.source import get_required_runtimes, resolve_source


@pytest.mark.parametrize(
    "name,expected_kind,expected_runtime",
    [
        ("./best.pt", "checkpoint", "torch"),
        ("weights.bin", "checkpoint", "torch"),
        ("hf-hub:timm/repvit_m0_9.dist_450e_in1k", "hub_model", "torch"),
        ("yolo26n.yaml", "model_config", "torch"),
        ("model.ONNX", "onnx", "onnx"),
        ("model.fp16.engine", "engine", "engine"),
        ("model.plan", "engine", "engine"),
        ("fused.pt2", "program", "torch"),
        ("baseline.json", "bench_report", "torch"),
    ],
)
def test_resolve_source_classifies_by_name(name, expected_kind, expected_runtime):
    source = resolve_source(name)
    assert (source.kind, source.name, source.manifest) == (expected_kind, name, None)
    assert get_required_runtimes([source]) == {expected_runtime}


def test_resolve_source_reports_missing_checkpoint_of_last_run(checkpoint):
    with pytest.raises(UserError):
        resolve_source(None)
    fuse(checkpoint, out="run.onnx")  # a directory is a run, whatever its suffix
    source = resolve_source(None)
    assert (source.kind, source.path, source.checkpoint_problem) == ("run", Path("run.onnx"), None)
    assert get_required_runtimes([source]) == {"torch"}
    assert get_required_runtimes([source], include_checkpoints=False) == {"onnx"}
    checkpoint.unlink()
    source = resolve_source("run.onnx")
    assert "checkpoint" in source.checkpoint_problem
    assert get_required_runtimes([source]) == {"onnx"}
