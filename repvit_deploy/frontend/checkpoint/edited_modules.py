"""Detect the user's imported modules whose source has since been edited, which Python would not import again."""

import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

from repvit_deploy.core.files import get_module_file
from repvit_deploy.core.installation import is_library_file

_source_times_ns: WeakKeyDictionary[ModuleType, int | None] = WeakKeyDictionary()  # when each module was first seen


def record_source_states() -> None:
    for _, module, file in _list_user_modules():
        _source_times_ns.setdefault(module, _read_modification_time(file))


def list_outdated_packages() -> set[str]:
    """Return the user's importable packages if any has been edited: the others may hold values from that one."""
    modules = _list_user_modules()
    if not any(_is_edited(module, file) for _, module, file in modules):
        return set()
    packages = {name.partition(".")[0] for name, _, _ in modules}
    return {package for package in packages if _is_user_package(package)}


def _is_user_package(package: str) -> bool:
    """Return True if `package` can be imported from `sys.path`, and is not a library that holds a --code module."""
    module_spec = PathFinder.find_spec(package)
    return module_spec is not None and not is_library_file(module_spec.origin or "")


def _is_edited(module: ModuleType, file: str) -> bool:
    source_time = _read_modification_time(file)
    if source_time is None:
        return False
    if _source_times_ns.get(module, source_time) != source_time:
        return True
    # The import of a module refreshes its bytecode, so a newer source was edited after that.
    bytecode_file = getattr(vars(module).get("__spec__"), "cached", None)
    bytecode_time = _read_modification_time(bytecode_file) if bytecode_file else None
    return bytecode_time is not None and source_time > bytecode_time


def _list_user_modules() -> list[tuple[str, ModuleType, str]]:
    """Return the name, module and source file of each imported module that is not from an installed library."""
    modules = []
    for name, module in list(sys.modules.items()):
        file = get_module_file(module)
        if isinstance(module, ModuleType) and file and file.endswith(".py") and not is_library_file(file):
            modules.append((name, module, file))
    return modules


def _read_modification_time(file: str) -> int | None:
    try:
        return Path(file).stat().st_mtime_ns
    except OSError:
        return None
