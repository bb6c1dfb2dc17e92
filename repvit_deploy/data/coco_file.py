"""Load a COCO JSON file, and locate its images."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from repvit_deploy.core.errors import UserError, escape_newlines, summarize_error
from repvit_deploy.core.spec import format_count
from repvit_deploy.data.coco_labels import has_crowd_flag
from repvit_deploy.data.dataset_files import (
    decode_text,
    find_existing_path,
    find_split,
    get_absolute_path,
    get_path_key,
    list_directory,
    list_path_suffixes,
    parse_path,
    read_text,
)

if TYPE_CHECKING:
    from faster_coco_eval import COCO

_MAX_JSON_MIB = 2048
_HEADER_BYTES = 2**20
_MAX_PROBED_IMAGE_COUNT = 200
_OTHER_TASK_PREFIXES = ("captions_", "image_info_", "labels_", "panoptic_", "stuff_")


@dataclass(frozen=True)
class CocoFile:
    path: Path
    split: str | None
    index: "COCO"
    image_ids: dict[str, int]  # by `get_path_key`
    class_names: dict[int, str]  # by category id
    has_keypoints: bool
    has_only_crowds: bool  # some converters set `iscrowd` to mean that a mask is an RLE
    notes: list[str]


def is_coco_candidate(path: Path) -> bool:
    """Return True if `path` may contain COCO objects. It reads only the start of the file."""
    if path.suffix.lower() != ".json" or path.name.startswith(_OTHER_TASK_PREFIXES) or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.search('"(file_name|image_id|supercategory)"', decode_text(file.read(_HEADER_BYTES))))


def read_coco_file(path: Path) -> CocoFile | None:
    """Return None if `path` is JSON of another format."""
    try:
        content = json.loads(read_text(path, _MAX_JSON_MIB))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply to be COCO JSON.") from error
    if not isinstance(content, dict) or not content.keys() >= {"images", "annotations"}:
        return None
    try:
        return _index_content(path, content)
    except KeyError as error:
        raise UserError(f"{path} is not valid COCO JSON: the key {error} is missing.") from error
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise UserError(f"{path} is not valid COCO JSON: {summarize_error(error)}") from error


def _index_content(path: Path, content: dict[str, Any]) -> CocoFile:
    from faster_coco_eval import COCO  # slow to import

    _normalize_ids(content)
    index = COCO(content)
    split = find_split(path.stem) or _find_directory_split(get_absolute_path(path).parent)
    image_ids, notes = _locate_images(path, split, index)
    if orphan_count := len(index.imgToAnns.get(-1, ())):
        notes.append(f"{path} has {format_count(orphan_count, 'annotation')} whose `image_id` is not in `images`.")
    annotations = content["annotations"]
    has_keypoints = any(annotation.get("keypoints") for annotation in annotations)
    has_only_crowds = all(map(has_crowd_flag, annotations))
    return CocoFile(path, split, index, image_ids, _parse_categories(index), has_keypoints, has_only_crowds, notes)


def _normalize_ids(content: dict[str, Any]) -> None:
    """The library needs integer image ids, and unique annotation ids above 0. Exports often have neither."""
    image_indices: dict[Any, int] = {}
    for index, image in enumerate(content["images"]):
        if image_indices.setdefault(_parse_id(image["id"]), index) != index:
            raise ValueError(f"two images have the id {image['id']!r}")
        image["id"] = index
    for index, annotation in enumerate(content["annotations"], start=1):
        annotation["id"] = index
        annotation["image_id"] = image_indices.get(_parse_id(annotation["image_id"]), -1)
        annotation["category_id"] = int(annotation["category_id"])
    for category in content["categories"]:
        category["id"] = int(category["id"])


def _parse_id(value: Any) -> Any:
    return str(value) if isinstance(value, int) else value


def _parse_categories(index: "COCO") -> dict[int, str]:
    parent_names = {category.get("supercategory") for category in index.cats.values()}
    class_names = {}
    for category_id, category in index.cats.items():
        # Roboflow adds the project as the parent of all classes.
        is_parent = category.get("supercategory") == "none" and category["name"] in parent_names
        if not is_parent or index.catToImgs.get(category_id):
            class_names[category_id] = str(category["name"])
    return class_names


def _find_directory_split(directory: Path) -> str | None:
    return find_split((directory.parent if _is_annotation_directory(directory) else directory).name)


def _is_annotation_directory(directory: Path) -> bool:
    return directory.name.lower().startswith(("ann", "label", "json"))


def _locate_images(path: Path, split: str | None, index: "COCO") -> tuple[dict[str, int], list[str]]:
    """Return the id of each image that exists, and notes about the others."""
    names = {image_id: parse_path(image["file_name"]) for image_id, image in index.imgs.items()}
    probed_names = list(names.values())[:: len(names) // _MAX_PROBED_IMAGE_COUNT + 1]
    directory = _find_image_directory(path, split, probed_names)
    image_ids: dict[str, int] = {}
    missing_names = []
    duplicate_names = []
    for image_id, name in names.items():
        image_path = _locate_image(directory, name)
        if image_path is None:
            missing_names.append(str(name))
            continue
        key = get_path_key(image_path)
        first_id = image_ids.setdefault(key, image_id)
        if names[first_id] != name:
            message = f"{names[first_id]} and {name} in {path} both match {image_path}."
            raise UserError(f"{escape_newlines(message)} Make each `file_name` relative to {directory}.")
        if first_id != image_id:
            duplicate_names.append(str(name))
            if not index.imgToAnns.get(first_id):
                image_ids[key] = image_id
    notes = []
    if missing_names:
        count = format_count(len(missing_names), "image")
        notes.append(f"{path} lists {count} that cannot be found, such as {escape_newlines(missing_names[0])}.")
    if duplicate_names:  # Label Studio lists an image once for each annotator
        example = escape_newlines(duplicate_names[0])
        notes.append(f"{path} repeats images, such as {example}. The first entry with annotations is used.")
    return image_ids, notes


def _locate_image(directory: Path, name: Path) -> Path | None:
    """Label Studio prefixes `file_name` with directories of its server, so shorter suffixes are tried too."""
    return find_existing_path(directory / suffix for suffix in chain([name], list_path_suffixes(name)))


def _find_image_directory(path: Path, split: str | None, names: list[Path]) -> Path:
    """Return the directory that `names` are relative to, which COCO JSON does not store."""

    def contains_images(directory: Path) -> bool:
        return directory.is_dir() and any(_locate_image(directory, name) for name in names)

    json_directory = get_absolute_path(path).parent
    roots = [json_directory, json_directory.parent] if _is_annotation_directory(json_directory) else [json_directory]
    subset = re.sub("^(instances|person_keypoints)_", "", path.stem)
    standard_names = [f"images/{subset}", f"{subset}/images", subset, "images", "."]
    if directory := next(filter(contains_images, (root / name for root in roots for name in standard_names)), None):
        return directory
    directories = list(filter(contains_images, _list_subdirectories(roots[-1], split)))
    directories = [directory for directory in directories if split and find_split(directory.name)] or directories
    if len(directories) > 1:
        raise UserError(
            f"The images of {path} could be those in {directories[0]} or in {directories[1]}. "
            "Move the file into the directory of its images."
        )
    return directories[0] if directories else json_directory


def _list_subdirectories(root: Path, split: str | None) -> Iterator[Path]:
    """Yield the directories in `root` and in its `images`, except those of another split than `split`."""
    for directory in list_directory(root) + list_directory(root / "images"):
        if directory.is_dir() and (split is None or find_split(directory.name) in (split, None)):
            yield directory / "images" if (directory / "images").is_dir() else directory
