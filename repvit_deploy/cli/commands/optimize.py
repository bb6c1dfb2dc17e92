"""The `optimize` command."""

from typing import Annotated, Any

from typer import Argument

import repvit_deploy as api
from repvit_deploy.cli.options import JsonOption, add_option_flags
from repvit_deploy.core.options.optimize import OptimizeOptions


@add_option_flags(OptimizeOptions)
def run_optimize(
    source: Annotated[str | None, Argument(help="A checkpoint or a run. By default, the last run.")] = None,
    json: JsonOption = None,
    **options: Any,
) -> None:
    """Find the fastest model on this machine within an accuracy budget."""
    from repvit_deploy.cli import describe_optimization, report_paths, terminal
    from repvit_deploy.storage.optimize_report import LatencyLimitExceeded, OptimizedRun

    def report_run(run: OptimizedRun) -> None:
        terminal.print_document(describe_optimization.describe_optimized_run(run))
        if json:
            report_paths.write_report(json, run.report.serialize_json())

    report_paths.check_report_paths([json], [source, options["data"]])
    try:
        with terminal.display_progress() as progress:
            run = api.optimize_model(source, progress=progress, **options)
    except LatencyLimitExceeded as error:
        report_run(error.run)
        raise
    report_run(run)
