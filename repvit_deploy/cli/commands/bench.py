"""The `bench` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import repvit_deploy as api
from repvit_deploy.cli.last_run import select_last_run
from repvit_deploy.cli.options import JsonOption, add_option_flags
from repvit_deploy.core.options.measurement import BenchOptions


@add_option_flags(BenchOptions)
def run_bench(
    sources: Annotated[list[str] | None, Argument(help="Checkpoints, runs, ONNX files or engines.")] = None,
    profile: Annotated[bool, Option("--profile", help="Show the time of each operator and layer.")] = False,
    json: JsonOption = None,
    html: Annotated[Path | None, Option(help="Write a self-contained page.", metavar="FILE")] = None,
    **options: Any,
) -> None:
    """Time the train-mode, fused and exported models."""
    from repvit_deploy.cli import describe_timing, formats, report_paths, terminal

    sources = sources or [select_last_run()]
    report_paths.check_report_paths([json, html], [*sources, options["data"]])
    with terminal.display_progress() as progress:
        report = api.bench(*sources, progress=progress, **options)
    terminal.print_document(describe_timing.describe_benchmark(report, profile))
    if json:
        report_paths.write_report(json, report.serialize_json())
    if html:
        report_paths.write_report(html, formats.render_html(report))
