"""Placeholders for the classes and functions that a restricted pickle references.

A pickle can call any object on its stack, including a layer or its `forward`. So it receives only placeholders, which
are resolved after unpickling has finished.
"""

import enum
import functools
from abc import ABC
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from repvit_deploy.frontend.checkpoint.allowlist import (
    BUILTIN_TYPES,
    InertObject,
    TorchFunctionNamespace,
    find_pure_function,
)

_DEFAULT_FACTORIES = (list, dict, set, int, float, OrderedDict)
_PARTIAL_LAYER_PREFIXES = ("torch.nn.", "timm.layers.")  # Their constructors take only sizes and flags.


class _DeferredValue:
    """The placeholder for a function, a method or an enum member. It is not callable, and has no state to set."""

    __slots__ = ()


class CompiledModuleWrapper(nn.Module):
    """Replaces the wrapper around `_orig_mod` that older releases of `torch.compile` pickled."""


def _get_compatible_bases(real_class: type) -> tuple[type, ...]:
    """Return the bases of a placeholder class. Assigning `__class__` requires the same root in the `__base__` chain."""
    base: type | None = real_class
    while base is not None:
        if base is ABC:
            return (ABC,)
        base = base.__base__
    return ()


class PlaceholderRegistry:
    """Creates the placeholders for one checkpoint, and resolves them after unpickling."""

    def __init__(self, is_user_defined: Callable[[Any], bool]) -> None:
        self._is_user_defined = is_user_defined
        self._real_classes: dict[type, type] = {}  # by placeholder class
        self._instances: list[Any] = []
        self._pending_states: list[tuple[Any, Any]] = []  # (instance, state) in unpickling order: inner layers first
        # Both are keyed by `id(placeholder)`, and reference the placeholder so that its id is not reused.
        self._factories: dict[int, tuple[Any, Callable[[], Any]]] = {}
        self._resolved_values: dict[int, tuple[Any, Any]] = {}
        self.partial_class = self._create_partial_class()

    def create_class_placeholder(self, real_class: type) -> type:
        """Return a class that replaces `real_class`. Some constructors load files or evaluate text, so none is run."""

        def create_instance(cls: type, *args: Any) -> Any:
            if issubclass(real_class, enum.Enum):
                return self._defer_value(lambda: real_class(*args))
            if real_class is CompiledModuleWrapper and args:
                return args[0]
            if args:
                raise ValueError(f"the pickle calls {real_class.__name__} with arguments")
            instance: Any = object.__new__(cls)
            self._instances.append(instance)
            return instance

        def record_state(instance: Any, state: Any) -> None:
            self._pending_states.append((instance, state))

        methods = {"__new__": create_instance, "__setstate__": record_state}
        placeholder_class = type(real_class.__name__, _get_compatible_bases(real_class), methods)
        self._real_classes[placeholder_class] = real_class
        return placeholder_class

    def create_function_placeholder(self, function: Callable[..., Any]) -> Any:
        return self._defer_value(lambda: function)

    def get_attribute(self, owner: Any, name: str) -> Any:
        """Replace `getattr`. Allow only forward methods, user-defined methods, enum members and pure functions."""
        owner_class = owner if isinstance(owner, type) else type(owner)
        if issubclass(owner_class, InertObject):
            # Some Python releases pickle an enum member, such as a resize filter, as an attribute of its class.
            return owner_class(name) if owner_class.qualified_name.endswith(".InterpolationMode") else None
        if owner_class is TorchFunctionNamespace and (function := find_pure_function("torch", name)):
            return self.create_function_placeholder(function)
        real_class = self._real_classes.get(owner_class)
        if real_class and issubclass(real_class, enum.Enum) and name in real_class.__members__:
            return self._defer_value(lambda: real_class[name])
        if real_class is None or not self._is_allowed_method(real_class, name):
            raise ValueError(f"the pickle calls getattr({owner_class.__name__}, {name!r})")
        method = getattr(real_class, name)
        if isinstance(owner, type):
            return self.create_function_placeholder(method)
        return self._defer_value(lambda: method.__get__(owner))

    def bind_method(self, function: Any, owner: Any) -> Any:
        """Replace `types.MethodType`, with which dill serializes a bound method."""
        if not isinstance(function, _DeferredValue) or type(owner) not in self._real_classes:
            raise ValueError(f"the pickle binds a {type(function).__name__} that is not a method of a layer")
        return self._defer_value(lambda: MethodType(self._resolve_value(function), owner))

    def load_type(self, name: str) -> Any:
        """Replace `dill._dill._load_type`, with which dill serializes a type that cannot be imported by name."""
        allowed_types = {"MethodType": self.bind_method, "PartialType": self.partial_class, **BUILTIN_TYPES}
        for spelling in (name, name.removesuffix("Type").lower()):
            if spelling in allowed_types:
                return allowed_types[spelling]
        raise ValueError(f"the pickle requests the type {name}")

    def create_default_dict(self, default_factory: Any = None) -> dict[Any, Any]:
        """Replace `defaultdict`. torch's restricted unpickler sets items only on a plain dict."""
        items: dict[Any, Any] = {}
        if any(default_factory is allowed for allowed in _DEFAULT_FACTORIES):
            self._defer_value(lambda: defaultdict(default_factory, self._resolve_value(dict(items))), items)
        return items

    def resolve_placeholders(self) -> None:
        """Give every instance its real class and its state. Call this after unpickling."""
        for instance in self._instances:
            instance.__class__ = self._real_classes[type(instance)]
        for instance, state in self._pending_states:
            if isinstance(instance, nn.Module):
                instance.__setstate__(self._resolve_value(state))
            else:
                vars(instance).update(self._resolve_value(state))

    def _is_allowed_method(self, real_class: type, name: str) -> bool:
        method = getattr(real_class, name, None)
        if not callable(method) or isinstance(method, type) or name.endswith("__"):
            return False
        is_forward = name.lstrip("_").startswith("forward")
        return is_forward or not issubclass(real_class, nn.Module) or self._is_user_defined(method)

    def _defer_value(self, factory: Callable[[], Any], placeholder: Any = None) -> Any:
        """Return a placeholder that later resolves to `factory()`."""
        if placeholder is None:
            placeholder = _DeferredValue()
        self._factories[id(placeholder)] = placeholder, factory
        return placeholder

    def _create_partial_class(self) -> type:
        """Return the class that replaces `functools.partial`."""

        def record_state(placeholder: Any, state: Any) -> None:
            self._defer_value(lambda: self._resolve_partial(*state[:3]), placeholder)

        return type("partial", (), {"__slots__": (), "__init__": lambda *_: None, "__setstate__": record_state})

    def _resolve_partial(self, function: Any, args: Any, keywords: Any) -> Any:
        target = self._resolve_value(function)
        if isinstance(function, type) and function in self._real_classes:
            is_allowed = target.__module__.startswith(_PARTIAL_LAYER_PREFIXES) or self._is_user_defined(target)
        else:
            is_allowed = isinstance(function, _DeferredValue)
        if not is_allowed:
            raise ValueError(f"the pickle requests a partial of {getattr(target, '__name__', type(target).__name__)}")
        return functools.partial(target, *self._resolve_value(args), **self._resolve_value(keywords or {}))

    def _resolve_value(self, value: Any) -> Any:
        """Return `value` with its placeholders resolved. Lists and dicts are modified in place."""
        if isinstance(value, type):
            return self._real_classes.get(value, value)
        if type(value) is tuple:
            return tuple(map(self._resolve_value, value))
        if id(value) in self._resolved_values:
            return self._resolved_values[id(value)][1]
        if id(value) in self._factories:
            _, factory = self._factories[id(value)]
            self._resolved_values[id(value)] = value, None  # Ends the recursion if the placeholder references itself.
            resolved = factory()
            self._resolved_values[id(value)] = value, resolved
            return resolved
        if isinstance(value, dict | list):
            self._resolved_values[id(value)] = value, value
            keys = range(len(value)) if isinstance(value, list) else list(value)
            for key in keys:
                value[key] = self._resolve_value(value[key])
        return value
