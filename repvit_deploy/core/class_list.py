"""Parse the value of `--classes`, and resolve it to class indices."""

import csv
import difflib
import re
import unicodedata
from collections.abc import Sequence
from numbers import Integral

from repvit_deploy.core.errors import UserError, escape_newlines

ClassList = tuple[int | str, ...]  # an integer is an index; a string is a name or an index

_MAX_LISTED_NAME_COUNT = 10
_MAX_LISTED_NAME_LENGTH = 100
_INDEX_PREFIX = "index:"
_NAME_PREFIX = "name:"


def parse_class_list(value: object) -> ClassList | None:
    """Parse "dog,person", with CSV quoting, or one index, or a sequence of names and indices."""
    if value is None:
        return None
    if isinstance(value, str):
        try:
            (value,) = csv.reader([value], skipinitialspace=True)
        except csv.Error as error:
            raise UserError("--classes takes one line of names or indices, separated by commas.") from error
    entries = value if isinstance(value, list | tuple | range) else [value]
    class_list: list[int | str] = []
    for entry in entries:
        if isinstance(entry, str) and entry.strip():
            class_list.append(entry)
        elif isinstance(entry, Integral) and not isinstance(entry, bool):
            class_list.append(int(entry))
        else:
            raise UserError(f"--classes takes a list of names or indices, such as dog,person, and has {entry!r}.")
    return tuple(class_list)


def resolve_class_list(class_list: ClassList, class_names: Sequence[str], class_count: int) -> tuple[int, ...]:
    """Return the index of each entry, in the order of `class_list`. `class_names` may be empty."""
    class_ids: list[int] = []
    for entry in class_list:
        class_id = entry if isinstance(entry, int) else _resolve_text(entry, class_names, class_count)
        if not 0 <= class_id < class_count:
            raise UserError(f"--classes: the model has no class {class_id}. Its indices are 0 to {class_count - 1}.")
        if class_id in class_ids:
            name = f" ({format_class_names([class_names[class_id]])})" if class_names else ""
            raise UserError(f"--classes lists class {class_id}{name} twice.")
        class_ids.append(class_id)
    return tuple(class_ids)


def normalize_class_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def format_class_names(names: Sequence[str]) -> str:
    return ", ".join(escape_newlines(name[:_MAX_LISTED_NAME_LENGTH]) for name in names[:_MAX_LISTED_NAME_COUNT])


def _resolve_text(text: str, class_names: Sequence[str], class_count: int) -> int:
    index = _parse_index(text)
    matching_ids = _find_class_ids(text, class_names)
    if not matching_ids and text.startswith(_INDEX_PREFIX):
        index = _parse_index(text.removeprefix(_INDEX_PREFIX))
    if not matching_ids and text.startswith(_NAME_PREFIX):
        matching_ids = _find_class_ids(text.removeprefix(_NAME_PREFIX), class_names)
    if not matching_ids:
        if index is None:
            raise _create_unknown_name_error(text, class_names)
        return index
    if len(matching_ids) > 1:
        indices = ", ".join(map(str, matching_ids))
        raise UserError(f"--classes: '{format_class_names([text])}' is the name of classes {indices}. Pass an index.")
    if index is not None and 0 <= index < class_count and index != matching_ids[0]:
        raise UserError(
            f"--classes: {index} is ambiguous, because it is an index and also the name of class {matching_ids[0]}. "
            f"Pass {_INDEX_PREFIX}{index} or {_NAME_PREFIX}{text.strip()}."
        )
    return matching_ids[0]


def _parse_index(text: str) -> int | None:
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text.strip()) else None


def _find_class_ids(name: str, class_names: Sequence[str]) -> list[int]:
    """Return the classes that are spelled as `name`, or else those that differ only in case and separators."""
    exact_ids = [class_id for class_id, class_name in enumerate(class_names) if class_name == name]
    if exact_ids or _parse_index(name) is not None:  # normalization would remove the sign of a number
        return exact_ids or [class_id for class_id, other in enumerate(class_names) if other == name.strip()]
    normalized_name = normalize_class_name(name)
    return [class_id for class_id, other in enumerate(class_names) if normalize_class_name(other) == normalized_name]


def _create_unknown_name_error(name: str, class_names: Sequence[str]) -> UserError:
    message = f"--classes: the model has no class named '{format_class_names([name])}'."
    if not class_names:
        return UserError(f"{message} The checkpoint has no class names, so pass indices.")
    for class_id, class_name in enumerate(class_names):
        if normalize_class_name(name) in map(normalize_class_name, class_name.split(",")):
            return UserError(
                f"{message} Class {class_id} is '{format_class_names([class_name])}': "
                "pass its index, or enclose a name that has a comma in double quotes."
            )
    if similar_names := difflib.get_close_matches(name[:_MAX_LISTED_NAME_LENGTH], class_names):
        return UserError(f"{message} Similar names: {format_class_names(similar_names)}.")
    return UserError(f"{message} Its {len(class_names)} classes start with {format_class_names(class_names)}.")
