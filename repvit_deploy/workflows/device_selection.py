"""Device selection for the commands that can run a checkpoint. torch is imported only if one of them does."""

from collections.abc import Collection

from repvit_deploy.core.spec import Device
from repvit_deploy.inference.device import DeviceSelection, RuntimeKind, select_device


def select_command_device(requested_device: Device | None, runtime_kinds: Collection[RuntimeKind]) -> DeviceSelection:
    return select_device(requested_device, runtime_kinds, _find_torch_problem)


def _find_torch_problem() -> str | None:
    from repvit_deploy.frontend.runners.cuda_status import find_torch_cuda_problem

    return find_torch_cuda_problem()
