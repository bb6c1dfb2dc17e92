"""Folding of batch norms, scales and shifts, and composition of consecutive layers."""

import pytest
import torch
from helpers import LambdaModule, create_bn, create_conv, fuse_module
from torch import nn
from torch.nn import functional as F


@pytest.mark.parametrize(
    "create_layer",
    [
        lambda: create_conv(bias=False),
        lambda: create_conv(groups=2, stride=2, dilation=2),
        lambda: create_conv(padding_mode="reflect"),
        lambda: create_conv(kernel=4, padding="same"),
        lambda: nn.ConvTranspose2d(4, 4, 3, 2),
        lambda: nn.ConvTranspose2d(4, 4, 2, 2, groups=2),
    ],
)
@pytest.mark.parametrize("affine", [True, False])
def test_bn_folds_into_every_conv_variant(create_layer, affine):
    assert fuse_module(nn.Sequential(create_layer(), create_bn(affine=affine))).operator_counts["batch_norm"] == 0


def test_bn_folds_before_and_after_linear():
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(320), nn.Linear(320, 6), nn.BatchNorm1d(6))
    assert fuse_module(model).operator_counts["batch_norm"] == 0


def test_bn_folds_when_dynamic_graph_queries_conv_output_size():
    model = LambdaModule(
        lambda model, x: model.bn(y := model.conv(x)).reshape(y.shape[0], -1, y.shape[3]),
        conv=create_conv(),
        bn=create_bn(),
    )
    assert fuse_module(model, dynamic=("batch", "size")).operator_counts["batch_norm"] == 0


def test_bn_folds_through_sum_and_concat():
    layers = {"a": create_conv(), "b": create_conv(), "bn": create_bn(), "concat_bn": create_bn(8)}
    model = LambdaModule(lambda model, x: model.bn(model.a(x) + model.b(x.relu())), **layers)
    assert fuse_module(model).operator_counts["batch_norm"] == 0
    model = LambdaModule(lambda model, x: model.concat_bn(torch.cat([model.a(x), model.b(x)], 1)), **layers)
    assert fuse_module(model).operator_counts["batch_norm"] == 0


@pytest.mark.parametrize("kernel,groups", [(1, 1), (3, 2)])
def test_bn_folds_into_unpadded_consumer_conv(kernel, groups):
    model = nn.Sequential(create_bn(), create_conv(kernel=kernel, padding=0, groups=groups))
    assert fuse_module(model).operator_counts == {"conv2d": 1}


def test_scales_and_shifts_fold_into_conv():
    model = LambdaModule(
        lambda model, x: 1 - (model.conv(x) * model.scale.view(1, -1, 1, 1) + 3) / 2,
        conv=create_conv(),
        scale=nn.Parameter(torch.rand(4)),
    )
    assert fuse_module(model).operator_counts == {"conv2d": 1}


def test_shared_conv_folds_each_bn_separately():
    model = LambdaModule(
        lambda model, x: model.b(model.conv(model.a(model.conv(x)).relu())),
        conv=create_conv(),
        a=create_bn(),
        b=create_bn(),
    )
    assert fuse_module(model).operator_counts == {"conv2d": 2, "relu": 1}


@pytest.mark.parametrize(
    "forward,reason",
    [
        (lambda model, x: (model.bn(y := model.conv(x)), y), "has another consumer"),
        (lambda model, x: model.bn(model.conv(x).relu()), "its producer is relu"),
        (lambda model, x: model.conv(model.bn(x)), "border"),
        (lambda model, x: model.transposed_conv(model.bn(x)), "border"),
        (lambda model, x: model.bn(model.linear(x)), "output channels"),
        (lambda model, x: model.linear(model.bn(x)), "input channels"),
        (lambda model, x: model.bn(F.conv2d(x, model.conv.weight * x.mean())), "computed at run time"),
        (lambda model, x: model.batch_statistics_bn(model.conv(x)), "computed at run time"),
        (lambda model, x: (model.pointwise(y := model.bn(x)), y.relu()), "its consumer is relu"),
    ],
)
def test_unfoldable_bn_is_retained_with_reason(forward, reason):
    layers = {
        "transposed_conv": nn.ConvTranspose2d(4, 4, 2, 2),
        "linear": nn.Linear(10, 10),
        "batch_statistics_bn": create_bn(track_running_stats=False),
    }
    model = LambdaModule(forward, conv=create_conv(), pointwise=create_conv(kernel=1), bn=create_bn(), **layers)
    result = fuse_module(model)
    assert result.operator_counts["batch_norm"] == 1 and reason in result.reasons


@pytest.mark.parametrize("shape", [(10,), (4, 8, 10)])
def test_spatially_varying_scale_is_retained(shape):
    model = LambdaModule(
        lambda model, x: model.conv(x) * model.scale, conv=create_conv(), scale=nn.Parameter(torch.rand(shape))
    )
    assert fuse_module(model).operator_counts["mul"] == 1


def test_division_by_conv_output_is_retained():
    model = LambdaModule(
        lambda model, x: torch.div(model.numerator, model.conv(x)),
        conv=create_conv(),
        numerator=nn.Parameter(torch.ones(1)),
    )
    assert not fuse_module(model).rule_counts


def test_pointwise_conv_composes_with_producer():
    model = nn.Sequential(create_conv(4, 8), create_bn(8), create_conv(8, 4, 1))
    assert fuse_module(model).operator_counts == {"conv2d": 1}


@pytest.mark.parametrize(
    "producer_options,consumer_options",
    [({"c_out": 1}, {"c_in": 1, "c_out": 8}), ({"groups": 4}, {}), ({}, {"kernel": 3}), ({}, {"padding": 1})],
)
def test_convs_are_not_composed_if_inexact_or_more_expensive(producer_options, consumer_options):
    model = nn.Sequential(create_conv(**producer_options), create_conv(**{"kernel": 1} | consumer_options))
    assert fuse_module(model).operator_counts == {"conv2d": 2}


def test_flip_folds_only_along_channels_of_dense_conv():
    model = LambdaModule(lambda model, x: model.conv(x.flip(1)), conv=create_conv())
    assert fuse_module(model).operator_counts == {"conv2d": 1}
    model = LambdaModule(lambda model, x: model.conv(x.flip(3)), conv=create_conv())
    assert fuse_module(model).operator_counts["flip"] == 1
    model = LambdaModule(lambda model, x: model.conv(x.flip(1)), conv=create_conv(groups=2))
    assert fuse_module(model).operator_counts["flip"] == 1
