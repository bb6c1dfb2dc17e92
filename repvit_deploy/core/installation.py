"""What is installed, the command that installs what is missing, and which files belong to libraries."""

import os
import sysconfig
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from repvit_deploy.core.errors import UserError

_PACKAGE_DIRECTORY_NAMES = {"site-packages", "dist-packages"}
_OWN_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"
_STDLIB_DIRECTORY = sysconfig.get_path("stdlib")
EXTRA_BY_PACKAGE = {
    "av": "video",
    "cuda": "tools",
    "cv2": "opencv",
    "faster_coco_eval": "tools",
    "matplotlib": "tools",
    "ncnn": "ncnn",
    "onnx": "tools",
    "onnx_ir": "tools",
    "openvino": "openvino",
    "pnnx": "ncnn",
    "scipy": "tools",
    "timm": "timm",
    "ultralytics": "yolo",
}
_DEVICE_ONLY_EXTRAS = ("tools", "video")  # the other projects require their packages
_CUDA_PROVIDER_EXTRAS = ("cu12", "cu13")  # ./device has onnxruntime's CPU build


def has_package(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except ImportError:  # an import hook blocks the package
        return False


def has_torch() -> bool:
    return has_package("torch")


def get_project_path() -> str:
    """Return the project to pass to pip. Another one would add torch, or overwrite the installed onnxruntime."""
    if has_torch():
        return "."
    if any(metadata.distributions(name="onnxruntime-gpu")):
        return "./server"
    return "./device"


def format_install_command(extra: str) -> str:
    project_path = get_project_path()
    if project_path == "./device" and extra in _CUDA_PROVIDER_EXTRAS:
        project_path = "./server"
    if project_path != "./device" and extra in _DEVICE_ONLY_EXTRAS:
        return f"pip install {project_path}"
    return f'pip install "{project_path}[{extra}]"'


def create_missing_package_error(package: str, operation: str) -> UserError:
    """Return the error for `operation`, which imports `package`. A package that is in no extra is installed by name."""
    fix = f"Run: pip install {package}"
    if package in EXTRA_BY_PACKAGE:
        fix = f"In the repvit-deploy checkout, run: {format_install_command(EXTRA_BY_PACKAGE[package])}"
    return UserError(f"{operation} needs {package}, which is not installed. {fix}")


def require_package(package: str, operation: str) -> None:
    if not has_package(package):
        raise create_missing_package_error(package, operation)


def explain_import_error(error: BaseException, operation: str) -> UserError | None:
    """Return the error with the install command if `error` is a failed import of an extra's package, else None."""
    if not isinstance(error, ModuleNotFoundError):
        return None
    package = (error.name or "").partition(".")[0]
    if package not in EXTRA_BY_PACKAGE or has_package(package):
        return None
    return create_missing_package_error(package, operation)


def require_torch(operation: str) -> None:
    if not has_torch():
        raise UserError(
            f"{operation} needs torch, which is not installed. Run it on a machine with the full installation "
            "(pip install .), and copy the run directory to this one."
        )


@cache  # an export asks several times for each of thousands of imported modules
def is_stdlib_or_own_file(path: str) -> bool:
    """Return True if `path` belongs to Python's standard library or to this package."""
    if path.startswith(_OWN_PREFIX):
        return True
    # Outside a virtual environment, site-packages is inside the standard library's directory.
    return not _is_in_site_packages(path) and Path(path).is_relative_to(_STDLIB_DIRECTORY)


@cache
def is_library_file(path: str) -> bool:
    """Return True if `path` belongs to an installed library, to the standard library or to this package."""
    return _is_in_site_packages(path) or is_stdlib_or_own_file(path)


def _is_in_site_packages(path: str) -> bool:
    return not _PACKAGE_DIRECTORY_NAMES.isdisjoint(path.split(os.sep))  # noqa: PTH206 - called for thousands of files
