"""Map the classes of a dataset to those of the model."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from repvit_deploy.core.class_list import format_class_names, normalize_class_name
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data.dataset_files import SPLITS_BY_NAME


class ClassMapper:
    """Matches classes by name, and by index only where the names cannot decide."""

    def __init__(self, dataset_names: Mapping[int, str], spec: ModelSpec) -> None:
        self.notes: list[str] = []
        self._dataset_names = dataset_names
        self._spec = spec
        self._original_count = spec.original_class_count or spec.class_count
        self._class_ids = _match_names(dataset_names, spec)
        self._unknown_names = [name for class_id, name in dataset_names.items() if class_id not in self._class_ids]
        self._has_all_model_classes = len(set(self._class_ids.values())) == len(spec.class_names) > 0
        self._is_by_index = self._is_matched_by_index()

    def map_class(self, dataset_class_id: float) -> int | None:
        """Return the model's class index, or None for a class that the model does not detect.

        Raise ValueError for an invalid `dataset_class_id`, and UserError if the dataset is for another model.
        """
        if self._is_by_index:
            if self._original_count <= 1:
                return 0  # a single-class model may have been trained with all classes merged
            if dataset_class_id not in range(self._original_count):
                raise ValueError(f"class {dataset_class_id:g} is not one of the model's {self._original_count}")
            return _renumber_class(int(dataset_class_id), self._spec)
        if dataset_class_id not in self._dataset_names:
            raise ValueError(f"class {dataset_class_id:g} has no name in the dataset")
        if dataset_class_id in self._class_ids:
            return self._class_ids[int(dataset_class_id)]
        if self._spec.original_class_ids and self._class_ids:
            return None  # --classes has removed it
        unknown_names = format_class_names(self._unknown_names)
        if not self._has_all_model_classes:
            raise UserError(
                f"The --data classes {unknown_names} are not the model's, "
                f"which start with {format_class_names(self._spec.class_names)}."
            )
        self.notes = [f"Ignored the labels of classes that the model does not have: {unknown_names}."]
        return None

    def _is_matched_by_index(self) -> bool:
        dataset_names, model_names = self._dataset_names, self._spec.class_names
        if not dataset_names or not model_names:
            return True
        original_ids = self._spec.original_class_ids
        has_original_count = len(dataset_names) == (self._spec.original_class_count or len(model_names))
        if self._has_all_model_classes and (not self._unknown_names or (original_ids and has_original_count)):
            return False  # even numbers are names here: an alphabetical list has "10" before "2"
        if _has_only_placeholders(dataset_names.values()) or _has_only_placeholders(model_names):
            return True
        if (self._spec.original_class_count or len(model_names)) == 1:
            return not self._class_ids
        has_same_order = all(
            _renumber_class(dataset_id, self._spec) == model_id for dataset_id, model_id in self._class_ids.items()
        )
        if not has_original_count or not has_same_order:
            return False
        renamed = [
            name
            for class_id, name in dataset_names.items()
            if class_id not in self._class_ids and _renumber_class(class_id, self._spec) is not None
        ]
        self.notes = [f"The model has no class named {format_class_names(renamed)}: matched by index."]
        return True


def _renumber_class(original_id: int, spec: ModelSpec) -> int | None:
    """Return the model's index for a class index of its checkpoint, or None if --classes has removed that class."""
    if spec.original_class_ids is None:
        return original_id
    return spec.original_class_ids.index(original_id) if original_id in spec.original_class_ids else None


def _match_names(dataset_names: Mapping[int, str], spec: ModelSpec) -> dict[int, int]:
    """Return the model's class index for each dataset class that it has. Equal spelling takes precedence."""
    model_names = spec.class_names
    exact_ids = {name: class_id for class_id, name in enumerate(model_names)}
    normalized_ids = {normalize_class_name(name): class_id for name, class_id in exact_ids.items()}
    class_ids = {}
    for dataset_id, name in dataset_names.items():
        model_id = _renumber_class(dataset_id, spec)
        if model_id is not None and 0 <= model_id < len(model_names) and model_names[model_id] == name:
            class_ids[dataset_id] = model_id  # two classes may have one name
        elif (model_id := exact_ids.get(name, normalized_ids.get(normalize_class_name(name)))) is not None:
            class_ids[dataset_id] = model_id
    return class_ids


def infer_labels_from_directories(image_paths: Sequence[Path], spec: ModelSpec) -> list[int | None] | None:
    """Return the class of each image if each class has a directory, and otherwise None.

    Directories are matched by name, or else in sorted order, as in torchvision's ImageFolder. An image of a
    class that --classes has removed has the class None.
    """
    directory_names = sorted({path.parent.name for path in image_paths})
    class_names = [normalize_class_name(name) for name in spec.class_names]
    class_ids = {
        name: class_names.index(normalize_class_name(name))
        for name in directory_names
        if normalize_class_name(name) in class_names
    }
    if len(class_ids) > 1 and (spec.original_class_ids or len(class_ids) == len(directory_names)):
        return [class_ids.get(path.parent.name) for path in image_paths]
    if len(directory_names) != max(spec.original_class_count or spec.class_count, 2) or SPLITS_BY_NAME.keys() & set(
        map(normalize_class_name, directory_names)
    ):
        return None
    return [_renumber_class(directory_names.index(path.parent.name), spec) for path in image_paths]


def _has_only_placeholders(names: Iterable[str]) -> bool:
    return all(re.fullmatch(r"(class)?_?\d+", name) for name in names)
