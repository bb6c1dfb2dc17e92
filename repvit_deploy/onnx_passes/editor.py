"""Parse and serialize ONNX models, and edit copies of them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass, RemoveUnusedNodesPass

from repvit_deploy.onnx_passes.queries import get_layer_name, get_name


def parse_model(model: onnx.ModelProto | bytes) -> ir.Model:
    """Parse `model`, infer the type and shape of every value, and convert every constant to an initializer."""
    parsed_model = ir.from_proto(onnx.shape_inference.infer_shapes(model))
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(parsed_model)
    return parsed_model


def serialize_model(model: ir.Model) -> bytes:
    return ir.to_proto(model).SerializeToString()


def get_min_ir_version(opset: int) -> int:
    """Return the lowest IR version for `opset`. A runtime rejects an unknown IR version regardless of the operators."""
    return onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])


def extract_outputs(model: ir.Model, names: list[str]) -> ir.Model:
    """Return a copy of `model` whose outputs are the values in `names`, with unused nodes removed."""
    extracted_model = model.clone()
    values_by_name = ir.convenience.create_value_mapping(extracted_model.graph)
    extracted_model.graph.outputs[:] = [values_by_name[name] for name in names]
    RemoveUnusedNodesPass()(extracted_model)
    return extracted_model


class GraphEditor:
    """Edits a copy of `model`. The copied nodes and values keep their names.

    A new node is named after `layer`, or after the layer of the current node of `iterate_nodes`. Types and shapes
    are not updated until `build_model`, so queries on the copy return the types and shapes of the original.
    """

    def __init__(self, model: ir.Model, layer: str = "") -> None:
        self.model = model.clone()
        self.graph = self.model.graph
        self._output_signatures = [(get_name(value), value.type, value.shape) for value in self.graph.outputs]
        self._original_names = {get_name(node) for node in self.graph}
        self._original_names.update(ir.convenience.create_value_mapping(self.graph))
        self._name_counter = itertools.count()
        self._tape = ir.tape.Tape(self.graph)
        self._layer_name = layer

    def iterate_nodes(self, include_subgraphs: bool = False) -> Iterator[ir.Node]:
        """Yield the nodes in order, excluding those added during the iteration. New nodes join the current graph."""
        for node in list(self.graph.all_nodes() if include_subgraphs else self.graph):
            self._layer_name = get_layer_name(get_name(node))
            self._tape = ir.tape.Tape(node.graph)
            yield node
        self._tape = ir.tape.Tape(self.graph)

    def add_constant(self, value: Any, dtype: Any = None) -> ir.Value:
        return self._tape.initializer(ir.tensor(np.asarray(value, dtype), name=self._generate_name("constant")))

    def add_int64_constant(self, *values: int) -> ir.Value:
        return self.add_constant(values, np.int64)

    def add_node(self, operator: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Add a single-output node, and return its output."""
        name = self._generate_name(f"{self._layer_name}/{operator}")
        output = ir.Value(name=self._generate_name("value"))
        return self._tape.op(operator, inputs, attributes, name=name, output=output)

    def add_top_k(self, values: ir.Value, count: ir.Value) -> Sequence[ir.Value]:
        """Add a TopK node. Return the `count` largest `values` along the last axis, and their indices."""
        outputs = [ir.Value(name=self._generate_name("value")) for _ in range(2)]
        name = self._generate_name(f"{self._layer_name}/TopK")
        return self._tape.op_multi_out("TopK", [values, count], name=name, outputs=outputs)

    def update_node(self, node: ir.Node, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Replace the inputs of `node` and set `attributes` on it. Return its first output."""
        node.resize_inputs(len(inputs))
        for index, value in enumerate(inputs):
            node.replace_input_with(index, value)
        for attribute in ir.convenience.convert_attributes(attributes):
            node.attributes[attribute.name] = attribute
        return node.outputs[0]

    def insert_after(self, value: ir.Value, create_replacement: Callable[[ir.Value], ir.Value]) -> ir.Value:
        """Redirect the existing consumers of `value` to `create_replacement(value)`, and return the replacement."""
        uses = list(value.uses())
        replacement = create_replacement(value)
        for node, index in uses:
            node.replace_input_with(index, replacement)
        return replacement

    def build_model(self) -> ir.Model:
        """Remove unused nodes, restore the original name, type and shape of each output, and return the model."""
        self.graph.sort()
        RemoveUnusedNodesPass()(self.model)
        output_names = {name for name, _, _ in self._output_signatures}
        for node in self.graph:
            for value in node.outputs:
                value.type = None
                value.shape = None
                if value.name in output_names:
                    value.name = self._generate_name("value")
        for value, signature in zip(self.graph.outputs, self._output_signatures, strict=True):
            value.name, value.type, value.shape = signature
        return self.model

    def _generate_name(self, prefix: str) -> str:
        while True:
            name = f"{prefix}_n{next(self._name_counter)}"
            if name not in self._original_names:
                return name
