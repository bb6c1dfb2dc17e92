"""The CSP family: a 1x1 convolution, a channel split, blocks on some of the parts, a concat, and a 1x1 convolution."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from repvit_deploy.blocks.parts import Block, Conv, require_condition, require_positive_integers, require_unit_stride
from repvit_deploy.blocks.repvit import PaperRepViTBlock, RepViTBlock


class Bottleneck(Block):
    def __init__(
        self, c_in: int, c_out: int, shortcut: bool = True, kernel: int = 3, fraction: float = 0.5, stride: int = 1
    ) -> None:
        super().__init__()
        require_positive_integers(self, c_in=c_in, c_out=c_out)
        require_condition(
            self, kernel in (1, 3, 5), f"the kernel must be 3 or 5 (or 1, for no spatial mixing), not {kernel}"
        )
        require_unit_stride(self, stride)
        hidden_channels = max(int(c_out * fraction), 1)
        self.cv1 = Conv(c_in, hidden_channels)
        self.cv2 = Conv(hidden_channels, c_out, kernel)
        self.adds = shortcut and c_in == c_out

    def forward(self, x: Tensor) -> Tensor:
        y = self.cv2(self.cv1(x))
        return x + y if self.adds else y


class CSP(Block):
    """The base class. `cv1` produces `split` parts of `c_out / 2` channels, and `cv2` takes `joined` parts.

    By default `m` runs on the last part, and the output of each of its blocks is concatenated.
    """

    def __init__(self, c_in: int, c_out: int, n: int, stride: int, split: int = 2, joined: int | None = None) -> None:
        super().__init__()
        require_positive_integers(self, c_in=c_in, c_out=c_out, n=n)
        require_condition(self, c_out % 2 == 0, f"c_out must be even to be split in two, and {c_out} is odd")
        require_unit_stride(self, stride)
        self.width = c_out // 2
        self.cv1 = Conv(c_in, split * self.width)
        self.m = nn.Sequential()
        self.cv2 = Conv((joined or split + n) * self.width, c_out)

    def forward(self, x: Tensor) -> Tensor:
        return self.cv2(torch.cat(self.branches(list(self.cv1(x).split(self.width, dim=1))), dim=1))

    def branches(self, parts: list[Tensor]) -> list[Tensor]:
        for block in self.m:
            parts.append(block(parts[-1]))
        return parts

    def add_bottlenecks(self, n: int, kernel: int, shortcut: bool | Sequence[bool]) -> None:
        shortcuts = list(shortcut) if isinstance(shortcut, Sequence) else [shortcut] * n
        require_condition(
            self, len(shortcuts) == n, f"{len(shortcuts)} shortcut flags were provided for {n} Bottlenecks"
        )
        self.m.extend(Bottleneck(self.width, self.width, has_shortcut, kernel) for has_shortcut in shortcuts)


class C3k2(CSP):
    """C2f with a configurable kernel and a shortcut flag per Bottleneck. It differs from Ultralytics' C3k2."""

    def __init__(
        self,
        c_in: int,
        c_out: int,
        n: int = 1,
        kernel: int = 3,
        shortcut: bool | Sequence[bool] = True,
        stride: int = 1,
    ) -> None:
        super().__init__(c_in, c_out, n, stride)
        self.add_bottlenecks(n, kernel, shortcut)


class C2f(C3k2):
    def __init__(self, c_in: int, c_out: int, n: int = 1, shortcut: bool = True, stride: int = 1) -> None:
        super().__init__(c_in, c_out, n, 3, shortcut, stride)


class C3(CSP):
    """Concatenates only the final outputs of its two branches. The halves of `cv1` are their first convolutions."""

    def __init__(self, c_in: int, c_out: int, n: int = 1, shortcut: bool = True, stride: int = 1) -> None:
        super().__init__(c_in, c_out, n, stride, joined=2)
        self.add_bottlenecks(n, 3, shortcut)

    def branches(self, parts: list[Tensor]) -> list[Tensor]:
        return [parts[0], self.m(parts[1])]


class C3k2RepViT(CSP):
    """Scheme A. `options` are passed to each block; `paper` selects `PaperRepViTBlock`."""

    def __init__(
        self, c_in: int, c_out: int, n: int = 2, kernel: int = 3, stride: int = 1, paper: bool = False, **options: Any
    ) -> None:
        super().__init__(c_in, c_out, n, stride)
        block_class = PaperRepViTBlock if paper else RepViTBlock
        self.m.extend(block_class(self.width, kernel=kernel, **options) for _ in range(n))


class C3k2RepViTParallel(CSP):
    """Scheme B: three parallel branches: the identity, `n` Bottlenecks, and a RepViTBlock with `options`."""

    def __init__(
        self, c_in: int, c_out: int, n: int = 1, kernel: int = 3, stride: int = 1, shortcut: bool = True, **options: Any
    ) -> None:
        super().__init__(c_in, c_out, n, stride, split=3, joined=3)
        self.repvit = RepViTBlock(self.width, kernel=kernel, **options)
        self.add_bottlenecks(n, 3, shortcut)

    def branches(self, parts: list[Tensor]) -> list[Tensor]:
        return [parts[0], self.m(parts[1]), self.repvit(parts[2])]


class RepViTC3k2(Block):
    """Scheme C: a RepViTBlock, then `stage`. It is one layer, so later layers keep their stock indices."""

    def __init__(self, c_in: int, stage: nn.Module, **options: Any) -> None:
        super().__init__()
        self.repvit = RepViTBlock(c_in, **options)
        self.stage = stage

    def forward(self, x: Tensor) -> Tensor:
        return self.stage(self.repvit(x))
