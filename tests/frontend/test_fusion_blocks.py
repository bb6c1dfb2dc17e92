"""Collapsing of linear blocks, and conversion of constant borders and slice assignments."""

import pytest
import torch
from borders import add_border_by_assignment, add_border_by_concat
from helpers import LambdaModule, create_bn, create_conv, fuse_module
from torch import nn
from torch.nn import functional as F

ONE_CONV = {"conv2d": 1}


def compute_bn_shift(bn):
    return bn.bias - bn.running_mean * bn.weight / (bn.running_var + bn.eps).sqrt()


def create_diverse_branch_block(stride, groups):
    def forward(model, x):
        chain_input = model.chain_bn(model.chain_pointwise(x))
        chained = model.chain_conv(add_border_by_assignment(chain_input, compute_bn_shift(model.chain_bn)))
        pool_input = model.pool_input_bn(model.pool_pointwise(x))
        pooled = F.avg_pool2d(add_border_by_assignment(pool_input, compute_bn_shift(model.pool_input_bn)), 3, stride)
        return model.conv3x3(x) + model.pointwise(x) + model.pool_output_bn(pooled) + chained

    conv_options = {"groups": groups, "bias": False}
    return LambdaModule(
        forward,
        conv3x3=create_conv(4, 8, stride=stride, **conv_options),
        pointwise=create_conv(4, 8, 1, stride=stride, **conv_options),
        chain_pointwise=create_conv(4, 4, 1, **conv_options),
        chain_bn=create_bn(),
        chain_conv=create_conv(4, 8, stride=stride, padding=0, **conv_options),
        pool_pointwise=create_conv(4, 8, 1, **conv_options),
        pool_input_bn=create_bn(8),
        pool_output_bn=create_bn(8),
    )


@pytest.mark.parametrize(
    "stride,groups,dynamic", [(1, 1, ()), (2, 2, ()), (1, 4, ("batch", "size")), (2, 1, ("size",))]
)
def test_diverse_branch_block_collapses_into_one_conv(stride, groups, dynamic):
    assert fuse_module(create_diverse_branch_block(stride, groups), dynamic=dynamic).operator_counts == ONE_CONV


def run_nested_residual(model, x):
    expanded = model.expand(x)
    return model.reduce(model.middle(add_border_by_concat(expanded, model.expand.bias)) + expanded) + x


COLLAPSIBLE_BLOCKS = {
    "pool parallel to conv": LambdaModule(lambda model, x: model.a(x) + F.avg_pool2d(x, 3, 1, 1), a=create_conv()),
    "unbiased 1x1 before padded conv": LambdaModule(
        lambda model, x: model.b(model.a(x)), a=create_conv(4, 8, 1, bias=False), b=create_conv(8, 4)
    ),
    "padding before three convs": LambdaModule(
        lambda model, x: model.c(model.b(model.a(F.pad(x, [1] * 4)))) + model.d(x),
        a=create_conv(4, 8, 1),
        b=create_conv(8, 8, padding=0),
        c=create_conv(8, 4, 1),
        d=create_conv(kernel=1),
    ),
    "border built by concats": LambdaModule(
        run_nested_residual,
        expand=create_conv(4, 8, 1),
        middle=create_conv(8, 8, padding=0),
        reduce=create_conv(8, 4, 1),
    ),
    "concatenated branches": LambdaModule(
        lambda model, x: model.bn(torch.cat([model.a(x), model.b(x)], 1)),
        a=create_conv(),
        b=create_conv(kernel=1),
        bn=create_bn(8),
    ),
    "depthwise parallel to dense": LambdaModule(
        lambda model, x: model.a(x) + model.b(x), a=create_conv(), b=create_conv(groups=4)
    ),
    "cropped branch": LambdaModule(
        lambda model, x: model.a(x) + model.b(x[:, :, 1:-1]), a=create_conv(padding=0), b=nn.Conv2d(4, 4, (1, 3))
    ),
}


@pytest.mark.parametrize("name", COLLAPSIBLE_BLOCKS)
def test_linear_block_collapses_into_one_conv(name):
    assert fuse_module(COLLAPSIBLE_BLOCKS[name]).operator_counts == ONE_CONV


def run_with_shared_intermediate(model, x):
    intermediate = model.a(x)
    return model.b(intermediate) + model.c(x), intermediate


RETAINED_BLOCKS = {
    "zero padding after bias": LambdaModule(
        lambda model, x: model.b(model.a(x)), a=create_conv(4, 8, 1), b=create_conv(8, 4)
    ),
    "zero padding after kernel": LambdaModule(
        lambda model, x: model.b(model.a(x)), a=create_conv(4, 16, bias=False), b=create_conv(16, 4)
    ),
    "border different from bias": LambdaModule(
        lambda model, x: model.b(add_border_by_assignment(model.a(x), 2 * model.a.bias)),
        a=create_conv(4, 8, 1),
        b=create_conv(8, 4, padding=0),
    ),
    "cheaper separable conv": LambdaModule(
        lambda model, x: model.b(model.a(x)), a=create_conv(groups=4), b=create_conv(4, 16, 1)
    ),
    "intermediate with another consumer": LambdaModule(
        run_with_shared_intermediate, a=create_conv(kernel=1, bias=False), b=create_conv(), c=create_conv(groups=2)
    ),
}


@pytest.mark.parametrize("name", RETAINED_BLOCKS)
def test_block_is_retained_if_inexact_or_more_expensive(name):
    assert fuse_module(RETAINED_BLOCKS[name]).operator_counts["conv2d"] >= 2


def test_pool_without_count_include_pad_is_retained():
    model = LambdaModule(
        lambda model, x: model.a(x) + F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), a=create_conv()
    )
    assert fuse_module(model).operator_counts["avg_pool2d"] == 1


def test_fold_identity_none_retains_residual_in_linear_block():
    assert fuse_module(COLLAPSIBLE_BLOCKS["border built by concats"], "none").operator_counts["add"] >= 1


def run_partial_conv(model, x):
    x = x.clone()
    x[:, :2, :, :] = model.a(x[:, :2, :, :])
    return x


def assign_all_channels(model, x):
    output = torch.zeros_like(x)
    output[:, :2] = model.a(x[:, :2])
    output[:, 2] = x[:, 0].sin()
    output[:, 3:] = 1.5
    return output


@pytest.mark.parametrize("dynamic", [(), ("batch", "size")])
@pytest.mark.parametrize("forward", [run_partial_conv, assign_all_channels])
def test_channel_assignment_converts_to_concat(forward, dynamic):
    operator_counts = fuse_module(LambdaModule(forward, a=create_conv(2, 2)), dynamic=dynamic).operator_counts
    assert operator_counts["cat"] >= 1 and not any("scatter" in name for name in operator_counts)
