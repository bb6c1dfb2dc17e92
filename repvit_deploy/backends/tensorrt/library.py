"""Selection and loading of the TensorRT library. TensorRT and TensorRT-RTX share an API, but not their engines."""

import importlib
import importlib.util
import re
from functools import cache
from typing import Any

from repvit_deploy.backends.cuda import driver
from repvit_deploy.backends.cuda.gpu_info import TURING, find_gpu, is_jetson
from repvit_deploy.backends.installation import (
    format_commands,
    list_installed_packages,
)
from repvit_deploy.core.errors import UserError, summarize_error
from repvit_deploy.core.installation import format_install_command, get_project_path
from repvit_deploy.storage.manifest import Engine

TENSORRT = "tensorrt"
TENSORRT_RTX = "tensorrt-rtx"
_MODULE_NAMES = {TENSORRT: "tensorrt", TENSORRT_RTX: "tensorrt_rtx"}
_EXTRA_NAMES = {TENSORRT: "trt", TENSORRT_RTX: "rtx"}
_MIN_MAJOR_VERSION = 10
_MAX_ERROR_LENGTH = 500
_MISSING_DRIVER_PATTERN = re.compile(r"cuda ?error:? 35|driver version", re.IGNORECASE)
_JETSON_ADVICE = (
    "On a Jetson it comes with JetPack 6 or later, and never from pip: run `sudo apt install nvidia-jetpack`, "
    "and create the environment with `python3 -m venv --system-site-packages`."
)


class TensorRtLibrary:
    def __init__(self, name: str) -> None:
        try:
            self.module: Any = importlib.import_module(_MODULE_NAMES[name])
        except (ImportError, OSError) as error:
            raise UserError(f"{name} is installed but does not load: {summarize_error(error)}") from error
        self.name: Any = name
        self.version: str = self.module.__version__
        self.is_rtx = name == TENSORRT_RTX
        if not self.is_rtx and int(self.version.split(".")[0]) < _MIN_MAJOR_VERSION:
            raise UserError(
                f"TensorRT {self.version} is too old; {_MIN_MAJOR_VERSION} or later is required. "
                f"{_format_install_advice(name)}"
            )
        self.errors: list[str] = []
        self.logger = _create_logger(self.module, self.errors)
        self.module.init_libnvinfer_plugins(self.logger, "")  # third-party engines can use plugins

    @property
    def gpu_name(self) -> str | None:
        return driver.get_gpu_name()

    @property
    def identity(self) -> str:
        """The library, version and GPU that an engine depends on."""
        return f"{self.name} {self.version} on {self.gpu_name}"

    @property
    def runtime_problem(self) -> str | None:
        """Why this library's engines cannot run on this machine, and the fix. None if they can."""
        if problem := driver.find_gpu_problem():
            return problem
        try:
            _check_gpu_compatibility(self.name)
        except UserError as error:
            return str(error)
        capability = "".join(map(str, driver.get_compute_capability() or ()))
        if self.is_rtx and not hasattr(self.module.ComputeCapability, f"SM{capability}"):
            return f"TensorRT-RTX does not target the {self.gpu_name}. {_format_install_advice(TENSORRT)}"
        return None

    def create_builder(self) -> Any:
        if not self.is_rtx:  # TensorRT-RTX builds on any machine
            _check_gpu_compatibility(self.name)
        try:
            builder = self.module.Builder(self.logger)
        except TypeError as error:  # how the bindings report a null builder
            advice = "See: repvit-deploy doctor"
            if not self.gpu_name and not is_jetson():
                advice = f"Without a GPU, use: {_format_library_install_command(TENSORRT_RTX)}"
            cause = self.pop_first_error(summarize_error(error))
            raise UserError(f"{self.name} cannot start ({cause}). {advice}") from error
        self.errors.clear()
        return builder

    def pop_first_error(self, default: str = "no error was logged") -> str:
        """Clear the logged errors and return the first, which causes the later ones.

        A missing-driver error has the lowest priority: TensorRT-RTX logs it even when a build succeeds.
        """
        errors = [message for message in self.errors if not _MISSING_DRIVER_PATTERN.search(message)]
        if not errors and not (self.is_rtx and self.gpu_name is None):
            errors = list(self.errors)
        self.errors.clear()
        message = errors[0] if errors else default
        return " ".join(message.split())[:_MAX_ERROR_LENGTH]


def list_installed_libraries() -> list[str]:
    return [name for name, module_name in _MODULE_NAMES.items() if importlib.util.find_spec(module_name)]


def find_library(name: str | None = None) -> TensorRtLibrary:
    """Load library `name`. The default is TensorRT with a usable GPU, and otherwise TensorRT-RTX, which needs none."""
    installed_names = list_installed_libraries()
    if name and name not in installed_names:
        raise UserError(f"{name} is not installed. {_format_install_advice(name)}")
    if not installed_names and is_jetson():
        raise UserError(f"TensorRT is not found. {_JETSON_ADVICE}")
    if not installed_names:
        raise UserError(
            "TensorRT is not installed. In the repvit-deploy checkout, run one of:\n"
            f"  {_format_library_install_command(TENSORRT)}   TensorRT, for any card from Turing on\n"
            f"  {_format_library_install_command(TENSORRT_RTX)}   TensorRT-RTX, for RTX cards; it builds without a GPU"
        )
    if name is None:
        name = installed_names[-1] if driver.find_gpu_problem() else installed_names[0]
    return _load_library(name)


def find_library_for_engine(report: Engine) -> TensorRtLibrary:
    """Return the library that can load the engine. TensorRT's own mismatch error names neither version."""
    library = find_library(report.library)
    if library.version != report.version:
        raise UserError(
            f"The engine needs {report.library} {report.version}, and {library.version} is installed. Export it again."
        )
    if not library.is_rtx and library.gpu_name != report.gpu:
        raise UserError(
            f"The engine was built on a {report.gpu}, and this machine has {library.gpu_name or 'no GPU'}. "
            "Export it again."
        )
    return library


@cache  # TensorRT retains its first logger for the lifetime of the process
def _load_library(name: str) -> TensorRtLibrary:
    return TensorRtLibrary(name)


def _create_logger(module: Any, errors: list[str]) -> Any:
    """Return a TensorRT logger that appends error messages to `errors`."""

    class ErrorLogger(module.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(module.ILogger.Severity.ERROR):
                errors.append(message)

    return ErrorLogger()


def _check_gpu_compatibility(name: str) -> None:
    """Raise `UserError` if library `name` does not suit the GPU. It would report CUDA error 35, or crash."""
    gpu = find_gpu()
    if gpu is None or is_jetson():  # JetPack's TensorRT matches its board
        return
    if name == TENSORRT and gpu.capability and gpu.capability < TURING:
        raise UserError(
            f"TensorRT needs a Turing card or a later one, and the {gpu.name} is older. Deploy the ONNX file instead."
        )
    pattern = re.compile(rf"{name}(-cu\d+(-bindings|-libs)?)?")
    packages = [package for package in list_installed_packages() if pattern.fullmatch(package)]
    if any("-cu13" in package for package in packages) and not gpu.supports_cuda_version(13):
        fix = format_commands(f"pip uninstall -y {' '.join(packages)}", _format_library_install_command(name))
        raise UserError(f"{gpu.format_outdated_driver_message(name, 13)}. {fix}")


def _format_library_install_command(name: str) -> str:
    """Return the command that installs library `name` for the CUDA version that this machine supports."""
    if gpu := find_gpu():
        return format_install_command(f"{_EXTRA_NAMES[name]}-cu{gpu.max_cuda_version}")
    return f"pip install '{get_project_path()}[{_EXTRA_NAMES[name]}]'"


def _format_install_advice(name: str) -> str:
    return _JETSON_ADVICE if is_jetson() else format_commands(_format_library_install_command(name))
