"""Load the labels of a dataset's images for a model."""

from collections.abc import Iterable
from pathlib import Path

from repvit_deploy.core.errors import UserError, escape_newlines
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data.annotations import CorruptLabelError, Label
from repvit_deploy.data.classes import ClassMapper
from repvit_deploy.data.dataset import Dataset


def load_labels(image_paths: Iterable[Path], spec: ModelSpec, dataset: Dataset) -> list[list[Label] | None]:
    """Return the labels of each image with the model's class indices, or None for an image with a corrupt label.

    Raise UserError if most are corrupt, which indicates labels for another model.
    """
    class_mapper = ClassMapper(dataset.class_names, spec)
    labels: list[list[Label] | None] = []
    errors = {}
    for image_path in image_paths:
        try:
            labels.append(dataset.layout.annotations.read_labels(image_path, spec, class_mapper))
        except (CorruptLabelError, OSError) as error:
            labels.append(None)
            errors[image_path] = escape_newlines(error)
    if len(errors) > sum(map(bool, labels)):
        raise UserError(f"Most label files cannot be used, such as {errors[min(errors)]}")
    dataset.corrupt_labels |= errors
    dataset.label_notes += class_mapper.notes
    if path := dataset.layout.unread_label_file:
        dataset.label_notes.append(
            f"{escape_newlines(path)} is not used: labels must be COCO JSON, "
            "or YOLO .txt files with the names of the images, in `labels` or beside them."
        )
    return labels
