"""A defect in a rewrite or an export stage fails verification, and the error names the step."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import CUSTOM_MODEL_SOURCE, save_custom_model

from repvit_deploy.backends.registry import get_backend
from repvit_deploy.frontend.fusion import affine, identity, layout
from repvit_deploy.frontend.graph.matchers import match_layer
from repvit_deploy.storage.manifest import Fold
from repvit_deploy.workflows.export import fp32


@pytest.mark.parametrize("factor", [1 + 1e-5, float("nan")])
def test_export_rejects_and_names_a_corrupted_fold(checkpoint, cli, monkeypatch, factor):
    original_append_affine = affine.append_affine

    def append_corrupted_affine(layer, scale, shift):
        return original_append_affine(layer, scale * (factor if layer.groups > 1 else 1), shift)

    monkeypatch.setattr(affine, "append_affine", append_corrupted_affine)
    assert "'BN into the layer before' in 3.m.0.mix.bn" in cli("export", checkpoint, code=1)
    assert not Path("deploy").exists()


def test_fuse_rejects_adding_the_identity_to_the_last_weight(checkpoint, cli, monkeypatch):
    def fold_identity_naively(graph, node, **options):
        residual = identity.match_residual(node)
        if not residual:
            return None
        last_layer = match_layer(residual.branch)
        identity_kernel = torch.eye(*last_layer.weight.shape[:2])[..., None, None]
        graph.replace_node(node, replace(last_layer, weight=last_layer.weight + identity_kernel).emit_node(graph, node))
        return Fold(rule="W + I", layer="the block")

    monkeypatch.setattr(identity, "fold_identity_into_stage", fold_identity_naively)
    assert "first at the rewrite 'W + I'" in cli("fuse", checkpoint, code=1)
    assert not Path("deploy").exists()


@pytest.mark.parametrize(
    "function_name,expected_step", [("simplify_onnx", "onnxsim"), ("lower_to_onnx", "the ONNX export")]
)
def test_export_rejects_and_names_a_corrupted_onnx_stage(checkpoint, cli, monkeypatch, function_name, expected_step):
    original_function = getattr(fp32, function_name)

    def corrupt_conv_weight(*arguments, **keywords):
        model = original_function(*arguments, **keywords)
        weight = next(value for value in model.graph.initializers.values() if len(value.shape) == 4)
        weight.const_value = ir.tensor(weight.const_value.numpy() * np.float32(1.02), name=weight.name)
        return model

    monkeypatch.setattr(fp32, function_name, corrupt_conv_weight)
    assert expected_step in cli("export", checkpoint, code=1)
    assert not Path("deploy").exists()


@pytest.mark.parametrize("gain,expected_message", [(1e5, "to verify fused.pt2"), (1e9, "amplifies rounding")])
def test_numerical_instability_is_not_attributed_to_a_correct_fold(cli, gain, expected_message):
    unstable_forward = f"(self.bn(self.conv(x)) * 1).relu().mul({gain * 1e3}).sin()"
    save_custom_model(
        "own.pt", source=CUSTOM_MODEL_SOURCE.replace("self.bn(self.conv(x)).mean((2, 3))", unstable_forward)
    )
    output = cli("fuse", "own.pt", "--code", "model.py", "--imgsz", 16, code=1)
    assert expected_message in output and "rewrite '" not in output


@pytest.mark.parametrize("command,options", [("export", ["--tune"]), ("inspect", [])])
def test_corrupted_optional_rule_is_rejected_and_named(checkpoint, cli, monkeypatch, command, options):
    original_select = layout.select_output_channels
    monkeypatch.setattr(layout, "select_output_channels", lambda layer, indices: original_select(layer, indices[::-1]))
    if "--tune" in options:  # only a rule set that --tune tries contains the corrupted rule
        monkeypatch.setattr(type(get_backend("ort")), "get_rewrite_rules", lambda *_: ())
    assert "the rewrite 'channel split" in cli(command, checkpoint, *options, code=1)
