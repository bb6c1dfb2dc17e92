"""Inspect a checkpoint's pickle at the opcode level, without executing it."""

import _compat_pickle
import pickletools
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import IO, NamedTuple

from repvit_deploy.frontend.checkpoint.legacy_format import is_legacy_format, open_legacy_pickle
from repvit_deploy.storage.checkpoint_file import create_corrupt_file_error

type GlobalName = tuple[str, str]  # (module name, attribute name)

ZIP_MAGIC = b"PK"


class PickleSummary(NamedTuple):
    global_names: set[GlobalName]
    protocol: int


def scan_pickle(content: bytes, path: Path) -> PickleSummary:
    """Return the globals and the protocol of the pickle in the checkpoint `content`. `path` is for error messages."""
    global_names: set[GlobalName] = set()
    protocol = 0
    last_strings = "", ""  # the top two strings of the stack, which are the operands of STACK_GLOBAL
    memo: list[str] = []
    with _open_pickle(content, path) as stream:
        for opcode, argument, _ in pickletools.genops(stream):
            protocol = max(protocol, opcode.proto)
            if opcode.name in ("GLOBAL", "INST"):
                module_name, _separator, name = str(argument).partition(" ")
                global_names.add(translate_python2_name(module_name, name))
            elif opcode.name == "STACK_GLOBAL":
                global_names.add(last_strings)
            elif opcode.name == "MEMOIZE":
                memo.append(last_strings[1])
            elif opcode.name.endswith("BINGET") and isinstance(argument, int) and argument < len(memo):
                last_strings = last_strings[1], memo[argument]
            elif "UNICODE" in opcode.name:
                last_strings = last_strings[1], str(argument)
    return PickleSummary(global_names, protocol)


def translate_python2_name(module_name: str, name: str) -> GlobalName:
    """Return the Python 3 name of a global. Protocol 2 stores standard library names as Python 2 spelled them."""
    if (module_name, name) in _compat_pickle.NAME_MAPPING:
        return _compat_pickle.NAME_MAPPING[module_name, name]
    return _compat_pickle.IMPORT_MAPPING.get(module_name, module_name), name


@contextmanager
def _open_pickle(content: bytes, path: Path) -> Iterator[IO[bytes]]:
    """Yield a stream that is positioned at the pickle of the saved object. Report parse errors as a corrupt `path`."""
    try:
        if content.startswith(ZIP_MAGIC):
            with zipfile.ZipFile(BytesIO(content)) as archive, _open_zipped_pickle(archive, path) as stream:
                yield stream
        elif is_legacy_format(content):
            yield open_legacy_pickle(content)
        else:
            yield BytesIO(content)
    except (ValueError, zipfile.BadZipFile, EOFError, MemoryError) as error:
        raise create_corrupt_file_error(path) from error


def _open_zipped_pickle(archive: zipfile.ZipFile, path: Path) -> IO[bytes]:
    pickle_names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
    # torch does not verify the checksums, so it would load flipped bits as weights.
    if not pickle_names or archive.testzip():
        raise create_corrupt_file_error(path)
    return archive.open(pickle_names[0])
