"""The demo's model. The commands receive this file with --code, like any user-defined model."""

import torch
from torch import Tensor, nn

from repvit_deploy.blocks import C3k2RepViT

STRIDE = 16


class Downsample(nn.Module):
    """Two parallel branches. repvit-deploy fuses them into one convolution, with no rule for this class."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.branch_3x3 = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, 2, 1, bias=False), nn.BatchNorm2d(out_channels)
        )
        self.branch_1x1 = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 1, 2, bias=False), nn.BatchNorm2d(out_channels)
        )

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.silu(self.branch_3x3(x) + self.branch_1x1(x))


class BoxHead(nn.Module):
    """Predicts, for each grid cell, a box's center and size in pixels and a score for each class."""

    def __init__(self, channel_count: int, class_count: int) -> None:
        super().__init__()
        self.nc = class_count  # the attribute name that YOLO heads use
        self.box_conv = nn.Conv2d(channel_count, 4, 1)
        self.score_conv = nn.Conv2d(channel_count, class_count, 1)

    def forward(self, x: Tensor) -> Tensor:
        offsets, sizes = self.box_conv(x).split(2, dim=1)
        rows, columns = torch.meshgrid(torch.arange(x.shape[2]), torch.arange(x.shape[3]), indexing="ij")
        centers = offsets + torch.stack([columns, rows]) + 0.5
        return torch.cat([centers * STRIDE, (sizes + 2) * STRIDE, self.score_conv(x).sigmoid()], dim=1).flatten(2)


class Detector(nn.Module):
    """Has the attributes of the models in the YOLO repositories: `model`, `names` and `stride`."""

    def __init__(self, class_names: dict[int, str]) -> None:
        super().__init__()
        self.names = class_names
        self.stride = [STRIDE]
        self.model = nn.Sequential(
            Downsample(3, 16),
            Downsample(16, 32),
            Downsample(32, 64),
            C3k2RepViT(64, 64, 1),
            Downsample(64, 128),
            C3k2RepViT(128, 128),
            BoxHead(128, len(class_names)),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)
