"""Changes of brightness and scale. Labels remain valid, because they are relative to `content_region`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from repvit_deploy.core.image_ops import resize_bilinear
from repvit_deploy.core.spec import LETTERBOX_PAD_VALUE, ModelSpec
from repvit_deploy.data.images import PreprocessedImage

_SCALE_FACTOR = 0.8
_BRIGHTNESS_FACTOR = 0.7


def darken_image(image: PreprocessedImage, spec: ModelSpec) -> PreprocessedImage:
    left, top, width, height = image.content_region
    content_slice = np.s_[top : top + height, left : left + width]
    pixels = image.pixels.copy()
    pixels[content_slice] = pixels[content_slice] * _BRIGHTNESS_FACTOR
    return replace(image, pixels=pixels)


def shrink_image(image: PreprocessedImage, spec: ModelSpec) -> PreprocessedImage:
    left, top, width, height = image.content_region
    new_height = max(round(height * _SCALE_FACTOR), 1)
    new_width = max(round(width * _SCALE_FACTOR), 1)
    content = resize_bilinear(image.pixels[top : top + height, left : left + width], (new_height, new_width))
    y_padding = image.pixels.shape[0] - new_height
    x_padding = image.pixels.shape[1] - new_width
    new_top, new_left = y_padding // 2, x_padding // 2
    padding = (new_top, y_padding - new_top), (new_left, x_padding - new_left), (0, 0)
    if spec.preprocessing.resize_method == "letterbox":
        pixels = np.pad(content, padding, constant_values=LETTERBOX_PAD_VALUE)
    else:
        pixels = np.pad(content, padding, "reflect")
    return replace(image, pixels=pixels, content_region=(new_left, new_top, new_width, new_height))


Perturbation = Callable[[PreprocessedImage, ModelSpec], PreprocessedImage]
PERTURBATIONS: dict[str, Perturbation] = {"darker": darken_image, "smaller": shrink_image}


@dataclass(frozen=True)
class PerturbedImages:
    """A lazy, reiterable view of `images` with `perturbation` applied."""

    images: Iterable[PreprocessedImage]
    perturbation: Perturbation
    spec: ModelSpec

    def __iter__(self) -> Iterator[PreprocessedImage]:
        return (self.perturbation(image, self.spec) for image in self.images)
