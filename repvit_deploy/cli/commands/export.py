"""The `export` command."""

from typing import Annotated, Any

from typer import Argument

import repvit_deploy as api
from repvit_deploy.cli.options import VerboseOption, add_option_flags
from repvit_deploy.core.options.export import ExportOptions


@add_option_flags(ExportOptions)
def run_export(
    source: Annotated[
        str | None, Argument(help="A checkpoint, a run or an ONNX file. By default, the last run.")
    ] = None,
    verbose: VerboseOption = False,
    **options: Any,
) -> None:
    """Write a verified ONNX file or TensorRT engine."""
    from repvit_deploy.cli import describe_run, terminal

    with terminal.display_progress() as progress:
        run = api.export_model(source, progress=progress, **options)
    terminal.print_document(describe_run.describe_exported_run(run, verbose))
