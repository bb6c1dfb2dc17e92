"""Recognize the layout of `--data`: the images of each split, and the format and location of their labels."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from repvit_deploy.core.errors import UserError, escape_newlines
from repvit_deploy.core.spec import format_count
from repvit_deploy.data.coco_annotations import CocoAnnotations
from repvit_deploy.data.coco_file import CocoFile, is_coco_candidate, read_coco_file
from repvit_deploy.data.config import CONFIG_SUFFIXES, DatasetConfig, find_dataset_config, read_dataset_config
from repvit_deploy.data.dataset_files import (
    SPLITS_BY_NAME,
    find_existing_path,
    find_split,
    get_absolute_path,
    list_directory,
    read_lines,
)
from repvit_deploy.data.image_paths import is_image, list_images, sort_paths
from repvit_deploy.data.yolo_labels import IMAGE_DIRECTORY_NAMES, YoloAnnotations

Annotations = YoloAnnotations | CocoAnnotations
_ANNOTATION_DIRECTORY_NAMES = ("annotations", "annotation", "ann", "labels")
_ANNOTATION_SUFFIXES = (".txt", ".xml", ".json", ".jsonl", ".csv")


@dataclass
class DatasetLayout:
    splits: dict[str, list[Path]] = field(default_factory=lambda: {"train": [], "val": [], "test": []})
    annotations: Annotations = field(default_factory=YoloAnnotations)
    notes: list[str] = field(default_factory=list)
    keypoint_sigmas: tuple[float, ...] | None = None  # the OKS tolerance of each keypoint
    unread_label_file: Path | None = None  # a probable annotation file, if no labels were recognized

    @property
    def image_paths(self) -> list[Path]:
        return list(chain(*self.splits.values()))


def read_layout(source: Path) -> DatasetLayout:
    if source.is_file() and source.suffix.lower() == ".json":
        return _read_coco_layout(source)
    config = _find_config(source)
    layout = _list_config_images(config) if config else _list_split_images({"train": [source]})
    image_paths = layout.image_paths
    yolo_annotations = layout.annotations = YoloAnnotations()
    if config:
        yolo_annotations.class_names = config.parse_class_names()
        yolo_annotations.keypoint_shape = config.parse_keypoint_shape()
        layout.keypoint_sigmas = config.parse_keypoint_sigmas()
    has_yolo_labels = any(map(yolo_annotations.has_labels, image_paths))
    if has_yolo_labels and layout.splits["val"] and not any(map(yolo_annotations.has_labels, layout.splits["val"])):
        example = escape_newlines(layout.splits["val"][0])
        layout.notes.append(f"`train` has label files, but none was found for the `val` images, such as {example}.")
    if has_yolo_labels and yolo_annotations.class_names:
        return layout

    nearby_files = _list_nearby_files(source, image_paths)
    if has_yolo_labels:
        _read_nearby_class_names(yolo_annotations, nearby_files, config)
    elif not _add_coco_annotations(layout, source, nearby_files, has_splits=config is not None):
        layout.unread_label_file = _find_label_like_file(nearby_files, image_paths)
    return layout


def _find_config(source: Path) -> DatasetConfig | None:
    if source.is_file():
        return read_dataset_config(source) if source.suffix.lower() in CONFIG_SUFFIXES else None
    entries = list_directory(source)
    if len(entries) == 1 and entries[0].is_dir() and not entries[0].is_symlink():
        return _find_config(entries[0])  # an archive that was extracted into a directory of its own
    return find_dataset_config(source)


def _list_config_images(config: DatasetConfig) -> DatasetLayout:
    entries, notes = config.locate_splits()
    if entries["val"]:
        entries["test"] = []
    layout = _list_split_images(entries)
    layout.notes += notes
    return layout


def _list_split_images(entries: dict[str, list[Path]]) -> DatasetLayout:
    layout = DatasetLayout()
    for split, split_entries in entries.items():
        for entry in split_entries:
            image_paths = list_images(entry)
            missing_paths = (
                set() if entry.is_dir() else {path for path in image_paths if not find_existing_path([path])}
            )
            if missing_paths:
                count = format_count(len(missing_paths), "image")
                note = f"{entry} lists {count} that cannot be found, such as {escape_newlines(min(missing_paths))}."
                if len(missing_paths) == len(image_paths) and split == ("val" if entries.get("val") else "train"):
                    raise UserError(note)
                layout.notes.append(note)
            layout.splits[split] += [path for path in image_paths if path not in missing_paths]
        layout.splits[split] = list(dict.fromkeys(layout.splits[split]))
    return layout


def _read_coco_layout(path: Path) -> DatasetLayout:
    file = read_coco_file(path)
    if file is None:
        raise UserError(f"{path} is not COCO JSON: it has no `images` and `annotations`. Export it as COCO or YOLO.")
    if not file.image_ids:
        raise _create_missing_images_error(file)
    image_paths = sort_paths(map(Path, file.image_ids))
    return DatasetLayout({"train": image_paths, "val": [], "test": []}, CocoAnnotations([file]), file.notes)


def _create_missing_images_error(file: CocoFile) -> UserError:
    return UserError(" ".join([f"None of the images of {file.path} is beside it or in `images`.", *file.notes[:1]]))


def _list_nearby_files(source: Path, image_paths: list[Path]) -> list[Path]:
    """Return the other files in the images' directories, in their parents, and in the label directories of both."""
    source = get_absolute_path(source)
    directories: dict[Path, None] = {}
    for directory in map(get_absolute_path, dict.fromkeys(path.parent for path in image_paths)):
        directories[directory] = None
        while source in directory.parents or _is_inside_export(directory):
            directory = directory.parent
            directories[directory] = None
    entries = [path for directory in directories for path in list_directory(directory) if not is_image(path)]
    for directory in [path for path in entries if path.name.lower() in _ANNOTATION_DIRECTORY_NAMES]:
        for path in list_directory(directory):
            entries += [path] if path.suffix else list_directory(path)
    return list(dict.fromkeys(entries))


def _is_inside_export(directory: Path) -> bool:
    """Return True for a directory such as `images`, `images/batch1` or `val2017`, whose parent is part of a dataset."""
    names = directory.name.lower(), directory.parent.name.lower()
    return (
        any(name in IMAGE_DIRECTORY_NAMES for name in names)
        or re.sub(r"^obj_|_data$|\d+$", "", names[0]) in SPLITS_BY_NAME
    )


def _read_nearby_class_names(annotations: YoloAnnotations, files: list[Path], config: DatasetConfig | None) -> None:
    """Set the class names from a config file, or else from a file with one name on each line."""
    class_names = {}
    if config is None:
        for directory in dict.fromkeys(path.parent for path in files if path.suffix.lower() in CONFIG_SUFFIXES):
            if (nearby_config := find_dataset_config(directory)) and (names := nearby_config.parse_class_names()):
                class_names[nearby_config.path] = names
                annotations.keypoint_shape = nearby_config.parse_keypoint_shape()
    if not class_names:
        paths = [path for path in files if path.name.lower() == "classes.txt" or path.suffix in (".names", ".labels")]
        class_names = {path: dict(enumerate(read_lines(path))) for path in paths if path.is_file()}
    for path, names in class_names.items():
        if annotations.class_names and names != annotations.class_names:
            first_path = next(iter(class_names))
            raise UserError(f"{first_path} and {path} list different classes. Pass a single export as --data.")
        annotations.class_names = names


def _add_coco_annotations(layout: DatasetLayout, source: Path, nearby_files: list[Path], has_splits: bool) -> bool:
    """Restrict `layout` to the images that nearby COCO files list. Return False if they list none."""
    image_paths = layout.image_paths
    files = list(filter(None, map(read_coco_file, _select_coco_candidates(source, nearby_files, image_paths))))
    annotations = CocoAnnotations([file for file in files if file.image_ids])
    coco_splits = {path: annotations.get_split(path) for path in image_paths} if files else {}
    if not any(coco_splits.values()):
        for file in files:
            if not file.image_ids and get_absolute_path(source) in file.path.parents:
                raise _create_missing_images_error(file)
        return False

    layout.annotations = annotations
    layout.notes += [note for file in files for note in file.notes]
    if unlisted_paths := [path for path, split in coco_splits.items() if split is None]:
        count = format_count(len(unlisted_paths), "image")
        layout.notes.append(f"Skipped {count} that no COCO file lists, such as {escape_newlines(unlisted_paths[0])}.")
    for split, paths in layout.splits.items():
        if has_splits:
            layout.splits[split] = [path for path in paths if coco_splits[path]]
        else:
            layout.splits[split] = [path for path in image_paths if coco_splits[path] == split]
    return True


def _select_coco_candidates(source: Path, files: list[Path], image_paths: list[Path]) -> Iterable[Path]:
    image_stems = {path.stem for path in image_paths}  # LabelMe writes one JSON file for each image
    # The file of another split is often far larger.
    source_split = find_split(source.name) if source.is_dir() else None
    for path in files:
        is_other_split = source_split and find_split(path.stem) not in (source_split, None)
        if is_other_split and get_absolute_path(source) not in path.parents:
            continue
        if path.stem not in image_stems and is_coco_candidate(path):
            yield path


def _find_label_like_file(files: list[Path], image_paths: list[Path]) -> Path | None:
    image_stems = {path.stem for path in image_paths}
    for path in files:
        is_in_label_directory = any(parent.name.lower() in _ANNOTATION_DIRECTORY_NAMES for parent in path.parents[:2])
        is_label_like = path.stem in image_stems or "annotation" in path.name.lower() or is_in_label_directory
        if is_label_like and path.suffix.lower() in _ANNOTATION_SUFFIXES:
            return path
    return None
