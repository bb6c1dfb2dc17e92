"""Select a font for each class name, or transliterate a name that no installed font can draw."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from anyascii import anyascii
from PIL import ImageFont, features

from repvit_deploy.core.installation import has_package

_STYLE_WORDS = ("bold", "italic", "oblique", "thin", "light", "black", "medium", "condensed", "mono")
_PLACEHOLDER_FONT_PREFIX = "lastresort"  # has one box for all the characters of a script
_PROBE_FONT_SIZE = 16
_UNASSIGNED_CHARACTER = "\U0010ffff"
_FONT_SUFFIXES = (".ttf", ".ttc", ".otf")
_FONT_DIRECTORIES = (
    *("/usr/share/fonts", "/usr/local/share/fonts", "~/.local/share/fonts", "~/.fonts"),
    *("/System/Library/Fonts", "/Library/Fonts", "~/Library/Fonts"),
    *("%WINDIR%/Fonts", "%LOCALAPPDATA%/Microsoft/Windows/Fonts"),
)


@dataclass(frozen=True)
class LabelText:
    text: str
    font_path: Path | None  # None for Pillow's built-in font


class LabelFonts:
    """The text and the font with which each of `class_names` is drawn. Different names get different texts."""

    def __init__(self, class_names: Iterable[str]) -> None:
        self.default_font_path = _find_default_font()
        self._labels: dict[str, LabelText] = {}
        pending_texts = {name: _normalize_name(name) for name in class_names}
        required_characters = set("".join(pending_texts.values()))
        default_characters = _find_font_characters(self.default_font_path, required_characters)
        for font_path in self._iterate_font_paths():
            characters = _find_font_characters(font_path, set("".join(pending_texts.values())))
            for name, text in list(pending_texts.items()):
                if characters.issuperset(text) and _is_renderable(text, font_path):
                    self._labels[name] = LabelText(pending_texts.pop(name), font_path)
            if not pending_texts:
                break
        self.transliterated_names = list(pending_texts)

        transliterations = {name: _transliterate_text(text, default_characters) for name, text in pending_texts.items()}
        text_counts = Counter([*transliterations.values(), *(label.text for label in self._labels.values())])
        for name, text in transliterations.items():
            if not text or text_counts[text] > 1:  # such as homophones
                text += "".join(f" U+{ord(character):04X}" for character in name if not character.isascii())
            self._labels[name] = LabelText(text.strip(), self.default_font_path)

    def get_label(self, name: str) -> LabelText:
        """Return the label of `name`. A model without class names has their indices, which any font can draw."""
        return self._labels.get(name, LabelText(name, self.default_font_path))

    def _iterate_font_paths(self) -> Iterator[Path | None]:
        yield self.default_font_path
        yield from list_system_fonts()


@lru_cache(16)
def load_label_fonts(class_names: tuple[str, ...]) -> LabelFonts:
    return LabelFonts(class_names)


@lru_cache(16)
def load_font(path: Path | None, size: int) -> ImageFont.FreeTypeFont:
    font = ImageFont.load_default(size) if path is None else ImageFont.truetype(path, size)
    assert isinstance(font, ImageFont.FreeTypeFont)
    return font


def list_system_fonts() -> list[Path]:
    """Return the installed font files, with regular sans-serif faces first."""

    def get_sort_key(path: Path) -> tuple[bool, bool, Path]:
        name = path.name.lower()
        return any(word in name for word in _STYLE_WORDS), "sans" not in name, path

    directories = [Path(os.path.expanduser(os.path.expandvars(name))) for name in _FONT_DIRECTORIES]  # noqa: PTH111 - Path raises without a home
    paths = [
        path
        for directory in directories
        for path in directory.rglob("*")
        if path.suffix.lower() in _FONT_SUFFIXES and _PLACEHOLDER_FONT_PREFIX not in path.name.lower()
    ]
    return sorted(paths, key=get_sort_key)


def _find_default_font() -> Path | None:
    """Return matplotlib's DejaVu Sans, which has many more characters than Pillow's font, without importing it."""
    if not has_package("matplotlib"):
        return None
    spec = find_spec("matplotlib")
    path = Path(str(spec and spec.origin)).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    return path if path.is_file() else None  # Linux distributions move it


def _find_font_characters(font_path: Path | None, characters: set[str]) -> set[str]:
    """Return those of `characters` that the font does not draw as its placeholder for a missing glyph."""
    with suppress(OSError):  # a corrupt font, or a color font with fixed sizes, has no characters
        font = load_font(font_path, _PROBE_FONT_SIZE).font_variant(layout_engine=ImageFont.Layout.BASIC)
        placeholder = bytes(font.getmask(_UNASSIGNED_CHARACTER))
        return {
            character for character in characters if character == " " or bytes(font.getmask(character)) != placeholder
        }
    return set()


def _normalize_name(name: str) -> str:
    """Compose accents, collapse whitespace, and remove the selector of an emoji's colored form."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\ufe0f", "").split())


def _is_renderable(text: str, font_path: Path | None) -> bool:
    if text.isascii():
        return True
    if any(map(_lacks_text_layout, text)):
        return False
    # Color fonts have fixed sizes, or empty outlines.
    with suppress(OSError):
        return load_font(font_path, _PROBE_FONT_SIZE).getmask(text).getbbox() is not None
    return False


def _lacks_text_layout(character: str) -> bool:
    """Return True if `character` is right-to-left, which Pillow orders and joins only with Raqm and FriBiDi."""
    return unicodedata.bidirectional(character) in ("R", "AL") and not features.check("raqm")


def _transliterate_text(text: str, font_characters: set[str]) -> str:
    return "".join(
        character if character in font_characters and not _lacks_text_layout(character) else anyascii(character)
        for character in text
    )
