"""Training batches: the user's images with random flips, scales, shifts and color gains. No labels are read."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional

from repvit_deploy.core.spec import LETTERBOX_PAD_VALUE, ModelSpec
from repvit_deploy.data.images import PreprocessedImage

_MAX_POOL_BYTES = 256 * 2**20
_MAX_LOG_SCALE = 0.45
_MAX_SHIFT = 0.2  # as a fraction of the image size
_MAX_LOG_BRIGHTNESS = 0.5
_MAX_LOG_CHANNEL_GAIN = 0.08


class AugmentedBatchSampler:
    """An infinite, seeded stream of batches, sampled from a bounded pool. A larger dataset rotates through the pool."""

    def __init__(
        self, load_images: Callable[[], Iterable[PreprocessedImage]], spec: ModelSpec, seed: int, device: str
    ) -> None:
        self._load_images = load_images
        self._spec = spec
        self._device = device
        self._generator = torch.Generator().manual_seed(seed)
        pool_capacity = max(_MAX_POOL_BYTES // (spec.imgsz[0] * spec.imgsz[1] * spec.channels), 1)
        self._pending_images: Iterator[PreprocessedImage] = iter(load_images())
        self._pool = [torch.tensor(image.pixels) for image in islice(self._pending_images, pool_capacity)]
        self._is_pool_full = len(self._pool) == pool_capacity
        # Repeated along a row of pixels, because broadcasting over three channels is not vectorized.
        mean, std = (
            torch.tensor(values, device=device).expand(spec.imgsz[1], spec.channels).flatten()
            for values in (spec.preprocessing.mean, spec.preprocessing.std)
        )
        self._row_scale = 1 / (255 * std)
        self._row_offset = -mean / std

    def sample_batch(self) -> Tensor:
        return self.normalize_pixels(self.sample_pixels())

    def sample_pixels(self) -> Tensor:
        """Return an augmented NHWC uint8 batch on the device."""
        indices = torch.randint(len(self._pool), (self._spec.batch,), generator=self._generator).tolist()
        images = torch.stack([self._pool[index] for index in indices]).to(self._device).permute(0, 3, 1, 2) / 255
        if self._is_pool_full:
            self._pool[indices[0]] = torch.tensor(self._load_next_image().pixels)
        log_brightness = self._sample_triangular(_MAX_LOG_BRIGHTNESS, 1)
        log_channel_gains = self._sample_triangular(_MAX_LOG_CHANNEL_GAIN, images.shape[1])
        gains = 255 * torch.exp(log_brightness + log_channel_gains - _MAX_LOG_BRIGHTNESS / 3)
        images = self._apply_random_affine(images).mul_(gains[..., None, None]).clamp_(0, 255).round_()
        return images.permute(0, 2, 3, 1).to(torch.uint8, memory_format=torch.contiguous_format)

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Convert an NHWC uint8 batch to the model's input, on the device and channels-last."""
        rows = pixels.to(self._device).flatten(2).float().mul_(self._row_scale).add_(self._row_offset)
        return rows.view(pixels.shape).permute(0, 3, 1, 2)

    def _load_next_image(self) -> PreprocessedImage:
        image = next(self._pending_images, None)
        if image is None:
            self._pending_images = iter(self._load_images())
            image = next(self._pending_images)
        return image

    def _sample_triangular(self, max_abs: float, column_count: int) -> Tensor:
        """Return batch x `column_count` values in [-max_abs, max_abs]. Values near 0 are the most frequent."""
        uniform_values = torch.rand(2, self._spec.batch, column_count, generator=self._generator)
        return (max_abs * (uniform_values.sum(0) - 1)).to(self._device)

    def _apply_random_affine(self, images: Tensor) -> Tensor:
        flips = torch.ones(len(images), 2, device=self._device)
        flips[:, 0] = self._sample_triangular(1, 1)[:, 0].sign()
        # The offset favors smaller objects, which are harder to detect.
        scales = torch.exp(self._sample_triangular(_MAX_LOG_SCALE, 1) + _MAX_LOG_SCALE / 4) * flips
        shifts = self._sample_triangular(2 * _MAX_SHIFT, 2)
        transform = torch.cat([torch.diag_embed(scales), shifts[..., None]], dim=2)
        grid = functional.affine_grid(transform, list(images.shape), align_corners=False)
        if self._spec.preprocessing.resize_method == "crop":
            return functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
        pad_value = LETTERBOX_PAD_VALUE / 255
        return functional.grid_sample(images - pad_value, grid, align_corners=False) + pad_value
