"""The default SOURCE of a command."""

import sys

from repvit_deploy.cli.streams import print_line
from repvit_deploy.core.errors import escape_newlines


def select_last_run() -> str:
    """Print and return the directory of the last run, which is the default SOURCE."""
    from repvit_deploy.workflows.source import resolve_source

    run_directory = resolve_source(None).name
    print_line(f"Using the last run: {escape_newlines(run_directory)}", sys.stdout)
    return run_directory
