"""Partition a model's layers and graph nodes into the groups that `inspect` reports on."""

from collections import defaultdict

from torch import nn
from torch.fx import Node

from repvit_deploy.frontend.graph.graph import Graph, get_layer_name, is_tensor

_LARGE_PARAMETER_FRACTION = 0.4


class LayerGroups:
    """The children of `model`. Top-level containers and very large children are replaced by their own children."""

    def __init__(self, model: nn.Module) -> None:
        self.class_names: dict[str, str] = {}  # by group name; "" is the model itself
        self._large_parameter_count = _LARGE_PARAMETER_FRACTION * _count_module_parameters(model)
        self._add_group("", model)

    def _add_group(self, name: str, module: nn.Module) -> None:
        self.class_names[name] = type(module).__name__
        if self._is_expanded(name, module):
            for child_name, child in module.named_children():
                self._add_group(f"{name}.{child_name}".lstrip("."), child)

    def _is_expanded(self, name: str, module: nn.Module) -> bool:
        if not name:
            return True
        is_container = isinstance(module, nn.Sequential | nn.ModuleList)
        is_large = _count_module_parameters(module) > self._large_parameter_count
        if "." in name:
            return is_container and is_large
        return is_container or is_large

    def find_group(self, layer_name: str) -> str:
        """Return the name of the innermost group that contains the layer `layer_name`."""
        while layer_name and layer_name not in self.class_names:
            layer_name = layer_name.rpartition(".")[0]
        return layer_name

    def partition_nodes(self, graph: Graph) -> dict[str, list[Node]]:
        """Return the tensor operations of `graph` by group name, in execution order."""
        nodes_by_group = defaultdict(list)
        for node in graph.nodes:
            if node.op == "call_function" and is_tensor(node):
                nodes_by_group[self.find_group(get_layer_name(node))].append(node)
        return dict(nodes_by_group)


def _count_module_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
