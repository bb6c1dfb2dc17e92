"""Each shortcut of an export gives the result of the full computation, and is skipped where it would not."""

from pathlib import Path

import pytest
import torch
from helpers import (
    CUSTOM_MODEL_SOURCE,
    LambdaModule,
    create_conv,
    randomize_batch_norms,
    run_onnx,
    save_custom_model,
    save_images,
)

from repvit_deploy import CheckFailed, export_model, fuse
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.frontend.checkpoint.model import LoadedModel
from repvit_deploy.frontend.graph.fingerprint import is_equal_except_batch_size
from repvit_deploy.frontend.graph.graph import get_constant
from repvit_deploy.workflows.export import context

IMAGES = torch.rand(1, 3, 16, 16)


def collect_progress_steps(command, *arguments, **options):
    steps = []
    command(*arguments, progress=steps.append, **options)
    return steps


@pytest.mark.parametrize("command", [fuse, export_model])
def test_cached_run_does_not_load_the_checkpoint(checkpoint, command):
    assert collect_progress_steps(command, checkpoint)
    assert collect_progress_steps(command, checkpoint) == []
    assert collect_progress_steps(command, checkpoint, imgsz=16)


def test_changed_options_or_images_invalidate_the_cache(checkpoint):
    data = save_images(Path("images"), 3)
    export_model(checkpoint, data=data)
    assert export_model(data=data).written == []
    assert export_model(data=data, dynamic="batch").written
    assert export_model(data=data).written
    save_images(data, 4)
    assert export_model(data=data).written


def test_code_edited_during_an_export_is_exported_again():
    def edit_code(step):
        if "ONNX" in step:
            Path("model.py").write_text(CUSTOM_MODEL_SOURCE.replace("return self", "return -self"))

    model = save_custom_model("own.pt")
    export_model("own.pt", code="model.py", imgsz=16, progress=edit_code)
    torch.testing.assert_close(run_onnx(export_model().path, IMAGES), -model(IMAGES))


def test_large_batch_uses_two_images_in_float64_and_all_images_in_onnx(checkpoint):
    checks = export_model(checkpoint, batch=6).manifest.artifacts["model.onnx"].checks
    assert "batch 2" in checks[0].inputs and "6x32x32" in checks[-1].inputs


@pytest.mark.parametrize(
    "forward,is_equal",
    [
        (lambda net, x: net.a(x).reshape(len(x) * 2, -1), True),
        (lambda net, x: net.a(x) if len(x) < 4 else net.a(x).relu(), False),
        (lambda net, x: net.a(x) if len(x) < 4 else net.b(x), False),
        (lambda net, x: net.a(x)[:, : 1 + len(x) // 4], False),
    ],
)
def test_small_batch_substitutes_only_for_an_equal_graph(forward, is_equal):
    net = randomize_batch_norms(LambdaModule(forward, a=create_conv(), b=create_conv()))
    large, small = (LoadedModel(net, ModelSpec("other", (8, 8), batch, 4, 2, 4)).capture_graph()[0] for batch in (6, 2))
    assert is_equal_except_batch_size(large, small) == is_equal


def test_fuse_rejects_rewrite_that_is_wrong_only_at_the_large_batch(checkpoint, monkeypatch):
    original_function = context.rewrite_graph

    def inject_error(graph, phases):
        result = original_function(graph, phases)
        if len(graph.input.meta["val"]) > 2:  # by too little for any check in FP32
            last = [node for node in result.graph.nodes if node.op == "get_attr"][-1]
            last.meta["constant"] = get_constant(last).double() + 1e-6
        return result

    monkeypatch.setattr(context, "rewrite_graph", inject_error)
    with pytest.raises(CheckFailed, match="differs from the original"):
        fuse(checkpoint, batch=6)


def test_batch_over_the_limit_is_rejected_before_capture(checkpoint, cli):
    output = cli("export", checkpoint, "--batch", 1025, "--dynamic", "batch", code=2)
    assert "limit of 1024" in output and "Capturing" not in output
