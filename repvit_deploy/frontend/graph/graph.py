"""An editable FX graph that holds its own constants and keeps the shape of every node up to date."""

import copy
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx

from repvit_deploy.frontend.torch_internals import get_fake_mode, get_size_hint

aten = torch.ops.aten
OPEN_SLICE_END = 2**62  # torch represents an omitted slice end as the largest int64, which is at least this


def get_constant(node: Any) -> Tensor | None:
    """Return the tensor that `node` holds, or None if `node` is not a constant tensor node."""
    value = node.meta.get("constant") if isinstance(node, fx.Node) else None
    return value if isinstance(value, Tensor) else None


def is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), Tensor)


def is_erased(node: fx.Node) -> bool:
    return "erased" in node.meta


def get_shape(node: fx.Node) -> tuple[Any, ...]:
    """Return the shape of `node`. Dynamic sizes are strings, so comparing shapes never specializes one."""
    sizes = (str(size) for size in node.meta["val"].shape)
    return tuple(int(size) if size.isdigit() else size for size in sizes)


def get_example_shape(node: Any) -> list[int]:
    """Return the traced shape of `node`. Use it to estimate costs, never to decide whether a rewrite is exact."""
    return [size if isinstance(size, int) else get_size_hint(size) for size in node.meta["val"].shape]


def get_layer_name(node: fx.Node) -> str:
    """Return the path of the module, in the user's model, that `node` belongs to."""
    return node.meta.get("layer") or "(top level)"


def get_arguments(node: fx.Node) -> dict[str, Any]:
    """Return the arguments of the ATen call `node` by name, defaults included. The first tensor is named "input"."""
    normalized = fx.operator_schemas.normalize_function(
        node.target,  # type: ignore[arg-type]
        node.args,
        node.kwargs,
        normalize_to_only_use_kwargs=True,
    )
    assert normalized is not None
    return normalized.kwargs


class Graph:
    """Constants that a rewrite creates stay in float64 until `build_module` casts them, so they are rounded once."""

    def __init__(self, graph: fx.Graph) -> None:
        self.fx = graph
        self._fake_mode = get_fake_mode(self.input.meta["val"])

    @property
    def nodes(self) -> list[fx.Node]:
        return list(self.fx.nodes)

    @property
    def input(self) -> fx.Node:
        return self.fx.find_nodes(op="placeholder")[0]

    @property
    def output(self) -> fx.Node:
        """FX's terminal node, whose operands are `output_nodes`."""
        return self.fx.find_nodes(op="output")[0]

    @property
    def output_nodes(self) -> list[fx.Node]:
        """The nodes whose values the graph returns."""
        output_nodes: Any = self.output.args[0]
        return list(output_nodes)

    def copy(self) -> "Graph":
        """Copy the nodes. Constants are shared, because they are never modified in place."""
        return Graph(copy.deepcopy(self.fx))

    def add_constant(self, value: Tensor, before: fx.Node, dtype: torch.dtype | None = None) -> fx.Node:
        """Insert a constant ahead of `before`. It is exported as `dtype`, by default the dtype of `before`."""
        with self.fx.inserting_before(before):
            node = self.fx.create_node("get_attr", "constant")
        with self._fake_mode:
            example_value = torch.empty(value.shape, dtype=dtype or before.meta["val"].dtype)
        node.meta.update(constant=value, val=example_value, layer=before.meta.get("layer"))
        return node

    def insert_call(self, target: Callable[..., Any], *args: Any, before: fx.Node, **kwargs: Any) -> fx.Node:
        """Insert `target(*args, **kwargs)` ahead of `before`, in the same layer. Tensors in `args` become constants."""
        args = tuple(self.add_constant(arg, before) if isinstance(arg, Tensor) else arg for arg in args)
        with self.fx.inserting_before(before):
            node = self.fx.call_function(target, args, kwargs)
        node.meta["layer"] = before.meta.get("layer")
        self.infer_shape(node)
        return node

    def infer_shape(self, node: fx.Node) -> None:
        """Update the shape and dtype of the call `node` from those of its operands."""
        target: Any = node.target
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
        with self._fake_mode:
            node.meta["val"] = target(*args, **kwargs)

    def replace_node(self, old_node: fx.Node, new_node: fx.Node) -> None:
        """Redirect the consumers of `old_node` to `new_node`, and erase the nodes that become unused."""
        old_shape = get_shape(old_node)
        new_shape = get_shape(new_node)
        if old_shape != new_shape:
            raise ValueError(
                f"replacing {get_layer_name(old_node)} would change its shape from {old_shape} to {new_shape}"
            )
        old_node.replace_all_uses_with(new_node)
        self.erase_unused_nodes(old_node)

    def erase_unused_nodes(self, node: fx.Node) -> None:
        """Erase `node` if it has no consumer, and then, recursively, each producer that this leaves unused."""
        pending_nodes = [node]
        while pending_nodes:
            candidate = pending_nodes.pop()
            if candidate.users or candidate.op in ("placeholder", "output") or is_erased(candidate):
                continue
            pending_nodes.extend(candidate.all_input_nodes)
            self.fx.erase_node(candidate)
            candidate.meta = {"erased": True}

    def select_outputs(self, indices: Iterable[int]) -> None:
        """Retain only the outputs at `indices`."""
        output_nodes = self.output_nodes
        self.output.args = (tuple(output_nodes[index] for index in indices),)
        for node in output_nodes:
            self.erase_unused_nodes(node)

    def get_buffer_layer_names(self) -> dict[str, str]:
        """Map each buffer name of `build_module()` to the name of its layer in the user's model."""
        return {
            _get_buffer_name(index, node): node.meta.get("layer") or ""
            for index, node in enumerate(_get_attribute_nodes(self.fx))
        }

    def build_module(self, use_float64: bool = False, unwrap_single_output: bool = False) -> fx.GraphModule:
        """Build a runnable module that returns a tuple, or with `unwrap_single_output` its only element.

        With `use_float64`, constants are not rounded, and the module must run under `Float64Mode`.
        """
        graph = copy.deepcopy(self.fx)
        root = torch.nn.Module()
        for index, node in enumerate(_get_attribute_nodes(graph)):
            node.target = _get_buffer_name(index, node)
            value = node.meta["constant"]
            if isinstance(value, Tensor):
                dtype = value.dtype if use_float64 else node.meta["val"].dtype
                root.register_buffer(node.target, value.to(dtype, memory_format=torch.contiguous_format, copy=True))
            else:  # a branch of torch.cond
                root.add_module(node.target, value)
        for node in graph.nodes:
            node.meta = {}
            if node.op == "output" and unwrap_single_output and len(node.args[0]) == 1:
                node.args = (node.args[0][0],)
        graph.lint()
        return fx.GraphModule(root, graph).eval()


def _get_attribute_nodes(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "get_attr"]


def _get_buffer_name(index: int, node: fx.Node) -> str:
    return f"w{index}_" + re.sub(r"[^A-Za-z0-9]", "_", node.meta.get("layer") or "")
