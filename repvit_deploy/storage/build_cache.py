"""Skip loading the model when `fuse` or `export` would rebuild nothing.

Only a model whose code is entirely in installed libraries is cached. Any other code can depend on arbitrary files and
environment variables, so its graph is always captured again and its hash compared with the manifest's.

Entries are stored in the user state directory, so that a copied run directory cannot supply one.
"""

import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType

from platformdirs import user_state_path

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.files import get_module_file, write_atomically
from repvit_deploy.core.installation import is_library_file
from repvit_deploy.core.options.base import LoadOptions
from repvit_deploy.core.records import Document
from repvit_deploy.storage.checkpoint_source import CheckpointSource, apply_run_settings, is_hub_name
from repvit_deploy.storage.manifest import Settings
from repvit_deploy.storage.run_directory import FUSED_FILENAME, is_artifact_intact
from repvit_deploy.storage.transaction import Run, RunTransaction, compute_build_key

_FileState = tuple[int, int]  # the size in bytes, and the time of the last change in nanoseconds
_IMPORT_TIME_NS = time.time_ns()


class _CacheEntry(Document):
    library_files: dict[str, _FileState | None]  # by path; None for a missing file
    package_origins: dict[str, str | None]  # the file that each top-level package of `model_classes` is imported from
    model_classes: list[tuple[str, str]]  # the module and name of each class
    settings: Settings
    artifact_hashes: dict[str, str]
    requested_files: list[str]
    notes: list[str]


def find_cached_run(source: CheckpointSource, request: object) -> Run | None:
    """Return the run if it is up to date, and make the requested files its newest. Otherwise return None.

    `request` holds each input besides the checkpoint and the options, such as the dataset fingerprint.
    """
    manifest = source.manifest
    if manifest is None or not source.is_local_run or not _is_cacheable(source.options):
        return None
    try:
        entry = _CacheEntry.read(_get_entry_path(source, source.options, request))
    except (OSError, UserError):
        return None
    if entry.settings != manifest.settings or not _has_same_libraries(entry):
        return None
    for name, sha256 in entry.artifact_hashes.items():
        if not is_artifact_intact(source.run_directory, manifest, name) or manifest.artifacts[name].sha256 != sha256:
            return None
    checkpoint = manifest.checkpoint.model_copy(update={"path": source.checkpoint_reference})
    transaction = RunTransaction(source, checkpoint, manifest.settings, True)
    return transaction.commit(entry.requested_files, manifest.assumptions, entry.notes)


def store_cached_run(source: CheckpointSource, request: object, run: Run, model_classes: Iterable[type]) -> None:
    """Record `run` as the result of `request`, if it is cacheable. `model_classes` are the types of all its layers."""
    classes = set(model_classes)
    if not _is_cacheable(source.options) or _has_interrupted_pruning(run) or not all(map(_is_library_class, classes)):
        return
    class_names = [(model_class.__module__, model_class.__name__) for model_class in classes]
    if _has_patched_functions(class_names):
        return
    library_files = _read_file_states(_list_imported_library_files())
    if any(state and state[1] > _IMPORT_TIME_NS for state in library_files.values()):
        return  # a library changed while this process was running, so the imported code may differ from its file
    packages = {model_class.__module__.partition(".")[0] for model_class in classes}
    artifacts = run.manifest.artifacts
    entry = _CacheEntry(
        library_files=library_files,
        package_origins={package: _find_package_origin(package) for package in packages},
        model_classes=class_names,
        settings=run.manifest.settings,
        artifact_hashes={name: artifacts[name].sha256 for name in (FUSED_FILENAME, *run.files) if name in artifacts},
        requested_files=run.files,
        notes=list(run.notes),
    )
    options = apply_run_settings(source.options, run.manifest)
    with suppress(OSError):  # the cache only saves time
        write_atomically(_get_entry_path(source, options, request), entry.model_dump_json().encode())


def _is_cacheable(options: LoadOptions) -> bool:
    """A Hugging Face model is not cacheable because the checkpoint hash does not cover its config file."""
    return not (options.code or options.trust or is_hub_name(options.arch or ""))


def _has_interrupted_pruning(run: Run) -> bool:
    reports = [run.manifest.artifacts[name].pruning for name in run.files]
    return any(report is not None and report.interrupted for report in reports)


def _has_same_libraries(entry: _CacheEntry) -> bool:
    """Return True if the libraries of `entry` are unchanged on disk, not shadowed, and not patched in this process."""
    if _read_file_states(entry.library_files) != entry.library_files:
        return False
    if any(_find_package_origin(package) != origin for package, origin in entry.package_origins.items()):
        return False
    if _has_patched_functions(entry.model_classes):
        return False
    for module_name, class_name in entry.model_classes:
        model_class = getattr(sys.modules.get(module_name), class_name, None)
        if isinstance(model_class, type) and not _is_library_class(model_class):
            return False
    return True


def _is_library_class(model_class: type) -> bool:
    """Return True if `model_class`, its base classes and all their methods are defined in installed libraries."""
    files = set()
    for base in model_class.__mro__:
        if base.__module__ in sys.builtin_module_names:
            continue
        files.add(get_module_file(sys.modules.get(base.__module__)))
        for member in vars(base).values():
            if isinstance(member, FunctionType):
                files.add(member.__globals__.get("__file__"))
    return all(file is not None and is_library_file(file) for file in files)


def _has_patched_functions(class_names: list[tuple[str, str]]) -> bool:
    """Return True if user code has replaced a function that the methods of these classes can call by name."""
    for module_name in {"torch", "torch.nn.functional", *(module_name for module_name, _ in class_names)}:
        for member in list(getattr(sys.modules.get(module_name), "__dict__", {}).values()):
            if type(member) is FunctionType and not is_library_file(member.__globals__.get("__file__") or ""):
                return True
    return False


def _find_package_origin(package: str) -> str | None:
    """Return the file that `import package` loads, without importing it."""
    try:
        spec = find_spec(package)
    except (ImportError, ValueError):
        return None
    return spec.origin if spec else None


def _list_imported_library_files() -> list[str]:
    files = [get_module_file(module) for module in list(sys.modules.values())]
    return [file for file in files if file is not None and is_library_file(file)]


def _read_file_states(paths: Iterable[str]) -> dict[str, _FileState | None]:
    states: dict[str, _FileState | None] = dict.fromkeys(paths)
    for path in states:
        with suppress(OSError):
            status = os.stat(path)  # noqa: PTH116 - pathlib is too slow for thousands of files
            states[path] = status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)
    return states


def _get_entry_path(source: CheckpointSource, options: LoadOptions, request: object) -> Path:
    option_values = options.model_dump(exclude={"out", "code", "data", "triton", "triton_name"})
    key = compute_build_key(source.run_directory.resolve(), source.sha256, option_values, request)
    return user_state_path("repvit-deploy") / "build-cache" / f"{key}.json"
