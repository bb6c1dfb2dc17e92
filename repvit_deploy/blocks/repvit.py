"""The two blocks that are called RepViTBlock: the YOLO variant and the paper's."""

from torch import Tensor, nn

from repvit_deploy.blocks.parts import (
    Block,
    Conv,
    ConvBN,
    SqueezeExcite,
    require_condition,
    require_positive_integers,
    require_unit_stride,
)
from repvit_deploy.core.errors import create_missing_extra_error


class RepViTBlock(Block):
    """The YOLO variant: 1x1 expansion, depthwise, 1x1 projection, residual add.

    `kernel=5, expansion=1` is a cheaper configuration.
    """

    def __init__(
        self,
        c_in: int,
        c_out: int | None = None,
        kernel: int = 3,
        stride: int = 1,
        expansion: float = 2,
        se: bool = False,
        skip_bn: bool = False,
        depthwise: bool = True,
    ) -> None:
        super().__init__()
        _validate_arguments(self, c_in, c_out, kernel, stride, expansion)
        hidden_channels = int(c_in * expansion)
        self.expand = Conv(c_in, hidden_channels)
        self.mix = Conv(hidden_channels, hidden_channels, kernel, groups=hidden_channels if depthwise else 1)
        self.se = SqueezeExcite(hidden_channels) if se else nn.Identity()
        self.project = ConvBN(hidden_channels, c_in)
        self.skip = nn.BatchNorm2d(c_in) if skip_bn else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.skip(x) + self.project(self.se(self.mix(self.expand(x))))


class PaperRepViTBlock(Block):
    """The block of the RepViT paper (CVPR 2024), as timm implements it."""

    def __init__(
        self,
        c_in: int,
        c_out: int | None = None,
        kernel: int = 3,
        stride: int = 1,
        expansion: float = 2,
        se: bool = False,
    ) -> None:
        super().__init__()
        _validate_arguments(self, c_in, c_out, kernel, stride, expansion)
        try:
            from timm.models.repvit import RepViTBlock as TimmBlock
        except ImportError as error:
            raise create_missing_extra_error("The paper's block needs timm, which", "timm") from error
        self.block = TimmBlock(c_in, expansion, kernel, se, nn.GELU)

    def forward(self, x: Tensor) -> Tensor:
        return self.block(x)


def _validate_arguments(
    block: nn.Module, c_in: int, c_out: int | None, kernel: int, stride: int, expansion: float
) -> None:
    require_positive_integers(block, c_in=c_in, expanded_width=int(c_in * expansion))
    require_condition(
        block,
        c_out in (None, c_in),
        f"input and output channels must be equal for the residual add, not {c_in} and {c_out}",
    )
    require_condition(block, kernel in (3, 5), f"the kernel must be 3 or 5, not {kernel}")
    require_unit_stride(block, stride)
