"""Selection of the device that a command runs on."""

import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

from repvit_deploy.backends.cuda import driver
from repvit_deploy.backends.registry import get_reference_backend
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import Device

RuntimeKind = Literal["torch", "onnx", "engine"]  # "engine" is a compiled model that runs only on a GPU
ProblemFinder = Callable[[], str | None]


@dataclass(frozen=True)
class DeviceSelection:
    device: Device
    gpu: str | None = None
    notes: tuple[str, ...] = ()  # why an installed GPU was not selected


def select_device(
    requested_device: Device | None,
    runtime_kinds: Collection[RuntimeKind],
    find_torch_problem: ProblemFinder | None = None,
) -> DeviceSelection:
    """Return `requested_device`, or by default the GPU if it works for `runtime_kinds`.

    A caller whose `runtime_kinds` can include "torch" provides `find_torch_problem`, which returns why torch cannot
    use the GPU.
    """
    if requested_device is None and set(runtime_kinds) == {"engine"}:
        requested_device = "cuda"
    if requested_device == "cpu" or (requested_device is None and not shutil.which("nvidia-smi")):
        return DeviceSelection("cpu")
    problem = _find_gpu_problem(runtime_kinds, find_torch_problem)
    if problem is None:
        return DeviceSelection("cuda", driver.get_gpu_name())
    if requested_device == "cuda":
        raise UserError(f"CUDA was asked for, but {problem}")
    return DeviceSelection("cpu", notes=(f"Timed on the CPU, because {problem}",))


def _find_gpu_problem(runtime_kinds: Collection[RuntimeKind], find_torch_problem: ProblemFinder | None) -> str | None:
    if "torch" in runtime_kinds and find_torch_problem:
        return find_torch_problem() or driver.find_gpu_problem()
    if "engine" in runtime_kinds:  # an accompanying ONNX file stays on the CPU if its runtime cannot use the GPU
        return driver.find_gpu_problem()
    return driver.find_gpu_problem() or get_reference_backend().find_gpu_problem()
