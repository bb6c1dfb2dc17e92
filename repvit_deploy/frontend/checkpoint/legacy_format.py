"""Convert torch's legacy (pre-zip) checkpoint format to its zip format, without executing the pickle.

Since torch 2.16, the restricted unpickler reads only the zip format. A legacy file is the concatenation of:

    three header pickles
    the pickle of the saved object, in which classes and storages are persistent ids
    a pickle of the list of storage keys
    for each key: the element count as a little-endian int64, then the elements
"""

import pickle
import pickletools
import zipfile
from io import BytesIO
from typing import Any

LEGACY_CLASS_LOADER = "repvit_deploy", "load_legacy_class"  # the global that a converted class record calls
_MAGIC_NUMBER = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)[2:-1]
_HEADER_COUNT = 3  # the magic number, the format version and the system information
_CLASS_RECORD_LENGTH = 4  # ("module", class, source file, source code)
_STORAGE_RECORD_LENGTH = 6  # ("storage", storage class, key, device, element count, view metadata)
_STORAGE_TYPES_BY_ELEMENT_SIZE = {
    1: ("Untyped", "Bool", "Byte", "Char", "QInt8", "QUInt8"),
    2: ("Half", "BFloat16", "Short"),
    4: ("Float", "Int", "QInt32"),
    8: ("Double", "Long", "ComplexFloat"),
    16: ("ComplexDouble",),
}
_ELEMENT_SIZES = {f"{name}Storage": size for size, names in _STORAGE_TYPES_BY_ELEMENT_SIZE.items() for name in names}


def is_legacy_format(content: bytes) -> bool:
    return content.startswith(pickle.PROTO) and _MAGIC_NUMBER in content[:32]


def open_legacy_pickle(content: bytes) -> BytesIO:
    """Return a stream of `content` that is positioned at the pickle of the saved object."""
    stream = BytesIO(content)
    for _ in range(_HEADER_COUNT):
        list(pickletools.genops(stream))
    return stream


def convert_legacy_to_zip(content: bytes) -> bytes:
    """Return the legacy checkpoint `content` in the zip format.

    Raise `EOFError` if it is truncated, and `ValueError` if it is malformed or unsupported.
    """
    stream = open_legacy_pickle(content)
    object_pickle, element_sizes = _convert_persistent_ids(content, stream)
    storage_keys = [argument for _, argument, _ in pickletools.genops(stream) if isinstance(argument, str)]
    if sorted(storage_keys) != sorted(element_sizes):
        raise ValueError("the list of storage keys does not match the storages that the pickle references")
    output = BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        archive.writestr("archive/data.pkl", object_pickle)
        archive.writestr("archive/byteorder", "little")
        archive.writestr("archive/version", "3\n")
        for key in storage_keys:
            element_count = int.from_bytes(_read_exactly(stream, 8), "little")
            archive.writestr(f"archive/data/{key}", _read_exactly(stream, element_count * element_sizes[key]))
    return output.getvalue()


def _convert_persistent_ids(content: bytes, stream: BytesIO) -> tuple[bytes, dict[str, int]]:
    """Read one pickle from `stream`. Return it as the zip format requires it, and each storage key's element size.

    A class record becomes a call of `LEGACY_CLASS_LOADER` on its items. A storage record loses its view metadata.
    """
    push_class_loader = pickle.GLOBAL + "{}\n{}\n".format(*LEGACY_CLASS_LOADER).encode()
    chunks = []
    element_sizes: dict[str, int] = {}
    memo: dict[Any, Any] = {}
    items: list[Any] = []  # the arguments of the opcodes since the last MARK, which for a record are its items
    copied_offset = mark_offset = last_item_offset = stream.tell()
    for opcode, argument, offset in pickletools.genops(stream):
        assert offset is not None
        if opcode.name == "MARK":
            mark_offset = offset
            items = []
        elif opcode.name.endswith("PUT"):
            memo[argument] = items[-1] if items else None
        elif opcode.name == "BINPERSID" and len(items) == _CLASS_RECORD_LENGTH and items[0] == "module":
            record = content[mark_offset:offset]
            chunks += [content[copied_offset:mark_offset], push_class_loader, record, pickle.REDUCE]
            copied_offset = offset + 1
        elif opcode.name == "BINPERSID":
            has_view_metadata = not content.startswith(pickle.NONE, last_item_offset)
            if len(items) != _STORAGE_RECORD_LENGTH or items[0] != "storage" or has_view_metadata:
                raise ValueError(f"the persistent id at offset {offset} is neither a class nor a whole storage")
            element_sizes.setdefault(str(items[2]), _get_element_size(str(items[1])))
            chunks.append(content[copied_offset:last_item_offset])
            copied_offset = last_item_offset + len(pickle.NONE)
        elif opcode.name != "TUPLE":
            items.append(memo.get(argument) if opcode.name.endswith("GET") else argument)
            last_item_offset = offset
    chunks.append(content[copied_offset : stream.tell()])
    return b"".join(chunks), element_sizes


def _get_element_size(storage_global: str) -> int:
    """Return the bytes per element for the argument of a GLOBAL opcode, such as "torch FloatStorage"."""
    class_name = storage_global.rpartition(" ")[2]
    if class_name not in _ELEMENT_SIZES:
        raise ValueError(f"the storage class {storage_global!r} is not supported")
    return _ELEMENT_SIZES[class_name]


def _read_exactly(stream: BytesIO, byte_count: int) -> bytes:
    data = stream.read(byte_count)
    if len(data) != byte_count:
        raise EOFError(f"expected {byte_count} bytes of storage data, got {len(data)}")
    return data
