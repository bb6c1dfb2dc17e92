"""Read the inputs and the metadata of an ONNX file from its protobuf encoding, skipping the weights.

Importing onnx takes longer than loading a small model, and a device need not have it. onnx.proto has the field numbers.
"""

import mmap
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTE_COUNTS = {1: 8, 5: 4}  # by wire type
_MODEL_GRAPH, _MODEL_METADATA = 7, 14
_ENTRY_KEY, _ENTRY_VALUE = 1, 2
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_INPUT = 1, 5, 11
_NODE_OPERATOR = 4
_TENSOR_DTYPE, _TENSOR_NAME = 2, 8
_VALUE_NAME, _VALUE_TYPE = 1, 2
_TYPE_TENSOR = 1
_TENSOR_TYPE_DTYPE, _TENSOR_TYPE_SHAPE = 1, 2
_SHAPE_DIMENSION = 1
_DIMENSION_VALUE = 1
_DTYPE_NAMES = {
    **dict(enumerate(["float32", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "object", "bool"])),
    **{10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16"},
}


@dataclass(frozen=True)
class OnnxHeader:
    metadata: dict[str, str]
    inputs: dict[str, tuple[str, tuple[int, ...]]]  # dtype and dimensions by name, with 0 for a dynamic dimension
    operators: set[str]
    weight_dtypes: set[str]


def read_onnx_header(path: Path) -> OnnxHeader:
    """Raise `ValueError` if `path` is not a valid protobuf message."""
    if path.stat().st_size == 0:
        return OnnxHeader({}, {}, set(), set())
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        model = _Message(content, 0, len(content))
        graph = model.get_message(_MODEL_GRAPH)
        weights = graph.list_messages(_GRAPH_INITIALIZER)
        weight_names = {weight.get_text(_TENSOR_NAME) for weight in weights}
        inputs = {value.get_text(_VALUE_NAME): value for value in graph.list_messages(_GRAPH_INPUT)}
        return OnnxHeader(
            {
                entry.get_text(_ENTRY_KEY): entry.get_text(_ENTRY_VALUE)
                for entry in model.list_messages(_MODEL_METADATA)
            },
            {name: _read_tensor_type(value) for name, value in inputs.items() if name not in weight_names},
            {node.get_text(_NODE_OPERATOR) for node in graph.list_messages(_GRAPH_NODE)},
            {_DTYPE_NAMES.get(weight.integers[_TENSOR_DTYPE], "unknown") for weight in weights},
        )


class _Message:
    """The fields of the message in `content[start:end]`, by number. Nested messages are parsed on request."""

    def __init__(self, content: mmap.mmap, start: int, end: int) -> None:
        self.integers: dict[int, int] = defaultdict(int)
        self._spans: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._content = content
        position = start
        while position < end:
            tag, position = _read_varint(content, position, end)
            number, wire_type = divmod(tag, 8)
            if wire_type == _VARINT and number:
                self.integers[number], position = _read_varint(content, position, end)
            elif wire_type == _LENGTH_DELIMITED and number:
                length, position = _read_varint(content, position, end)
                self._spans[number].append((position, position + length))
                position += length
            elif wire_type in _FIXED_BYTE_COUNTS and number:
                position += _FIXED_BYTE_COUNTS[wire_type]
            else:
                raise ValueError(f"it is not an ONNX file: invalid protobuf tag before byte {position}")
        if position > end:
            raise ValueError("it is truncated, or is not an ONNX file")

    def list_messages(self, number: int) -> "list[_Message]":
        return [_Message(self._content, *span) for span in self._spans[number]]

    def get_message(self, number: int) -> "_Message":
        return _Message(self._content, *self._get_span(number))

    def get_text(self, number: int) -> str:
        start, end = self._get_span(number)
        return self._content[start:end].decode(errors="replace")

    def _get_span(self, number: int) -> tuple[int, int]:
        return self._spans[number][-1] if self._spans[number] else (0, 0)


def _read_varint(content: mmap.mmap, start: int, end: int) -> tuple[int, int]:
    """Return the value at `start`, and the position after it."""
    value = 0
    for position in range(start, min(start + 10, end)):
        byte = content[position]
        value |= (byte & 0x7F) << 7 * (position - start)
        if byte < 0x80:
            return value, position + 1
    raise ValueError("it is truncated, or is not an ONNX file")


def _read_tensor_type(value: _Message) -> tuple[str, tuple[int, ...]]:
    tensor_type = value.get_message(_VALUE_TYPE).get_message(_TYPE_TENSOR)
    dimensions = tensor_type.get_message(_TENSOR_TYPE_SHAPE).list_messages(_SHAPE_DIMENSION)
    sizes = [dimension.integers[_DIMENSION_VALUE] for dimension in dimensions]
    dtype = _DTYPE_NAMES.get(tensor_type.integers[_TENSOR_TYPE_DTYPE], "unknown")
    return dtype, tuple(size if size < 2**63 else 0 for size in sizes)  # some exporters write -1 for a dynamic size
