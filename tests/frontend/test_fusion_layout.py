"""The optional rules: upsample, split, concat and top-k."""

import pytest
import torch
from helpers import LambdaModule, create_conv, fuse_module
from torch.nn import functional as F

LAYOUT_RULES = ("split", "upsample", "concat")


def upsample(x, mode="nearest", factor=2):
    return F.interpolate(x, scale_factor=factor, mode=mode)


def create_model(forward):
    convs = {
        "conv": create_conv(),
        "pointwise": create_conv(kernel=1),
        "projection": create_conv(8, 4, 1),
        "conv3x3": create_conv(8, 4),
        "grouped": create_conv(groups=2),
    }
    return LambdaModule(forward, **convs, strided=create_conv(stride=2), padded=create_conv(8, 4, 1, padding=1))


def test_pointwise_conv_moves_before_upsample_and_through_concat():
    model = create_model(lambda model, x: model.pointwise(upsample(x)))
    assert fuse_module(model, optional=["upsample"]).rule_counts == {"1x1 before the upsample": 1}
    model = create_model(lambda model, x: model.projection(torch.cat([upsample(model.strided(x).relu()), x], 1)))
    result = fuse_module(model, optional=["upsample"])
    assert (result.operator_counts["cat"], result.operator_counts["conv2d"], result.operator_counts["add"]) == (0, 3, 1)


@pytest.mark.parametrize(
    "split_channels",
    [lambda y: y.chunk(2, 1), lambda y: y.split([1, 3], 1), lambda y: y.split(3, -3), lambda y: (y[:, :1], y[:, 1:])],
)
def test_channel_split_converts_to_separate_convs(split_channels):
    model = create_model(lambda model, x: tuple(split_channels(F.silu(model.conv(x), inplace=True))))
    result = fuse_module(model, optional=["split"])
    assert result.operator_counts == {"conv2d": 2, "silu": 2}


def test_concat_converts_to_sum_of_convs():
    model = create_model(lambda model, x: model.projection(torch.cat([x, x.relu()], 1)))
    result = fuse_module(model, optional=["concat"])
    assert result.operator_counts == {"conv2d": 2, "relu": 1, "add": 1}


@pytest.mark.parametrize(
    "forward",
    [
        lambda model, x: model.pointwise(upsample(x, "bilinear")),
        lambda model, x: model.pointwise(upsample(x, factor=0.5)),
        lambda model, x: model.conv(upsample(x)),
        lambda model, x: (model.pointwise(y := upsample(x)), y),
        lambda model, x: tuple(model.conv(x).relu().chunk(2, 2)),
        lambda model, x: tuple(model.conv(x).softmax(1).chunk(2, 1)),
        lambda model, x: tuple(model.grouped(x).relu().chunk(2, 1)),
        lambda model, x: (*(y := model.conv(x).relu()).chunk(2, 1), y),
        lambda model, x: (*(y := model.conv(x)).relu().chunk(2, 1), y),
        lambda model, x: ((y := model.conv(x).relu())[:, :3], y[:, 1:]),
        lambda model, x: model.conv3x3(torch.cat([x, x.relu()], 1)),
        lambda model, x: model.padded(torch.cat([x, x.relu()], 1)),
        lambda model, x: model.pointwise(torch.cat([x, x.relu()], 3)),
        lambda model, x: (model.projection(y := torch.cat([x, x.relu()], 1)), y),
    ],
)
def test_layout_rules_do_not_apply_when_precondition_fails(forward):
    assert not fuse_module(create_model(forward), optional=LAYOUT_RULES).rule_counts


@pytest.mark.parametrize(
    "forward,expected_fold_count",
    [
        (lambda model, x: tuple(x.flatten(1).topk(7)), 1),
        (lambda model, x: x.flatten(1)[:, :315].topk(40, largest=False)[1], 1),
        (lambda model, x: x.flatten(1).topk(160)[0], 0),
        (lambda model, x: x.flatten(1)[:, :317].topk(2)[0], 0),
        (lambda model, x: x.flatten(1).topk(1, dim=0)[0], 0),
        (lambda model, x: x.topk(2)[0], 0),
    ],
)
def test_top_k_is_grouped_only_over_long_divisible_rows(forward, expected_fold_count):
    assert fuse_module(create_model(forward), optional=["top-k"]).rule_counts["top-k in groups"] == expected_fold_count
