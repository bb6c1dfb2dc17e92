"""Image files decode to the pixels that the training loader gave, or are rejected with the cause."""

import struct
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from ultralytics.utils.patches import imread

from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data import image_decoding
from repvit_deploy.data.image_decoding import ImageDecodeError, read_image

SPEC = ModelSpec("other", (8, 8))
ORIENTATION_ENTRY = struct.pack("<HHII", 274, 3, 1, 6)


def generate_pixels(channel_count, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max + 1, (12, 16, channel_count), dtype)


def decode_pixels(path, channels=3, image_loader="unknown"):
    return read_image(Path(path), replace(SPEC, channels=channels, image_loader=image_loader)).pixels


def assert_matches_ultralytics(path, channels, tolerance=0):
    expected = imread(path, {1: cv2.IMREAD_GRAYSCALE, 3: cv2.IMREAD_COLOR}.get(channels, cv2.IMREAD_UNCHANGED))
    if channels == 3:
        expected = expected[..., ::-1]
    actual = decode_pixels(path, channels, "opencv")
    assert (actual.shape, actual.dtype) == (expected.shape, np.uint8)
    assert np.abs(actual.astype(int) - expected).max() <= tolerance


def write_pages(path, pixels):
    assert cv2.imwritemulti(path, list(pixels.transpose(2, 0, 1).copy()))
    return path


def write_tiff(path, data, size, tags):
    """Write an uncompressed TIFF with one strip. `tags` maps each tag number to one 16-bit value."""
    tags = {256: size[1], 257: size[0], 273: 8, 278: size[0], 279: len(data), **tags}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, tags[tag]) for tag in sorted(tags))
    header = b"II*\0" + struct.pack("<I", 8 + len(data))
    Path(path).write_bytes(header + data + struct.pack("<H", len(tags)) + entries + bytes(4))
    return path


def create_exif(*entries):
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [2, 4, 5, 10])
def test_tiff_pages_are_channels_in_file_order(channels, dtype):
    pixels = generate_pixels(channels, dtype)
    path = write_pages("a.tiff", pixels)
    assert_matches_ultralytics(path, channels)
    np.testing.assert_allclose(decode_pixels(path, channels), pixels / (np.iinfo(dtype).max / 255), atol=0.51)


@pytest.mark.parametrize("channels", [1, 3])
def test_gray_and_color_models_get_the_first_page(channels):
    assert_matches_ultralytics(write_pages("a.tif", generate_pixels(3)), channels)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("stored_channels,channels", [(1, 1), (1, 3), (3, 3), (4, 3), (4, 4)])
def test_yolo_models_get_the_pixels_of_ultralytics(stored_channels, channels, suffix, dtype):
    cv2.imwrite(f"a.{suffix}", generate_pixels(stored_channels, dtype) // 16)  # a dark image is not brightened
    assert_matches_ultralytics(f"a.{suffix}", channels)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("extra_sample", [0, 1, 2], ids=["unspecified", "associated", "unassociated"])
def test_fourth_tiff_band_is_retained(extra_sample, dtype):
    pixels = generate_pixels(4, dtype)
    path = write_tiff(
        "a.tif", pixels.tobytes(), (12, 16), {258: 8 * pixels.itemsize, 262: 2, 277: 4, 338: extra_sample}
    )
    assert_matches_ultralytics(path, 4)
    assert_matches_ultralytics(path, 3)
    np.testing.assert_array_equal(decode_pixels(path, 4), pixels >> (8 * pixels.itemsize - 8))


def test_12_bit_tiff_is_scaled_by_its_declared_range():
    path = write_tiff("a.tif", bytes.fromhex("100080") * 4, (2, 4), {258: 12, 262: 1, 277: 1})
    assert decode_pixels(path, 1)[0, :, 0].tolist() == [16, 8, 16, 8]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix,channels", [("png", 3), ("png", 4), ("tif", 3), ("tif", 4), ("jpg", 3)])
def test_orientation_matches_ultralytics(suffix, channels, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(generate_pixels(channels)).save(f"a.{suffix}", exif=exif)
    assert_matches_ultralytics(f"a.{suffix}", channels)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    "exif,quarter_turns",
    [
        pytest.param(create_exif(ORIENTATION_ENTRY, struct.pack("<HHI4s", 282, 2, 3, b"72")), -1, id="mistyped tag"),
        pytest.param(create_exif(struct.pack("<HHII", 271, 2, 20, 9999), ORIENTATION_ENTRY), -1, id="invalid offset"),
        pytest.param(create_exif(ORIENTATION_ENTRY, struct.pack("<HHII", 34665, 4, 1, 9999)), -1, id="invalid IFD"),
        pytest.param(create_exif(ORIENTATION_ENTRY, ORIENTATION_ENTRY)[:-10], -1, id="truncated after orientation"),
        pytest.param(create_exif(struct.pack("<HHI4s", 274, 2, 2, b"6")), -1, id="ASCII orientation"),
        pytest.param(b"Exif\0\0MM\0*" + struct.pack(">IHHHIH6x", 8, 1, 274, 3, 1, 8), 1, id="big-endian"),
        pytest.param(create_exif(struct.pack("<HHII", 274, 3, 1, 99)), 0, id="undefined orientation"),
        pytest.param(create_exif(ORIENTATION_ENTRY)[:-10], 0, id="truncated orientation"),
        pytest.param(b"Exif\0\0not a TIFF header", 0, id="no header"),
    ],
)
def test_malformed_exif_gives_the_readable_orientation(exif, quarter_turns, suffix):
    image = Image.fromarray(generate_pixels(3))
    image.save(f"clean.{suffix}")
    image.save(f"a.{suffix}", exif=exif)
    np.testing.assert_array_equal(
        decode_pixels(f"a.{suffix}"), np.rot90(decode_pixels(f"clean.{suffix}"), quarter_turns)
    )


def test_unusual_pixel_formats_match_ultralytics():
    image = Image.fromarray(generate_pixels(3))
    image.quantize(16).save("palette.png", transparency=bytes(range(0, 256, 16)))
    Image.fromarray(generate_pixels(2)).save("gray-alpha.png")
    image.convert("1").save("binary.png")
    image.save("animated.png", save_all=True, append_images=[image.rotate(180)])
    image.convert("CMYK").save("cmyk.jpg")
    for path in ("palette.png", "gray-alpha.png", "binary.png", "animated.png"):
        assert_matches_ultralytics(path, 3)
    for path in ("palette.png", "gray-alpha.png"):
        assert_matches_ultralytics(path, 4)
    assert_matches_ultralytics("cmyk.jpg", 3, tolerance=1)  # OpenCV divides by 256, and Pillow by 255


@pytest.mark.parametrize(
    "suffix,convert_pixels,white_level",
    [
        ("tif", lambda pixels: (pixels / 255).astype(np.float32), 1),
        ("tif", lambda pixels: pixels.astype(np.float32), 255),
        ("png", lambda pixels: np.round(pixels * (4095 / 255)).astype(np.uint16), 4095),
        ("pgm", lambda pixels: np.round(pixels * (16383 / 255)).astype(np.int32), 16383),
        ("png", lambda pixels: pixels.astype(np.uint16) * 257, None),
    ],
)
def test_other_models_get_the_white_level_of_each_file(suffix, convert_pixels, white_level):
    pixels = generate_pixels(1)
    Image.fromarray(convert_pixels(pixels[..., 0])).save(f"a.{suffix}")
    image = read_image(Path(f"a.{suffix}"), replace(SPEC, channels=1))
    np.testing.assert_array_equal(image.pixels, pixels)
    assert image.white_level == white_level


def test_dark_8_bit_image_saved_with_16_bits_is_not_brightened():
    pixels = generate_pixels(1) // 64
    cv2.imwrite("a.png", pixels.astype(np.uint16) * 257)
    np.testing.assert_array_equal(decode_pixels("a.png", 1), pixels)


@pytest.mark.parametrize("value", [-1, np.nan, np.inf, 70000])
def test_values_without_a_white_level_are_rejected(value):
    Image.fromarray(np.float32([[value, 1]])).save("a.tif")
    with pytest.raises(ImageDecodeError, match=r"a\.tif .* NaN, negative values or values above 65535"):
        decode_pixels("a.tif")


def test_wrong_channel_count_is_rejected():
    cv2.imwrite("color.png", generate_pixels(3))
    write_pages("pages.tif", generate_pixels(6))
    assert cv2.imwritemulti("pyramid.tif", [np.zeros((size, size), np.uint8) for size in (8, 4)])
    for path, channels, reason in [
        ("color.png", 4, "3 channels, and the model takes 4"),
        ("color.png", 5, "3 channels, and the model takes 5"),
        ("pages.tif", 4, "6 channels, and the model takes 4"),
        ("pyramid.tif", 2, "page 2 differs from page 1"),
    ]:
        with pytest.raises(ImageDecodeError, match=reason):
            decode_pixels(path, channels, "opencv")


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "bmp"])
def test_empty_and_truncated_files_are_rejected(suffix):
    path = Path(f"a.{suffix}")
    Image.fromarray(generate_pixels(3).repeat(4, 0)).save(path)
    content = path.read_bytes()
    for length, reason in [(0, "is empty"), (10, "cannot be decoded"), (len(content) * 3 // 4, "cannot be decoded")]:
        path.write_bytes(content[:length])
        with pytest.raises(ImageDecodeError, match=reason):
            decode_pixels(path)


@pytest.mark.parametrize("pillow_limit", [Image.MAX_IMAGE_PIXELS, None])  # Ultralytics can disable Pillow's check
def test_pixel_limit_is_checked_on_the_header(pillow_limit, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillow_limit)
    Path("a.pgm").write_bytes(b"P5 14000 14000 255\n")
    with pytest.raises(ImageDecodeError, match="over the limit of 178,956,970 pixels"):
        decode_pixels("a.pgm")


def test_pixel_limit_counts_all_pages(monkeypatch):
    monkeypatch.setattr(image_decoding, "MAX_IMAGE_PIXELS", 12 * 16 * 4)
    assert decode_pixels(write_pages("a.tif", generate_pixels(4)), 4).shape == (12, 16, 4)
    with pytest.raises(ImageDecodeError, match="over the limit"):
        decode_pixels(write_pages("a.tif", generate_pixels(5)), 5)
