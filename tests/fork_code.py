"""Layers with the features of real forks. The tests pass this file as `--code`."""

import functools
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F


@dataclass
class Settings:
    gain: float


def double_output(layer, inputs, output):
    return 2 * output


class StatefulLayer(nn.Module):
    """Stores a bound method, hooks, a helper object, and functions."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.settings = Settings(0.5)
        self.stored_method = self.compute_gate
        self.stored_function = torch.sigmoid
        self.stored_partial = functools.partial(F.leaky_relu, negative_slope=0.2)
        self.conv.register_forward_hook(double_output)
        self.conv.register_full_backward_hook(self.pass_gradients)

    def compute_gate(self, x):
        return self.stored_function(x.mean((2, 3), keepdim=True))

    def pass_gradients(self, layer, input_gradients, output_gradients):
        return input_gradients

    def forward(self, x):
        x = self.conv(x)
        return self.stored_partial(x) * self.stored_method(x) * self.settings.gain


class AnchorHead(nn.Module):
    """As in the YOLOv5 repository: objectness, a cached grid, in-place writes, and feature maps as outputs."""

    export = False
    dynamic = False

    def __init__(self):
        super().__init__()
        self.nc = 3
        self.conv = nn.Conv2d(3, 8, 16, 16)
        self.grid = [torch.empty(0)]

    def forward(self, x):
        raw = self.conv(x).permute(0, 2, 3, 1)
        if self.dynamic or self.grid[0].shape[:2] != raw.shape[1:3]:
            rows, columns = torch.meshgrid(torch.arange(raw.shape[1]), torch.arange(raw.shape[2]), indexing="ij")
            self.grid[0] = torch.stack([columns, rows], 2).float()
        y = raw.sigmoid()
        y[..., :2] = (y[..., :2] + self.grid[0]) * 16
        y[..., 2:4] = y[..., 2:4] * 40
        return y.flatten(1, 2), [raw]


class AnchorModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(AnchorHead())
        self.names = ["a", "b", "c"]
        self.stride = torch.tensor([16.0])

    def forward(self, x):
        return self.model(x)


class TopKHead(nn.Module):
    """Wraps an Ultralytics head with a top-k, and returns end-to-end rows or DETR-style queries."""

    def __init__(self, inner, returns_queries=False):
        super().__init__()
        self.inner = inner
        self.returns_queries = returns_queries
        self.nc, self.f, self.i = inner.nc, inner.f, inner.i
        inner.export = True
        inner.format = "onnx"

    def forward(self, features):
        dense = self.inner(features).transpose(1, 2)
        scores, class_ids = dense[..., 4:].max(2)
        indices = scores.topk(20).indices[..., None]
        if self.returns_queries:
            return torch.cat([dense[..., :4] / 1000, dense[..., 4:]], 2).gather(1, indices.expand(-1, -1, 7))
        corners = [dense[..., :2] - dense[..., 2:4].abs() / 2, dense[..., :2] + dense[..., 2:4].abs() / 2]
        rows = torch.cat([*corners, scores[..., None], class_ids[..., None].float()], 2)
        return rows.gather(1, indices.expand(-1, -1, 6))


class OperatorModel(nn.Module):
    """Runs a stem, then the method `apply_<operation>`."""

    def __init__(self, operation):
        super().__init__()
        self.operation = operation
        self.stem = nn.Conv2d(3, 4, 2, 2)
        self.pointwise_conv = nn.Conv2d(4, 8, 1)
        self.pointwise_weight = nn.Parameter(torch.randn(5, 4))
        self.spatial_weight = nn.Parameter(torch.randn(4, 5, 3, 3))
        self.spectral_weight = nn.Parameter(torch.randn(4, 16, 9, 2))
        self.offset_conv = nn.Conv2d(4, 18, 3, padding=1)

    def forward(self, x):
        return getattr(self, f"apply_{self.operation}")(self.stem(x))

    def apply_einsum_kernel(self, x):
        factor, _ = torch.cat([self.pointwise_weight, self.pointwise_weight]).chunk(2)
        identity_kernel = F.pad(torch.eye(4)[:, :, None, None], [1] * 4)
        return F.conv2d(x.relu(), torch.einsum("mi,omhw->oihw", factor + 1, self.spatial_weight) + identity_kernel)

    def apply_global_filter(self, x):
        spectrum = torch.fft.rfft2(x, norm="ortho") * torch.view_as_complex(self.spectral_weight)
        return torch.fft.irfft2(spectrum, s=x.shape[2:], norm="ortho")

    def apply_fourier_conv(self, x):
        spectrum = torch.fft.rfftn(x, dim=(-2, -1), norm="ortho")
        mixed = self.pointwise_conv(spectrum.real + spectrum.imag).relu().unflatten(1, (4, 2)).permute(0, 1, 3, 4, 2)
        return torch.fft.irfftn(torch.view_as_complex(mixed.contiguous()), s=x.shape[2:], dim=(-2, -1), norm="ortho")

    def apply_frequency_gate(self, x):
        gate = x.mean((2, 3), keepdim=True).sigmoid()
        return torch.fft.ifft2(torch.fft.ifftshift(gate * torch.fft.fftshift(torch.fft.fft2(x)))).abs()

    def apply_amplitude_and_phase(self, x):
        spectrum = torch.fft.rfft2(x)
        amplitude, phase = spectrum.abs().sqrt(), spectrum.angle()
        return torch.fft.irfft2(torch.complex(amplitude * phase.cos(), amplitude * phase.sin()), s=x.shape[2:])

    def apply_deformable_conv(self, x):
        from torchvision.ops import deform_conv2d

        return deform_conv2d(
            x, self.offset_conv(x), self.spatial_weight[:, :4], padding=1, mask=self.offset_conv(x)[:, :9].sigmoid()
        )

    def apply_adaptive_pools(self, x):
        pools = F.adaptive_max_pool2d(x, 3), F.adaptive_avg_pool2d(x, (3, 5)), F.adaptive_max_pool2d(x, (4, 2))
        return torch.cat([pool.flatten(2) for pool in pools], 2)

    def apply_strip_pools(self, x):
        rows, columns = F.adaptive_avg_pool2d(x, (None, 1)), F.adaptive_avg_pool2d(x, (1, None))
        joined = self.pointwise_conv(torch.cat([rows, columns.transpose(2, 3)], 2))[:, :4]
        rows, columns = joined.split([x.shape[2], x.shape[3]], 2)
        return x * rows.sigmoid() * columns.transpose(2, 3).sigmoid() * F.adaptive_max_pool2d(x, 1)

    def apply_grid_sample(self, x):
        batch, _, height, width = x.shape
        centers = torch.meshgrid([torch.arange(width) + 0.5, torch.arange(height) + 0.5])
        grid = torch.stack(centers).transpose(1, 2)[None, :, None].type(x.dtype).to(x.device)
        size = torch.tensor([width, height], dtype=x.dtype, device=x.device).view(1, 2, 1, 1, 1)
        grid = 2 * (grid + self.pointwise_conv(x).view(batch, 2, -1, height, width)) / size - 1
        grid = F.pixel_shuffle(grid.view(batch, -1, height, width), 2).permute(0, 2, 3, 1).contiguous()
        return F.grid_sample(x, grid, align_corners=False, padding_mode="border")

    def apply_upsample_to_size(self, x):
        return self.pointwise_conv(F.interpolate(F.max_pool2d(x, 2), size=x.shape[2:]) + x)

    def apply_average_pyramid_pool(self, x):
        return F.adaptive_avg_pool2d(x.relu(), 3).sin()

    def apply_max_pyramid_pool(self, x):
        return F.adaptive_max_pool2d(x.relu(), 3).sin()

    def apply_eigendecomposition(self, x):
        return torch.linalg.eigvalsh(x.relu() @ x.transpose(2, 3)).sin()
