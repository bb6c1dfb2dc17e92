"""A tiny detector and a tiny classifier, trained on generated shapes, so that tests use real accuracy budgets."""

import json
import os
import shutil
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from helpers import create_bn, create_conv, create_tiny_yolo, save_yolo
from PIL import Image
from torch import nn

from repvit_deploy.demo.shapes import CLASS_NAMES, generate_scenes
from repvit_deploy.demo.training import create_image_batch, train_model


@dataclass(frozen=True)
class TrainedModel:
    checkpoint_path: Path
    data: Path  # a data.yaml
    images: Path  # the same images without labels


def load_shared_model(name, train, tmp_path_factory):
    """Call `train` in only one xdist worker. Each worker gets a copy, because Ultralytics writes beside the labels."""
    directory = tmp_path_factory.mktemp(name)
    if "PYTEST_XDIST_WORKER" not in os.environ:
        return train(directory)
    shared_directory = tmp_path_factory.getbasetemp().parent / name
    index_path = shared_directory.with_suffix(".json")
    with FileLock(shared_directory.with_suffix(".lock")):
        if not index_path.exists():
            paths = astuple(train(directory))
            shutil.copytree(directory, shared_directory)
            index_path.write_text(json.dumps([str(path.relative_to(directory)) for path in paths]))
    shutil.copytree(shared_directory, directory, dirs_exist_ok=True)
    return TrainedModel(*(directory / path for path in json.loads(index_path.read_text())))


def save_dataset(directory, size, counts):
    for seed, (split, count) in enumerate(counts.items(), start=1):
        for name in ("images", "labels", "unlabelled"):
            (directory / name / split).mkdir(parents=True)
        for index, (pixels, rows) in enumerate(generate_scenes(count, size, seed)):
            for name in ("images", "unlabelled"):
                Image.fromarray(pixels).save(directory / name / split / f"{index}.png")
            np.savetxt(directory / "labels" / split / f"{index}.txt", rows, "%g")
    (directory / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {CLASS_NAMES}")
    return directory / "data.yaml", directory / "unlabelled"


def train_detector(directory):
    from ultralytics.cfg import get_cfg

    model = create_tiny_yolo(calibrated=False)
    original_args, model.args, model.names = model.args, get_cfg(), CLASS_NAMES

    def compute_loss(examples):
        rows = torch.from_numpy(np.concatenate([rows for _, rows in examples]))
        image_indices = torch.tensor([index for index, (_, labels) in enumerate(examples) for _ in labels])
        return model(
            {"img": create_image_batch(examples), "cls": rows[:, :1], "bboxes": rows[:, 1:], "batch_idx": image_indices}
        )[0].sum()

    train_model(model, generate_scenes(600, 64, seed=0), compute_loss, 400)
    model.args, model.criterion = original_args, None
    return TrainedModel(
        save_yolo(model, directory / "detector.pt"), *save_dataset(directory, 64, {"train": 48, "val": 80})
    )


def train_classifier(directory):
    torch.manual_seed(0)
    layers = [
        layer
        for c_in in (3, 16, 16, 16)
        for layer in (create_conv(c_in, 16, stride=2, bias=False), create_bn(16), nn.SiLU())
    ]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3))

    def compute_loss(examples):
        return nn.functional.cross_entropy(
            model(create_image_batch(examples)), torch.tensor([int(r[0, 0]) for _, r in examples])
        )

    torch.save(
        {"model": train_model(model, generate_scenes(400, 32, seed=0), compute_loss, 150), "imgsz": 32},
        directory / "classifier.pt",
    )
    return TrainedModel(directory / "classifier.pt", *save_dataset(directory, 32, {"train": 100, "val": 140}))
