"""Whether torch can use a GPU on this machine, and if not, why."""

import warnings
from functools import cache, partial

import torch
from torch import nn

from repvit_deploy.backends.cuda.gpu_info import GpuInfo, explain_gpu_failure
from repvit_deploy.core.errors import UserError, summarize_error

DEVICE = "cuda"


def get_torch_cuda_version() -> int | None:
    """Return the CUDA major version that torch is built for, or None for a CPU build."""
    return int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None


@cache
def find_torch_cuda_problem() -> str | None:
    """Return why torch cannot use a GPU, and the fix. Return None if a convolution has run on one."""
    failure = _find_conv_failure()
    return explain_gpu_failure(partial(_explain_conv_failure, failure)) if failure else None


def require_cuda() -> None:
    if problem := find_torch_cuda_problem():
        raise UserError(f"CUDA was asked for, but {problem}")


def _explain_conv_failure(failure: str, gpu: GpuInfo) -> str:
    cuda_version = get_torch_cuda_version()
    if cuda_version is None:
        failure = f"torch {torch.__version__} is a CPU build"
    elif not gpu.supports_cuda_version(cuda_version):
        failure = gpu.format_outdated_driver_message("torch", cuda_version)
    elif "out of memory" in failure:
        return gpu.out_of_memory_message
    return f"the {gpu.name} cannot be used: {failure}. {gpu.format_torch_fix()}"


def _find_conv_failure() -> str | None:
    """Run a convolution, because torch also reports a GPU as available if it has no kernels for it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(1, 8, 3, 3, device=DEVICE)
            total = float(nn.functional.conv2d(ones, ones))
    except (AssertionError, RuntimeError) as error:  # a CPU build raises AssertionError
        return f"a conv fails on it ({summarize_error(error)})"
    return None if total == ones.numel() else f"a conv gives {total} on it, not {ones.numel()}"
