"""`doctor`: what is installed, what works, and the command that fixes what does not."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from repvit_deploy.backends.base import Diagnostic
from repvit_deploy.backends.cuda import driver
from repvit_deploy.backends.cuda.gpu_info import explain_missing_gpu, find_gpu, is_jetson
from repvit_deploy.backends.installation import find_package_version, format_commands, list_installed_packages
from repvit_deploy.backends.registry import list_backends
from repvit_deploy.core.errors import DeployError, UserError, summarize_error
from repvit_deploy.core.image_ops import load_opencv
from repvit_deploy.core.installation import explain_import_error, format_install_command, has_torch, require_package
from repvit_deploy.evaluation.latency.machine import describe_machine

_EXPORT_PACKAGES = ("torch", "onnx", "onnxscript", "onnxsim")
_TOOL_PACKAGES = ("scipy", "onnx", "onnx_ir", "faster_coco_eval", "matplotlib")
_OPENCV_DISTRIBUTIONS = (
    "opencv-python",
    "opencv-python-headless",
    "opencv-contrib-python",
    "opencv-contrib-python-headless",
)


@dataclass(frozen=True)
class Diagnosis:
    subject: str
    passed: bool
    detail: str


def run_diagnostics() -> list[Diagnosis]:
    """Run every check that applies to this installation. A device install omits the checks that need torch."""
    diagnostics: dict[str, Diagnostic] = {
        "CPU": _describe_cpu,
        "GPU and driver": _check_driver,
        "ONNX export": _check_exporter,
    }
    if has_torch():
        diagnostics["torch on the GPU"] = _check_torch_cuda
    torch_cuda_version = _find_working_torch_cuda_version()
    for backend in list_backends():
        diagnostics |= backend.get_diagnostics(torch_cuda_version)
    diagnostics["bench, compare, gate"] = partial(_check_packages, "Each of them", *_TOOL_PACKAGES)
    diagnostics["Video"] = partial(_check_packages, "A video file or a stream URL", "av")
    diagnostics["OpenCV"] = _check_opencv
    if has_torch():
        diagnostics["Ultralytics"] = partial(_check_packages, "A YOLO checkpoint", "ultralytics")
        diagnostics["timm"] = partial(_check_packages, "A timm model", "timm")
    return [_run_diagnostic(subject, diagnostic) for subject, diagnostic in diagnostics.items()]


def _run_diagnostic(subject: str, diagnostic: Diagnostic) -> Diagnosis:
    try:
        return Diagnosis(subject, True, diagnostic())
    except DeployError as error:
        return Diagnosis(subject, False, str(error))
    except Exception as error:  # a broken installation can raise any exception
        return Diagnosis(subject, False, str(explain_import_error(error, "It") or summarize_error(error)))


def _describe_cpu() -> str:
    machine = describe_machine(set())
    return f"{machine.cpu}, {machine.cores} cores, Python {machine.versions['python']}"


def _check_driver() -> str:
    if is_jetson() and not driver.find_gpu_problem():
        return f"{driver.get_gpu_name()}, with JetPack's driver"
    gpu = find_gpu()
    if gpu is None:
        raise UserError(explain_missing_gpu() or "No NVIDIA driver was found. Install one; in Docker, add --gpus all.")
    summary = f"{gpu.name}, driver {gpu.driver_version}"
    if not gpu.supports_cuda_version(12):
        raise UserError(f"{summary}. {gpu.format_driver_fix()}")
    return f"{summary}; builds for CUDA {gpu.max_cuda_version} suit it"


def _check_exporter() -> str:
    if not has_torch():
        raise UserError("A device does not need it. Export on the training machine, and copy the run directory here.")
    return ", ".join(f"{name} {find_package_version(name)}" for name in _EXPORT_PACKAGES)


def _check_torch_cuda() -> str:
    from repvit_deploy.frontend.runners import cuda_status

    if problem := cuda_status.find_torch_cuda_problem():
        raise UserError(problem[0].upper() + problem[1:])
    return f"CUDA {cuda_status.get_torch_cuda_version()}; a conv runs on the {driver.get_gpu_name()}"


def _find_working_torch_cuda_version() -> int | None:
    if not has_torch():
        return None
    with suppress(Exception):  # `_check_torch_cuda` reports it
        from repvit_deploy.frontend.runners import cuda_status

        if not cuda_status.find_torch_cuda_problem():
            return cuda_status.get_torch_cuda_version()
    return None


def _check_packages(operation: str, *packages: str) -> str:
    for package in packages:
        require_package(package, operation)
    return ", ".join(f"{package} {_find_import_version(package)}" for package in packages)


def _find_import_version(package: str) -> str:
    for distribution_name in (package, f"{package}-opencv-headless"):  # Ultralytics has two distributions
        if version := find_package_version(distribution_name):
            return version
    return "from a source directory"


def _check_opencv() -> str:
    distribution_names = [name for name in list_installed_packages() if name in _OPENCV_DISTRIBUTIONS]
    if cv2 := load_opencv():
        if len(distribution_names) > 1:
            return f"{cv2.__version__}. {' and '.join(distribution_names)} share files: uninstall them only together"
        return cv2.__version__
    install_command = format_install_command("opencv")
    if not distribution_names:
        raise UserError(f"It is optional, and resizes images faster than numpy. {format_commands(install_command)}")
    fix = format_commands(f"pip uninstall -y {' '.join(distribution_names)}", install_command)
    raise UserError(f"cv2 does not load; a GUI build needs libGL. {fix}")
