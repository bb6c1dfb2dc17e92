"""Memoize the slow, deterministic steps of an export, which many tests repeat on the same few models.

A key has the whole input of its step, and each call returns a copy. The tests in frontend/ check these steps
themselves, and never use the cache. Nothing that verifies a result is cached.
"""

import copy
import hashlib
import io
import pickle
from types import FunctionType

import torch

from repvit_deploy.frontend.checkpoint import model
from repvit_deploy.frontend.graph.fingerprint import compute_graph_fingerprint
from repvit_deploy.frontend.graph.graph import get_constant, get_shape
from repvit_deploy.workflows.export import fp32, fused_program

_LIBRARIES = {"builtins", "collections", "copyreg", "numpy", "pathlib", "repvit_deploy", "torch", "ultralytics"}
_results = {}


class _KeyPickler(pickle.Pickler):
    """Writes equal bytes for equal modules: tensors by value, and classes by the identity of their methods."""

    def persistent_id(self, value):
        if isinstance(value, torch.Tensor):
            return repr((value.dtype, value.shape, value.stride())), value.numpy(force=True).tobytes()
        if not isinstance(value, type | FunctionType):
            return None
        if value.__module__.partition(".")[0] not in _LIBRARIES or "<" in value.__qualname__:
            raise pickle.PicklingError(f"the behavior of {value} can depend on state outside the model")
        members = [member for base in getattr(value, "__mro__", ()) for member in vars(base).values()]
        return repr([value, id(value), *(member for member in members if isinstance(member, FunctionType))])


def compute_module_key(module, spec, dynamic_axes=()):
    """Return None for a module with user code, which is never cached."""
    buffer = io.BytesIO()
    pickler = _KeyPickler(buffer)
    pickler.fast = True  # the memo table would make the bytes depend on which equal objects are identical
    try:
        pickler.dump(module)
    except (pickle.PicklingError, RecursionError, TypeError, ValueError):
        return None
    return hashlib.sha256(buffer.getvalue()).digest(), repr(spec), dynamic_axes


def compute_graph_key(graph, spec, dynamic_axes=()):
    names = tuple((node.name, str(node.target), node.meta.get("layer")) for node in graph.nodes)
    return compute_graph_fingerprint(graph), names, get_shape(graph.input), repr(spec), dynamic_axes


def copy_capture(capture):
    graph, counts = capture
    graph = graph.copy()
    for node in graph.nodes:  # some tests corrupt a constant in place
        if get_constant(node) is not None:
            node.meta["constant"] = get_constant(node).clone()
    return graph, copy.deepcopy(counts)


def memoize_function(monkeypatch, module, name, compute_key, copy_result=lambda result: result):
    function = getattr(module, name)

    def call_function(*arguments):
        key = compute_key(*arguments)
        if key is None:
            return function(*arguments)
        if (name, key) not in _results:
            _results[name, key] = copy_result(function(*arguments))
        return copy_result(_results[name, key])

    monkeypatch.setattr(module, name, call_function)


def install_export_cache(monkeypatch):
    memoize_function(monkeypatch, model, "capture_graph", compute_module_key, copy_capture)
    memoize_function(monkeypatch, fp32, "lower_to_onnx", compute_graph_key, lambda onnx_model: onnx_model.clone())
    memoize_function(monkeypatch, fused_program, "serialize_program", compute_graph_key)
    memoize_function(monkeypatch, fused_program, "deserialize_program", bytes)
