"""Without OpenCV, the image operations must give its results. Pillow rounds a uint8 resize differently."""

import cv2
import numpy as np
import pytest

from repvit_deploy.core import image_ops

SIZES = [
    ((720, 1280), (180, 320)),
    ((480, 640), (240, 320)),
    ((333, 500), (426, 640)),
    ((97, 61), (40, 200)),
    ((1, 7), (5, 33)),
    ((3, 1), (1, 1)),
]


@pytest.fixture(autouse=True)
def hide_opencv(monkeypatch):
    monkeypatch.setattr(image_ops, "load_opencv", lambda: None)


@pytest.mark.parametrize("channel_shape", [(), (1,), (3,), (4,)])
@pytest.mark.parametrize("size,new_size", SIZES)
def test_uint8_resize_is_within_one_level_of_opencv(size, new_size, channel_shape):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, *channel_shape), np.uint8)
    expected = cv2.resize(pixels, new_size[::-1]).reshape(*new_size, *channel_shape)
    actual = image_ops.resize_bilinear(pixels, new_size)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert np.abs(actual.astype(int) - expected).max() <= 1


@pytest.mark.parametrize("size,new_size", SIZES)
def test_float32_resize_matches_opencv(size, new_size):
    values = np.random.default_rng(0).random(size, np.float32)
    expected = cv2.resize(values, new_size[::-1])
    np.testing.assert_allclose(image_ops.resize_bilinear(values, new_size), expected, atol=1e-4, strict=True)
