"""The `compare` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import repvit_deploy as api
from repvit_deploy.cli.options import JsonOption, MarkdownOption, add_option_flags
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.options.measurement import CompareOptions


@add_option_flags(CompareOptions)
def run_compare(
    models: Annotated[
        list[str], Argument(help="Checkpoints, runs, exported files or model YAMLs. The first is the baseline.")
    ],
    json: JsonOption = None,
    markdown: MarkdownOption = None,
    csv: Annotated[Path | None, Option(help="Write the table as CSV.", metavar="FILE")] = None,
    plot: Annotated[
        Path | None, Option(help="Plot accuracy against latency: .svg, .png or .pdf.", metavar="FILE")
    ] = None,
    **options: Any,
) -> None:
    """Tabulate size, accuracy and latency of models and files."""
    from repvit_deploy.cli import describe_comparison, formats, report_paths, terminal

    report_paths.check_report_paths([json, markdown, csv, plot], [*models, options["data"]])
    if plot and not (options["data"] and plot.suffix.lower() in (".svg", ".png", ".pdf")):
        raise UserError("--plot needs --data, and a file name that ends in .svg, .png or .pdf.")
    with terminal.display_progress() as progress:
        report = api.compare(*models, progress=progress, **options)
    document = describe_comparison.describe_comparison(report)
    terminal.print_document(document)
    if json:
        report_paths.write_report(json, report.serialize_json())
    if markdown:
        report_paths.write_report(markdown, formats.render_markdown(document))
    if csv:
        report_paths.write_report(csv, formats.render_csv(report))
    if plot:
        report_paths.write_report(plot, formats.render_plot(report, plot.suffix.removeprefix(".")))
