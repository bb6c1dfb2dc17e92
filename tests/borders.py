"""Two ways in which models surround a feature map with a one-pixel border of per-channel values."""

import torch
from torch.nn import functional as F


def add_border_by_assignment(x, border_values):
    x = F.pad(x, [1] * 4)
    x[:, :, :1] = x[:, :, -1:] = x[..., :1] = x[..., -1:] = border_values.view(1, -1, 1, 1)
    return x


def add_border_by_concat(x, border_values):
    border_values = border_values.view(1, -1, 1, 1)
    row = border_values.expand(len(x), -1, 1, x.shape[3])
    x = torch.cat([row, x, row], 2)
    column = border_values.expand(len(x), -1, x.shape[2], 1)
    return torch.cat([column, x, column], 3)
