"""Process-wide memory settings. Only the CLI applies them; a program that calls the API keeps its own."""

import atexit
import ctypes
import gc
import os
import platform
import sys

# Parameters of mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_DEFAULT_MMAP_MAX = 65536
_STDERR_DESCRIPTOR = 2

_is_heap_retained = False


def configure_process(builds_files: bool) -> None:
    """With `builds_files`, also retain freed memory. Timings need the allocator's default behavior."""
    global _is_heap_retained
    # Imports and tracing create millions of long-lived objects. Scanning them is a fifth of an export.
    gc.set_threshold(2_000_000)
    atexit.register(_skip_final_collections)  # registered before the libraries' handlers, so it runs after them
    # Otherwise each large tensor gets fresh pages, which takes half of a large batch's time.
    if builds_files and sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)  # the arena of another thread would return its pages
        _is_heap_retained = True


def release_memory() -> None:
    """Return retained memory after torch has finished. onnxruntime has its own arena, and cannot reuse it."""
    if _is_heap_retained:
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        ctypes.CDLL(None).malloc_trim(0)


def _skip_final_collections() -> None:
    """The garbage collections of interpreter shutdown take a fifth of an export, and the system frees the memory."""
    gc.freeze()
    # nanobind, which onnx uses, would report the uncollected objects as leaks. It has no setting to disable that.
    os.dup2(os.open(os.devnull, os.O_WRONLY), _STDERR_DESCRIPTOR)
