"""Fuse, verify, export and benchmark YOLO26, RepViT and CSP models. See docs/python-api.md."""

from importlib import import_module
from typing import Any

from repvit_deploy.core.errors import CheckFailed, DeployError, UserError
from repvit_deploy.core.telemetry import disable_telemetry

__version__ = "0.2.0"
_API_MODULES = {
    "fuse": "fuse",
    "export_model": "export.command",
    "optimize_model": "optimize.command",
    "predict": "predict",
    "bench": "bench",
    "gate": "gate",
    "inspect_model": "inspect",
    "compare": "compare",
    "load_tuned": "load_tuned",
}
_CLASS_MODULES = {
    "Predictor": "inference.predictor",
    "Prediction": "tasks.prediction",
    "IncompleteVideoError": "data.video_errors",
}
__all__ = ["CheckFailed", "DeployError", "UserError"]
__all__ += [*_API_MODULES, *_CLASS_MODULES]

disable_telemetry()


def __getattr__(name: str) -> Any:
    """Import an API function or class on first use, so that `--help` does not wait for numpy."""
    if name in _CLASS_MODULES:
        return getattr(import_module(f"repvit_deploy.{_CLASS_MODULES[name]}"), name)
    if name not in _API_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(f"repvit_deploy.workflows.{_API_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        from repvit_deploy.core.installation import explain_import_error

        raise explain_import_error(error, name) or error from None
