"""The inputs of a command that the build cache must compare, besides the checkpoint and the options."""

from pathlib import Path
from typing import TYPE_CHECKING

from repvit_deploy.core.options.export import ExportOptions
from repvit_deploy.core.spec import ProgressCallback, ignore_progress

if TYPE_CHECKING:
    from repvit_deploy.backends.base import Backend
    from repvit_deploy.data.dataset import Dataset


def open_optional_dataset(path: Path | None, progress: ProgressCallback = ignore_progress) -> "Dataset | None":
    if path is None:
        return None
    from repvit_deploy.data.dataset import open_dataset  # slow to import

    return open_dataset(path, progress)


def get_dataset_fingerprint(dataset: "Dataset | None") -> str | None:
    return dataset.compute_fingerprint() if dataset else None


def create_fuse_request(dataset: "Dataset | None") -> object:
    return "fuse", get_dataset_fingerprint(dataset)


def create_export_request(options: ExportOptions, backend: "Backend", dataset: "Dataset | None") -> object:
    compiler_identity = backend.get_compiler_identity() if backend.is_compilation_requested(options) else None
    return "export", get_dataset_fingerprint(dataset), compiler_identity
