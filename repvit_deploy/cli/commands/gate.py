"""The `gate` command."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import repvit_deploy as api
from repvit_deploy.cli.last_run import select_last_run
from repvit_deploy.cli.options import JsonOption, MarkdownOption, add_option_flags
from repvit_deploy.core.files import annotate_write_errors
from repvit_deploy.core.options.measurement import GateOptions
from repvit_deploy.core.report_files import discard_gate_report

_GATE_EXIT_CODES = {"pass": 0, "fail": 1, "undecided": 3}


@add_option_flags(GateOptions)
def run_gate(
    baseline: Annotated[str, Argument(help="A run, checkpoint, ONNX file, engine or bench --json report.")],
    candidate: Annotated[str | None, Argument(help="By default, the last run.")] = None,
    json: JsonOption = None,
    junit: Annotated[Path | None, Option(help="Write JUnit XML.", metavar="FILE")] = None,
    markdown: MarkdownOption = None,
    **options: Any,
) -> None:
    """Exit 1 on lost speed or accuracy, 3 if undecided."""
    from repvit_deploy.cli import describe_gate, formats, report_paths, terminal

    for report_path in filter(None, (json, junit, markdown)):
        discard_gate_report(report_path)
    candidate = candidate or select_last_run()
    report_paths.check_report_paths([json, junit, markdown], [baseline, candidate, options["data"]])
    with terminal.display_progress() as progress:
        report = api.gate(baseline, candidate, progress=progress, **options)
    verdict = describe_gate.format_verdict(report)
    measurements = describe_gate.describe_measurements(report)
    # The verdict is last in a log, which is read from its end, and first in a page.
    terminal.print_document([*measurements, verdict])
    markdown_content = formats.render_markdown([verdict, *measurements])
    if json:
        report_paths.write_report(json, report.serialize_json())
    if junit:
        report_paths.write_report(junit, formats.render_junit(report))
    if markdown:
        report_paths.write_report(markdown, markdown_content)
    _append_github_step_summary(markdown_content)
    raise Exit(_GATE_EXIT_CODES[report.verdict])


def _append_github_step_summary(markdown_content: bytes) -> None:
    summary_filename = os.environ.get("GITHUB_STEP_SUMMARY")
    if summary_filename:
        summary_path = Path(summary_filename)
        with annotate_write_errors(summary_path), summary_path.open("ab") as file:
            file.write(b"\n" + markdown_content)
