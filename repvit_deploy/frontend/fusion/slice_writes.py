"""Convert a slice assignment to slices and a concat. The exporter would emit a ScatterND, which is slow everywhere.

x[:, a:b] = y  becomes  cat(x[:, :a], y, x[:, b:])
"""

from torch import fx

from repvit_deploy.frontend.fusion.rule import require_condition
from repvit_deploy.frontend.graph.graph import OPEN_SLICE_END, Graph, aten, get_arguments, get_layer_name, get_shape
from repvit_deploy.frontend.graph.matchers import match_concat
from repvit_deploy.storage.manifest import Fold


def convert_slice_write_to_concat(graph: Graph, node: fx.Node) -> Fold | None:
    """Replace the functionalized slice or index assignment `node` with a concat."""
    if node.target not in (aten.slice_scatter.default, aten.select_scatter.default):
        return None
    arguments = get_arguments(node)
    destination = arguments["input"]
    axis = arguments["dim"] % len(get_shape(node))
    is_index_write = node.target is aten.select_scatter.default
    require_condition(arguments.get("step", 1) == 1, "the slice's step is not 1")
    require_condition(
        not any(isinstance(arguments.get(name), fx.Node) for name in ("index", "start", "end")),
        "the slice's bounds are computed at run time",
    )
    if is_index_write:
        start = arguments["index"]
        end = None if start == -1 else start + 1
    else:
        start = arguments["start"]
        end = arguments["end"]
    written_values = arguments["src"]
    if written_values.target is aten.copy.default and get_shape(written_values.args[1]) == get_shape(written_values):
        written_values = written_values.args[1]
    require_condition(
        written_values.meta["val"].dtype == node.meta["val"].dtype, "the assigned values have a different dtype"
    )
    length = get_shape(node)[axis]
    if isinstance(length, int):
        start, end, _ = slice(start, end).indices(length)
        require_condition(start < end, "the slice is empty")
    else:
        length = OPEN_SLICE_END
    if is_index_write:
        written_values = graph.insert_call(aten.unsqueeze.default, written_values, axis, before=node)
    operands = [written_values]
    if start:
        operands.insert(0, _insert_slice(graph, destination, axis, 0, start, before=node))
    if end is not None and end < length:
        operands.append(_insert_slice(graph, destination, axis, end, length, before=node))
    fold = Fold(rule="write into a slice as a concat", layer=get_layer_name(node))
    if len(operands) == 1:
        graph.replace_node(node, written_values)
    else:
        graph.replace_node(node, graph.insert_call(aten.cat.default, operands, axis, before=node))
    return fold


def _insert_slice(graph: Graph, source: fx.Node, axis: int, start: int, end: int, before: fx.Node) -> fx.Node:
    """Slice `source`. If it is the concat of an earlier assignment, slice the operand that contains the range."""
    offset = 0
    for operand in match_concat(source, axis - len(get_shape(source))) or ():
        size = get_shape(operand)[axis]
        if (offset, offset + size) == (start, end):
            return operand
        if offset <= start and end <= offset + size:
            return graph.insert_call(aten.slice.Tensor, operand, axis, start - offset, end - offset, before=before)
        offset += size
    return graph.insert_call(aten.slice.Tensor, source, axis, start, end, before=before)
