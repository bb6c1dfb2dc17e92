"""Run any forward pass in float64, including one that casts to float32 explicitly."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_PROMOTED_DTYPES = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_RELATIVE_PERTURBATION = 2**-51


def _promote_value(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype in _PROMOTED_DTYPES:
        return value.to(_PROMOTED_DTYPES[value.dtype])
    if isinstance(value, torch.dtype):
        return _PROMOTED_DTYPES.get(value, value)
    return value


def _promote_argument(argument: Any) -> Any:
    if isinstance(argument, list):  # includes FX's immutable list subclass
        return [_promote_argument(element) for element in argument]
    if type(argument) is tuple:
        return tuple(_promote_argument(element) for element in argument)
    return _promote_value(argument)


class Float64Mode(TorchFunctionMode):
    """Promotes every float32 tensor and dtype, in arguments and results, to float64."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.float:
            func = torch.Tensor.double
        promoted_kwargs = {name: _promote_argument(argument) for name, argument in (kwargs or {}).items()}
        return _promote_value(func(*_promote_argument(args), **promoted_kwargs))


class PerturbedFloat64Mode(Float64Mode):
    """Perturbs each layer's output by about one rounding error, to measure how much the network amplifies it."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = super().__torch_function__(func, types, args, kwargs)
        if getattr(func, "__name__", "").startswith(("conv", "linear", "batch_norm", "matmul")):
            noise = torch.randn(output.shape, generator=self._generator, dtype=torch.float64)
            return output * (1 + _RELATIVE_PERTURBATION * noise)
        return output
