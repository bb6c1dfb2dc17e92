"""Deserialize a checkpoint. Without `--trust`, its pickle can only construct layers and plain data."""

import enum
import pickle
import re
import sys
import types
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from io import BytesIO
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from repvit_deploy.core.errors import UserError, escape_newlines, summarize_error
from repvit_deploy.core.files import compute_sha256
from repvit_deploy.core.telemetry import isolate_ultralytics_environment
from repvit_deploy.frontend.checkpoint.allowlist import BUILTIN_TYPES, find_data_constructor, find_pure_function
from repvit_deploy.frontend.checkpoint.legacy_format import LEGACY_CLASS_LOADER, convert_legacy_to_zip, is_legacy_format
from repvit_deploy.frontend.checkpoint.opcodes import ZIP_MAGIC, GlobalName, scan_pickle, translate_python2_name
from repvit_deploy.frontend.checkpoint.placeholders import CompiledModuleWrapper, PlaceholderRegistry
from repvit_deploy.frontend.checkpoint.user_code import MODEL_PACKAGES, UserCode
from repvit_deploy.storage.checkpoint_file import create_corrupt_file_error, has_safetensors_header

# torch's restricted unpickler provides these globals itself, and rejects any other that matches the pattern.
_TORCH_GLOBAL_PATTERN = re.compile(
    r"torch\.(\w+Storage|Size|device|Tensor|b?float\d*|u?int\d+|bool|storage\.\w+Storage|nn\.parameter\.Parameter)"
    r"|torch\._(utils|tensor)\._rebuild_\w+|collections\.(OrderedDict|Counter)|_codecs\.encode|builtins\.(bytearray|complex)"
)
# Classes other than modules whose instances the layers of libraries store.
_HELPER_CLASS_PATTERN = re.compile(
    r"timm\.models\._?features\.Feature(Info|Hooks)|ultralytics\.nn\.distill_model\.FeatureHook"
    r"|torch\.nn\.utils\.(prune|weight_norm|spectral_norm)\.\w+"
)
_MAX_RESTRICTED_PROTOCOL = 2
_TRUST_HINT = "If you trust the file's author, --trust lifts the restriction and lets the file execute any code."


def read_checkpoint(path: Path, user_code: UserCode, trust: bool, expected_sha256: str | None = None) -> Any:
    """Return the object that is saved in `path`.

    The file is read once. So the bytes that are compared with `expected_sha256`, scanned and deserialized are the same,
    even if another process overwrites the file.
    """
    content = path.read_bytes()
    if expected_sha256 is not None and (actual_sha256 := compute_sha256(content)) != expected_sha256:
        raise UserError(
            f"{path} changed while the command was running: expected SHA-256 {expected_sha256[:12]}, "
            f"got {actual_sha256[:12]}.\nRun the command again on a copy, or after the file is completely written."
        )
    if has_safetensors_header(content):
        try:
            return safetensors.torch.load(content)
        except safetensors.SafetensorError as error:
            raise create_corrupt_file_error(path) from error
    global_names, protocol = scan_pickle(content, path)
    required_globals = sorted(name for name in global_names if not _TORCH_GLOBAL_PATTERN.fullmatch(".".join(name)))
    with warnings.catch_warnings(action="ignore"):
        if trust:
            return _load_trusted_pickle(content, path, required_globals, user_code)
        return _load_restricted_pickle(content, path, required_globals, user_code, protocol)


def _load_restricted_pickle(
    content: bytes, path: Path, required_globals: list[GlobalName], user_code: UserCode, protocol: int
) -> Any:
    placeholders = PlaceholderRegistry(user_code.is_user_defined)
    allowlist = _build_allowlist(path, required_globals, user_code, placeholders)
    if protocol > _MAX_RESTRICTED_PROTOCOL:
        raise UserError(
            f"{path} uses pickle protocol {protocol}, and torch's restricted unpickler supports only protocol "
            f"{_MAX_RESTRICTED_PROTOCOL}.\n{_TRUST_HINT}"
        )
    if not content.startswith(ZIP_MAGIC) and not is_legacy_format(content):
        raise UserError(f"{path} is a pickle, but not one that torch.save wrote. Save the model with torch.save.")
    with _translate_load_errors(path, _TRUST_HINT):
        if is_legacy_format(content):
            content = convert_legacy_to_zip(content)
        with torch.serialization.safe_globals([(value, name) for name, value in allowlist.items()]):
            checkpoint = torch.load(BytesIO(content), map_location="cpu", weights_only=True)
        placeholders.resolve_placeholders()
    return checkpoint


def _load_trusted_pickle(content: bytes, path: Path, required_globals: list[GlobalName], user_code: UserCode) -> Any:
    """Unpickle without restriction. Look each global up in `user_code` first, and import it otherwise."""
    resolved_globals = user_code.find_globals(required_globals)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module_name: str, name: str) -> Any:
            module_name, name = translate_python2_name(module_name, name)
            value = resolved_globals.get((module_name, name)) or user_code.find_global(module_name, name)
            if value:
                return value
            try:
                with isolate_ultralytics_environment():
                    return super().find_class(module_name, name)
            except (ImportError, AttributeError) as error:
                if constructor := find_data_constructor(module_name, name):
                    return constructor
                unresolved = {(module_name, name)} | (set(required_globals) - set(resolved_globals))
                package = module_name.partition(".")[0]
                missing = sorted(".".join(parts) for parts in unresolved if parts[0].partition(".")[0] == package)
                raise UserError(_format_missing_globals(path, missing, trust=True)) from error

    pickle_module = types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)
    with _translate_load_errors(path):
        return torch.load(BytesIO(content), map_location="cpu", weights_only=False, pickle_module=pickle_module)


@contextmanager
def _translate_load_errors(path: Path, hint: str = "") -> Iterator[None]:
    """Convert any exception from unpickling to a `UserError` that names `path`."""
    try:
        yield
    except UserError:
        raise
    except (pickle.UnpicklingError, ValueError, TypeError) as error:
        cause = summarize_error(error.__context__ or error)
        raise UserError(f"{path} cannot be read ({cause}).\n{hint}".strip()) from error
    except Exception as error:
        raise UserError(f"{path} is truncated or corrupt ({summarize_error(error)}).") from error


def _build_allowlist(
    path: Path, required_globals: list[GlobalName], user_code: UserCode, placeholders: PlaceholderRegistry
) -> dict[str, Any]:
    """Return the object that the unpickler gets for each qualified name. Raise if a global is forbidden or missing."""
    allowlist = {
        ".".join(LEGACY_CLASS_LOADER): lambda _, layer_class, *source: layer_class,
        "builtins.getattr": placeholders.get_attribute,
        "collections.defaultdict": placeholders.create_default_dict,
        "functools.partial": placeholders.partial_class,
        "torch._dynamo.eval_frame.OptimizedModule": placeholders.create_class_placeholder(CompiledModuleWrapper),
        "dill._dill._load_type": placeholders.load_type,
        # The pickle calls the results of `load_type`, so they must be in the allowlist too.
        "types.MethodType": placeholders.bind_method,
        **{f"builtins.{name}": cls for name, cls in BUILTIN_TYPES.items()},
    }
    for module_name, name in required_globals:
        if function := find_pure_function(module_name, name):
            allowlist[f"{module_name}.{name}"] = placeholders.create_function_placeholder(function)
        elif constructor := find_data_constructor(module_name, name):
            allowlist.setdefault(f"{module_name}.{name}", constructor)

    remaining_globals = [name for name in required_globals if ".".join(name) not in allowlist]
    resolved_globals = user_code.find_globals(remaining_globals)
    forbidden_names = []
    missing_names = []
    for module_name, name in remaining_globals:
        qualified_name = f"{module_name}.{name}"
        value = resolved_globals.get((module_name, name))
        if isinstance(value, type) and _is_allowed_class(value, user_code):
            allowlist[qualified_name] = placeholders.create_class_placeholder(value)
        elif isinstance(value, types.FunctionType) and user_code.is_user_defined(value):
            allowlist[qualified_name] = placeholders.create_function_placeholder(value)
        elif value is not None or _is_installed(module_name):
            forbidden_names.append(qualified_name)
        else:
            missing_names.append(qualified_name)

    messages = []
    if forbidden_names:
        messages.append(
            f"{path} references globals other than model classes and plain data:"
            f"{_format_name_list(forbidden_names)}\n{_TRUST_HINT}"
        )
    if missing_names:
        messages.append(_format_missing_globals(path, missing_names, trust=False))
    if messages:
        raise UserError("\n".join(messages))
    return allowlist


def _is_allowed_class(cls: type, user_code: UserCode) -> bool:
    if issubclass(cls, nn.Module | enum.Enum):
        return True
    if not user_code.is_user_defined(cls) and not _HELPER_CLASS_PATTERN.fullmatch(f"{cls.__module__}.{cls.__name__}"):
        return False
    return cls.__new__ is object.__new__ and not hasattr(cls, "__del__")


def _is_installed(module_name: str) -> bool:
    """Return True if `--trust` would import the module, so that `--code` cannot help.

    The model libraries do not count, because they have been searched already.
    """
    package = module_name.partition(".")[0]
    if package in sys.stdlib_module_names:
        return package != "__main__"
    if package == "torch":
        return True
    if not package.isidentifier() or package in MODEL_PACKAGES:
        return False
    module_spec = PathFinder.find_spec(package)
    return module_spec is not None and "-packages" in (module_spec.origin or "")


def _format_missing_globals(path: Path, qualified_names: list[str], trust: bool) -> str:
    if not all(name.startswith("dill.") for name in qualified_names):
        hint = "Set --code to the .py file that defines them, or to the directory of the fork that trained the model. "
        hint += "If they belong to a library, install it" + ("." if trust else ", and add --trust.")
    elif trust:
        hint = "Run: pip install dill"
    else:
        hint = f"It requires dill (pip install dill) and --trust. {_TRUST_HINT}"
    return f"{path} references classes that were not found:{_format_name_list(qualified_names)}\n{hint}"


def _format_name_list(names: Iterable[str]) -> str:
    return "".join(f"\n  {escape_newlines(name)}" for name in names)
