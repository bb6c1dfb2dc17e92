"""Folding of residual adds into pointwise convolutions."""

import pytest
import torch
from helpers import LambdaModule, create_conv, fuse_module

from repvit_deploy.blocks import C3, C2f, C3k2RepViT, RepViTBlock

STAGE_RULE = "identity into the stage's final 1x1"
BLOCK_RULE = "identity into the block's final 1x1"


def test_last_residual_and_its_pointwise_conv_fold_into_stage():
    result = fuse_module(C3k2RepViT(4, 8, n=1))
    assert (result.rule_counts[STAGE_RULE], result.operator_counts["add"], result.operator_counts["conv2d"]) == (
        1,
        0,
        4,
    )


def test_residual_with_activation_folds_add_and_retains_conv():
    result = fuse_module(C2f(4, 8))
    assert (result.rule_counts[STAGE_RULE], result.operator_counts["add"], result.operator_counts["conv2d"]) == (
        1,
        0,
        4,
    )


def test_skip_connection_enters_concat_only_with_fold_identity_all():
    assert "adds FLOPs" in fuse_module(C3(4, 8)).reasons
    assert fuse_module(C3(4, 8), "all").operator_counts["add"] == 0


@pytest.mark.parametrize("skip_bn", [False, True])
def test_standalone_block_folds_only_with_fold_identity_all(skip_bn):
    assert fuse_module(RepViTBlock(4, skip_bn=skip_bn)).operator_counts["add"] == 1
    result = fuse_module(RepViTBlock(4, skip_bn=skip_bn), "all")
    assert result.rule_counts[BLOCK_RULE] == 1 and result.operator_counts == {"conv2d": 3, "silu": 2, "cat": 1}


def test_fold_identity_all_removes_every_add_and_none_retains_every_add():
    assert fuse_module(C3k2RepViT(4, 8, n=3), "all", ("split", "upsample", "concat")).operator_counts["add"] == 0
    result = fuse_module(C3k2RepViT(4, 8, n=3), "none")
    assert result.operator_counts["add"] == 3 and "none retains it" in result.reasons
    model = LambdaModule(lambda model, x: x + model.conv(x), conv=create_conv())
    assert fuse_module(model, "none").operator_counts["add"] == 1


@pytest.mark.parametrize(
    "forward,reason",
    [
        (lambda model, x: model.conv3x3(torch.cat([x, x + model.conv(x).relu()], 1)), "not a pointwise conv"),
        (lambda model, x: model.grouped(torch.cat([x, x + model.conv(x).relu()], 1)), "not a pointwise conv"),
        (lambda model, x: model.pointwise(torch.cat([x, x + model.conv(x).relu()], 2)), "not a pointwise conv"),
        (
            lambda model, x: (model.projection(y := torch.cat([x, x + model.conv(x).relu()], 1)), y),
            "not a pointwise conv",
        ),
        (
            lambda model, x: (model.projection(torch.cat([x, y := x + model.conv(x).relu()], 1)), y),
            "other than one concat",
        ),
        (
            lambda model, x: model.projection(torch.cat([x, x + model.pointwise(x.mean((2, 3), keepdim=True))], 1)),
            "broadcasts",
        ),
        (lambda model, x: x + model.conv(x.relu()), "does not end in a pointwise conv"),
        (lambda model, x: (x + (y := model.pointwise(x.relu())), y), "has another consumer"),
    ],
)
def test_unfoldable_residual_is_retained_with_reason(forward, reason):
    concat_convs = {
        "projection": create_conv(8, 4, 1),
        "conv3x3": create_conv(8, 4, 3),
        "grouped": create_conv(8, 4, 1, groups=2),
    }
    model = LambdaModule(forward, conv=create_conv(), pointwise=create_conv(kernel=1), **concat_convs)
    result = fuse_module(model, "all")
    assert result.operator_counts["add"] == 1 and reason in result.reasons
