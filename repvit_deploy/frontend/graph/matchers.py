"""Match graph nodes against patterns. Each `match_` function returns a typed description, or None on a mismatch."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from repvit_deploy.core.regions import NodeRole, Regions, find_regions
from repvit_deploy.frontend.graph.graph import Graph, aten, get_arguments, get_constant, get_shape, is_tensor

_LAYER_OPERATORS = (
    *(aten.linear.default, aten.conv1d.default, aten.conv2d.default, aten.conv3d.default),
    *(aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input),
)
_ARITHMETIC_OPERATORS = (aten.mul, aten.div, aten.add, aten.sub, aten.rsub)
_SPLIT_OPERATORS = (aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default, aten.slice.Tensor)
_RESHAPE_OPERATORS = (aten.reshape.default, aten.transpose.int, aten.permute.default)
_ACTIVATION_OPERATORS = (
    *(aten.silu, aten.relu, aten.relu6, aten.gelu, aten.leaky_relu, aten.hardswish, aten.hardsigmoid),
    *(aten.hardtanh, aten.sigmoid, aten.tanh, aten.mish, aten.elu),
)

type SumTerm = tuple[float, fx.Node]  # (coefficient, operand)


@dataclass(frozen=True)
class Layer:
    """A convolution, transposed convolution or linear layer with float64 weights. A linear has no spatial axes."""

    node: fx.Node
    input: fx.Node
    weight: Tensor
    bias: Tensor
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1
    output_padding: tuple[int, ...] | None = None  # None unless the convolution is transposed

    @property
    def is_transposed(self) -> bool:
        return self.output_padding is not None

    @property
    def kernel_size(self) -> tuple[int, ...]:
        return tuple(self.weight.shape[2:])

    @property
    def channel_axis(self) -> int:
        """The channel axis, as a negative index."""
        return -len(self.kernel_size) - 1

    @property
    def in_channels(self) -> int:
        return self.weight.shape[0] if self.is_transposed else self.weight.shape[1] * self.groups

    @property
    def out_channels(self) -> int:
        return len(self.bias)

    @property
    def is_dense(self) -> bool:
        """True if the layer is neither grouped nor transposed."""
        return self.groups == 1 and not self.is_transposed

    @property
    def is_pointwise(self) -> bool:
        """True if the layer applies one matrix at every position."""
        return self.is_dense and all(size == 1 for size in self.kernel_size + self.stride) and not any(self.padding)

    def emit_node(self, graph: Graph, before: fx.Node) -> fx.Node:
        """Insert this layer into `graph` ahead of `before`, under the layer name of `self.node`."""
        geometry: list[Any] = []
        if self.output_padding is not None:
            geometry = [list(self.stride), list(self.padding), list(self.output_padding)]
            geometry += [self.groups, list(self.dilation)]
        elif self.kernel_size:
            geometry = [list(self.stride), list(self.padding), list(self.dilation), self.groups]
        target: Any = self.node.target
        node = graph.insert_call(target, self.input, self.weight, self.bias, *geometry, before=before)
        for new_node in (node, *node.all_input_nodes[1:]):
            new_node.meta["layer"] = self.node.meta.get("layer")
        return node


@dataclass(frozen=True)
class Affine:
    """`scale * input + shift` along `axis` (a negative index), or with scalars if `axis` is None."""

    node: fx.Node
    input: fx.Node
    scale: Tensor
    shift: Tensor
    axis: int | None

    @property
    def is_batch_norm(self) -> bool:
        return self.node.target is aten.batch_norm.default


def is_layer(node: fx.Node) -> bool:
    return node.target in _LAYER_OPERATORS


def is_activation(node: fx.Node) -> bool:
    """Return True if `node` is an elementwise activation without per-channel parameters."""
    return getattr(node.target, "overloadpacket", None) in _ACTIVATION_OPERATORS and len(node.all_input_nodes) == 1


def has_broadcast(node: fx.Node) -> bool:
    return any(get_shape(operand) != get_shape(node) for operand in node.all_input_nodes)


def find_graph_regions(graph: Graph) -> Regions[fx.Node]:
    """Partition `graph` into the network body and the output decoding."""
    return find_regions(graph.nodes, _get_node_role, lambda node: node.all_input_nodes)


def _get_node_role(node: fx.Node) -> NodeRole:
    if is_layer(node):
        return "weighted"
    if node.target in _RESHAPE_OPERATORS:
        return "reshape"
    return "softmax" if node.target is aten.softmax.int else "other"


def match_layer(node: fx.Node) -> Layer | None:
    """Match a convolution or linear layer whose weight and bias are constants."""
    if not is_layer(node):
        return None
    arguments = get_arguments(node)
    weight = get_constant(arguments["weight"])
    if weight is None or weight.ndim < 2:
        return None
    spatial_rank = weight.ndim - 2
    if arguments["bias"] is None:
        bias: Tensor | None = torch.zeros(get_shape(node)[-spatial_rank - 1])
    else:
        bias = get_constant(arguments["bias"])
    if bias is None:
        return None
    geometry: dict[str, Any] = {"groups": arguments.get("groups", 1)}
    for name in ("stride", "padding", "dilation", "output_padding"):
        if name in arguments:  # a single value applies to every spatial axis
            geometry[name] = tuple(arguments[name]) * (spatial_rank // len(arguments[name]))
    return Layer(node, arguments["input"], weight.double(), bias.double(), **geometry)


def match_affine(node: fx.Node) -> Affine | None:
    """Match an inference-mode batch norm, or arithmetic with a constant that varies along at most one axis."""
    if node.target is aten.batch_norm.default:
        return _match_batch_norm(node)
    arithmetic_operator = getattr(node.target, "overloadpacket", None)
    if arithmetic_operator not in _ARITHMETIC_OPERATORS or not is_tensor(node) or "rounding_mode" in node.kwargs:
        return None
    source, constant_operand = node.args[:2]
    is_constant_first = _get_float64_constant(constant_operand) is None
    if is_constant_first:
        constant_operand, source = node.args[:2]
    constant = _get_float64_constant(constant_operand)
    if constant is None or not isinstance(source, fx.Node) or not is_tensor(source):
        return None
    if get_shape(source) != get_shape(node) or not source.meta["val"].is_floating_point():
        return None
    varying_axes = [axis - constant.ndim for axis, size in enumerate(constant.shape) if size != 1]
    if len(varying_axes) > 1 or (arithmetic_operator is aten.div and is_constant_first):
        return None
    scale, shift = _compute_scale_and_shift(node, constant.flatten(), is_constant_first)
    if not scale.isfinite().all() or not shift.isfinite().all():
        return None
    return Affine(node, source, scale, shift, varying_axes[0] if varying_axes else None)


def _compute_scale_and_shift(node: fx.Node, constant: Tensor, is_constant_first: bool) -> tuple[Tensor, Tensor]:
    """Express the arithmetic `node` as a scale and a shift of its operand other than `constant`."""
    arithmetic_operator: Any = getattr(node.target, "overloadpacket", None)
    if arithmetic_operator is aten.mul:
        return constant, torch.zeros_like(constant)
    if arithmetic_operator is aten.div:
        return 1 / constant, torch.zeros_like(constant)
    alpha = get_arguments(node)["alpha"]
    coefficients = {aten.add: (1, alpha), aten.sub: (1, -alpha), aten.rsub: (-alpha, 1)}[arithmetic_operator]
    if is_constant_first:
        constant_coefficient, source_coefficient = coefficients
    else:
        source_coefficient, constant_coefficient = coefficients
    return source_coefficient * torch.ones_like(constant), constant_coefficient * constant


def _get_float64_constant(argument: Any) -> Tensor | None:
    """Return the Python number or constant node `argument` as a float64 tensor, or None if it is neither."""
    if isinstance(argument, int | float):
        return torch.tensor(argument, dtype=torch.float64)
    constant = get_constant(argument)
    return None if constant is None else constant.double()


def _match_batch_norm(node: fx.Node) -> Affine | None:
    arguments = get_arguments(node)
    mean = _get_float64_constant(arguments["running_mean"])
    variance = _get_float64_constant(arguments["running_var"])
    weight = _get_float64_constant(arguments["weight"] or 1)
    bias = _get_float64_constant(arguments["bias"] or 0)
    if arguments["training"] or mean is None or variance is None or weight is None or bias is None:
        return None
    scale = weight / torch.sqrt(variance + arguments["eps"])
    return Affine(node, arguments["input"], scale, bias - mean * scale, 1 - len(get_shape(node)))


def match_sum(node: fx.Node) -> list[SumTerm] | None:
    """Match a floating-point addition or subtraction of two non-constant tensors, and return its two terms."""
    if node.target not in (aten.add.Tensor, aten.sub.Tensor) or not node.meta["val"].is_floating_point():
        return None
    arguments = get_arguments(node)
    if not all(is_tensor(arguments[name]) and get_constant(arguments[name]) is None for name in ("input", "other")):
        return None
    sign = 1 if node.target is aten.add.Tensor else -1
    return [(1, arguments["input"]), (sign * arguments["alpha"], arguments["other"])]


def match_concat(node: fx.Node, axis: int) -> list[fx.Node] | None:
    """Match a concat along `axis` (a negative index) whose operands have static sizes on it, and return them."""
    if node.target is not aten.cat.default:
        return None
    arguments = get_arguments(node)
    shape = get_shape(node)
    rank = len(shape)
    operands = list(arguments["tensors"])
    for operand in operands:
        if len(get_shape(operand)) != rank or operand.meta["val"].dtype != node.meta["val"].dtype:
            return None
    if arguments["dim"] % rank - rank != axis or not isinstance(shape[axis], int):
        return None
    return operands


def match_split(node: fx.Node, axis: int) -> dict[fx.Node, range] | None:
    """Match a tensor whose consumers all split or slice it along `axis`, and map each result to its index range."""
    shape = get_shape(node)
    rank = len(shape)
    index_ranges = {}
    for consumer in node.users:
        if consumer.target not in _SPLIT_OPERATORS:
            return None
        arguments = get_arguments(consumer)
        if arguments["dim"] % rank - rank != axis or consumer.all_input_nodes != [node]:
            return None
        if consumer.target is aten.slice.Tensor:
            index_ranges[consumer] = range(shape[axis])[arguments["start"] : arguments["end"] : arguments["step"]]
            continue
        split_sizes = [output.shape[axis] for output in consumer.meta["val"]]
        for split_output in consumer.users:
            index = split_output.args[1]
            assert split_output.target is operator.getitem and isinstance(index, int)
            index_ranges[split_output] = range(sum(split_sizes[:index]), sum(split_sizes[: index + 1]))
    return index_ranges
