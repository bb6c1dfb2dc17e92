"""The command-line application: its commands, its error messages and its exit codes."""

import io
import re
import sys
import traceback
from typing import Annotated

from typer import Exit, Option, Typer

import repvit_deploy as api
from repvit_deploy.cli.commands import bench, compare, doctor, export, fuse, gate, inspect, optimize, predict
from repvit_deploy.cli.repeated_options import StrictCommand
from repvit_deploy.cli.streams import flush_stream, print_line
from repvit_deploy.core.errors import DeployError, UserError, summarize_error
from repvit_deploy.core.installation import explain_import_error
from repvit_deploy.core.process import configure_process

app = Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
_INTERNAL_ERROR_EXIT_CODE = 4  # an uncaught exception would exit with 1, which means that a check failed
_TRACEBACK_FRAME_COUNT = 8


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_line(f"repvit-deploy {api.__version__}", sys.stdout)
        raise Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Fuse, verify, export and benchmark YOLO26, RepViT and CSP models."""


app.command("fuse", cls=StrictCommand)(fuse.run_fuse)
app.command("export", cls=StrictCommand)(export.run_export)
app.command("optimize", cls=StrictCommand)(optimize.run_optimize)
app.command("predict", cls=StrictCommand)(predict.run_predict)
app.command("bench", cls=StrictCommand)(bench.run_bench)
app.command("gate", cls=StrictCommand)(gate.run_gate)
app.command("inspect", cls=StrictCommand)(inspect.run_inspect)
app.command("compare", cls=StrictCommand)(compare.run_compare)
app.command("doctor", cls=StrictCommand)(doctor.run_doctor)


def run_cli(arguments: list[str] | None = None) -> int:
    """Run the command in `arguments`, by default `sys.argv`, and return its exit code."""
    try:
        app(arguments, prog_name="repvit-deploy")
    except SystemExit as exit_request:
        return int(exit_request.code or 0)
    except Exception as error:
        from repvit_deploy.cli.terminal import print_error

        message, exit_code = _describe_error(error)
        print_error(message)
        return exit_code
    return 0


def _describe_error(error: Exception) -> tuple[str, int]:
    """Return the message and the exit code for `error`."""
    error = explain_import_error(error, "This command") or error
    if isinstance(error, DeployError):
        return str(error), error.exit_code
    if isinstance(error, OSError):
        return re.sub(r"^\[Errno \d+\] ", "", str(error)), UserError.exit_code
    if isinstance(error, MemoryError):
        return "Out of memory. Lower --batch or --imgsz.", UserError.exit_code
    frames = "".join(traceback.format_tb(error.__traceback__)[-_TRACEBACK_FRAME_COUNT:])
    message = f"Internal error in repvit-deploy; please report it.\n{frames}{summarize_error(error)}"
    return message, _INTERNAL_ERROR_EXIT_CODE


def main() -> None:
    configure_process(sys.argv[1:2] in (["fuse"], ["export"], ["optimize"]))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    exit_code = run_cli()
    flush_stream(sys.stdout)
    flush_stream(sys.stderr)
    sys.exit(exit_code)
