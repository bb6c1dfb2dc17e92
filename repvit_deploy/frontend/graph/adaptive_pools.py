"""Decompose adaptive pooling, which ONNX lacks, into fixed pooling, slices and reductions."""

import math
import operator
from functools import partial
from typing import Any

from torch import fx

from repvit_deploy.frontend.graph.graph import Graph, aten, get_shape


def has_uniform_windows(pool: fx.Node, source: fx.Node) -> bool:
    """Return True if the spatial sizes of `source` are static multiples of those of `pool`."""
    return all(
        isinstance(input_size, int) and isinstance(output_size, int) and input_size % output_size == 0
        for _, input_size, output_size in _get_spatial_sizes(pool, source)
    )


def decompose_adaptive_pool(graph: Graph, pool: fx.Node, source: fx.Node, is_max: bool) -> fx.Node | None:
    """Insert an equivalent of the adaptive `pool` of `source`, reducing one axis at a time.

    Return None for a dynamic output size, or for max pooling whose windows depend on a dynamic input size.
    """
    insert_call = partial(graph.insert_call, before=pool)
    spatial_sizes = _get_spatial_sizes(pool, source)
    if has_uniform_windows(pool, source):
        kernel_size = [input_size // output_size for _, input_size, output_size in spatial_sizes]
        return insert_call(aten.max_pool2d.default if is_max else aten.avg_pool2d.default, source, kernel_size)
    pooled_axes = [sizes for sizes in spatial_sizes if sizes[1] != sizes[2]]
    for _, input_size, output_size in pooled_axes:
        if not isinstance(output_size, int):
            return None
        if is_max and output_size > 1 and not isinstance(input_size, int):
            return None
    reduction: Any = aten.amax.default if is_max else aten.mean.dim
    for axis, input_size, output_size in pooled_axes:
        if output_size == 1:
            source = insert_call(reduction, source, [axis], True)
        elif isinstance(input_size, int):
            windows = []
            for index in range(output_size):
                start = index * input_size // output_size
                end = math.ceil((index + 1) * input_size / output_size)
                windows.append(insert_call(aten.slice.Tensor, source, axis, start, end))
            reduced_windows = [insert_call(reduction, window, [axis], True) for window in windows]
            source = insert_call(aten.cat.default, reduced_windows, axis)
        else:
            source = _insert_dynamic_average_pool(graph, source, axis, output_size, before=pool)
    return source


def _get_spatial_sizes(pool: fx.Node, source: fx.Node) -> list[tuple[int, Any, Any]]:
    """Return (axis, input size, output size) for the height and the width."""
    return list(zip((-2, -1), get_shape(source)[-2:], get_shape(pool)[-2:], strict=True))


def _insert_dynamic_average_pool(
    graph: Graph, source: fx.Node, axis: int, window_count: int, before: fx.Node
) -> fx.Node:
    """Average `source` over `window_count` windows along `axis`, whose bounds are computed at run time."""
    insert_call = partial(graph.insert_call, before=before)
    length = insert_call(aten.sym_size.int, source, axis % len(get_shape(source)))
    window_means = []
    for index in range(window_count):
        start_numerator = insert_call(operator.mul, length, index)
        end_numerator = insert_call(operator.mul, length, index + 1)
        start = insert_call(operator.floordiv, start_numerator, window_count)
        end = insert_call(operator.floordiv, insert_call(operator.add, end_numerator, window_count - 1), window_count)
        window = insert_call(aten.slice.Tensor, source, axis, start, end)
        window_means.append(insert_call(aten.mean.dim, window, [axis], True))
    return insert_call(aten.cat.default, window_means, axis)
