"""Merging of parallel branches and skip connections into one layer."""

import pytest
import torch
from helpers import LambdaModule, create_bn, create_conv, fuse_module
from torch import nn


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_repvgg_block_fuses_into_one_conv(groups):
    conv3x3, pointwise = (nn.Sequential(create_conv(kernel=size, groups=groups), create_bn()) for size in (3, 1))
    model = LambdaModule(
        lambda model, x: model.output_bn(model.skip_bn(x) + model.pointwise(x) + model.conv3x3(x)),
        conv3x3=conv3x3,
        pointwise=pointwise,
        skip_bn=create_bn(),
        output_bn=create_bn(),
    )
    result = fuse_module(model)
    assert result.operator_counts == {"conv2d": 1} and result.rule_counts["identity into the kernel"] == 1


@pytest.mark.parametrize(
    "first_options,second_options",
    [
        ({"kernel": 7}, {}),
        ({"stride": 2}, {"kernel": 1, "stride": 2}),
        ({"dilation": 2}, {"kernel": 1}),
        ({"kernel": 5}, {"dilation": 2}),
        ({"padding_mode": "reflect"}, {"kernel": 1}),
        ({"kernel": 5, "padding_mode": "circular"}, {"padding_mode": "circular"}),
    ],
)
def test_parallel_convs_merge(first_options, second_options):
    model = LambdaModule(
        lambda model, x: torch.add(model.a(x), model.b(x), alpha=-2),
        a=create_conv(**first_options),
        b=create_conv(**second_options),
    )
    result = fuse_module(model)
    assert (result.operator_counts["conv2d"], result.operator_counts["add"]) == (1, 0)


def test_skip_connection_merges_through_several_affines():
    model = LambdaModule(
        lambda model, x: x + 0.3 * (model.conv(x) - (0 + model.b(model.a(x)))),
        conv=create_conv(),
        a=create_bn(),
        b=create_bn(),
    )
    assert fuse_module(model).operator_counts == {"conv2d": 1}


def test_spatially_scaled_skip_connection_is_retained():
    model = LambdaModule(
        lambda model, x: model.conv(x) + x * model.scale, conv=create_conv(), scale=nn.Parameter(torch.rand(10))
    )
    assert "does not act on channels" in fuse_module(model).reasons


def test_averaged_linears_merge():
    heads = {name: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)) for name in "ab"}
    model = LambdaModule(lambda model, x: (model.a(y := x.mean((2, 3))) + model.b(y)) / 2, **heads)
    assert fuse_module(model).operator_counts == {"mean": 1, "linear": 1}


@pytest.mark.parametrize(
    "first_options,second_options,reason",
    [
        ({"padding_mode": "reflect"}, {}, "padding mode"),
        ({"dilation": 3}, {}, "cost more"),
        ({"c_out": 1}, {}, "broadcasts"),
        ({"groups": 4}, {"kernel": 1}, "groups"),
        ({"kernel": 2, "stride": 2, "padding": 0}, {"kernel": 1, "stride": 2}, "centered"),
        ({"kernel": 1, "stride": 10}, {"kernel": 1, "stride": 11}, "stride"),
    ],
)
def test_incompatible_branches_are_retained_with_reason(first_options, second_options, reason):
    model = LambdaModule(
        lambda model, x: model.a(x) + model.b(x), a=create_conv(**first_options), b=create_conv(**second_options)
    )
    result = fuse_module(model)
    assert result.operator_counts["conv2d"] == 2 and reason in result.reasons


@pytest.mark.parametrize(
    "forward",
    [
        lambda model, x: (model.a(x) + (y := model.b(x)), y),
        lambda model, x: model.a(x) + model.b(x.relu()),
        lambda model, x: model.a(x).relu() + x,
        lambda model, x: (x + (y := model.a(x)), y),
        lambda model, x: model.a(x) + x.relu_(),  # the skip connection is no longer the conv's input
        lambda model, x: (y := model.a(x), x[:, :2].mul_(2), y + x)[2],
        lambda model, x: model.transposed_conv(x) + x,
    ],
)
def test_add_is_retained_unless_branches_are_unshared_and_have_one_input(forward):
    model = LambdaModule(forward, a=create_conv(), b=create_conv(), transposed_conv=nn.ConvTranspose2d(4, 4, 3, 1, 1))
    assert fuse_module(model).operator_counts["add"] == 1


def test_in_place_activation_of_shared_tensor_preserves_output():
    model = LambdaModule(lambda model, x: model.b(y := model.a(x)) + y.relu_() + y, a=create_conv(), b=create_conv())
    assert fuse_module(model).operator_counts["conv2d"] == 2
