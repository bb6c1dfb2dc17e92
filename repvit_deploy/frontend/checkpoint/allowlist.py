"""The data types and functions that a restricted pickle may reference, besides model classes."""

import argparse
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


class InertObject:
    """Replaces an object that inference never uses. It stores the pickled fields and executes nothing."""

    qualified_name = ""  # of the class that it replaces
    args: tuple[Any, ...] = ()

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __reduce__(self) -> tuple[Any, ...]:
        # The subclass for each replaced class cannot be imported by name.
        return InertObject, (), {**vars(self), "qualified_name": self.qualified_name}

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class TorchFunctionNamespace:
    """Replaces `torch._C._VariableFunctionsClass`, through which a pickle references functions like `torch.sigmoid`."""


_PURE_FUNCTION_NAMES = (
    *("relu", "relu6", "silu", "gelu", "leaky_relu", "hardswish", "hardsigmoid", "sigmoid", "mish", "elu"),
    *("tanh", "softplus", "softmax", "interpolate", "add", "mul", "cat", "exp", "abs"),
)
_FUNCTION_MODULES = {"torch": torch, "torch.nn.functional": nn.functional, "torch._C._nn": nn.functional}
_INERT_NAME_PATTERN = re.compile(
    r"numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))|dill\._dill\._create_array"
    r"|pathlib\.(_local\.)?\w*Path|datetime\.\w+"
    r"|(torch\.optim|torchvision\.transforms|timm\.data\.transforms)\.[\w.]+"
    r"|ultralytics\.(yolo\.)?(utils\.loss|utils\.tal|data\.augment)\.[\w.]+"
    r"|torch\.(_dynamo\.[\w.]+|_TorchCompile\w+|utils\.hooks\.RemovableHandle|nn\.modules\.module\._WrappedHook)"
    r"|contextlib\.nullcontext|einops\.einops\.TransformRecipe"
)
BUILTIN_TYPES = {cls.__name__: cls for cls in (dict, list, tuple, set, frozenset, int, float, slice)}
_DATA_CONSTRUCTORS: dict[str, Any] = {
    "argparse.Namespace": argparse.Namespace,
    "types.SimpleNamespace": types.SimpleNamespace,
    "ultralytics.utils.IterableSimpleNamespace": types.SimpleNamespace,
    "ultralytics.yolo.utils.IterableSimpleNamespace": types.SimpleNamespace,
    "collections.deque": lambda *_: [],
    "torch._C._VariableFunctionsClass": TorchFunctionNamespace,
    **{f"builtins.{name}": cls for name, cls in BUILTIN_TYPES.items()},
}


def find_data_constructor(module_name: str, name: str) -> Any:
    """Return the callable that the unpickler gets for this global, or None if the global is not a data type."""
    qualified_name = f"{module_name}.{name}"
    if _INERT_NAME_PATTERN.fullmatch(qualified_name):
        return type(InertObject.__name__, (InertObject,), {"qualified_name": qualified_name})
    return _DATA_CONSTRUCTORS.get(qualified_name)


def find_pure_function(module_name: str, name: str) -> Callable[..., Any] | None:
    """Return the tensor function of this name, or None if a layer is not allowed to store it as an attribute."""
    if name not in _PURE_FUNCTION_NAMES:
        return None
    return getattr(_FUNCTION_MODULES.get(module_name), name, None)
