"""python -m repvit_deploy.demo DIRECTORY: write best.pt, its code as detector.py, and data.yaml with its images."""

import shutil
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
import yaml
from PIL import Image

from repvit_deploy.demo import detector
from repvit_deploy.demo.shapes import CLASS_NAMES, Scene, generate_scenes
from repvit_deploy.demo.training import compute_detection_loss, train_model

_INPUT_SIZE = 128
_IMAGE_SCALE = 3  # Like photos, the saved images are larger than the model's input.


def create_demo(directory: Path, steps: Annotated[int, typer.Option(min=10)] = 400) -> None:
    """Train a small detector on generated images, and save it with a dataset in a new directory."""
    if directory.exists():
        raise typer.BadParameter(f"{directory} already exists. Name a new directory.")
    print(f"Training a small detector on generated shapes for {steps} steps ...", flush=True)
    torch.manual_seed(0)
    model = detector.Detector(CLASS_NAMES)
    training_scenes = [_downsample_scene(scene) for scene in _generate_large_scenes(500, seed=0)]
    train_model(model, training_scenes, partial(compute_detection_loss, model), steps)
    for seed, split in enumerate(("train", "val"), start=1):
        _save_split(directory, split, seed)
    dataset_config = {"train": "images/train", "val": "images/val", "names": CLASS_NAMES}
    (directory / "data.yaml").write_text(yaml.safe_dump(dataset_config))
    shutil.copy(detector.__file__, directory)
    torch.save({"model": model, "train_args": {"imgsz": _INPUT_SIZE}}, directory / "best.pt")
    print(f"Wrote best.pt, detector.py and data.yaml to {directory}")


def _generate_large_scenes(count: int, seed: int) -> list[Scene]:
    return generate_scenes(count, _INPUT_SIZE * _IMAGE_SCALE, seed, cell_size=128, shape_count=4)


def _downsample_scene(scene: Scene) -> Scene:
    """Resize to `_INPUT_SIZE` by taking the center pixel of each block. The normalized labels stay valid."""
    pixels, labels = scene
    centers = slice(_IMAGE_SCALE // 2, None, _IMAGE_SCALE)
    return pixels[centers, centers].copy(), labels


def _save_split(directory: Path, split: str, seed: int) -> None:
    image_directory = directory / "images" / split
    label_directory = directory / "labels" / split
    image_directory.mkdir(parents=True)
    label_directory.mkdir(parents=True)
    for index, (pixels, labels) in enumerate(_generate_large_scenes(100, seed)):
        Image.fromarray(pixels).save(image_directory / f"{index}.jpg", quality=95)
        np.savetxt(label_directory / f"{index}.txt", labels, "%g")


if __name__ == "__main__":
    typer.run(create_demo)
