"""Whether onnxruntime's CUDA provider can start, and the loading of the CUDA libraries that it links."""

import io
import re
import threading
from contextlib import redirect_stdout
from functools import cache

import onnxruntime

from repvit_deploy.backends.cuda.gpu_info import find_gpu
from repvit_deploy.backends.installation import format_commands
from repvit_deploy.backends.onnxruntime.backend import UNINSTALL_COMMAND
from repvit_deploy.core.installation import format_install_command

CUDA_PROVIDER = "CUDAExecutionProvider"
_PRELOAD_LOCK = threading.Lock()


def get_ort_cuda_version() -> int | None:
    """Return the CUDA major version that onnxruntime is built for, or None for a CPU build."""
    major = str(getattr(onnxruntime, "cuda_version", "")).partition(".")[0]
    return int(major) if major.isdigit() else None


def has_cuda_provider() -> bool:
    return CUDA_PROVIDER in onnxruntime.get_available_providers()


def format_reinstall_fix(cuda_version: int) -> str:
    return format_commands(UNINSTALL_COMMAND, format_install_command(f"cu{cuda_version}"))


@cache
def load_cuda_libraries() -> tuple[str, ...]:
    """Load the provider's CUDA libraries, and return the names of those that failed to load.

    Importing torch does not replace this: torch does not load all of them.
    """
    # `preload_dlls` reports a failure only by printing it.
    with _PRELOAD_LOCK, redirect_stdout(io.StringIO()) as output:
        onnxruntime.preload_dlls()
    return tuple(re.findall(r"^Failed to load ([\w.]+): ", output.getvalue(), re.MULTILINE))


def find_cuda_provider_problem() -> str | None:
    """Return why onnxruntime cannot use a GPU whose driver works, as far as is known without creating a session."""
    if not has_cuda_provider():
        return "this onnxruntime is a CPU build."
    cuda_version = get_ort_cuda_version()
    if cuda_version is None:
        return None
    gpu = find_gpu()
    if gpu and not gpu.supports_cuda_version(cuda_version):
        cause = gpu.format_outdated_driver_message("onnxruntime", cuda_version)
        return f"{cause}. {format_reinstall_fix(gpu.max_cuda_version)}"
    if missing_libraries := load_cuda_libraries():
        fix = format_commands(format_install_command(f"cu{cuda_version}"))
        return f"onnxruntime cannot load {', '.join(missing_libraries)}. {fix}"
    return None
