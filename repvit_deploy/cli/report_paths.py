"""Validate the output paths of reports, and write to them."""

from collections.abc import Sequence
from pathlib import Path

from repvit_deploy.backends.registry import find_backend_for_file
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.records import write_report
from repvit_deploy.core.report_files import require_replaceable_report
from repvit_deploy.storage.run_directory import MANIFEST_FILENAME

__all__ = ["check_report_paths", "write_report"]

_MODEL_SUFFIXES = (".pt", ".pth", ".ckpt", ".tar", ".safetensors", ".pt2", ".onnx", ".py", ".yaml")


def check_report_paths(report_paths: Sequence[Path | None], input_paths: Sequence[str | Path | None]) -> None:
    """Raise `UserError` if writing `report_paths` would overwrite anything but an earlier report. None is skipped."""
    used_paths = {Path(path).resolve() for path in input_paths if path}
    for path in filter(None, report_paths):
        if path.is_dir():
            raise UserError(f"{path} is a directory. Pass a file name for the report.")
        if path.resolve() in used_paths or _is_model_filename(path):
            raise UserError(
                f"A report at {path} would overwrite an input, a model or another report. Choose another name."
            )
        require_replaceable_report(path)
        used_paths.add(path.resolve())


def _is_model_filename(path: Path) -> bool:
    if path.name == MANIFEST_FILENAME or path.suffix.lower() in _MODEL_SUFFIXES:
        return True
    return find_backend_for_file(path) is not None
