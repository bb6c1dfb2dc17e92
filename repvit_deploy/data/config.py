"""Read a data.yaml with the semantics of Ultralytics, or a Darknet obj.data."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from platformdirs import user_config_path

from repvit_deploy.core.errors import UserError, escape_newlines
from repvit_deploy.data.dataset_files import (
    SPLITS_BY_NAME,
    find_existing_path,
    find_split,
    list_directory,
    list_path_suffixes,
    parse_path,
    read_lines,
    read_text,
)

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
_STANDARD_CONFIG_NAMES = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml", "obj.data")
_MAX_CONFIG_MIB = 4
_NULL_VALUES = (None, "", "null", "~")


@dataclass(frozen=True)
class DatasetConfig:
    """The contents of a config file. Its paths are only located on request."""

    path: Path
    fields: dict[str, Any]

    def locate_splits(self) -> tuple[dict[str, list[Path]], list[str]]:
        """Return the directories, list files or images of each split, and a note for each that does not exist."""
        entries = self._list_entries()
        roots = self._list_roots()
        required_split = "val" if entries["val"] else "train" if entries["train"] else "test"
        if "roboflow" in self.fields and entries["train"]:
            required_split = ""  # Roboflow also names the splits that it does not export
        splits: dict[str, list[Path]] = {split: [] for split in entries}
        notes = []
        for split, split_entries in entries.items():
            for entry in split_entries:
                if path := _locate_entry(parse_path(entry), roots):
                    splits[split].append(path)
                elif split == required_split:
                    message = f"{self.path} names '{entry}', but {roots[0] / parse_path(entry)} does not exist."
                    raise UserError(escape_newlines(message))
                elif split != "test":
                    notes.append(f"`{split}` of {self.path} does not exist: {escape_newlines(entry)}.")
        return splits, notes

    def parse_class_names(self) -> dict[int, str]:
        names = self.fields.get("names")
        if names in _NULL_VALUES:
            return {}
        if isinstance(names, str):
            names_path = _locate_entry(parse_path(names), self._list_roots())
            names = read_lines(names_path) if names_path and names_path.is_file() else None
        if isinstance(names, list):
            names = dict(enumerate(names))
        if isinstance(names, dict) and all(isinstance(name, str) for name in names.values()):
            with suppress(ValueError):
                return {int(class_id): name for class_id, name in names.items()}
        raise UserError(f"`names` in {self.path} must be a list, a map from numbers to names, or an existing file.")

    def parse_keypoint_shape(self) -> tuple[int, int] | None:
        shape = self.fields.get("kpt_shape")
        if not shape or shape in _NULL_VALUES:
            return None
        with suppress(TypeError, ValueError):
            keypoint_count, value_count = map(int, shape)
            if keypoint_count > 0 and value_count in (2, 3):
                return keypoint_count, value_count
        raise UserError(f"`kpt_shape` in {self.path} must be [keypoint count, 2 or 3].")

    def parse_keypoint_sigmas(self) -> tuple[float, ...] | None:
        values = self.fields.get("kpt_oks_sigmas")
        if not values or values in _NULL_VALUES:
            return None
        shape = self.parse_keypoint_shape()
        with suppress(TypeError, ValueError):
            sigmas = tuple(map(float, values))
            if all(0 < sigma < math.inf for sigma in sigmas) and (shape is None or len(sigmas) == shape[0]):
                return sigmas
        raise UserError(f"`kpt_oks_sigmas` in {self.path} must have one positive number for each keypoint.")

    def _list_entries(self) -> dict[str, list[str]]:
        entries: dict[str, list[str]] = {"train": [], "val": [], "test": []}
        for key, value in self.fields.items():
            # CVAT's keys are the names of its subsets, which are arbitrary.
            if key.lower() in SPLITS_BY_NAME or value == f"{key}.txt":
                values = [
                    entry for entry in (value if isinstance(value, list) else [value]) if entry not in _NULL_VALUES
                ]
                entries[find_split(key) or "train"] += dict.fromkeys(map(self._require_string, values))
        if not any(entries.values()):
            raise UserError(f"{self.path} has no `train` or `val` entry.")
        return entries

    def _list_roots(self) -> list[Path]:
        """`path` is often relative to another directory, or is an absolute path of the training machine."""
        root = parse_path(self._require_string(self.fields.get("path") or "."))
        roots = [self.path.parent / root]
        if self.fields.get("path") and root != Path():
            roots += [directory / root for directory in _find_datasets_directories()]
        return [*roots, self.path.parent, root]

    def _require_string(self, value: Any) -> str:
        if not isinstance(value, str):
            raise UserError(f"`path`, `train` and `val` in {self.path} must be paths, or lists of paths.")
        return value


def read_dataset_config(path: Path) -> DatasetConfig:
    text = read_text(path, _MAX_CONFIG_MIB)
    if path.suffix.lower() == ".data":
        return DatasetConfig(path, dict(re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*([^#\r\n]*[^#\s])", text)))
    try:
        # BaseLoader parses every scalar as a string: a directory may be named 2024. It never copies an alias.
        fields = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply to be a data.yaml.") from error
    return DatasetConfig(path, fields if isinstance(fields, dict) else {})


def find_dataset_config(directory: Path) -> DatasetConfig | None:
    """Return the config in `directory` that has a standard file name, or else the only one with a `names` key."""
    paths = [path for path in list_directory(directory) if path.suffix.lower() in CONFIG_SUFFIXES and path.is_file()]
    for name in _STANDARD_CONFIG_NAMES:
        for path in paths:
            if path.name.lower() == name:
                return read_dataset_config(path)
    configs = []
    for path in paths:
        with suppress(UserError, OSError):  # an unrelated file
            config = read_dataset_config(path)
            if "names" in config.fields:
                configs.append(config)
    if len(configs) > 1:
        raise UserError(f"{configs[0].path} and {configs[1].path} both describe a dataset. Pass one of them as --data.")
    return configs[0] if configs else None


def _find_datasets_directories() -> list[Path]:
    """Return `datasets_dir` of Ultralytics' settings, followed by its default values."""
    if override := os.environ.get("YOLO_CONFIG_DIR"):
        settings_directories = [Path(override, "Ultralytics"), Path(override)]
    else:
        settings_directories = [user_config_path("Ultralytics", False, roaming=True)]
    directories = []
    for settings_directory in settings_directories:
        for filename in ("settings.json", "settings.yaml"):
            with suppress(OSError, yaml.YAMLError, RecursionError, KeyError, TypeError, ValueError):
                settings = yaml.safe_load((settings_directory / filename).read_bytes())
                directories.append(Path(settings["datasets_dir"]))
    return [*directories, Path("datasets"), Path("../datasets")]


def _locate_entry(path: Path, roots: list[Path]) -> Path | None:
    candidates = [path]
    if path.parts[:1] == ("..",):  # Roboflow writes a superfluous leading `..`
        candidates.append(Path(*path.parts[1:]))
    # Darknet's `data/train.txt`, or a notebook's `/content/cells/valid/images`. A bare `images` could be any split.
    suffixes = [suffix for suffix in list_path_suffixes(path) if suffix.suffix or find_split(str(suffix))]
    exact_path = find_existing_path(root / candidate for root in roots for candidate in candidates)
    return exact_path or find_existing_path(root / suffix for root in roots[:-1] for suffix in suffixes)
