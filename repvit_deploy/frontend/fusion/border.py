"""Convert a border with one constant for each channel, however it is built, to zero padding.

add_border(x, c)  =  pad(x - c) + c

If c is the bias of the preceding convolution, as in a Diverse Branch Block, the subtraction cancels that bias, and the
convolution can then be composed with the next.
"""

from functools import partial

import torch
from torch import Tensor, fx

from repvit_deploy.frontend.fusion.rule import MatchFailure, require_condition
from repvit_deploy.frontend.graph.evaluate import NotConstantError, evaluate_node
from repvit_deploy.frontend.graph.graph import Graph, aten, get_arguments, get_example_shape, get_layer_name, get_shape
from repvit_deploy.frontend.graph.matchers import match_affine, match_layer
from repvit_deploy.storage.manifest import Fold

_SCATTER_OPERATORS = (aten.slice_scatter.default, aten.select_scatter.default)
_DATA_MOVEMENT_OPERATORS = (
    *_SCATTER_OPERATORS,
    *(aten.slice.Tensor, aten.select.int, aten.copy.default, aten.fill.Tensor, aten.fill.Scalar),
)


def convert_border_to_padding(graph: Graph, node: fx.Node) -> Fold | None:
    """Replace `node`, the last operator that builds a constant border, with a shifted zero padding."""
    has_pad_value = node.target is aten.pad.default and bool(get_arguments(node)["value"])
    if not (node.target in _SCATTER_OPERATORS or _is_spatial_concat(node) or has_pad_value):
        return None
    if len(get_shape(node)) != 4:
        return None
    interior = _find_interior(node)
    require_condition(match_layer(interior) or match_affine(interior), "it does not surround the output of a layer")
    padding, border_values = _measure_border(node, interior)
    border_values = border_values.reshape(-1, 1, 1)
    fold = Fold(rule="constant border into padding", layer=get_layer_name(node))
    insert_call = partial(graph.insert_call, before=node)
    shifted = insert_call(aten.sub.Tensor, interior, border_values)
    padded = insert_call(aten.pad.default, shifted, padding)
    replacement = insert_call(aten.add.Tensor, padded, border_values)
    if get_shape(replacement) != get_shape(node):
        graph.erase_unused_nodes(replacement)
        raise MatchFailure("the border's width depends on a dynamic size")
    graph.replace_node(node, replacement)
    return fold


def _is_spatial_concat(node: fx.Node) -> bool:
    return node.target is aten.cat.default and get_arguments(node)["dim"] % len(get_shape(node)) >= 2


def _find_interior(node: fx.Node) -> fx.Node:
    """Follow writes and concats backwards from `node` to the tensor that the border surrounds."""
    while True:
        if _is_spatial_concat(node):
            node = min(get_arguments(node)["tensors"], key=_is_constant_strip)
        elif node.target in _DATA_MOVEMENT_OPERATORS:
            node = node.all_input_nodes[0]
        elif node.target is aten.pad.default:
            return get_arguments(node)["input"]
        else:
            return node


def _is_constant_strip(node: fx.Node) -> bool:
    """Return True if `node` is a constant, possibly expanded to a dynamic size."""
    while node.target in (aten.expand.default, aten.repeat.default):
        node = node.all_input_nodes[0]
    return node.op == "get_attr" or node.target is aten.full.default


def _measure_border(node: fx.Node, interior: fx.Node) -> tuple[list[int], Tensor]:
    """Return the padding (left, right, top, bottom) and the per-channel values that `node` adds around `interior`.

    An evaluation with a NaN interior locates the border. A second, with a random interior, verifies the result.
    """
    interior_shape = get_example_shape(interior)
    noise = torch.rand(interior_shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    try:
        nan_output = evaluate_node(node, {interior: noise * torch.nan}, use_traced_sizes=True)
        noise_output = evaluate_node(node, {interior: noise}, use_traced_sizes=True)
    except NotConstantError as error:
        raise MatchFailure("the border depends on the model's input") from error
    interior_mask = nan_output.isnan()
    has_border = interior_mask.any() and not interior_mask.all()
    require_condition(noise_output.shape[:2] == noise.shape[:2] and has_border, "it is not a border")
    plane_mask = interior_mask[0, 0]
    top, left = plane_mask.nonzero()[0].tolist() if plane_mask.any() else (0, 0)
    bottom = noise_output.shape[2] - interior_shape[2] - top
    right = noise_output.shape[3] - interior_shape[3] - left
    padding = [left, right, top, bottom]
    first_border_index = (~plane_mask).flatten().int().argmax()
    border_values = nan_output[0].flatten(1)[:, first_border_index]
    require_condition(min(padding) >= 0 and border_values.isfinite().all(), "it is not a border")
    shift = border_values[:, None, None]
    expected_output = torch.nn.functional.pad(noise - shift, padding) + shift
    require_condition(
        torch.allclose(noise_output, expected_output, rtol=1e-12, atol=1e-12),
        "the border is not constant within each channel",
    )
    return padding, border_values
