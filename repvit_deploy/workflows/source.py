"""Resolve the SOURCE argument of a command. Imports no torch, and loads no model."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from repvit_deploy.backends.registry import find_backend_for_file
from repvit_deploy.core.installation import has_torch
from repvit_deploy.core.options.base import AnyPath
from repvit_deploy.storage.checkpoint_file import is_model_config
from repvit_deploy.storage.checkpoint_source import HUB_PREFIX, explain_unavailable_checkpoint
from repvit_deploy.storage.manifest import Manifest
from repvit_deploy.storage.run_directory import read_manifest
from repvit_deploy.storage.user_state import read_last_run

if TYPE_CHECKING:
    from repvit_deploy.inference.device import RuntimeKind

SourceKind = Literal["checkpoint", "hub_model", "model_config", "run", "onnx", "engine", "program", "bench_report"]

_KINDS_BY_SUFFIX: dict[str, SourceKind] = {".onnx": "onnx", ".pt2": "program", ".json": "bench_report"}


@dataclass(frozen=True)
class Source:
    """A SOURCE argument, classified by its path. The loader of each kind checks that the file exists and is valid."""

    kind: SourceKind  # "engine" is the compiled file or directory of any backend
    name: str  # the argument as provided, or the path of the last run
    path: Path
    manifest: Manifest | None = None  # set if and only if `kind` is "run"

    @property
    def is_model_file(self) -> bool:
        return self.kind in ("onnx", "engine")

    @cached_property
    def checkpoint_problem(self) -> str | None:
        """The reason why no checkpoint can be loaded from this source, or None.

        It is computed on first use, because locating the moved checkpoint of a run searches the working directory.
        """
        if self.manifest is not None:
            return explain_unavailable_checkpoint(self.path, self.manifest)
        if self.kind not in ("checkpoint", "hub_model", "model_config"):
            return "it is not a checkpoint or a run directory"
        return None if has_torch() else "torch is not installed"


def resolve_source(source: AnyPath | None) -> Source:
    """Classify `source`, and read its manifest if it is a run directory. None selects the last run."""
    name = str(read_last_run() if source is None else source)
    path = Path(name)
    if source is None or (path.is_dir() and not find_backend_for_file(path)):
        return Source("run", name, path, read_manifest(path))
    if name.startswith(HUB_PREFIX):
        return Source("hub_model", name, path)
    return Source(_classify_file(path), name, path)


def _classify_file(path: Path) -> SourceKind:
    """Return the kind for the suffix of `path`. A checkpoint may have any suffix that no other kind uses."""
    if find_backend_for_file(path):
        return "engine"
    suffix = path.suffix.lower()
    if suffix in _KINDS_BY_SUFFIX:
        return _KINDS_BY_SUFFIX[suffix]
    return "model_config" if is_model_config(path) else "checkpoint"


def is_gpu_only_file(path: Path) -> bool:
    """Return True if `path` has the compiled format of a backend that runs it only on a GPU."""
    backend = find_backend_for_file(path)
    return backend is not None and backend.compiled_device == "cuda"


def get_required_runtimes(sources: Iterable[Source], include_checkpoints: bool = True) -> "set[RuntimeKind]":
    """Return the kinds of runtime that `sources` need, for `select_device`.

    With `include_checkpoints`, a run whose checkpoint can be loaded needs torch. Otherwise only its exports count.
    """
    from repvit_deploy.inference.run_artifacts import list_current_exports  # slow: imports onnx

    runtimes: set[RuntimeKind] = set()
    for source in sources:
        if source.manifest is not None:
            runtimes.add("torch" if include_checkpoints and source.checkpoint_problem is None else "onnx")
            if any(is_gpu_only_file(source.path / name) for name in list_current_exports(source.manifest)):
                runtimes.add("engine")
        elif is_gpu_only_file(source.path):
            runtimes.add("engine")
        elif source.is_model_file or not has_torch():
            runtimes.add("onnx")
        else:
            runtimes.add("torch")
    return runtimes
