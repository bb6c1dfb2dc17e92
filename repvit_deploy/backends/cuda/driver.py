"""GPU access through NVIDIA's driver bindings, which need neither torch nor a CUDA toolkit."""

import ctypes
import weakref
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np

from repvit_deploy.backends.cuda.gpu_info import DEVICE_NAME_BYTES, GpuInfo, explain_gpu_failure, find_gpu
from repvit_deploy.core.errors import UserError, summarize_error
from repvit_deploy.core.installation import explain_import_error


def import_driver() -> Any:
    from cuda.bindings import driver

    return driver


def call_driver(function_name: str, *arguments: Any) -> Any:
    """Call a driver function and return its results. The bindings return a status code instead of raising."""
    status, *results = getattr(import_driver(), function_name)(*arguments)
    if int(status):
        raise UserError(f"CUDA failed in {function_name}: {status.name}")
    return results[0] if len(results) == 1 else results


@cache
def _get_device() -> Any:
    call_driver("cuInit", 0)
    return call_driver("cuDeviceGet", 0)


@cache
def _get_context() -> Any:
    """Return the primary context, which TensorRT, onnxruntime and torch also use."""
    return call_driver("cuDevicePrimaryCtxRetain", _get_device())


def activate_context() -> None:
    """Make the primary context current. Each thread must do so before its first driver call."""
    call_driver("cuCtxSetCurrent", _get_context())


@cache
def find_gpu_problem() -> str | None:
    """Return why no GPU can be used, or None if the driver provides a context."""
    try:
        activate_context()
    except UserError as error:
        failure = str(error)
    except (ImportError, RuntimeError) as error:  # RuntimeError: the driver library is missing
        failure = str(explain_import_error(error, "CUDA") or summarize_error(error))
    else:
        return None
    return explain_gpu_failure(partial(_explain_context_failure, failure))


def _explain_context_failure(failure: str, gpu: GpuInfo) -> str:
    if "OUT_OF_MEMORY" in failure:
        return gpu.out_of_memory_message
    return f"the {gpu.name} cannot be used ({failure}). See: repvit-deploy doctor"


def require_gpu() -> None:
    if problem := find_gpu_problem():
        raise UserError(f"CUDA was asked for, but {problem}")
    activate_context()


def get_gpu_name() -> str | None:
    """Return the name of the visible GPU, even if it cannot be used."""
    if not find_gpu_problem():
        return call_driver("cuDeviceGetName", DEVICE_NAME_BYTES, _get_device()).partition(b"\0")[0].decode()
    gpu = _find_unusable_gpu()
    return gpu.name if gpu else None


def get_compute_capability() -> tuple[int, ...] | None:
    if find_gpu_problem():
        gpu = _find_unusable_gpu()
        return gpu.capability if gpu else None
    attributes = import_driver().CUdevice_attribute
    return (
        call_driver("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, _get_device()),
        call_driver("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, _get_device()),
    )


def _find_unusable_gpu() -> GpuInfo | None:
    with suppress(UserError):  # `find_gpu_problem` reports a broken driver
        return find_gpu()
    return None


def get_free_memory_bytes() -> int:
    require_gpu()
    return call_driver("cuMemGetInfo")[0]


def register_finalizer(owner: object, release_function_name: str, handle: Any) -> Any:
    """Release `handle` when `owner` is collected, and return `handle`. At exit, the driver releases it by itself."""
    weakref.finalize(
        owner, _release_handle, import_driver(), _get_context(), release_function_name, handle
    ).atexit = False
    return handle


def _release_handle(bindings: Any, context: Any, function_name: str, handle: Any) -> None:
    """A finalizer runs in any thread, which may have no current context, or that of another GPU."""
    bindings.cuCtxPushCurrent(context)
    getattr(bindings, function_name)(handle)
    bindings.cuCtxPopCurrent()


def allocate_pinned_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an array in page-locked memory, which the GPU copies asynchronously. Its last view frees the memory."""
    element_count = int(np.prod(shape))
    byte_count = max(element_count, 1) * dtype.itemsize
    address = int(call_driver("cuMemAllocHost", byte_count))
    memory = (ctypes.c_byte * byte_count).from_address(address)
    register_finalizer(memory, "cuMemFreeHost", address)
    return np.frombuffer(memory, dtype, element_count).reshape(shape)


class DeviceBuffer:
    """An array in GPU memory."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape = shape
        self.dtype = dtype
        self.byte_count = int(np.prod(shape)) * dtype.itemsize
        self._memory = register_finalizer(self, "cuMemFree", call_driver("cuMemAlloc", max(self.byte_count, 1)))
        self.address = int(self._memory)

    def write_array(self, values: np.ndarray, stream: Any) -> None:
        values = np.ascontiguousarray(values, self.dtype)
        call_driver("cuMemcpyHtoDAsync", self._memory, values.ctypes.data, self.byte_count, stream)
        call_driver("cuStreamSynchronize", stream)  # `values` may be a temporary copy

    def read_array(self, stream: Any) -> np.ndarray:
        values = np.empty(self.shape, self.dtype)
        call_driver("cuMemcpyDtoHAsync", values.ctypes.data, self._memory, self.byte_count, stream)
        call_driver("cuStreamSynchronize", stream)
        return values

    def fill_bytes(self, byte: int, stream: Any) -> None:
        call_driver("cuMemsetD8Async", self._memory, byte, self.byte_count, stream)
