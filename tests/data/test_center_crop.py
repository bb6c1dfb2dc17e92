"""The resize and crop of a classifier give the same pixels as torchvision, timm and OpenCV."""

import itertools

import cv2
import numpy as np
import pytest
from PIL import Image
from torchvision import transforms

from repvit_deploy.core.spec import CenterCrop, ModelSpec, Preprocessing
from repvit_deploy.data.images import create_input_batch, preprocess_image
from repvit_deploy.frontend.checkpoint.timm_config import create_timm_preprocessing

IMAGE_SIZES = [(1, 1), (5, 90), (32, 32), (33, 47), (47, 33), (40, 43), (40, 45), (101, 64), (120, 213)]


def generate_noise(size, channel_count=3):
    return np.random.default_rng(size).integers(256, size=(*size, channel_count), dtype=np.uint8)


def create_spec(preprocessing, size):
    return ModelSpec("classify", size, preprocessing=preprocessing)


def crop_pixels(pixels, crop):
    spec = create_spec(Preprocessing.from_center_crop(crop), crop.crop_size)
    return preprocess_image(pixels, spec, spec.imgsz).pixels


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"])
def test_pixels_equal_torchvision(interpolation):
    for resize_size, crop_size in itertools.product([32, 37, 29, (32, 32), (41, 30)], [(32, 32), (24, 31)]):
        resize = transforms.Resize(resize_size, transforms.InterpolationMode(interpolation))
        mode, size = ("center", (resize_size, resize_size)) if isinstance(resize_size, int) else ("squash", resize_size)
        for pixels in map(generate_noise, IMAGE_SIZES):
            expected = transforms.CenterCrop(crop_size)(resize(Image.fromarray(pixels)))
            actual = crop_pixels(pixels, CenterCrop(mode, size, crop_size, interpolation))
            np.testing.assert_array_equal(actual, np.asarray(expected))


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_input_equals_timm(crop_mode):
    from timm.data import create_transform

    settings = itertools.product([(32, 32), (24, 40)], [0.875, 0.95, 1.0, 1.15], ["bilinear", "bicubic"])
    for size, crop_fraction, interpolation in settings:
        config = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.25), "interpolation": interpolation}
        config |= {"crop_pct": crop_fraction, "crop_mode": crop_mode}
        spec = create_spec(create_timm_preprocessing(config, size), size)
        transform = create_transform((3, *size), **config)
        for pixels in map(generate_noise, IMAGE_SIZES):
            actual = create_input_batch([preprocess_image(pixels, spec, size)], spec)[0]
            np.testing.assert_allclose(actual, transform(Image.fromarray(pixels)), atol=1e-5)


def test_square_crop_matches_opencv_within_rounding():
    pixels = generate_noise((60, 101))
    expected = cv2.resize(pixels[:, 20:80], (32, 32))
    actual = crop_pixels(pixels, CenterCrop("square", (32, 32), (32, 32), antialias=False))
    assert np.abs(actual.astype(int) - expected).max() <= 1


@pytest.mark.parametrize("channel_count", [2, 4, 5])
def test_channels_are_resized_independently(channel_count):
    pixels = generate_noise((50, 70), channel_count)
    crop = CenterCrop("center", (36, 36), (32, 32), "bicubic")
    expected = [crop_pixels(pixels[..., [index]], crop) for index in range(channel_count)]
    np.testing.assert_array_equal(crop_pixels(pixels, crop), np.dstack(expected))


def test_extreme_aspect_ratio_does_not_resize_the_whole_image():
    pixels = np.zeros((2, 2_000_000, 1), np.uint8)  # resized, it would take 50 GB
    pixels[:, 999_990:1_000_010] = 200
    assert (crop_pixels(pixels, CenterCrop("center", (224, 224), (224, 224))) == 200).all()
