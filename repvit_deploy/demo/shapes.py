"""Generate labeled images of discs, squares and rings."""

import numpy as np
from PIL import Image, ImageDraw

CLASS_NAMES = {0: "disc", 1: "square", 2: "ring"}
_CLASS_COLORS = (220, 70, 60), (70, 200, 90), (80, 110, 230)

type Scene = tuple[np.ndarray, np.ndarray]  # HWC pixels, and YOLO labels: rows of (class, x, y, width, height)


def generate_scenes(count: int, size: int, seed: int, cell_size: int = 32, shape_count: int = 3) -> list[Scene]:
    """Return `count` square scenes. Each shape lies in its own grid cell, so that no shapes overlap."""
    generator = np.random.default_rng(seed)
    cell_origins = [(x, y) for x in range(0, size, cell_size) for y in range(0, size, cell_size)]
    scenes = []
    for _ in range(count):
        occupied_origins = generator.permutation(cell_origins)[:shape_count]
        scenes.append(_draw_scene(generator, size, cell_size, occupied_origins))
    return scenes


def _draw_scene(generator: np.random.Generator, size: int, cell_size: int, cell_origins: np.ndarray) -> Scene:
    background_color = tuple(map(int, generator.integers(10, 110, 3)))
    image = Image.new("RGB", (size, size), background_color)
    canvas = ImageDraw.Draw(image)
    labels = []
    for left, top in cell_origins:
        class_id = int(generator.integers(len(CLASS_NAMES)))
        shape_size = int(generator.integers(cell_size // 2, cell_size * 7 // 8))
        x = left + generator.integers(cell_size - shape_size)
        y = top + generator.integers(cell_size - shape_size)
        color = tuple(map(int, _CLASS_COLORS[class_id] + generator.integers(-25, 25, 3)))
        box = [x, y, x + shape_size - 1, y + shape_size - 1]
        if CLASS_NAMES[class_id] == "square":
            canvas.rectangle(box, color)
        else:
            fill_color = color if CLASS_NAMES[class_id] == "disc" else None
            canvas.ellipse(box, fill_color, color, width=cell_size // 8)
        center_x = (x + shape_size / 2) / size
        center_y = (y + shape_size / 2) / size
        labels.append([class_id, center_x, center_y, shape_size / size, shape_size / size])
    pixels = np.asarray(image) + generator.normal(0, 4, (size, size, 3))
    return pixels.clip(0, 255).astype(np.uint8), np.array(labels, np.float32)
