"""Property test: fusion preserves the output of randomly generated networks."""

import torch
from borders import add_border_by_assignment
from helpers import LambdaModule, create_bn, create_conv, fuse_module
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

GEOMETRY = st.fixed_dictionaries(
    {
        "kernel": st.sampled_from([1, 1, 3, 5]),
        "groups": st.sampled_from([1, 1, 2, 4]),
        "dilation": st.sampled_from([1, 1, 2]),
        "padding_mode": st.sampled_from(["zeros", "zeros", "reflect", "replicate", "circular"]),
        "bias": st.booleans(),
    }
)


def assign_channels(x, start, values):
    x = x.clone()
    x[:, start : start + 2] = values
    return x


def run_chain_with_border(model, index, x, y):
    direct_output = model.convs[index](x)
    first_conv = model.convs[index - 1]
    border_values = model.norms[index].bias if first_conv.bias is None else first_conv.bias
    return direct_output + model.unpadded(add_border_by_assignment(first_conv(x), border_values))


# Each step takes the model, a layer index (so layers are shared), the latest tensor x and an earlier tensor y.
STEPS = {
    "pool": lambda model, index, x, y: F.avg_pool2d(x, 3, 1, 1, count_include_pad=index > 0),
    "pooled branch": lambda model, index, x, y: (
        model.convs[index](x) + model.norms[index](F.avg_pool2d(model.convs[index - 1](x), 3, 1, 1))
    ),
    "chain with border": run_chain_with_border,
    "concatenated branches": lambda model, index, x, y: model.projection(
        torch.cat([model.convs[index](x), model.convs[index - 1](x)], 1)
    ),
    "cropped branch": lambda model, index, x, y: (
        model.convs[index](x) + model.convs[index - 1](F.pad(x, [1] * 4))[:, :, 1:-1, 1:-1]
    ),
    "slice assignment": lambda model, index, x, y: assign_channels(x, index, model.convs[index](y)[:, :2]),
    "conv": lambda model, index, x, y: model.convs[index](x),
    "conv and BN": lambda model, index, x, y: model.norms[index](model.convs[index](x)),
    "BN": lambda model, index, x, y: model.norms[index](x),
    "in-place activation": lambda model, index, x, y: F.silu(x, inplace=True),
    "in-place add": lambda model, index, x, y: x.add_(y.clone()),
    "in-place scale of a view": lambda model, index, x, y: (x[:, :2].mul_(0.5), x)[1],
    "residual": lambda model, index, x, y: torch.add(model.convs[index](x), y, alpha=0.5),
    "branches": lambda model, index, x, y: model.convs[index](x) - model.convs[index - 1](x) + model.norms[index](x),
    "strided branches": lambda model, index, x, y: F.interpolate(
        model.strided[index](x) + model.strided[index - 1](y), scale_factor=2
    ),
    "stage": lambda model, index, x, y: model.projection(torch.cat([y, x + model.convs[index](x.relu())], 1)),
    "shuffle": lambda model, index, x, y: torch.cat(model.convs[index](x).relu().chunk(2, 1)[::-1], 1),
}


@settings(max_examples=80, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    geometries=st.lists(GEOMETRY, min_size=3, max_size=3),
    steps=st.lists(
        st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 2), st.integers(0, 9)), min_size=2, max_size=7
    ),
    fold_identity=st.sampled_from(["auto", "all", "none"]),
    optional_rules=st.sets(st.sampled_from(["split", "upsample", "concat"])),
    second_output_index=st.none() | st.integers(0, 9),
)
def test_fusion_preserves_output_of_random_network(
    geometries, steps, fold_identity, optional_rules, second_output_index
):
    def forward(model, x):
        values = [x.clone()]
        for name, layer_index, earlier_index in steps:
            values.append(STEPS[name](model, layer_index, values[-1], values[earlier_index % len(values)]))
        if second_output_index is None:
            return values[-1]
        return values[-1], values[second_output_index % len(values)].sin()

    torch.manual_seed(0)
    layers = {
        "convs": nn.ModuleList(create_conv(**geometry) for geometry in geometries),
        "strided": nn.ModuleList(create_conv(stride=2, **geometry) for geometry in geometries),
        "norms": nn.ModuleList(create_bn() for _ in geometries),
    }
    model = LambdaModule(forward, projection=create_conv(8, 4, 1), unpadded=create_conv(padding=0), **layers)
    fuse_module(model, fold_identity, sorted(optional_rules))  # asserts equality in float64
