"""Build a torch module for a GPU: layers in FP16 and channels-last format, output decoding in FP32."""

import operator
from collections.abc import Collection, Mapping

import torch
from torch import fx

from repvit_deploy.core.spec import is_in_fp16_range
from repvit_deploy.frontend.graph.graph import Graph, aten, get_constant, is_tensor
from repvit_deploy.frontend.graph.matchers import find_graph_regions
from repvit_deploy.frontend.torch_internals import get_operator_schema


def build_device_module(
    graph: Graph, device: str, fp16_node_names: Collection[str] = (), channels_last: bool = False
) -> fx.GraphModule:
    """Build `graph` on `device`, with `fp16_node_names` in FP16. Any FP16 node implies `channels_last`."""
    graph = graph.copy()
    _convert_nodes_to_fp16(graph, {node for node in graph.nodes if node.name in fp16_node_names})
    for node in graph.nodes:
        if _has_device_parameter(node):
            node.update_kwarg("device", torch.device(device))
    module = graph.build_module().to(device)
    if channels_last or fp16_node_names:
        return module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return module


def select_fp16_nodes(graph: Graph, max_abs_by_node: Mapping[fx.Node, float]) -> set[str]:
    """Return the names of the calls that precede output decoding and whose inputs and output are in FP16's range."""

    def is_representable(node: fx.Node) -> bool:
        constant = get_constant(node)
        if constant is not None and constant.is_floating_point() and constant.numel():
            return is_in_fp16_range(float(constant.abs().max()))
        return is_in_fp16_range(max_abs_by_node.get(node, 0))

    regions = find_graph_regions(graph)
    fp16_nodes: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op != "call_function" or regions.is_decode(node):
            continue
        if node.target is operator.getitem:  # an output of a split has the dtype of the split
            is_selected = node.all_input_nodes[0] in fp16_nodes
        else:
            is_selected = all(map(is_representable, [node, *node.all_input_nodes]))
        if is_selected:
            fp16_nodes.add(node)
    return {node.name for node in fp16_nodes}


def _has_device_parameter(node: fx.Node) -> bool:
    schema = get_operator_schema(node.target)
    return schema is not None and any(parameter.name == "device" for parameter in schema.arguments)


def _convert_nodes_to_fp16(graph: Graph, fp16_nodes: set[fx.Node]) -> None:
    """Insert a cast on each FP32 edge that enters or leaves `fp16_nodes`."""
    casts: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        is_fp16 = node in fp16_nodes
        if is_fp16 and node.kwargs.get("dtype") is torch.float32:
            node.update_kwarg("dtype", torch.float16)
        for producer in node.all_input_nodes:
            if (producer in fp16_nodes) == is_fp16:
                continue
            if not is_tensor(producer) or producer.meta["val"].dtype is not torch.float32:
                continue
            if producer not in casts:
                casts[producer] = _insert_cast(graph, producer, torch.float16 if is_fp16 else torch.float32, node)
            node.replace_input_with(producer, casts[producer])
            graph.erase_unused_nodes(producer)


def _insert_cast(graph: Graph, source: fx.Node, dtype: torch.dtype, before: fx.Node) -> fx.Node:
    constant = get_constant(source)
    if constant is not None:
        return graph.add_constant(constant, before, dtype)
    memory_format = torch.channels_last if source is graph.input else torch.preserve_format
    return graph.insert_call(aten._to_copy.default, source, dtype=dtype, memory_format=memory_format, before=before)
