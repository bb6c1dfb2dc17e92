"""The paths at which `predict --save` writes: a different one for each input, on any file system."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.report_files import require_replaceable_image


def get_output_paths(image_paths: list[Path], output_directory: Path) -> dict[Path, Path]:
    """Map each image to a JPEG path that mirrors its path relative to the common parent of `image_paths`."""
    _require_directory(output_directory)
    absolute_paths = [Path(os.path.abspath(path)) for path in image_paths]  # noqa: PTH100 - do not resolve symlinks
    common_parent = os.path.commonpath([path.parent for path in absolute_paths])
    mirrored_paths = [output_directory / path.relative_to(common_parent) for path in absolute_paths]
    stem_counts = Counter(_get_collision_key(path.with_suffix("")) for path in mirrored_paths)
    used_keys = {_get_collision_key(directory) for path in mirrored_paths for directory in path.parents}
    resolved_inputs = {path.resolve() for path in image_paths}
    output_paths = {}
    for image_path, mirrored_path in zip(image_paths, mirrored_paths, strict=True):
        has_unique_stem = stem_counts[_get_collision_key(mirrored_path.with_suffix(""))] == 1
        candidates = _iterate_candidate_paths(mirrored_path, has_unique_stem)
        output_path = next(path for path in candidates if _get_collision_key(path) not in used_keys)
        if output_path.resolve() in resolved_inputs:
            raise UserError(f"--save would overwrite the input {output_path}. Choose another directory.")
        require_replaceable_image(output_path)
        used_keys.add(_get_collision_key(output_path))
        output_paths[image_path] = output_path
    return output_paths


def get_video_output_paths(stems: list[str], input_paths: list[Path], output_directory: Path) -> list[Path]:
    """Return an MP4 path for each of `stems`, with a number if the stem repeats. None is one of `input_paths`."""
    _require_directory(output_directory)
    output_paths: dict[str, Path] = {}
    for stem in stems:
        candidates = (
            output_directory / (f"{stem}-{number}.mp4" if number > 1 else f"{stem}.mp4") for number in count(1)
        )
        output_path = next(path for path in candidates if _get_collision_key(path) not in output_paths)
        if output_path.exists() and any(map(output_path.samefile, input_paths)):
            raise UserError(f"--save would overwrite the input {output_path}. Choose another directory.")
        output_paths[_get_collision_key(output_path)] = output_path
    return list(output_paths.values())


def _require_directory(output_directory: Path) -> None:
    if output_directory.exists() and not output_directory.is_dir():
        raise UserError(f"--save takes a directory, but {output_directory} is a file.")


def _iterate_candidate_paths(path: Path, has_unique_stem: bool) -> Iterator[Path]:
    if has_unique_stem:
        yield path.with_suffix(".jpg")
    yield path.with_name(f"{path.name}.jpg")
    for number in count(2):
        yield path.with_name(f"{path.name}-{number}.jpg")


def _get_collision_key(path: Path) -> str:
    """Ignore case and the composition of accents, as the file systems of macOS do."""
    return unicodedata.normalize("NFD", str(path)).casefold()
