"""The hardware and library versions that a measurement depends on."""

import os
import platform
from functools import cache

import cpuinfo
import numpy as np
import psutil

from repvit_deploy import __version__
from repvit_deploy.backends.installation import find_package_version
from repvit_deploy.backends.registry import get_distribution_names
from repvit_deploy.core.image_ops import load_opencv
from repvit_deploy.storage.reports import Machine


def count_usable_cores() -> int:
    """Return the number of physical cores, limited by the CPU affinity of this process."""
    physical_core_count = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        return min(physical_core_count, len(os.sched_getaffinity(0)))
    return physical_core_count


def resolve_thread_count(requested_count: int | None) -> int:
    return requested_count or count_usable_cores()


def _get_runtime_version(runtime: str) -> str:
    for distribution_name in get_distribution_names(runtime):
        version = find_package_version(distribution_name)
        if version:
            return version
    return "unknown"


@cache
def _get_cpu_name() -> str:
    cpu_info = cpuinfo.get_cpu_info()
    brand_name = cpu_info.get("brand_raw", platform.machine())
    if "family" in cpu_info and "model" in cpu_info:  # cloud CPUs of different generations have the same brand name
        return f"{brand_name} (family {cpu_info['family']}, model {cpu_info['model']})"
    return brand_name


def describe_machine(runtimes: set[str], gpu: str | None = None, end_to_end: bool = False) -> Machine:
    """Return this machine's hardware, and the versions of this package, Python and `runtimes`.

    `end_to_end` adds the versions of the libraries that pre- and post-processing use.
    """
    versions = {"repvit-deploy": __version__, "python": platform.python_version()}
    for runtime in sorted(runtimes):
        versions[runtime] = _get_runtime_version(runtime)
    if end_to_end:
        cv2 = load_opencv()
        versions |= {"numpy": np.__version__, "opencv": cv2.__version__ if cv2 else "not installed"}
    system = f"{platform.system()} {platform.machine()}"
    return Machine(cpu=_get_cpu_name(), cores=count_usable_cores(), gpu=gpu, system=system, versions=versions)
