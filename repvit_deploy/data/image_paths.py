"""List the images of a directory or of a list file, and the videos of a directory."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from repvit_deploy.core.errors import UserError
from repvit_deploy.data.dataset_files import find_existing_path, list_path_suffixes, parse_path, read_lines
from repvit_deploy.data.video_paths import is_video

UNDECODABLE_SUFFIXES = {".heic", ".heif", ".dng"}  # listed as images, so that they are reported as skipped
_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".jp2"}
_IMAGE_SUFFIXES |= {".ppm", ".pgm", ".pfm", *UNDECODABLE_SUFFIXES}


def list_images(source: Path) -> list[Path]:
    """Return the sorted image paths of `source`: a directory tree, a .txt list, or one image."""
    if source.is_dir():
        return sort_paths(filter(is_image, _walk_files(source)))
    if source.suffix.lower() == ".txt":
        return sort_paths(_read_image_list(source))
    if not is_image(source):
        raise UserError(
            f"--data takes a directory, a video, a data.yaml, an obj.data or a COCO JSON file, "
            f"and {source} is none of these."
        )
    return [source]


def list_videos(directory: Path) -> list[Path]:
    """Return the sorted videos of a directory tree. A GIF in it is more probably a still image."""
    paths = filter(is_video, _walk_files(directory))
    return sort_paths(path for path in paths if path.suffix.lower() != ".gif" and path.is_file())


def sort_paths(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: path.parts)  # tuples compare much faster than paths


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _IMAGE_SUFFIXES


def _walk_files(root: Path) -> Iterator[Path]:
    visited_directories = set()  # prevents symlink cycles
    for directory_name, subdirectories, filenames in os.walk(root, followlinks=True):
        directory = Path(directory_name)
        visited_directories.add(directory.resolve())
        subdirectories[:] = [
            name
            for name in subdirectories
            if not name.startswith(".") and (directory / name).resolve() not in visited_directories
        ]
        yield from (directory / name for name in filenames if not name.startswith("."))


def _read_image_list(list_path: Path) -> Iterator[Path]:
    """Yield each path relative to the list file, or else to the working directory, or else without its prefix."""
    directory = list_path.parent
    for path in filter(is_image, map(parse_path, read_lines(list_path))):
        image_path = find_existing_path([directory / path, path])
        # CVAT prefixes each path with `data/`, and absolute paths are often those of another machine.
        image_path = image_path or find_existing_path(directory / suffix for suffix in list_path_suffixes(path))
        yield image_path or directory / path
