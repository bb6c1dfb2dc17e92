"""The input sizes to try, and their accuracy without any training."""

import copy
import math
from itertools import islice

import numpy as np

from repvit_deploy.core.spec import Letterbox, ModelSpec, Size
from repvit_deploy.data.dataset import Dataset
from repvit_deploy.evaluation.accuracy.shared_budget import SharedBudget
from repvit_deploy.frontend.checkpoint.model import LoadedModel
from repvit_deploy.frontend.runners.cpu import TorchRunner
from repvit_deploy.storage.manifest import Accuracy
from repvit_deploy.workflows.export.pre_post_processing import get_padding_stride

_SCALES = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)
_MEASURED_IMAGE_COUNT = 64
_CONTENT_QUANTILE = 0.97  # of the images retain their scale in the rectangle


def measure_content_size(spec: ModelSpec, dataset: Dataset, frame_size: Size | None) -> Size:
    """Return the part of the input that is not padding, for frames of `frame_size` or nearly all of `dataset`."""
    if spec.preprocessing.resize_method != "letterbox":
        return spec.imgsz
    if frame_size:
        return Letterbox.fit_image(frame_size, spec.imgsz).content_size
    regions = []
    for paths in (dataset.held_out, dataset.calibration):
        images = islice(dataset.load_preprocessed_images(paths, spec), _MEASURED_IMAGE_COUNT)
        regions += [image.content_region for image in images]
    _, _, width, height = np.quantile(regions, _CONTENT_QUANTILE, axis=0, method="higher")
    return int(height), int(width)


def list_input_sizes(spec: ModelSpec, content_size: Size) -> list[Size]:
    """Return the smallest input that holds `content_size`, and then smaller inputs of its aspect ratio."""
    if not spec.is_detector and spec.task != "classify":
        return [spec.imgsz]  # the shapes of its outputs can depend on the size
    stride = get_padding_stride(spec)
    sizes = [Letterbox(content_size, content_size, spec.imgsz).trim_padding(stride).canvas_size]
    for scale in _SCALES:
        length = stride * round(scale * max(content_size) / stride)
        if length > 0:
            sizes.append(Letterbox.fit_image(content_size, (length, length)).trim_padding(stride).canvas_size)
    smaller_sizes = [size for size in dict.fromkeys(sizes) if math.prod(size) < math.prod(sizes[0])]
    return [sizes[0], *smaller_sizes]


def screen_input_size(model: LoadedModel, size: Size, budget: SharedBudget) -> Accuracy | None:
    """Return the accuracy at `size` on the unperturbed images, or None if the model does not run at that size.

    One pass in torch is faster than the capture and the lowering that a faster runtime would need.
    """
    resized_model = model.with_image_size(size)
    runner = TorchRunner(copy.deepcopy(resized_model.module))  # a copy, because modules cache tensors between calls
    try:
        runner(np.zeros(resized_model.spec.get_input_shape(model.spec.batch, size), np.float32))
    except Exception:  # the user's forward method can raise any type
        return None
    return budget.create_validator(resized_model.spec).measure_unperturbed_accuracy(runner)
