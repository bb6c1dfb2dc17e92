"""Rewrite ONNX subgraphs into equivalent patterns for which runtimes have fused kernels.

onnxscript passes pattern variables by keyword, so the functions of one rule share their parameter names.
"""

from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import RewriteRule, rewrite


def apply_fusion_patterns(model: ir.Model) -> None:
    """Rewrite the GELUs and spatial means of `model` in place."""
    gelu_rule = RewriteRule(_match_exported_gelu, _build_fusable_gelu)
    global_pool_rule = RewriteRule(_match_reduce_mean, _build_global_pool, _is_spatial_mean)
    rewrite(model, [gelu_rule, global_pool_rule])


def _match_exported_gelu(op: Any, x: Any, sqrt_two: Any, unit: Any, half: Any) -> Any:
    return op.Mul(x, op.Mul(half, op.Add(op.Erf(op.Div(x, sqrt_two)), unit)))


def _build_fusable_gelu(op: Any, x: Any, sqrt_two: Any, unit: Any, half: Any) -> Any:
    """Build the operand order that onnxruntime runs as one kernel. It runs the exporter's order as five."""
    return op.Mul(op.Mul(x, half), op.Add(op.Erf(op.Div(x, sqrt_two)), unit))


def _match_reduce_mean(op: Any, x: Any, axes: Any) -> Any:
    return op.ReduceMean(x, axes, keepdims=1)


def _build_global_pool(op: Any, x: Any, axes: Any) -> Any:
    """Build a GlobalAveragePool, which, unlike ReduceMean, runs in onnxruntime's blocked layout and in INT8."""
    return op.GlobalAveragePool(x)


def _is_spatial_mean(_context: Any, x: Any, axes: Any) -> bool:
    if x.shape is None or len(x.shape) != 4 or axes.const_value is None:
        return False
    return sorted(axes.const_value.numpy() % 4) == [2, 3]
