"""The labels of one or more COCO JSON files."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL.Image import open as open_image  # Ultralytics later patches in a function that tries to install a decoder

from repvit_deploy.core.errors import UserError, summarize_error
from repvit_deploy.core.spec import ModelSpec, Size
from repvit_deploy.data.annotations import CorruptLabelError, Label, check_label, remove_duplicates
from repvit_deploy.data.classes import ClassMapper
from repvit_deploy.data.coco_file import CocoFile
from repvit_deploy.data.coco_labels import has_crowd_flag, parse_annotation
from repvit_deploy.data.dataset_files import get_path_key, hash_files
from repvit_deploy.data.orientation import apply_exif_orientation

_SPLIT_PRIORITY = ("val", "test", "train", None)  # for an image that several files list
_PARSE_ERRORS = (LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError)


class CocoAnnotations:
    """Class ids are contiguous, in the order of the category ids, as a conversion for training assigns them."""

    def __init__(self, files: list[CocoFile]) -> None:
        self._files = sorted(files, key=lambda file: _SPLIT_PRIORITY.index(file.split))
        categories = sorted(category for file in files for category in file.class_names.items())
        self.class_names = dict(enumerate(dict.fromkeys(name for _, name in categories)))
        self._class_ids = {name: class_id for class_id, name in self.class_names.items()}

    def has_labels(self, image_path: Path) -> bool:
        return any(file.index.anns for file in self._list_files(image_path))

    def get_split(self, image_path: Path) -> str | None:
        """Return the split of an image, or None if no file lists it."""
        files = self._list_files(image_path)
        return (files[0].split or "train") if files else None

    def read_labels(self, image_path: Path, spec: ModelSpec, class_mapper: ClassMapper) -> list[Label]:
        file = self._select_file(image_path, spec)
        labels = []
        try:
            image_id = file.image_ids[get_path_key(image_path)]
            image_size = _get_annotated_size(file.index.imgs[image_id], image_path)
            for annotation in file.index.imgToAnns.get(image_id, ()):
                if annotation["category_id"] not in file.class_names:
                    raise ValueError(f"`category_id` {annotation['category_id']} is not in `categories`")
                class_id = class_mapper.map_class(self._class_ids[file.class_names[annotation["category_id"]]])
                if class_id is not None:
                    is_crowd = has_crowd_flag(annotation) and not file.has_only_crowds
                    labels.append(parse_annotation(annotation, image_size, class_id, is_crowd))
                    check_label(labels[-1], spec)
        except (ValueError, *_PARSE_ERRORS) as error:
            cause = error if isinstance(error, ValueError) else summarize_error(error)
            raise CorruptLabelError(f"{file.path}, image {image_path.name}: {cause}") from error
        return remove_duplicates(labels)

    def hash_contents(self, image_paths: Sequence[Path]) -> object:
        return hash_files([file.path for file in self._files])

    def _list_files(self, image_path: Path) -> list[CocoFile]:
        key = get_path_key(image_path)
        return [file for file in self._files if key in file.image_ids]

    def _select_file(self, image_path: Path, spec: ModelSpec) -> CocoFile:
        """COCO and CVAT write keypoints and other objects to separate files."""
        files = self._list_files(image_path)
        files = [file for file in files if file.index.anns] or files
        files = [file for file in files if file.has_keypoints == (spec.keypoint_shape is not None)] or files
        if len(files) > 1 and files[0].split == files[1].split:
            raise UserError(f"{files[0].path} and {files[1].path} both label {image_path}. Pass one of them as --data.")
        return files[0]


def _get_annotated_size(image: dict[str, Any], image_path: Path) -> Size:
    """Return the size that the coordinates refer to. It differs from the file's if that was resized afterwards."""
    height, width = (round(float(image.get(key) or 0)) for key in ("height", "width"))
    file_size = _read_image_size(image_path)
    if min(height, width) <= 0:
        if file_size is None:
            raise ValueError("`width` and `height` are missing")
        return file_size
    if height != width and file_size == (width, height):
        raise ValueError(f"it is labeled as {width}x{height} pixels, but is {height}x{width} after its EXIF rotation")
    return height, width


def _read_image_size(path: Path) -> Size | None:
    with suppress(Exception), open_image(path) as image:  # the image decoder reports a corrupt file
        upright_image = apply_exif_orientation(image, use_other_metadata=False)
        return upright_image.height, upright_image.width
    return None
