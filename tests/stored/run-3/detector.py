"""The model of this stored run."""

import torch
from torch import nn


class BoxHead(nn.Module):
    def __init__(self, channel_count, class_count):
        super().__init__()
        self.nc = class_count
        self.boxes = nn.Conv2d(channel_count, 4, 1)
        self.scores = nn.Conv2d(channel_count, class_count, 1)

    def forward(self, x):
        offsets, sizes = self.boxes(x).split(2, dim=1)
        rows, columns = torch.meshgrid(torch.arange(x.shape[2]), torch.arange(x.shape[3]), indexing="ij")
        centers = offsets + torch.stack([columns, rows]) + 0.5
        return torch.cat([centers * 16, (sizes + 2) * 16, self.scores(x).sigmoid()], dim=1).flatten(2)


class Detector(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.names = names
        self.stride = [16]
        layers = []
        for input_channels, output_channels, stride in ((3, 32, 2), (32, 32, 2), (32, 24, 2), (24, 24, 2), (24, 24, 1)):
            layers.append(nn.Conv2d(input_channels, output_channels, 3, stride, 1, bias=False))
            layers += [nn.BatchNorm2d(output_channels), nn.SiLU()]
        self.model = nn.Sequential(*layers, BoxHead(24, len(names)))

    def forward(self, images):
        return self.model(images)
