"""`predict --save`: one path for each input, true colors, and legible class names."""

import io
from pathlib import Path

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from PIL import Image, features

from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data.frames import convert_decoded_image
from repvit_deploy.inference.annotation import describe_transliteration, encode_jpeg
from repvit_deploy.inference.annotation_paths import get_output_paths
from repvit_deploy.tasks import label_fonts
from repvit_deploy.tasks.label_fonts import LabelFonts, LabelText
from repvit_deploy.tasks.prediction import Prediction


@pytest.fixture(autouse=True)
def system_fonts(monkeypatch):
    """The list of installed fonts, which starts empty."""
    font_paths = []
    monkeypatch.setattr(label_fonts, "list_system_fonts", lambda: font_paths)
    return font_paths


def write_font(path, characters, has_outlines=True):
    pen = TTGlyphPen(None)
    if has_outlines:
        pen.moveTo((0, 0))
        pen.lineTo((500, 700))
        pen.lineTo((1000, 0))
        pen.closePath()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "triangle"])
    builder.setupCharacterMap(dict.fromkeys(map(ord, characters), "triangle"))
    builder.setupGlyf({"triangle": pen.glyph(), ".notdef": TTGlyphPen(None).glyph()})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "triangle": (1000, 0)})
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Test", "styleName": "Regular"})
    builder.save(path)
    return Path(path)


def render_jpeg(pixels, class_names=("a",), probabilities=None, image_loader="opencv"):
    """Annotate `pixels`, which are in the network's channel order."""
    spec = ModelSpec("classify", (8, 8), head="classifier", channels=pixels.shape[2], image_loader=image_loader)
    prediction = Prediction(convert_decoded_image(pixels, spec), class_names, probabilities=probabilities)
    return encode_jpeg(prediction.draw_annotations())


@pytest.mark.parametrize(
    "input_names,expected_names",
    [
        (["a.png", "b/a.png"], ["a.jpg", "b/a.jpg"]),
        (["a.jpg", "a.png", "a.png.jpg"], ["a.jpg.jpg", "a.png.jpg", "a.png.jpg.jpg"]),
        (["A.png", "a.PNG", "a.png"], ["A.png.jpg", "a.PNG-2.jpg", "a.png-3.jpg"]),
        (["\u00e9.png", "e\u0301.png"], ["\u00e9.png.jpg", "e\u0301.png-2.jpg"]),
        (["a.png", "a.jpg/b.png"], ["a.png.jpg", "a.jpg/b.jpg"]),
    ],
)
def test_each_input_has_its_own_output_path(input_names, expected_names):
    output_paths = get_output_paths([Path("in", name) for name in input_names], Path("out"))
    assert list(output_paths.values()) == [Path("out", name) for name in expected_names]


def test_different_class_names_are_drawn_differently():
    names = ("гайка", "шайба", "μήλο", "σύκο", "café", "cafè", "قط", "كل", "他", "她", "고양", "강아", "🚗", "🚌")
    names += ("\ue000", "\ue001")  # private use
    pixels = np.zeros((32, 256, 3), np.uint8)
    # Each rotation of the names draws another one as class 0, in the same color.
    jpegs = {render_jpeg(pixels, names[index:] + names[:index], np.ones(1)) for index in range(len(names))}
    assert len(jpegs) == len(names)
    assert "Transliterated" in describe_transliteration(names)[0]


def test_only_names_without_a_font_are_transliterated(monkeypatch):
    monkeypatch.setattr(features, "check", lambda feature: False)  # no right-to-left layout
    expected_texts = {
        "гайка": "гайка",
        "cafe\u0301\n2": "café 2",
        "螺母 é": "LuoMu é",
        "🚗": ":red_car:",
        "他": "Ta U+4ED6",
        "她": "Ta U+5979",
        "قط": "qt",
    }
    fonts = LabelFonts(expected_texts)
    assert {name: fonts.get_label(name).text for name in expected_texts} == expected_texts


def test_name_gets_the_installed_font_that_can_draw_it(system_fonts):
    Path("corrupt.ttf").write_text("not a font")
    system_fonts += [Path("corrupt.ttf"), write_font("partial.ttf", "螺"), write_font("empty.ttf", "螺母", False)]
    system_fonts.append(write_font("complete.ttf", "螺母"))
    fonts = LabelFonts(["螺母", "nut"])
    assert fonts.get_label("螺母") == LabelText("螺母", Path("complete.ttf"))
    assert fonts.get_label("nut").font_path == fonts.default_font_path and not fonts.transliterated_names


@pytest.mark.parametrize(
    "channel_values,image_loader,expected_color",
    [
        ([200, 100, 0], "opencv", [200, 100, 0]),
        ([200, 100, 0, 50], "opencv", [0, 100, 200]),
        ([200, 100, 0, 50], "unknown", [200, 100, 0]),
        ([200, 100, 0, 50, 9], "opencv", [200, 200, 200]),
    ],
)
def test_background_has_the_colors_of_the_file(channel_values, image_loader, expected_color):
    pixels = np.tile(np.uint8(channel_values), (8, 8, 1))
    jpeg = render_jpeg(pixels, image_loader=image_loader)
    assert Image.open(io.BytesIO(jpeg)).getpixel((4, 4)) == pytest.approx(expected_color, abs=2)


def test_image_longer_than_the_jpeg_limit_is_downscaled():
    jpeg = render_jpeg(np.zeros((2, 70000, 3), np.uint8))
    assert Image.open(io.BytesIO(jpeg)).width == 65500
