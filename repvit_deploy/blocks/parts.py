"""The layers that the blocks share, and the validation of their constructor arguments."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

UNPICKLE_HOOKS: list[Callable[[], None]] = []


class Block(nn.Module):
    """Runs `UNPICKLE_HOOKS` when an instance is unpickled."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for hook in UNPICKLE_HOOKS:
            hook()


class ConvBN(nn.Module):
    def __init__(self, c_in: int, c_out: int, kernel: int = 1, groups: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(c_in, c_out, kernel, padding=kernel // 2, groups=groups, bias=False)
        self.bn = nn.BatchNorm2d(c_out)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x))


class Conv(ConvBN):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.silu(super().forward(x), inplace=True)


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_channels = max(channels // 4, 1)
        self.squeeze = nn.Conv2d(channels, hidden_channels, 1)
        self.excite = nn.Conv2d(hidden_channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.excite(self.squeeze(x.mean((2, 3), keepdim=True)).relu()).sigmoid()


def require_condition(block: nn.Module, condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(f"{type(block).__name__}: {message}.")


def require_positive_integers(block: nn.Module, **arguments: object) -> None:
    for name, value in arguments.items():
        require_condition(block, type(value) is int and value >= 1, f"{name} must be a positive integer, not {value!r}")


def require_unit_stride(block: nn.Module, stride: int) -> None:
    require_condition(
        block, stride == 1, f"the stride must be 1, not {stride}; downsample with a conv before the stage"
    )
