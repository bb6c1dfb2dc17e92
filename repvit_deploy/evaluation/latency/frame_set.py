"""The frames of an end-to-end measurement. They are stored in files, so that every process times the same pixels."""

import tempfile
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from repvit_deploy.core.errors import UserError, escape_newlines
from repvit_deploy.core.files import compute_file_sha256, compute_sha256
from repvit_deploy.core.image_ops import resize_bilinear
from repvit_deploy.core.records import Record
from repvit_deploy.core.spec import MAX_PIXELS, Letterbox, ModelSpec, Size
from repvit_deploy.data.dataset import Dataset
from repvit_deploy.data.frames import convert_decoded_image
from repvit_deploy.data.images import generate_synthetic_image
from repvit_deploy.inference.model_file import ModelFile
from repvit_deploy.storage.reports import FrameDescription

_DEFAULT_FRAME_SIZE = (720, 1280)
_MAX_FRAME_COUNT = 16
_SYNTHETIC_FRAME_COUNT = 4
_SYNTHETIC_IMAGE_SIZE = (360, 640)


class FrameSet(Record):
    description: FrameDescription
    paths: dict[int, Path]  # by channel count: a .npy file of N x H x W x C uint8 pixels, in OpenCV's channel order
    notes: list[str] = []

    def load_frames(self, channel_count: int) -> list[np.ndarray]:
        return list(np.load(self.paths[channel_count]))


def create_frame_set(
    model_files: Sequence[ModelFile], requested_size: Size | None, dataset: Dataset | None, directory: Path
) -> FrameSet:
    """Write the frames for `model_files` below `directory`: validation images of `dataset`, or else synthetic ones."""
    specs = [model_file.require_spec() for model_file in model_files]
    size = resolve_frame_size(model_files, requested_size)
    max_count = min(_MAX_FRAME_COUNT, max(MAX_PIXELS // (size[0] * size[1]), 1))
    specs_by_channel_count = {spec.channels: spec for spec in specs}
    if dataset:
        frames, source_ids = _read_frames(dataset, specs_by_channel_count.values(), size, max_count)
        notes = dataset.get_notes()
    else:
        seeds = range(min(max_count, _SYNTHETIC_FRAME_COUNT))
        frames = {count: [_generate_frame(seed, count, size) for seed in seeds] for count in specs_by_channel_count}
        source_ids = [f"synthetic {seed}" for seed in seeds]
        notes = []
        if any(spec.is_detector for spec in specs):
            notes.append("The frames are synthetic. Post-processing depends on the detections: pass images as --data.")

    frame_directory = Path(tempfile.mkdtemp(dir=directory))
    paths = {channel_count: frame_directory / f"{channel_count}.npy" for channel_count in frames}
    for channel_count, path in paths.items():
        np.save(path, frames[channel_count])
    description = FrameDescription(
        size=size,
        count=len(source_ids),
        data=escape_newlines(dataset.source).encode(errors="replace").decode() if dataset else None,
        sha256=compute_sha256(" ".join(source_ids).encode()),
    )
    return FrameSet(description=description, paths=paths, notes=notes + _describe_other_frame_sizes(model_files, size))


def has_letterbox(model_file: ModelFile) -> bool:
    """Return True for a file exported with --frame. Its input has the frame size, to which --imgsz does not apply."""
    return model_file.spec is not None and model_file.spec.letterbox is not None


def compute_resized_size(spec: ModelSpec, frame_size: Size) -> Size:
    """Return the size at which the network receives a frame of `frame_size`, without any padding."""
    if spec.letterbox and spec.letterbox.image_size == frame_size:
        return spec.letterbox.content_size
    size = spec.letterbox.content_size if spec.letterbox else spec.imgsz
    if spec.preprocessing.resize_method == "letterbox":
        return Letterbox.fit_image(frame_size, size).content_size
    return size


def resolve_frame_size(model_files: Iterable[ModelFile], requested_size: Size | None) -> Size:
    """Return `requested_size`, else the --frame that any of `model_files` was exported with, else 720p."""
    if requested_size:
        return requested_size
    specs = [model_file.require_spec() for model_file in model_files]
    sizes = sorted({spec.letterbox.image_size for spec in specs if spec.letterbox})
    if len(sizes) > 1:
        size_names = " and ".join(f"{height}x{width}" for height, width in sizes)
        raise UserError(f"The files were exported for frames of {size_names}. Select one size with --frame.")
    return sizes[0] if sizes else _DEFAULT_FRAME_SIZE


def _describe_other_frame_sizes(model_files: Iterable[ModelFile], frame_size: Size) -> list[str]:
    notes = []
    for model_file in model_files:
        letterbox = model_file.require_spec().letterbox
        if letterbox and letterbox.image_size != frame_size:
            height, width = letterbox.image_size
            notes.append(f"{model_file.name} was exported with --frame {height}x{width}, so it resizes frames twice.")
    return notes


def _read_frames(
    dataset: Dataset, specs: Iterable[ModelSpec], size: Size, max_count: int
) -> tuple[dict[int, list[np.ndarray]], list[str]]:
    """Return the frames by channel count, and the hash of each frame's image file."""
    frames: dict[int, list[np.ndarray]] = {}
    used_paths: list[Path] = []
    for spec in specs:
        images = islice(dataset.load_images(used_paths or dataset.validation, spec), max_count)
        frames_by_path = {
            path: _resize_to_cover(convert_decoded_image(pixels, spec).get_pixels(), size) for path, pixels in images
        }
        if len(frames_by_path) < max(len(used_paths), 1):
            message = f"The images in {dataset.source} cannot be read as frames with {spec.channels} channels."
            raise UserError("\n".join([message, *dataset.get_notes()]))
        used_paths = list(frames_by_path)
        frames[spec.channels] = list(frames_by_path.values())
    return frames, [compute_file_sha256(path) for path in used_paths]


def _generate_frame(seed: int, channel_count: int, size: Size) -> np.ndarray:
    return _resize_to_cover(generate_synthetic_image(seed, channel_count, _SYNTHETIC_IMAGE_SIZE).pixels, size)


def _resize_to_cover(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Crop the center of `pixels` to the aspect ratio of `size`, and resize it. Stretching would lose detections."""
    crop = Letterbox.fit_image(size, (pixels.shape[0], pixels.shape[1]))
    height, width = crop.content_size
    content = pixels[crop.top : crop.top + height, crop.left : crop.left + width]
    return resize_bilinear(content, size)
