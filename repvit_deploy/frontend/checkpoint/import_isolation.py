"""Isolate the modules of one load's `--code` from those of the next load, and from those of the calling program."""

import importlib
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from repvit_deploy.core.errors import UserError
from repvit_deploy.frontend.checkpoint.edited_modules import list_outdated_packages, record_source_states

_RESERVED_PACKAGES = {*sys.stdlib_module_names, "__main__", "repvit_deploy", "torch", "numpy"}
# These persist after a load, because a `forward` may import a module. The next load removes them.
_added_sys_paths: list[str] = []
_user_packages: set[str] = set()


@contextmanager
def isolate_imports(prepended_directories: Sequence[Path], appended_directories: Sequence[Path]) -> Iterator[None]:
    """Add directories to the start and the end of `sys.path`, and make imports reload the modules in them."""
    _remove_previous_user_code()
    directories = [*prepended_directories, *appended_directories]
    _added_sys_paths.extend(map(str, directories))
    sys.path[:] = [*map(str, prepended_directories), *sys.path, *map(str, appended_directories)]
    importlib.invalidate_caches()
    packages = {name for directory in directories for name in _find_importable_names(directory)}
    if directories:
        packages |= list_outdated_packages() - _RESERVED_PACKAGES - {"ultralytics"}
    if "ultralytics" in packages and "ultralytics" in sys.modules:
        _require_same_ultralytics()
        packages.remove("ultralytics")
    caller_modules = _pop_modules(packages)
    _user_packages.update(packages)
    previous_dont_write_bytecode = sys.dont_write_bytecode
    if packages:
        # Python would reuse cached bytecode after an edit that preserves the file's size and mtime in seconds.
        sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = previous_dont_write_bytecode
        if directories:
            record_source_states()
        shadowed_packages = {name.partition(".")[0] for name in caller_modules}
        _pop_modules(shadowed_packages)
        _user_packages.difference_update(shadowed_packages)
        sys.modules.update(caller_modules)


def _remove_previous_user_code() -> None:
    _pop_modules(_user_packages)
    _user_packages.clear()
    for entry in _added_sys_paths:
        if entry in sys.path:
            sys.path.remove(entry)
    _added_sys_paths.clear()


def _find_importable_names(directory: Path) -> Iterator[str]:
    """Yield the top-level module names that the current `sys.path` resolves to `directory`."""
    if directory.name in ("site-packages", "dist-packages"):
        return
    names = {module.name for module in pkgutil.iter_modules([str(directory)])}
    names |= {path.name for path in directory.iterdir() if path.is_dir() and path.name.isidentifier()}
    for name in names - _RESERVED_PACKAGES:
        if module_spec := PathFinder.find_spec(name):
            locations = module_spec.submodule_search_locations or [module_spec.origin or ""]
            if any(Path(location).absolute().parent == directory for location in locations):
                yield name


def _pop_modules(packages: set[str]) -> dict[str, ModuleType]:
    """Remove the modules of `packages` from `sys.modules`, and return them."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}


def _require_same_ultralytics() -> None:
    module_spec = PathFinder.find_spec("ultralytics")
    imported_file = sys.modules["ultralytics"].__file__
    if module_spec and module_spec.origin != imported_file:
        raise UserError(
            f"The --code fork at {module_spec.origin} cannot be imported, because Ultralytics is already imported "
            f"from {imported_file}."
        )
