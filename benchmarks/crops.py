"""Train a timm classifier for the optimize benchmark, on object crops from a detection dataset."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image

from repvit_deploy.data.dataset import open_dataset
from repvit_deploy.data.yolo_labels import YoloAnnotations

CROP_SIZE = 96
MAX_CROPS_PER_CLASS = 300
STEP_COUNT = 200
BATCH_SIZE = 16


def save_object_crops(image_paths: list[Path], output_directory: Path) -> None:
    """Save a square crop around each labeled box, in one subdirectory per class."""
    class_counts: Counter[int] = Counter()
    annotations = YoloAnnotations()
    for image_path in image_paths:
        image = Image.open(image_path).convert("RGB")
        for label, x, y, width, height in np.loadtxt(annotations.find_label_file(image_path), ndmin=2):
            class_id = int(label)
            class_counts[class_id] += 1
            if class_counts[class_id] > MAX_CROPS_PER_CLASS:
                continue
            radius = max(width * image.width, height * image.height, 16) * 0.75
            center_x = x * image.width
            center_y = y * image.height
            crop = image.crop((center_x - radius, center_y - radius, center_x + radius, center_y + radius))
            class_directory = output_directory / str(class_id)
            class_directory.mkdir(parents=True, exist_ok=True)
            crop.resize((CROP_SIZE, CROP_SIZE)).save(class_directory / f"{class_counts[class_id]}.png")


def create_crop_classifier(
    model_name: str, detection_data_path: Path, work_directory: Path
) -> tuple[Path, Path, dict[str, Any]]:
    """Train `model_name` unless its checkpoint exists. Return the checkpoint, its data.yaml and its load options."""
    checkpoint_path = work_directory / f"{model_name}.pt"
    crop_directory = work_directory / "crops"
    data_path = crop_directory / "data.yaml"
    if not checkpoint_path.exists():
        dataset = open_dataset(detection_data_path)
        save_object_crops(dataset.calibration, crop_directory / "train")
        save_object_crops(dataset.held_out, crop_directory / "val")
        data_path.write_text("train: train\nval: val\n")
        torch.manual_seed(0)
        model = timm.create_model(model_name, num_classes=len(dataset.class_names))
        model = train_classifier(model, sorted((crop_directory / "train").rglob("*.png")))
        torch.save(model.state_dict(), checkpoint_path)
    return checkpoint_path, data_path, {"arch": model_name, "imgsz": CROP_SIZE, "normalize": "none", "task": "classify"}


def train_classifier(model: torch.nn.Module, image_paths: list[Path]) -> torch.nn.Module:
    images = torch.from_numpy(np.stack([Image.open(path) for path in image_paths])).permute(0, 3, 1, 2) / 255
    labels = torch.tensor([int(path.parent.name) for path in image_paths])
    optimizer = torch.optim.AdamW(model.to(memory_format=torch.channels_last).parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=STEP_COUNT)
    for step in range(STEP_COUNT):
        indices = torch.randint(len(image_paths), (BATCH_SIZE,))
        brightness = torch.empty(BATCH_SIZE, 1, 1, 1).uniform_(0.6, 1.1)
        batch = images[indices].rot90(step % 4, (2, 3)) * brightness
        torch.nn.functional.cross_entropy(model(batch), labels[indices], label_smoothing=0.05).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return model.to(memory_format=torch.contiguous_format).eval()
