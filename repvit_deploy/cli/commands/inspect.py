"""The `inspect` command."""

from typing import Annotated, Any

from typer import Argument

import repvit_deploy as api
from repvit_deploy.cli.last_run import select_last_run
from repvit_deploy.cli.options import JsonOption, add_option_flags
from repvit_deploy.core.options.measurement import InspectOptions


@add_option_flags(InspectOptions)
def run_inspect(
    checkpoint: Annotated[str | None, Argument(help="A checkpoint, a run directory or a model YAML.")] = None,
    json: JsonOption = None,
    **options: Any,
) -> None:
    """Show each layer's cost, folds and anomalies."""
    from repvit_deploy.cli import describe_model, report_paths, terminal

    checkpoint = checkpoint or select_last_run()
    report_paths.check_report_paths([json], [checkpoint, options["data"]])
    with terminal.display_progress() as progress:
        report = api.inspect_model(checkpoint, progress=progress, **options)
    terminal.print_document(describe_model.describe_inspection(report))
    if json:
        report_paths.write_report(json, report.serialize_json())
