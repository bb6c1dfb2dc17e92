"""Find the activation function after a convolution by data flow, regardless of how many nodes implement it."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from repvit_deploy.core.spec import OPSET
from repvit_deploy.onnx_passes.calibration import RunnerFactory
from repvit_deploy.onnx_passes.editor import get_min_ir_version, serialize_model
from repvit_deploy.onnx_passes.queries import get_constant_array, get_inputs, is_constant

_ELEMENTWISE_OPERATORS = (
    *("Mul", "Div", "Add", "Pow"),
    *("Sigmoid", "Erf", "Tanh", "Softplus", "HardSigmoid", "HardSwish", "Mish"),
)
_SIGMOID_SLOPES = (1.0, 1.702)  # SiLU, GELU
_SIGMOID_FIT_TOLERANCE = 0.025  # about half an 8-bit quantization step


@dataclass(frozen=True)
class Activation:
    """A subgraph that computes one elementwise function of one tensor."""

    input: ir.Value
    nodes: list[ir.Node]

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    def compute_output(self, x: np.ndarray, create_runner: RunnerFactory) -> np.ndarray:
        runner = create_runner(serialize_model(self._extract_model()))
        return runner(x)[0].reshape(x.shape)

    def find_sigmoid_slope(self, create_runner: RunnerFactory) -> float | None:
        """Return k if the function is approximately x * sigmoid(k * x), and otherwise None."""
        x = np.linspace(-16, 16, 257, dtype=np.float32)
        y = self.compute_output(x, create_runner)
        for slope in _SIGMOID_SLOPES:
            if np.abs(x / (1 + np.exp(-slope * x)) - y).max() < _SIGMOID_FIT_TOLERANCE:
                return slope
        return None

    def _extract_model(self) -> ir.Model:
        tape = ir.tape.Tape()
        copies = {self.input: ir.val("x", ir.DataType.FLOAT)}
        for node in self.nodes:
            for value in get_inputs(node):
                if value not in copies:
                    copies[value] = tape.initializer(ir.tensor(get_constant_array(value), name=value.name))
            inputs = [copies[value] for value in get_inputs(node)]
            copies[node.outputs[0]] = tape.op(node.op_type, inputs, dict(node.attributes))
        graph = ir.Graph(
            [copies[self.input]],
            [copies[self.output]],
            nodes=tape.nodes,
            initializers=tape.initializers,
            opset_imports={"": OPSET},
        )
        return ir.Model(graph, ir_version=get_min_ir_version(OPSET))


def find_activation(value: ir.Value) -> Activation | None:
    """Return the largest elementwise subgraph that depends only on `value` and exposes no intermediate value."""
    activation = None
    internal_values = {value}
    nodes: list[ir.Node] = []
    pending_nodes = list(value.consumers())
    while True:
        ready_nodes = [node for node in pending_nodes if _is_function_of(node, internal_values)]
        if not ready_nodes:
            return activation
        nodes.append(ready_nodes[0])
        output = ready_nodes[0].outputs[0]
        pending_nodes = [node for node in (*pending_nodes, *output.consumers()) if node not in nodes]
        if not any(_has_external_use(internal_value, nodes) for internal_value in internal_values):
            activation = Activation(value, list(nodes))
        internal_values.add(output)


def _has_external_use(value: ir.Value, nodes: list[ir.Node]) -> bool:
    return value.is_graph_output() or any(consumer not in nodes for consumer in value.consumers())


def _is_function_of(node: ir.Node, values: set[ir.Value]) -> bool:
    """Return True if `node` is elementwise, and each of its inputs is in `values` or is a scalar constant."""
    if node.op_type not in _ELEMENTWISE_OPERATORS:
        return False
    other_inputs = [value for value in get_inputs(node) if value not in values]
    return all(is_constant(value) and get_constant_array(value).size == 1 for value in other_inputs)
