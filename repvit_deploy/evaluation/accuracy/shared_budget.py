"""One accuracy budget and one deadline for several exports of a checkpoint, so that their losses never stack."""

import math
import time

from repvit_deploy.core.arrays import ForwardFunction
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data.dataset import Dataset, DatasetSubset
from repvit_deploy.evaluation.accuracy.held_out import create_selection_validator, require_enough_samples
from repvit_deploy.evaluation.accuracy.image_selection import ImageSelection, select_images
from repvit_deploy.evaluation.accuracy.validator import AccuracyValidator


class TimeBudgetExceeded(Exception):
    pass


class SharedBudget:
    """Validates models of any input size against `reference`, which takes the input of `spec` and runs only once."""

    def __init__(
        self, spec: ModelSpec, dataset: Dataset, reference: ForwardFunction, calibration_count: int, max_drop: float
    ) -> None:
        self.reference_size = spec.imgsz
        self.deadline = math.inf  # in seconds of `time.monotonic`
        self._dataset = dataset
        selection = select_images(spec, dataset, reference, calibration_count, max_drop)
        self._selections = {(spec.imgsz, spec.preprocessing): selection}
        self._reference_selection = selection
        start_time = time.monotonic()
        self._validator = create_selection_validator(spec, dataset, selection, reference, is_pruned=True)
        self.reference_accuracy = self._validator.measure_accuracy(reference)
        self.evaluation_seconds = time.monotonic() - start_time
        if max_drop > 0:
            require_enough_samples(self._validator, selection, max_drop)

    def select_images(self, spec: ModelSpec) -> ImageSelection:
        """Return the images that were selected for the reference, preprocessed for `spec`."""
        key = spec.imgsz, spec.preprocessing
        if key not in self._selections:
            selection = self._reference_selection
            self._selections[key] = ImageSelection(
                DatasetSubset(self._dataset, selection.calibration.paths, spec),
                DatasetSubset(self._dataset, selection.held_out.paths, spec),
                selection.withheld_count,
                selection.is_small,
            )
        return self._selections[key]

    def create_validator(self, spec: ModelSpec) -> AccuracyValidator:
        return self._validator.with_candidate_input(spec, self.select_images(spec).held_out)

    def raise_if_expired(self) -> None:
        if time.monotonic() > self.deadline:
            raise TimeBudgetExceeded
