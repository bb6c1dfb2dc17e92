"""The dataset of `--data`: its images, split into calibration and held-out sets, and their labels."""

import math
import os
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from repvit_deploy.core.errors import UserError, escape_newlines
from repvit_deploy.core.files import compute_sha256
from repvit_deploy.core.spec import ModelSpec, ProgressCallback, Size, format_count, ignore_progress
from repvit_deploy.data.dataset_files import find_existing_path, hash_files, list_directory
from repvit_deploy.data.image_decoding import (
    DecodedImage,
    ImageDecodeError,
    decode_pil_image,
    describe_white_levels,
    read_image,
)
from repvit_deploy.data.image_paths import UNDECODABLE_SUFFIXES, list_videos
from repvit_deploy.data.images import PreprocessedImage, preprocess_image
from repvit_deploy.data.layout import DatasetLayout, read_layout
from repvit_deploy.data.time_split import split_frames
from repvit_deploy.data.video_paths import is_video

if TYPE_CHECKING:
    from repvit_deploy.data.video_dataset import VideoFrames

_MAX_CACHED_BYTES = 256 * 2**20
_MIN_IMAGE_COUNT = 20  # fewer cannot be split for validation; beside videos, they are snapshots or thumbnails


@dataclass
class Dataset:
    """`calibration` and `held_out` are disjoint, and shuffled with a fixed seed so that any prefix is a fair sample."""

    source: Path
    calibration: list[Path]
    held_out: list[Path]
    validation: list[Path] = field(default_factory=list)  # for use without calibration: `val`, or else all images
    layout: DatasetLayout = field(default_factory=DatasetLayout)
    skipped: set[Path] = field(default_factory=set)
    corrupt_labels: dict[Path, str] = field(default_factory=dict)  # the label file's error message, by image
    label_notes: list[str] = field(default_factory=list)
    decode_error: str = ""  # the cause for the first image that failed to decode
    white_levels: set[int] = field(default_factory=set)  # inferred for the images that have been read
    video_frames: "VideoFrames | None" = None  # if set, the paths are keys of its store, and are not files
    _fingerprint: str | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def class_names(self) -> dict[int, str]:
        return self.layout.annotations.class_names

    @property
    def keypoint_sigmas(self) -> tuple[float, ...] | None:
        return self.layout.keypoint_sigmas

    def get_notes(self) -> list[str]:
        """Return messages about the splits, images and labels that have been skipped so far."""
        notes = list(dict.fromkeys(self.layout.notes + self.label_notes))
        if self.skipped:
            count = format_count(len(self.skipped), "unreadable image")
            notes.append(f"Skipped {count}, such as {escape_newlines(min(self.skipped))}.")
        if self.decode_error:
            notes.append(self.decode_error)
        notes += describe_white_levels(self.white_levels)
        if self.corrupt_labels:
            count = format_count(len(self.corrupt_labels), "image")
            first_error = self.corrupt_labels[min(self.corrupt_labels)]
            notes.append(f"Excluded {count} from the mAP for a corrupt label: {first_error}.")
        return notes

    def compute_fingerprint(self) -> str:
        """Hash the contents of the images and annotation files, the splits, and the config's other values.

        The hash is independent of file times and of the dataset's location. Only the first call reads the files.
        """
        if self._fingerprint is None:
            paths = self.calibration + self.held_out
            contents = self._hash_images(paths), self.layout.annotations.hash_contents(paths), self.keypoint_sigmas
            directory_names = [path.parent.name for path in paths]
            if len(set(directory_names)) == 1:
                directory_names = []  # only several directories can be a classifier's labels
            inputs = contents, directory_names, len(self.calibration), len(self.validation)
            self._fingerprint = compute_sha256(ascii(inputs).encode())
        return self._fingerprint

    def _hash_images(self, paths: list[Path]) -> list[str | None]:
        if self.video_frames:
            return [compute_sha256(self.video_frames.store.read_bytes(path)) for path in paths]
        return hash_files(paths)

    def read_image(self, path: Path, spec: ModelSpec) -> DecodedImage:
        if self.video_frames:
            return decode_pil_image(self.video_frames.store.open_image(path), spec)
        return read_image(path, spec)

    def load_preprocessed_images(
        self, paths: Iterable[Path], spec: ModelSpec, size: Size | None = None
    ) -> Iterator[PreprocessedImage]:
        for path, pixels in self.load_images(paths, spec):
            yield preprocess_image(pixels, spec, size or spec.imgsz, path)

    def load_images(self, paths: Iterable[Path], spec: ModelSpec) -> Iterator[tuple[Path, np.ndarray]]:
        """Yield the pixels of each decodable image of `paths`, and add the others to `skipped`."""
        for path in paths:
            try:
                image = self.read_image(path, spec)
            except ImageDecodeError as error:
                self.skipped.add(path)
                self.decode_error = self.decode_error or str(error)
                continue
            if image.white_level:
                self.white_levels.add(image.white_level)
            yield path, image.pixels


class DatasetSubset:
    """A reiterable sequence of preprocessed images, which is cached in memory if it is small."""

    def __init__(self, dataset: Dataset, paths: list[Path], spec: ModelSpec) -> None:
        self.paths = paths
        self._dataset = dataset
        self._spec = spec
        self._cached_images: list[PreprocessedImage] | None = None

    def __iter__(self) -> Iterator[PreprocessedImage]:
        if self._cached_images is None:
            images = self._dataset.load_preprocessed_images(self.paths, self._spec)
            if len(self.paths) * math.prod(self._spec.imgsz) * self._spec.channels > _MAX_CACHED_BYTES:
                return images
            self._cached_images = list(images)
        return iter(self._cached_images)


def open_dataset(source: Path, progress: ProgressCallback = ignore_progress) -> Dataset:
    if not find_existing_path([source]):
        raise UserError(f"--data {source} does not exist.")
    if source.is_file() and is_video(source):
        return _open_video_dataset(source, [source], [], progress)
    layout = read_layout(source)
    image_count = len(layout.image_paths)
    if source.is_dir() and image_count < _MIN_IMAGE_COUNT and not _has_labels(layout):
        if video_paths := list_videos(source):
            notes = [f"Used the videos in {source}, and ignored its {format_count(image_count, 'image')}."]
            return _open_video_dataset(source, video_paths, notes if image_count else [], progress)
    elif video_paths := list(filter(is_video, list_directory(source))):
        layout.notes.append(
            f"Used the images in {source}, and ignored videos such as {escape_newlines(video_paths[0].name)}."
        )
    return _open_image_dataset(source, layout)


def _has_labels(layout: DatasetLayout) -> bool:
    return any(map(layout.annotations.has_labels, layout.image_paths))


def _open_video_dataset(source: Path, video_paths: list[Path], notes: list[str], progress: ProgressCallback) -> Dataset:
    from repvit_deploy.data.video_dataset import sample_videos  # slow: imports FFmpeg

    video_frames = sample_videos(video_paths, progress)
    training_paths, held_out_paths = split_frames(video_frames.frames, len(video_paths))
    if not held_out_paths:
        count = format_count(len(video_frames.frames), "distinct frame")
        raise UserError(f"--data {source} is too short to be split by time: it has {count}.")
    summary = (
        f"Sampled {len(training_paths)} training and {len(held_out_paths)} held-out frames "
        f"from {format_count(len(video_paths), 'video')}, split by time."
    )
    layout = DatasetLayout(notes=[summary, *notes, *video_frames.notes])
    return Dataset(source, training_paths, held_out_paths, held_out_paths, layout, video_frames=video_frames)


def _open_image_dataset(source: Path, layout: DatasetLayout) -> Dataset:
    train_paths, val_paths, test_paths = (layout.splits[split] for split in ("train", "val", "test"))
    if not val_paths and (not train_paths or any(map(layout.annotations.has_labels, test_paths))):
        val_paths = test_paths
    undecodable_paths = {path for path in train_paths + val_paths if path.suffix.lower() in UNDECODABLE_SUFFIXES}
    val_paths = [path for path in val_paths if path not in undecodable_paths]
    train_paths = _exclude_paths([path for path in train_paths if path not in undecodable_paths], val_paths)
    random.Random(0).shuffle(train_paths)
    random.Random(0).shuffle(val_paths)

    if train_paths and val_paths:
        calibration, held_out = train_paths, val_paths
    else:
        all_paths = train_paths + val_paths
        calibration, held_out = all_paths[1::2], all_paths[::2]
    if not held_out:
        message = f"--data {source} contains no images."
        if undecodable_paths:
            suffixes = ", ".join(sorted({path.suffix for path in undecodable_paths}))
            message += f" Convert its {suffixes} files to JPEG."
        raise UserError(message)
    return Dataset(source, calibration, held_out, val_paths or train_paths, layout, undecodable_paths)


def _exclude_paths(paths: list[Path], excluded_paths: list[Path]) -> list[Path]:
    """Compare the paths after their symlinks are resolved."""
    resolve_directory = cache(Path.resolve)

    def resolve_file(path: Path) -> Path:
        return Path(os.path.realpath(path)) if path.is_symlink() else resolve_directory(path.parent) / path.name

    excluded_targets = set(map(resolve_file, excluded_paths))
    return [path for path in paths if not excluded_targets or resolve_file(path) not in excluded_targets]
