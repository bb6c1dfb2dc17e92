"""Resolve the globals that a checkpoint references, in the `--code` paths and in the model libraries."""

import ast
import importlib
import importlib.util
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from repvit_deploy.core.errors import UserError, create_missing_extra_error
from repvit_deploy.core.files import compute_sha256, get_module_file
from repvit_deploy.core.telemetry import isolate_ultralytics_environment
from repvit_deploy.frontend.checkpoint.import_isolation import isolate_imports
from repvit_deploy.frontend.checkpoint.opcodes import GlobalName
from repvit_deploy.frontend.graph.capture import format_user_error

MODEL_PACKAGES = ("ultralytics", "timm", "torchvision", "repvit_deploy")  # Forks and --code add classes to these.
USER_MODULE_PREFIX = "user_code_"  # of the module name under which a --code file is executed
_IMPORTABLE_LIBRARIES = (
    *("torch.nn", "torchvision.models", "torchvision.ops", "timm.models", "timm.layers"),
    *("ultralytics.nn", "einops.layers.torch", "repvit_deploy.blocks"),
)
_EXTRA_BY_PACKAGE = {"ultralytics": "yolo", "timm": "timm", "torchvision": "timm"}
_RENAMED_MODULES = {"ultralytics.yolo.utils": "ultralytics.utils", "timm.models.layers": "timm.layers"}


class UserCode:
    """The `--code` paths. A directory is added to `sys.path`; a file provides its globals for any module name."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._directories: list[Path] = []
        self._files: list[Path] = []
        self._executed_files: dict[Path, ModuleType] = {}
        # Cached per instance, because the files may be edited before the next load.
        self._get_defined_names = cache(_parse_defined_names)
        self.overrides: list[str] = []  # a description of each library class that a user's class replaced
        for path in dict.fromkeys(path.resolve() for path in paths):
            if path.is_dir():
                self._directories.append(path)
            elif path.is_file() and path.suffix.lower() == ".py":
                self._get_defined_names(path)  # Rejects a syntax error even if the checkpoint does not use the file.
                self._files.append(path)
            else:
                raise UserError(f"--code takes a .py file or a directory, and {path} is neither.")

    def activate_imports(self) -> AbstractContextManager[None]:
        """Return a context manager in which the `--code` paths are importable."""
        import_roots = []
        for directory in self._directories:
            import_roots.append(directory)
            if (directory / "__init__.py").is_file():
                import_roots.append(directory.parent)
        return isolate_imports(import_roots, [path.parent for path in self._files])

    def find_unused_paths(self) -> list[Path]:
        """Return the `--code` paths from which nothing has been imported."""
        used_files = list(self._executed_files)
        for module in list(sys.modules.values()):
            if file := get_module_file(module):
                used_files.append(Path(file))
        code_paths = (*self._directories, *self._files)
        return [path for path in code_paths if not any(_is_in_code_path(file, path) for file in used_files)]

    def find_globals(self, global_names: Iterable[GlobalName]) -> dict[GlobalName, Any]:
        """Return the value of each global that can be resolved. Import only `--code` and the model libraries."""
        ordered_names = sorted(global_names, key=lambda parts: (not parts[0].startswith("ultralytics."), parts))
        names_by_module = defaultdict(list)
        for module_name, name in ordered_names:
            names_by_module[module_name].append(name)
        values: dict[GlobalName, Any] = {}
        for module_name, names in names_by_module.items():
            if module := self._import_module(module_name):
                values |= {(module_name, name): vars(module)[name] for name in names if name in vars(module)}

        # A checkpoint may contain both a user's class and a library class of the same name.
        user_names = {parts[1] for parts in ordered_names if not self._is_library_value(values.get(parts))}
        for module_name, name in ordered_names:
            key = module_name, name
            if key not in values:
                path = self._find_defining_file(module_name, name)
                if path and hasattr(module := self._execute_file(path, module_name), name):
                    values[key] = getattr(module, name)
            elif self._is_library_value(values[key]) and not module_name.startswith("torch."):
                values[key] = self._apply_override(module_name, name, values[key], name in user_names)
        return values

    def find_global(self, module_name: str, name: str) -> Any:
        """Return the value of one global, or None if it cannot be resolved."""
        return self.find_globals([(module_name, name)]).get((module_name, name))

    def find_model_factory(self, arch: str) -> Any:
        """Return the callable that `--arch` names: `name` in a `--code` file, or `module.name` in a directory."""
        module_name, _, name = arch.replace(":", ".").rpartition(".")
        if module_name:
            return self.find_global(module_name, name) if self._directories else None
        paths = self._filter_defining_files(self._files, arch)
        if not paths:
            return None
        return getattr(self._execute_file(paths[0], "__main__"), arch, None)

    def is_user_defined(self, value: Any) -> bool:
        """Return True if the class or function `value` is defined in `--code`, and not only imported there."""
        file = _find_source_file(value)
        return file is not None and any(_is_in_code_path(file, path) for path in (*self._directories, *self._files))

    def _is_library_value(self, value: Any) -> bool:
        file = _find_source_file(value)
        return file is not None and not any(_is_in_code_path(file, directory) for directory in self._directories)

    def _filter_defining_files(self, paths: Iterable[Path], name: str) -> list[Path]:
        return [path for path in paths if name in self._get_defined_names(path)]

    def _find_file_by_module_name(self, module_name: str, name: str) -> Path | None:
        """Return the first file that defines `name` and whose stem is the last component of `module_name`."""
        stem = module_name.rpartition(".")[2]
        paths = [path for path in self._files if path.stem == stem]
        paths += [directory / f"{stem}.py" for directory in self._directories]
        matches = self._filter_defining_files(filter(Path.is_file, paths), name)
        return matches[0] if matches else None

    def _find_defining_file(self, module_name: str, name: str) -> Path | None:
        """Return the file that defines `name`, preferring a file that is named after `module_name`."""
        if path := self._find_file_by_module_name(module_name, name):
            return path
        return _get_unique_path(self._filter_defining_files(self._files, name), name)

    def _find_class_in_directories(self, name: str) -> Path | None:
        """Return the file that defines the class `name`, among the top-level files of the `--code` directories."""
        definition = re.compile(rf"^class {name}\b".encode(), re.MULTILINE)
        paths = [path for directory in self._directories for path in sorted(directory.glob("*.py"))]
        return _get_unique_path([path for path in paths if definition.search(path.read_bytes())], name)

    def _apply_override(self, module_name: str, name: str, library_value: Any, require_module_name: bool) -> Any:
        """Return the user's replacement for `library_value`, or `library_value` if there is none.

        With `require_module_name`, only a file that is named after `module_name` can provide the replacement.
        """
        if require_module_name:
            path = self._find_file_by_module_name(module_name, name)
        else:
            path = self._find_defining_file(module_name, name) or self._find_class_in_directories(name)
        if path is None:
            return library_value
        value = getattr(self._execute_file(path, module_name), name, library_value)
        if value is not library_value:
            self.overrides.append(f"{name} in {path.name} overrides the one in {module_name.partition('.')[0]}")
        return value

    def _is_import_allowed(self, module_name: str) -> bool:
        if not all(part.isidentifier() and part != "__main__" for part in module_name.split(".")):
            return False
        if any(f"{module_name}.".startswith(f"{library}.") for library in _IMPORTABLE_LIBRARIES):
            return True
        package = module_name.partition(".")[0]
        if any(directory.name == package for directory in self._directories):
            return True
        return PathFinder.find_spec(package, [str(directory) for directory in self._directories]) is not None

    def _import_module(self, module_name: str) -> ModuleType | None:
        """Return the module, or None if it does not exist or must not be imported."""
        if not self._is_import_allowed(module_name):
            return None
        package = module_name.partition(".")[0]
        if package in _EXTRA_BY_PACKAGE and importlib.util.find_spec(package) is None:
            raise create_missing_extra_error(f"The checkpoint needs {package}, which", _EXTRA_BY_PACKAGE[package])
        if package == "einops" and importlib.util.find_spec(package) is None:
            raise UserError("The checkpoint needs einops, which is not installed. Run: pip install einops")
        for old_name, new_name in _RENAMED_MODULES.items():
            module_name = module_name.replace(old_name, new_name)
        try:
            with isolate_ultralytics_environment():
                return importlib.import_module(module_name)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
                return None
            raise UserError(f"Importing {module_name} failed.\n{format_user_error(error)}") from error

    def _execute_file(self, path: Path, original_module_name: str) -> ModuleType:
        """Execute `path` once, inside the package of `original_module_name`, so that its relative imports work."""
        if path in self._executed_files:
            return self._executed_files[path]
        module_name = USER_MODULE_PREFIX + compute_sha256(bytes(path))[:12]
        package = original_module_name.rpartition(".")[0]
        if package in sys.modules:
            module_name = f"{package}.{module_name}"
        module_spec = importlib.util.spec_from_loader(module_name, SourceFileLoader(module_name, str(path)))
        assert module_spec is not None
        module = importlib.util.module_from_spec(module_spec)
        sys.modules[module_name] = module
        try:
            with isolate_ultralytics_environment():
                exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            raise UserError(f"Executing {path} failed.\n{format_user_error(error)}") from error
        self._executed_files[path] = module
        return module


def _find_source_file(value: Any) -> Path | None:
    """Return the file of the module that defines the class or function `value`."""
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    file = get_module_file(module)
    return None if file is None else Path(file)


def _is_in_code_path(file: Path, code_path: Path) -> bool:
    """Return True if `file` is or lies under `code_path`, excluding a virtual environment inside it."""
    return file.is_relative_to(code_path) and "site-packages" not in file.relative_to(code_path).parts


def _get_unique_path(paths: list[Path], name: str) -> Path | None:
    """Return the only file that defines `name`, or None if `paths` is empty."""
    if len(paths) > 1:
        raise UserError(
            f"Both {paths[0]} and {paths[1]} define {name}. Pass --code only the file that trained the model."
        )
    return paths[0] if paths else None


def _parse_defined_names(path: Path) -> set[str]:
    """Return the names of the classes, functions and top-level variables in `path`, without executing it."""
    try:
        tree = ast.parse(path.read_bytes(), path)
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{path} is not valid Python: {error}") from error
    names = {node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    for statement in tree.body:
        if isinstance(statement, ast.Assign):
            names.update(target.id for target in statement.targets if isinstance(target, ast.Name))
    return names
