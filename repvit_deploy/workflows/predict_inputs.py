"""Sort the inputs of `predict` into images and videos, and assign each its output path."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.installation import require_package
from repvit_deploy.core.urls import parse_url, redact_url
from repvit_deploy.data.image_paths import is_image, list_images
from repvit_deploy.data.video_paths import is_video
from repvit_deploy.inference.annotation_paths import get_output_paths, get_video_output_paths
from repvit_deploy.inference.video_sources import VideoSource, is_video_source, parse_camera_index

_MAX_URL_STEM_LENGTH = 60


@dataclass
class ImageInput:
    source: Path | np.ndarray | Image.Image
    name: str
    is_required: bool = True  # False for a file in a directory, which is skipped if it cannot be decoded
    output_path: Path | None = None


@dataclass
class VideoInput:
    source: VideoSource
    name: str  # without credentials
    output_stem: str
    output_path: Path | None = None


def collect_inputs(
    sources: tuple[Any, ...], output_directory: Path | None
) -> tuple[list[ImageInput], list[VideoInput]]:
    """Expand the directories in `sources`, and remove duplicates."""
    if not sources:
        raise UserError("predict requires at least one image, directory of images, video, camera index or URL.")
    images: dict[Path | int, ImageInput] = {}
    videos: dict[VideoSource, VideoInput] = {}
    for index, source in enumerate(sources):
        if isinstance(source, np.ndarray | Image.Image):
            images[index] = ImageInput(source, f"image-{index}")
        elif not is_video_source(source):
            raise UserError(
                f"Expected a path, an array, a PIL image, a camera index or a URL, got {type(source).__name__}. "
                "Unpack a list with *, or pass an iterable of frames to Predictor.predict_stream."
            )
        elif video := _create_video_input(source):
            videos[video.source] = video
        elif Path(source).is_dir():
            for path in _list_input_images(Path(source), output_directory):
                images.setdefault(path, ImageInput(path, str(path), is_required=False))
        else:
            path = Path(source)
            if not path.exists():
                raise UserError(f"{path} does not exist.")
            if not is_image(path):
                raise UserError(f"{path} is not an image file, a video or a directory.")
            images[path] = ImageInput(path, str(path))
    image_inputs, video_inputs = list(images.values()), list(videos.values())
    if output_directory:
        _assign_image_outputs(image_inputs, output_directory)
        _assign_video_outputs(video_inputs, output_directory)
    return image_inputs, video_inputs


def _create_video_input(source: VideoSource) -> VideoInput | None:
    camera_index = parse_camera_index(source)
    if camera_index is not None:
        return VideoInput(camera_index, f"camera {camera_index}", f"camera-{camera_index}")
    url = parse_url(source)
    if url and not url.startswith("file://"):
        name = redact_url(url)
        location = PurePosixPath(name.partition("://")[2])
        words = re.findall(r"\w+", location.stem if is_video(Path(location)) else str(location))
        return VideoInput(url, name, "-".join(words)[:_MAX_URL_STEM_LENGTH] or "stream")
    path = Path(url.removeprefix("file://") if url else str(source))
    if is_video(path) and path.exists() and not path.is_dir():
        return VideoInput(path, str(path), path.stem)
    return None


def _list_input_images(directory: Path, output_directory: Path | None) -> list[Path]:
    """List the images in `directory`, except those that an earlier call saved in a nested `output_directory`."""
    image_paths = list_images(directory)
    if output_directory and directory.resolve() in output_directory.resolve().parents:
        image_paths = [path for path in image_paths if output_directory.resolve() not in path.resolve().parents]
    if not image_paths:
        advice = " Pass each video as its own argument." if any(map(is_video, directory.iterdir())) else ""
        raise UserError(f"{directory} contains no images.{advice}")
    return image_paths


def _assign_image_outputs(images: list[ImageInput], output_directory: Path) -> None:
    if not images:
        return
    file_paths = [image.source for image in images if isinstance(image.source, Path)]
    # An image in memory is named as if it were a file next to the others.
    parent = file_paths[0].parent if file_paths else Path()
    paths = [image.source if isinstance(image.source, Path) else parent / image.name for image in images]
    output_paths = get_output_paths(paths, output_directory)
    for image, path in zip(images, paths, strict=True):
        image.output_path = output_paths[path]


def _assign_video_outputs(videos: list[VideoInput], output_directory: Path) -> None:
    if not videos:
        return
    require_package("av", "Saving a video")
    from repvit_deploy.inference.video_writer import require_replaceable_video

    input_paths = [video.source for video in videos if isinstance(video.source, Path)]
    output_paths = get_video_output_paths([video.output_stem for video in videos], input_paths, output_directory)
    for video, output_path in zip(videos, output_paths, strict=True):
        require_replaceable_video(output_path)
        video.output_path = output_path
