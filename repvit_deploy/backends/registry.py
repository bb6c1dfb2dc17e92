"""Backend discovery. A backend is `backends/<name>.py` or `backends/<name>/backend.py`, and defines `BACKEND`."""

import pkgutil
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from repvit_deploy import backends
from repvit_deploy.backends.base import Backend
from repvit_deploy.core.errors import UserError

_REFERENCE_BACKEND_NAME = "ort"
_SLOW_SHARED_MODULES = {"triton", "triton_config"}  # not backends, and they import onnx


@cache
def list_backends() -> tuple[Backend, ...]:
    """Return every backend, in the order of their module names."""
    discovered = []
    for module in pkgutil.iter_modules(backends.__path__):
        if module.name in _SLOW_SHARED_MODULES:
            continue
        module_name = f"{backends.__name__}.{module.name}"
        if module.ispkg and find_spec(f"{module_name}.backend"):
            module_name += ".backend"
        backend = getattr(import_module(module_name), "BACKEND", None)
        if backend is not None:
            discovered.append(backend)
    return tuple(discovered)


def list_backend_names() -> list[str]:
    return [backend.name for backend in list_backends()]


def get_backend(name: str) -> Backend:
    for backend in list_backends():
        if backend.name == name:
            return backend
    raise UserError(f"There is no target '{name}'. The targets are {', '.join(list_backend_names())}.")


def get_reference_backend() -> Backend:
    """Return onnxruntime, which runs calibration, intermediate checks, and ONNX files that name no target."""
    return get_backend(_REFERENCE_BACKEND_NAME)


def find_backend_for_file(path: Path) -> Backend | None:
    """Return the backend whose compiled format `path` has. Return None for any other path, including an ONNX file."""
    for backend in list_backends():
        if backend.is_compiled_file(path):
            return backend
    return None


def get_distribution_names(runtime: str) -> tuple[str, ...]:
    """Return the distributions that can provide `runtime`, in the order in which to look up their versions."""
    for backend in list_backends():
        if runtime in backend.distribution_names:
            return backend.distribution_names[runtime]
    return (runtime,)


def find_runtime_display_name(runtime: str) -> str | None:
    """Return the label that a report adds to an ONNX file timed on `runtime`, or None if it needs no label."""
    for backend in list_backends():
        if backend.runtime == runtime and backend.display_name:
            return backend.display_name
    return None
