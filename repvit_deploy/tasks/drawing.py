"""Draw a prediction on a BGR image. For speed on video, only the affected regions are converted for Pillow."""

import colorsys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import Size
from repvit_deploy.data.frames import convert_channel_count
from repvit_deploy.tasks.boxes import convert_rotated_to_polygons
from repvit_deploy.tasks.label_fonts import load_font, load_label_fonts
from repvit_deploy.tasks.pose import MIN_VISIBLE_SCORE
from repvit_deploy.tasks.prediction import Prediction

Color = tuple[int, int, int]
_MASK_OPACITY = 110  # of 255
_WHITE = (255, 255, 255)
_MAX_COORDINATE = 2**24  # Pillow draws at 32-bit integer coordinates


def create_background(image: np.ndarray, size: Size) -> np.ndarray:
    """Return a BGR copy of a gray, BGR or BGRA `image` of `size`, or of the first channel of any other."""
    if image.dtype != np.uint8 or image.ndim > 3 or image.shape[:2] != size:
        raise UserError(f"Expected a uint8 image of {size[0]}x{size[1]}, got {image.dtype} of shape {image.shape}.")
    pixels = np.atleast_3d(image)
    if pixels.shape[2] == 3:
        return pixels.copy()
    return convert_channel_count(pixels if pixels.shape[2] == 4 else pixels[..., :1], 3)


def draw_prediction(pixels: np.ndarray, prediction: Prediction) -> None:
    """Draw in place on `pixels`, a BGR array. Lines and text scale with its size."""
    line_width = max(round(max(pixels.shape[:2]) / 400), 2)
    font_size = max(round(max(pixels.shape[:2]) / 55), 11)
    polygons = _get_polygons(prediction)
    class_ids = prediction.class_ids.tolist()
    indices = range(len(prediction))[::-1]  # the best detection is drawn last, on top
    if prediction.instance_masks is not None:
        for index in indices:
            region, mask = prediction.instance_masks.decode_region(index)
            _tint_pixels(pixels[region], mask, get_class_color(class_ids[index]))
    for index in indices:
        color = get_class_color(class_ids[index])
        if prediction.rotated_boxes is None:
            _draw_rectangle(pixels, polygons[index], color, line_width)
        else:
            _draw_polygon(pixels, polygons[index], color, line_width)
        if prediction.keypoints is not None:
            _draw_keypoints(pixels, prediction.keypoints[index], color, 2 * line_width)
    for index in indices:
        label = _render_label(prediction, class_ids[index], prediction.scores[index], font_size)
        x, y = min(polygons[index].tolist(), key=lambda corner: corner[::-1])
        _paste_label(pixels, label, x, y - len(label))
    for line_index, class_score in enumerate(prediction.find_top_classes()):
        label = _render_label(prediction, class_score.class_id, class_score.score, font_size)
        if line_index * len(label) < len(pixels):
            _paste_label(pixels, label, 0, line_index * len(label))


def get_class_color(class_id: int) -> Color:
    """Return a BGR color. The hue advances by the golden ratio, which separates the colors of any few classes."""
    red, green, blue = colorsys.hsv_to_rgb((0.6 + 0.618 * class_id) % 1, 0.9, 0.7)
    return int(255 * blue), int(255 * green), int(255 * red)


def _get_polygons(prediction: Prediction) -> np.ndarray:
    if prediction.rotated_boxes is not None:
        return _round_coordinates(convert_rotated_to_polygons(prediction.rotated_boxes))
    return _round_coordinates(prediction.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]])


def _round_coordinates(points: np.ndarray) -> np.ndarray:
    return np.nan_to_num(points).clip(-_MAX_COORDINATE, _MAX_COORDINATE).round().astype(np.int32, order="C")


def _tint_pixels(pixels: np.ndarray, mask: np.ndarray, color: Color) -> None:
    if mask.size:
        image = Image.fromarray(pixels)
        image.paste(color, mask=Image.fromarray(mask * np.uint8(_MASK_OPACITY)))
        pixels[...] = np.asarray(image)


def _draw_rectangle(pixels: np.ndarray, corners: np.ndarray, color: Color, line_width: int) -> None:
    (left, top), _, (right, bottom), _ = (corners - line_width // 2).clip(min=0).tolist()
    region = pixels[top : bottom + line_width, left : right + line_width]
    region[:line_width] = region[-line_width:] = region[:, :line_width] = region[:, -line_width:] = color


def _draw_polygon(pixels: np.ndarray, corners: np.ndarray, color: Color, line_width: int) -> None:
    with _edit_region(pixels, corners, line_width) as (draw, points):
        draw.line([*points, *points[:2]], color, line_width, joint="curve")


def _draw_keypoints(pixels: np.ndarray, keypoints: np.ndarray, color: Color, radius: int) -> None:
    if keypoints.shape[1] > 2:
        keypoints = keypoints[keypoints[:, 2] >= MIN_VISIBLE_SCORE]
    if len(keypoints):
        with _edit_region(pixels, _round_coordinates(keypoints[:, :2]), radius) as (draw, points):
            for x, y in points:
                draw.ellipse((x - radius, y - radius, x + radius, y + radius), color, _WHITE)


@contextmanager
def _edit_region(
    pixels: np.ndarray, points: np.ndarray, margin: int
) -> Iterator[tuple[ImageDraw.ImageDraw, list[tuple[int, int]]]]:
    """Yield a drawing context for the region around `points`, and the points relative to that region."""
    max_point = pixels.shape[1] - 1, pixels.shape[0] - 1
    left, top = (points.min(axis=0) - margin).clip(0, max_point).tolist()
    right, bottom = (points.max(axis=0) + margin).clip(0, max_point).tolist()
    region = pixels[top : bottom + 1, left : right + 1]
    image = Image.fromarray(region)
    yield ImageDraw.Draw(image), [(x - left, y - top) for x, y in points.tolist()]
    region[...] = np.asarray(image)


def _render_label(prediction: Prediction, class_id: int, score: float, font_size: int) -> np.ndarray:
    """The score is rendered separately: the name's font may have no digits, and its script may be right-to-left."""
    fonts = load_label_fonts(prediction.class_names)
    label = fonts.get_label(prediction.get_class_name(class_id))
    color = get_class_color(class_id)
    name_pixels = _render_text(label.text, label.font_path, font_size, color)
    return np.hstack([name_pixels, _render_text(f"{score:.2f}", fonts.default_font_path, font_size, color)])


@lru_cache(1024)
def _render_text(text: str, font_path: Path | None, font_size: int, color: Color) -> np.ndarray:
    font = load_font(font_path, font_size)
    margin = font_size // 5
    image = Image.new("RGB", (round(font.getlength(text)) + 2 * margin, round(1.4 * font_size)), color)
    ImageDraw.Draw(image).text((margin, 1.05 * font_size), text, _WHITE, font, anchor="ls")
    return np.asarray(image)


def _paste_label(pixels: np.ndarray, label: np.ndarray, left: int, top: int) -> None:
    """Paste `label`, shifted if necessary to stay inside the image."""
    left = max(min(left, pixels.shape[1] - label.shape[1]), 0)
    top = max(min(top, len(pixels) - 1), 0)
    region = pixels[top : top + label.shape[0], left : left + label.shape[1]]
    region[...] = label[: region.shape[0], : region.shape[1]]
