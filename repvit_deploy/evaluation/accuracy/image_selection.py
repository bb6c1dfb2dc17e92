"""Selects disjoint calibration and held-out images: an unbiased sample, supplemented with rare classes.

If the validation split is too small for the accuracy budget, a part of the training split is withheld as well.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from repvit_deploy.core.arrays import ForwardFunction
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data.dataset import Dataset, DatasetSubset
from repvit_deploy.data.images import PreprocessedImage
from repvit_deploy.evaluation.accuracy.evidence import find_sample_shortage
from repvit_deploy.evaluation.accuracy.validator import MAX_VALIDATION_IMAGES
from repvit_deploy.inference.predictor import Predictor

# The limits of the search for rare classes in each split.
_MAX_SCANNED_PIXELS = 2**28
_MAX_SCANNED_IMAGES = 20_000
# Over a tenth of the default calibration set, so that the class affects the quantization ranges.
_TARGET_IMAGES_PER_CLASS = 16
_RARE_IMAGE_INTERVAL = 4  # at most one in this many images is selected for its class
_WITHHELD_IMAGE_INTERVAL = 3  # at most one in this many training images is withheld


@dataclass(frozen=True)
class ImageSelection:
    calibration: DatasetSubset
    held_out: DatasetSubset  # the validation images, and then the withheld training images
    withheld_count: int = 0
    is_small: bool = False  # whether the validation images alone are too few for the budget


def select_images(
    spec: ModelSpec, dataset: Dataset, reference: ForwardFunction, calibration_count: int, max_drop: float
) -> ImageSelection:
    predictor = Predictor.from_function(spec, reference)
    selector = _ImageSelector(dataset, predictor)
    calibration_paths = selector.select_paths(dataset.calibration, calibration_count, [])
    if selector.blank_count > len(selector.digests):
        raise UserError(
            f"{selector.blank_count} of the calibration images in {dataset.source} are blank. "
            "Pass representative images to --data."
        )
    if not calibration_paths:
        raise UserError(f"{dataset.source} has too few readable images for a calibration set and a held-out set.")
    validation_paths = selector.select_paths(dataset.held_out, MAX_VALIDATION_IMAGES, calibration_paths)
    validation_images = DatasetSubset(dataset, validation_paths, spec)
    if _has_enough_samples(predictor, validation_images, max_drop):
        return ImageSelection(DatasetSubset(dataset, calibration_paths, spec), validation_images)

    # The withheld images depend on neither the model nor the options, so a later export of stored pruned weights
    # is validated on images that their distillation did not see.
    max_count = min(len(dataset.calibration) // _WITHHELD_IMAGE_INTERVAL, MAX_VALIDATION_IMAGES)
    split_index = len(dataset.calibration) - max_count
    withheld_paths = selector.select_paths(dataset.calibration[split_index:], max_count, validation_paths)
    held_out_paths = validation_paths + withheld_paths
    calibration_paths = selector.select_paths(dataset.calibration[:split_index], calibration_count, held_out_paths)
    if not calibration_paths:
        raise UserError(f"{dataset.source} has too few distinct images for a calibration set and a held-out set.")
    return ImageSelection(
        DatasetSubset(dataset, calibration_paths, spec),
        DatasetSubset(dataset, held_out_paths, spec),
        len(withheld_paths),
        is_small=True,
    )


def _has_enough_samples(predictor: Predictor, images: DatasetSubset, max_drop: float) -> bool:
    """Run `predictor` on `images` only until they suffice for `max_drop`."""
    predictions = []
    for _, prediction in predictor.predict_for_evaluation(images):
        predictions.append(prediction)
        if find_sample_shortage(predictor.task, predictions, max_drop) is None:
            return True
    return False


def iterate_training_images(held_out: DatasetSubset, dataset: Dataset, spec: ModelSpec) -> Iterator[PreprocessedImage]:
    """Iterate over the calibration split of `dataset`, without the duplicates of images in `held_out`."""
    held_out_digests = {image.digest for image in held_out}
    images = dataset.load_preprocessed_images(dataset.calibration, spec)
    return (image for image in images if image.digest not in held_out_digests)


class _ImageSelector:
    def __init__(self, dataset: Dataset, predictor: Predictor) -> None:
        self._dataset = dataset
        self._predictor = predictor
        self.digests: dict[Path, str] = {}  # of the unique images that were scanned
        self.blank_count = 0

    def select_paths(self, paths: list[Path], count: int, excluded_paths: list[Path]) -> list[Path]:
        """Return up to `count` of `paths` whose images are unique, not blank and not those of `excluded_paths`."""
        images = self._iterate_unique_images(paths, {self.digests[path] for path in excluded_paths})
        if len(paths) <= count:
            return [image.path for image in images if image.path]
        pixel_count = math.prod(self._predictor.spec.imgsz)
        scan_limit = max(count, min(_MAX_SCANNED_PIXELS // pixel_count, _MAX_SCANNED_IMAGES))
        scanned_paths, class_ids_by_image = [], []
        for image, prediction in self._predictor.predict_for_evaluation(islice(images, scan_limit)):
            assert image.path is not None
            scanned_paths.append(image.path)
            class_ids_by_image.append(self._predictor.task.get_class_ids(prediction))
        return [scanned_paths[index] for index in _select_indices(class_ids_by_image, count)]

    def _iterate_unique_images(self, paths: list[Path], excluded_digests: set[str]) -> Iterator[PreprocessedImage]:
        seen_digests = set(excluded_digests)
        for image in self._dataset.load_preprocessed_images(paths, self._predictor.spec):
            digest = image.digest
            if image.is_blank:
                self.blank_count += 1
            elif digest not in seen_digests and image.path:
                seen_digests.add(digest)
                self.digests[image.path] = digest
                yield image


def _select_indices(class_ids_by_image: list[set[int]], count: int) -> list[int]:
    """Return the first `count` indices, with some replaced by later images that contain rare classes."""
    rare_indices = _find_rare_class_indices(class_ids_by_image, count)
    common_indices = [index for index in range(len(class_ids_by_image)) if index not in rare_indices]
    selected_indices = common_indices[: count - len(rare_indices)]
    # Interleave from the start, because only the first few images are used to rank layers.
    for rank, index in enumerate(rare_indices):
        selected_indices.insert(rank * _RARE_IMAGE_INTERVAL, index)
    return selected_indices


def _find_rare_class_indices(class_ids_by_image: list[set[int]], count: int) -> list[int]:
    """Repeatedly take the next image of the class that has the fewest images in a selection of size `count`."""
    max_rare_count = count // _RARE_IMAGE_INTERVAL
    fixed_count = count - max_rare_count
    image_counts = Counter(class_id for class_ids in class_ids_by_image[:fixed_count] for class_id in class_ids)
    remaining_indices: dict[int, list[int]] = defaultdict(list)
    for index in reversed(range(fixed_count, len(class_ids_by_image))):
        for class_id in class_ids_by_image[index]:
            remaining_indices[class_id].append(index)
    rare_indices: list[int] = []
    while remaining_indices and len(rare_indices) < max_rare_count:
        rarest_id = min(remaining_indices, key=lambda class_id: (image_counts[class_id], class_id))
        if image_counts[rarest_id] >= _TARGET_IMAGES_PER_CLASS:
            break
        index = remaining_indices[rarest_id].pop()
        if not remaining_indices[rarest_id]:
            del remaining_indices[rarest_id]
        if index not in rare_indices:
            rare_indices.append(index)
            image_counts.update(class_ids_by_image[index])
    return rare_indices
