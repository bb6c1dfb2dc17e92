"""Chooses the validator for the held-out images of INT8 and pruning."""

from repvit_deploy.core.arrays import ForwardFunction
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data.dataset import Dataset, DatasetSubset
from repvit_deploy.evaluation.accuracy.evidence import find_sample_shortage
from repvit_deploy.evaluation.accuracy.image_selection import ImageSelection
from repvit_deploy.evaluation.accuracy.robustness import RobustnessValidator
from repvit_deploy.evaluation.accuracy.small_dataset import VIEW_COUNT, SmallDatasetValidator
from repvit_deploy.evaluation.accuracy.validator import AccuracyValidator


def create_selection_validator(
    spec: ModelSpec, dataset: Dataset, selection: ImageSelection, reference: ForwardFunction, is_pruned: bool
) -> AccuracyValidator:
    """Create the validator on the held-out images of `selection`, preprocessed for `spec`."""
    images = DatasetSubset(dataset, selection.held_out.paths, spec)
    if selection.is_small:
        return SmallDatasetValidator(spec, images, reference, dataset, selection.withheld_count)
    if is_pruned:
        return RobustnessValidator(spec, images, reference, dataset)
    return AccuracyValidator(spec, images, reference, dataset)


def require_enough_samples(validator: AccuracyValidator, selection: ImageSelection, max_drop: float) -> None:
    """Raise `UserError` if even all views of the held-out and withheld images are too few for `max_drop`."""
    if not selection.is_small:
        return
    shortage = find_sample_shortage(validator.task, validator.reference_evaluation.predictions, max_drop, VIEW_COUNT)
    if shortage:
        raise UserError(
            f"{shortage} That includes {selection.withheld_count} images withheld from the training split; "
            "calibration images and duplicates do not count.\nAdd images to --data, or raise --max-drop."
        )
