"""The NVIDIA GPU as nvidia-smi reports it, and the installation advice that suits it."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from repvit_deploy.backends.installation import format_commands
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.installation import format_install_command

_MIN_DRIVER_VERSIONS = {12: 525, 13: 580}  # by CUDA major version
_TORCH_BUILDS = {12: "cu126", 13: "cu130"}
_JETSON_RELEASE = Path("/etc/nv_tegra_release")
_QUERY_TIMEOUT_SECONDS = 30
DEVICE_NAME_BYTES = 256
TURING = (7, 5)  # the minimum compute capability of CUDA 13 and TensorRT
# torch's CUDA 12 build has kernels from Maxwell on, and none for Blackwell.
_MAXWELL = (5, 0)
_BLACKWELL = (10, 0)


@dataclass(frozen=True)
class GpuInfo:
    name: str
    driver_version: str
    capability: tuple[int, ...] | None  # old drivers do not report it

    def supports_cuda_version(self, cuda_version: int) -> bool:
        """A driver whose version is not numeric, as on a Jetson, is assumed to support `cuda_version`."""
        major = self.driver_version.partition(".")[0]
        return not major.isdigit() or int(major) >= _MIN_DRIVER_VERSIONS.get(cuda_version, 0)

    @property
    def max_cuda_version(self) -> int:
        """The newest CUDA major version that both the driver and the GPU support."""
        return 13 if self.supports_cuda_version(13) and (self.capability or TURING) >= TURING else 12

    @property
    def out_of_memory_message(self) -> str:
        return f"the {self.name} has no free memory. nvidia-smi lists the processes that use it."

    def format_outdated_driver_message(self, library_name: str, cuda_version: int) -> str:
        return (
            f"{library_name} is built for CUDA {cuda_version}, which needs driver "
            f"{_MIN_DRIVER_VERSIONS[cuda_version]}, and this is {self.driver_version}"
        )

    def format_driver_fix(self) -> str | None:
        """Return the advice to upgrade the driver, or None if it supports a CUDA version that this GPU can use."""
        cuda_version = 13 if (self.capability or TURING) >= _BLACKWELL else 12
        if self.supports_cuda_version(cuda_version):
            return None
        return f"Install driver {_MIN_DRIVER_VERSIONS[cuda_version]} or later."

    def format_torch_fix(self) -> str:
        if is_jetson():
            return "A Jetson needs no torch: export on the training machine, and copy the run directory here."
        if (self.capability or TURING) < _MAXWELL:
            return "No torch version that this package supports has kernels for this GPU."
        if driver_fix := self.format_driver_fix():
            return driver_fix
        # uv knows the package index of each torch build.
        torch_build = _TORCH_BUILDS[self.max_cuda_version]
        return format_commands(
            "pip install uv",
            f"python -m uv pip install --reinstall --torch-backend {torch_build} torch torchvision",
            format_install_command(f"cu{self.max_cuda_version}"),
        )


def is_jetson() -> bool:
    return _JETSON_RELEASE.exists()


def list_gpus() -> list[GpuInfo]:
    """Return every GPU in PCI bus order, ignoring CUDA_VISIBLE_DEVICES. Raise `UserError` if the driver is broken."""
    if not shutil.which("nvidia-smi"):
        return []
    result = _query_nvidia_smi("name,driver_version")
    lines = result.stdout.strip().splitlines()
    if result.returncode or not lines:
        cause = " ".join((result.stdout + result.stderr).split())
        raise UserError(f"nvidia-smi fails ({cause}). Restart the machine, or else reinstall the driver.")
    # A separate query, because an old driver rejects any query that names this field.
    capability_lines = dict(enumerate(_query_nvidia_smi("compute_cap").stdout.splitlines()))
    gpus = []
    for index, line in enumerate(lines):
        name, _, driver_version = line.partition(", ")
        match = re.fullmatch(r"(\d+)\.(\d+)", capability_lines.get(index, "").strip())
        capability = (int(match[1]), int(match[2])) if match else None
        gpus.append(GpuInfo(name, driver_version.strip(), capability))
    return gpus


def find_gpu() -> GpuInfo | None:
    """Return the GPU that is CUDA's device 0, or None if there is no driver or CUDA_VISIBLE_DEVICES hides every GPU."""
    gpus = list_gpus()
    if not gpus:
        return None
    # The first entry becomes device 0. If it is invalid, CUDA ignores all later entries too.
    device_id = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    if device_id.startswith("GPU-"):
        return _find_gpu_by_uuid(gpus, device_id)
    if device_id.startswith("MIG-"):
        index = 0
    elif device_id.isdecimal() and int(device_id) < len(gpus):
        index = int(device_id)
    else:
        return None
    if len(set(gpus)) == 1:
        return gpus[index]
    # By default CUDA numbers the GPUs fastest first, and only its driver knows that order.
    return _find_gpu_by_cuda_name(gpus) or gpus[index]


def explain_missing_gpu() -> str | None:
    """Return why `find_gpu` finds no GPU although the driver lists one. Return None if the driver lists none."""
    gpus = list_gpus()
    if not gpus:
        return None
    return f"CUDA_VISIBLE_DEVICES='{os.environ.get('CUDA_VISIBLE_DEVICES', '')}' hides the {gpus[0].name}."


def explain_gpu_failure(explain_for_gpu: Callable[[GpuInfo], str]) -> str:
    """Return the cause of a CUDA failure. `explain_for_gpu` is called only if a GPU is visible."""
    try:
        gpu = find_gpu()
        if gpu is None:
            return explain_missing_gpu() or "no NVIDIA GPU with a driver was found."
    except UserError as error:
        return str(error)
    return explain_for_gpu(gpu)


def _find_gpu_by_uuid(gpus: list[GpuInfo], uuid_prefix: str) -> GpuInfo | None:
    """CUDA accepts any prefix that identifies exactly one GPU."""
    uuids = _query_nvidia_smi("uuid").stdout.split()
    matches = [gpu for gpu, uuid in zip(gpus, uuids, strict=False) if uuid.startswith(uuid_prefix)]
    return matches[0] if len(matches) == 1 else None


def _find_gpu_by_cuda_name(gpus: list[GpuInfo]) -> GpuInfo | None:
    cuda_name = _query_cuda_device_name() or ""
    # CUDA appends the profile to the name of a MIG instance.
    matches = [gpu for gpu in gpus if cuda_name.startswith(gpu.name)]
    return max(matches, key=lambda gpu: len(gpu.name), default=None)


def _query_cuda_device_name() -> str | None:
    """Return the name of CUDA's device 0 without creating a context, or None if CUDA does not initialize."""
    try:
        from cuda.bindings import driver

        driver.cuInit(0)
    except (ImportError, RuntimeError):  # RuntimeError: the driver library is missing
        return None
    status, device = driver.cuDeviceGet(0)
    if int(status):
        return None
    status, name = driver.cuDeviceGetName(DEVICE_NAME_BYTES, device)
    return None if int(status) else name.partition(b"\0")[0].decode()


def _query_nvidia_smi(fields: str) -> subprocess.CompletedProcess[str]:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=_QUERY_TIMEOUT_SECONDS, check=False)
    except subprocess.TimeoutExpired as error:
        raise UserError(
            f"nvidia-smi timed out after {_QUERY_TIMEOUT_SECONDS} s. Restart the machine, or else reinstall the driver."
        ) from error
