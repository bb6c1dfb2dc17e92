"""Terminal output. Text is never interpreted as markup, and a pipe receives no styles."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from repvit_deploy.cli.streams import print_line, redirect_to_null_device
from repvit_deploy.core.spec import ProgressCallback

_CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
# A CI runner executes `::name::` at the start of a line, and `##[name]` anywhere, as a command.
_CI_COMMAND_PATTERN = re.compile(r"^\s*::|##(?=(vso|teamcity)?\[)", re.MULTILINE)
_PIPE_WIDTH = 1000  # in characters, so that tables in a log do not wrap


@dataclass(frozen=True)
class Table:
    """A table that renders to the terminal, to Markdown and to HTML."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: Sequence[int] = (0,)  # indices of the left-aligned columns; the others hold numbers


Document = list[str | Table]


class _PipeTolerantConsole(Console):
    def on_broken_pipe(self) -> None:
        """Discard further output. The base class exits with code 1, which here means that a check failed."""
        redirect_to_null_device(self.file)


def replace_control_characters(text: str) -> str:
    return _CONTROL_CHARACTER_PATTERN.sub("\ufffd", text)


def _sanitize_text(text: str) -> str:
    """Replace the control characters in `text`, and break each CI command with a zero-width space."""
    printable_text = replace_control_characters(text)
    return _CI_COMMAND_PATTERN.sub(lambda match: f"{match[0][:-1]}\u200b{match[0][-1]}", printable_text)


def _create_console(use_stderr: bool = False) -> Console:
    stream = sys.stderr if use_stderr else sys.stdout
    width = None if stream is not None and stream.isatty() else _PIPE_WIDTH
    return _PipeTolerantConsole(stderr=use_stderr, markup=False, highlight=False, emoji=False, width=width)


def print_document(document: Document) -> None:
    """Print `document` to stdout, with one blank line before and after each table."""
    console = _create_console()
    is_after_table = False
    for element in document:
        if isinstance(element, str):
            console.print(_sanitize_text(element), soft_wrap=not console.is_terminal)
        else:
            if not is_after_table:
                console.print()
            console.print(_create_rich_table(element, console.is_terminal))
            console.print()
        is_after_table = isinstance(element, Table)


def _create_rich_table(table: Table, is_terminal: bool) -> RichTable:
    rich_table = RichTable(
        box=box.SIMPLE_HEAD if is_terminal else None,
        padding=0 if is_terminal else (0, 1),
        pad_edge=False,
        show_edge=False,
    )
    for index, header in enumerate(table.headers):
        if index in table.text_columns:
            rich_table.add_column(_sanitize_text(header), overflow="fold")
            continue
        # On a terminal the header of a numeric column wraps, which leaves more width for the text columns.
        header_lines = header.split() if is_terminal else [header]
        width = max(len(text) for text in (*header_lines, *(row[index] for row in table.rows)))
        rich_table.add_column(_sanitize_text(header), justify="right", overflow="fold", width=width)
    for row in table.rows:
        rich_table.add_row(*(_sanitize_text(cell) for cell in row))
    return rich_table


def print_error(message: str) -> None:
    print_line(f"Error: {_sanitize_text(message)}", sys.stderr)


@contextmanager
def display_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that reports each step on stderr: as a spinner on a terminal, and otherwise as a line."""
    console = _create_console(use_stderr=True)
    if not console.is_terminal:
        yield lambda step: console.print(f"{_sanitize_text(step)} ...")
        return
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True) as spinner:
        task_id = spinner.add_task("Starting", total=None)
        yield lambda step: spinner.update(task_id, description=_sanitize_text(step))
