"""The `predict` command."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from typer import Argument

import repvit_deploy as api
from repvit_deploy.cli.options import JsonOption, add_option_flags
from repvit_deploy.core.options.predict import PredictOptions


@add_option_flags(PredictOptions)
def run_predict(
    file: Annotated[str, Argument(help="An exported model, or a run directory for its newest export.")],
    inputs: Annotated[list[str], Argument(help="Images, directories of images, videos, camera indices and URLs.")],
    json: JsonOption = None,
    **options: Any,
) -> None:
    """Run an exported model on images, videos, a camera or a stream, and print its predictions."""
    from repvit_deploy.cli import report_paths, terminal
    from repvit_deploy.cli.describe_predictions import describe_predictions

    report_paths.check_report_paths([json], [file, *inputs])
    try:
        with _exit_on_sigterm(), terminal.display_progress() as progress:
            report = api.predict(file, *inputs, json=json, retain_frames=False, progress=progress, **options)
    except BaseException as error:
        if partial_report := getattr(error, "report", None):
            terminal.print_document(describe_predictions(partial_report, options["save"]))
        raise
    terminal.print_document(describe_predictions(report, options["save"]))


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Raise `SystemExit`, so that the summary is printed and the terminal's cursor is restored."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
