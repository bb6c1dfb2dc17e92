"""Every use of a private or experimental interface of torch.

Each interface is imported inside the function that uses it, so a new release cannot break an import of this package.
A function that implements an optimization returns None if its interface is missing or has changed, and the caller then
takes the public path. Such a change can raise any exception type, hence the broad `except` clauses.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram, ExportGraphSignature


@dataclass(frozen=True)
class ShapeGuard:
    """A condition on the input's dynamic dimensions that held during tracing."""

    expression: Any  # a sympy expression
    symbol_axes: dict[Any, int | None]  # the input axis of each symbol, in name order; None for any other symbol
    source_location: str


def get_fake_mode(fake_tensor: Any) -> Any:
    """Return the context manager under which operators infer shapes consistently with `fake_tensor`."""
    return fake_tensor.fake_mode


def get_size_hint(size: Any) -> int:
    """Return the value that the dynamic `size` had during tracing, without adding a shape guard."""
    return size.node.hint


def get_size_expression(size: torch.SymInt) -> Any:
    """Return the sympy expression of the dynamic `size`."""
    return size.node.expr


def get_operator_schema(target: Any) -> Any | None:
    """Return the schema of the operator overload `target`, or None if `target` is a Python function."""
    if not hasattr(target, "overloadpacket"):
        return None
    if hasattr(target, "_schema"):
        return target._schema
    _, schemas = fx.operator_schemas.get_signature_for_torch_op(target, return_schemas=True)
    return schemas[0] if schemas else None


def read_shape_guards(traced_input: Tensor) -> list[ShapeGuard] | None:
    """Return the guards recorded while tracing `traced_input`, or None if this torch release does not expose them."""
    try:
        shape_environment = get_fake_mode(traced_input).shape_env
        axes = {
            symbol: getattr(sources[0], "idx", None) for symbol, sources in shape_environment.var_to_sources.items()
        }
        guards = []
        for guard in shape_environment.guards:
            symbol_axes = {symbol: axes.get(symbol) for symbol in sorted(guard.expr.free_symbols, key=str)}
            guards.append(ShapeGuard(guard.expr, symbol_axes, str(guard.sloc)))
    except Exception:
        return None
    return guards


def compile_shape_guard(guard: ShapeGuard) -> Callable[..., bool] | None:
    """Compile `guard` to a Python predicate that takes one integer for each of its symbols."""
    try:
        from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
        from torch.utils._sympy.printers import PythonPrinter

        parameters = ", ".join(map(str, guard.symbol_axes))
        return eval(f"lambda {parameters}: {PythonPrinter().doprint(guard.expression)}", dict(SYMPY_INTERP))
    except Exception:
        return None


def assemble_program(
    graph: fx.Graph, signature: ExportGraphSignature, buffers: dict[str, Tensor], returns_tuple: bool
) -> ExportedProgram | None:
    """Wrap `graph` in an `ExportedProgram` without tracing it. Unless `returns_tuple`, it returns one tensor."""
    try:
        from torch._export.verifier import TrainingIRVerifier
        from torch.export import ModuleCallEntry, ModuleCallSignature
        from torch.utils._pytree import tree_structure

        input_names = [str(name) for name in signature.user_inputs]
        input_structure = tree_structure((tuple(input_names), {}))
        output_names = tuple(signature.user_outputs)
        output_structure = tree_structure(output_names if returns_tuple else output_names[0])
        call_signature = ModuleCallSignature([], [], input_structure, output_structure, input_names)
        call_graph = [ModuleCallEntry("", call_signature)]
        return ExportedProgram(nn.Module(), graph, signature, buffers, {}, call_graph, verifiers=[TrainingIRVerifier])
    except Exception:
        return None


def translate_directly(program: ExportedProgram) -> ir.Model | None:
    """Translate `program` to ONNX without the exporter's decomposition and type promotion passes.

    Also return None if `program` has an operator overload without a translation.
    """
    try:
        from torch.onnx._internal.exporter._core import _exported_program_to_onnx_program

        registry = _create_onnx_registry()
        if not all(registry.is_registered(node.target) for node in program.graph.nodes if node.op == "call_function"):
            return None
        return _exported_program_to_onnx_program(program, registry=registry).model
    except Exception:
        return None


@cache
def _create_onnx_registry() -> Any:
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    return ONNXRegistry.from_torchlib()


def get_child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the mutable table of the children of `module`. Unlike `named_children`, it has every name of a child."""
    return module._modules


def get_buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the mutable table of the buffers of `module`. Unlike `named_buffers`, it includes those that are None."""
    return module._buffers


def get_forward_hooks(module: nn.Module) -> dict[int, Any]:
    """Return the mutable table of the forward hooks of `module`, by hook id."""
    return module._forward_hooks


def get_uncompiled_module(module: nn.Module) -> nn.Module | None:
    """Return the module that the `torch.compile` wrapper `module` wraps, or None if `module` is no such wrapper."""
    return module._modules.get("_orig_mod")


def get_pruned_tensor_names(module: nn.Module) -> list[str]:
    """Return the names of the parameters of `module` that `torch.nn.utils.prune` masks."""
    from torch.nn.utils.prune import BasePruningMethod

    return [hook._tensor_name for hook in module._forward_pre_hooks.values() if isinstance(hook, BasePruningMethod)]


def remove_backward_hooks(module: nn.Module) -> None:
    module._backward_hooks.clear()
    module._backward_pre_hooks.clear()


def has_bf16_instructions() -> bool:
    """Return True if this CPU has x86's BF16 instructions. Without them, BF16 is emulated and slower than FP32."""
    try:
        return bool(torch.cpu._is_avx512_bf16_supported())
    except Exception:
        return False
