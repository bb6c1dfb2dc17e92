"""Locate the layer, and the line of user code, that makes an ONNX export fail."""

import difflib
import traceback
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import fx
from torch.overrides import TorchFunctionMode

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import Axis, ProgressCallback
from repvit_deploy.frontend.checkpoint.model import LoadedModel
from repvit_deploy.frontend.graph.capture import is_user_file
from repvit_deploy.frontend.graph.counts import get_operator_name
from repvit_deploy.frontend.graph.graph import Graph, get_layer_name, is_tensor
from repvit_deploy.frontend.runners.cpu import TorchRunner


def diagnose_export_failure(
    model: LoadedModel,
    graph: Graph,
    dynamic_axes: tuple[Axis, ...],
    example_batch: np.ndarray,
    is_exportable: Callable[[Graph], bool],
    cause: str,
    progress: ProgressCallback,
) -> UserError:
    """Return an error that names the first operator of `graph` that fails, its layer, its source line and `cause`.

    `graph` is the captured graph of `model`, and `is_exportable` must be False for it. `model` runs once on
    `example_batch` to find the source line.
    """
    progress("Finding the layer that cannot be exported")
    node = _find_first_failing_node(graph, is_exportable)
    option_clause = f" with --dynamic {','.join(dynamic_axes)}" if dynamic_axes else ""
    lines = [
        f"{get_operator_name(node)} in the layer {get_layer_name(node)} cannot be exported to ONNX{option_clause}."
    ]
    source_line = _find_source_line(model, node, example_batch)
    if source_line is not None:
        lines.append(source_line)
    return UserError("\n".join([*lines, cause]))


def _find_first_failing_node(graph: Graph, is_exportable: Callable[[Graph], bool]) -> fx.Node:
    """Bisect `graph` for its shortest prefix that is not exportable, and return the last operator of that prefix."""
    call_indices = [index for index, node in enumerate(graph.nodes) if node.op == "call_function"]

    def is_failing_prefix(last_index: int) -> bool:
        return not is_exportable(_extract_prefix(graph, last_index))

    # The whole graph is known to fail, so the last call is not tested.
    position = bisect_left(call_indices, True, hi=len(call_indices) - 1, key=is_failing_prefix)
    node = graph.nodes[call_indices[position]]
    return node.all_input_nodes[0] if get_operator_name(node) == "getitem" else node


def _extract_prefix(graph: Graph, last_index: int) -> Graph:
    """Copy the nodes of `graph` up to `last_index`. The copy's outputs are all tensors that later nodes consume."""
    prefix = graph.copy()
    nodes = prefix.nodes
    retained_nodes = nodes[: last_index + 1]
    removed_nodes = set(nodes[last_index + 1 :])
    live_tensors = [
        node
        for node in retained_nodes
        if node.op != "get_attr" and is_tensor(node) and not removed_nodes.isdisjoint(node.users)
    ]
    prefix.output.args = (tuple(live_tensors or [prefix.input]),)
    for node in reversed(nodes):
        prefix.erase_unused_nodes(node)
    return prefix


class _CallSiteRecorder(TorchFunctionMode):
    """Records the first line of user code that calls each torch function while `is_recording` is True."""

    def __init__(self) -> None:
        super().__init__()
        self.is_recording = False
        self.call_sites: dict[str, str] = {}

    def start_recording(self, *_: object) -> None:
        self.is_recording = True

    def stop_recording(self, *_: object) -> None:
        self.is_recording = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_recording:
            for frame in reversed(traceback.extract_stack()[:-1]):
                if frame.filename == __file__:  # the remaining frames are callers of this module, not of the model
                    break
                if is_user_file(frame.filename):
                    call_site = f"{frame.filename}:{frame.lineno}: {frame.line}"
                    self.call_sites.setdefault(getattr(func, "__name__", ""), call_site)
                    break
        return func(*args, **(kwargs or {}))


def _find_source_line(model: LoadedModel, node: fx.Node, example_batch: np.ndarray) -> str | None:
    """Run `model`, and return the call site, in the layer of `node`, whose function name best matches its operator."""
    layers = dict(model.original_module.named_modules())
    layer = layers.get(node.meta.get("layer") or "", model.original_module)
    recorder = _CallSiteRecorder()
    with (
        layer.register_forward_pre_hook(recorder.start_recording),
        layer.register_forward_hook(recorder.stop_recording),
        recorder,
    ):
        TorchRunner(model.module)(example_batch)
    closest_names = difflib.get_close_matches(get_operator_name(node), list(recorder.call_sites), n=1, cutoff=0)
    return recorder.call_sites[closest_names[0]] if closest_names else None
