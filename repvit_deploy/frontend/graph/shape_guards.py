"""Detect Python branches on the input's shape. Tracing follows one branch, and records its condition as a guard."""

import re
from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import MAX_DYNAMIC_BATCH, MAX_DYNAMIC_DIMENSION, Axis, ModelSpec
from repvit_deploy.frontend.torch_internals import ShapeGuard, compile_shape_guard, read_shape_guards

# Guards from these torch modules select a memory layout or state an operator's precondition.
_TORCH_LOCATION = re.compile(r"(^|[(\s/])(_(prims|prims_common|refs|export|subclasses|decomp|dynamo)|fx)/|_meta_regis")
_MAX_COMPILED_EVALUATIONS = 2**17
_MAX_SYMBOLIC_EVALUATIONS = 2**12  # sympy substitution is much slower than a compiled guard


def check_shape_guards(traced_input: Tensor, spec: ModelSpec, dynamic_axes: tuple[Axis, ...]) -> None:
    """Raise `UserError` if a guard of `traced_input` is false for a shape that the exported model would accept."""
    option = f"--dynamic {','.join(dynamic_axes)}"
    guards = read_shape_guards(traced_input)
    if guards is None:
        raise UserError(
            f"{option} cannot be verified: the shape guards of torch {torch.__version__} cannot be read. "
            f"Export without {option}, or install an earlier torch release."
        )
    height_axis = 1 if spec.channel_order else 2
    spatial_sizes = range(spec.min_size, MAX_DYNAMIC_DIMENSION + 1, spec.stride)
    axis_names: dict[int | None, str] = {0: "batch", height_axis: "height", height_axis + 1: "width"}
    size_ranges = {"batch": range(1, MAX_DYNAMIC_BATCH + 1), "height": spatial_sizes, "width": spatial_sizes}
    for guard in guards:
        axes = guard.symbol_axes.values()
        if _TORCH_LOCATION.search(guard.source_location) or any(axis not in axis_names for axis in axes):
            continue
        names = [axis_names[axis] for axis in axes]
        sizes = _find_counterexample(guard, [size_ranges[name] for name in names])
        if sizes:
            shape_text = " and ".join(f"{name} {size}" for name, size in zip(names, sizes, strict=True))
            raise UserError(
                f"The model's forward branches on the input's shape, so one graph would be wrong at {shape_text}:\n"
                f"{guard.source_location}\nExport each shape without {option}, or remove the branch."
            )


def _find_counterexample(guard: ShapeGuard, size_ranges: list[range]) -> tuple[int, ...] | None:
    """Return one size from each of `size_ranges` such that `guard` is false, or None if no sampled sizes qualify."""
    is_satisfied: Callable[..., bool] | None = compile_shape_guard(guard)
    max_evaluations = _MAX_COMPILED_EVALUATIONS
    if is_satisfied is None:
        is_satisfied = partial(_evaluate_guard_symbolically, guard)
        max_evaluations = _MAX_SYMBOLIC_EVALUATIONS
    sample_count = round(max_evaluations ** (1 / max(len(size_ranges), 1)))
    for sizes in product(*(_sample_range(size_range, sample_count) for size_range in size_ranges)):
        if not is_satisfied(*sizes):
            return sizes
    return None


def _evaluate_guard_symbolically(guard: ShapeGuard, *sizes: int) -> bool:
    return bool(guard.expression.subs(dict(zip(guard.symbol_axes, sizes, strict=True))))


def _sample_range(values: range, sample_count: int) -> list[int]:
    """Return about `sample_count` of `values`: half from the start, half evenly spaced, and the last value."""
    if len(values) <= sample_count:
        return list(values)
    step = 2 * len(values) // sample_count + 1
    return [*values[: sample_count // 2], *values[::step], values[-1]]
