"""Read-only queries on the nodes and values of an ONNX graph."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from repvit_deploy.core.regions import NodeRole, Regions, find_regions

_RESHAPE_OPERATORS = ("Reshape", "Transpose", "Squeeze", "Unsqueeze")
_WEIGHTED_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def get_name(item: ir.Node | ir.Value) -> str:
    assert item.name is not None  # A graph assigns a name to each of its nodes and values.
    return item.name


def get_layer_name(node_name: str) -> str:
    """Return the user's layer name from a `node_name` of the form `layer/operator`."""
    return node_name.rpartition("/")[0] or node_name


def get_input(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def get_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of `node`, excluding omitted optional inputs."""
    return [value for value in node.inputs if value is not None]


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None


def get_constant_array(value: ir.Value) -> np.ndarray:
    assert value.const_value is not None
    return value.const_value.numpy()


def get_attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def get_dimensions(value: ir.Value) -> list[int]:
    """Return the shape of `value`, with 0 for each dynamic dimension."""
    return [max(dimension, 0) if isinstance(dimension, int) else 0 for dimension in value.shape or ()]


def filter_activations(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    """Return the non-constant FP32 tensors in `values`."""
    return [value for value in values if value and value.dtype == ir.DataType.FLOAT and not is_constant(value)]


def get_single_consumer(value: ir.Value) -> ir.Node | None:
    """Return the only consumer of `value`, or None if it has several, has none, or is a graph output."""
    consumers = value.consumers()
    if len(consumers) == 1 and not value.is_graph_output():
        return consumers[0]
    return None


def find_onnx_regions(graph: ir.Graph) -> Regions[ir.Node]:
    return find_regions(graph, _get_role, ir.Node.predecessors)


def _get_role(node: ir.Node) -> NodeRole:
    if node.op_type in _WEIGHTED_OPERATORS and is_constant(node.inputs[1]):
        return "weighted"
    if node.op_type in _RESHAPE_OPERATORS:
        return "reshape"
    return "softmax" if node.op_type == "Softmax" else "other"
