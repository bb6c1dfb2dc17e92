"""The sample inputs of equivalence checks."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

import numpy as np

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import Axis, ModelSpec, Shape, Size, compute_shape_bounds, format_count
from repvit_deploy.data.dataset import Dataset
from repvit_deploy.data.images import PreprocessedImage, create_input_batch, generate_synthetic_image

# The minimum number of images at the first shape. Each other shape has one batch.
_REAL_IMAGE_COUNT = 8
_SYNTHETIC_IMAGE_COUNT = 3


@dataclass(frozen=True)
class SampleInputs:
    batches: list[np.ndarray]
    description: str


def get_verification_shapes(spec: ModelSpec, dynamic: tuple[Axis, ...]) -> list[Shape]:
    """Return the traced shape and, for dynamic axes, a smaller and a larger shape whose height and width differ."""
    minimum, optimal, _ = compute_shape_bounds(spec, dynamic)
    wide_size = tall_size = optimal.size
    other_batch = optimal.batch
    if "size" in dynamic:
        wide_size = optimal.size[0] + spec.stride, optimal.size[1] + 2 * spec.stride
        tall_size = minimum.size[0] + spec.stride, minimum.size[1]
    if "batch" in dynamic:
        other_batch = 4 if optimal.batch == 3 else 3
    return list(dict.fromkeys([optimal, Shape(minimum.batch, wide_size), Shape(other_batch, tall_size)]))


def create_example_input(spec: ModelSpec) -> np.ndarray:
    return create_input_batch([generate_synthetic_image(0, spec.channels, spec.imgsz)] * spec.batch, spec)


def create_sample_inputs(spec: ModelSpec, dataset: Dataset | None, shapes: list[Shape]) -> SampleInputs:
    """Return input batches at each of `shapes`, from `dataset` or else from seeded synthetic images."""
    min_image_count = _REAL_IMAGE_COUNT if dataset else _SYNTHETIC_IMAGE_COUNT
    batches = []
    distinct_image_count = 0
    for index, (batch_size, size) in enumerate(shapes):
        batch_count = math.ceil(min_image_count / batch_size) if index == 0 else 1
        image_count = batch_count * batch_size
        if dataset:
            images = _load_sample_images(dataset, spec, size, image_count)
            distinct_image_count = max(distinct_image_count, len(images))
        else:
            seeds = range(distinct_image_count, distinct_image_count + image_count)
            with ThreadPoolExecutor() as pool:
                images = list(pool.map(partial(generate_synthetic_image, channels=spec.channels, size=size), seeds))
            distinct_image_count += image_count
        cycled_images = cycle(images)  # pads the last batch
        for _ in range(math.ceil(len(images) / batch_size)):
            batches.append(create_input_batch(list(islice(cycled_images, batch_size)), spec))
    count_text = format_count(distinct_image_count, "real image" if dataset else "seeded image")
    shapes_text = ", ".join(f"{batch_size}x{height}x{width}" for batch_size, (height, width) in shapes)
    return SampleInputs(batches, f"{count_text} at {shapes_text}")


def _load_sample_images(dataset: Dataset, spec: ModelSpec, size: Size, count: int) -> list[PreprocessedImage]:
    paths = dataset.held_out + dataset.calibration
    images = list(islice(dataset.load_preprocessed_images(paths, spec, size), count))
    if not images:
        raise UserError(f"None of the images in {dataset.source} can be read. {dataset.decode_error}".rstrip())
    return images
