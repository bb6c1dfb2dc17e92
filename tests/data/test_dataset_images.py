"""Calibration and evaluation decode images as `predict` does."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from repvit_deploy import UserError
from repvit_deploy.core.spec import ModelSpec, Preprocessing, Shape
from repvit_deploy.data.dataset import open_dataset
from repvit_deploy.data.samples import create_sample_inputs


def load_sample_batch(channels, image_loader):
    spec = ModelSpec(
        "other", (8, 8), batch=2, channels=channels, image_loader=image_loader, preprocessing=Preprocessing("letterbox")
    )
    dataset = open_dataset(Path())
    (batch,) = create_sample_inputs(spec, dataset, [Shape(2, (8, 8))]).batches
    return sorted(np.round(255 * batch[:, :, 0, 0]).tolist()), dataset


def test_dataset_feeds_pages_and_bgra_in_training_order():
    cv2.imwrite("a.png", np.tile(np.uint8([1, 2, 3, 4]), (8, 8, 1)))
    cv2.imwritemulti("b.tif", [np.full((8, 8), value, np.uint8) for value in (5, 6, 7, 8)])
    assert load_sample_batch(4, "opencv")[0] == [[1, 2, 3, 4], [5, 6, 7, 8]]
    with pytest.raises(UserError, match="4 channels, and the model takes 5"):
        load_sample_batch(5, "opencv")


def test_dataset_scales_each_16_bit_image_independently():
    cv2.imwrite("dark.png", np.full((8, 8), 1000, np.uint16))
    cv2.imwrite("bright.png", np.full((8, 8), 60000, np.uint16))
    cv2.imwrite("signed.tif", np.full((8, 8), -1, np.float32))
    assert load_sample_batch(1, "opencv")[0] == [[3], [234]]
    values, dataset = load_sample_batch(1, "unknown")
    assert values == [[233], [249]]
    assert all(text in " ".join(dataset.get_notes()) for text in ("1023, 65535", "negative values"))
