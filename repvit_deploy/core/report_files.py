"""Recognize the reports that this package writes. A report never overwrites any other file."""

import re
from pathlib import Path

from repvit_deploy.core.errors import UserError

PLOT_CREATOR = "repvit-deploy plot"
ANNOTATED_IMAGE_MARKER = b"drawn by repvit-deploy predict"
MAX_REPORT_BYTES = 64 * 2**20
_GATE_REPORT_PATTERNS = (
    rb'\A\s*\{\s*"format_version":(?s:.*)"slowdown_verdict"',
    rb'\A<\?xml[^>]*>\s*<testsuites><testsuite name="repvit-deploy gate"',
    rb"\A((PASS|FAIL|UNDECIDED): .*\s+)?Baseline: .*\s+Candidate: ",
)
_OTHER_REPORT_PATTERNS = (
    rb'\A\s*\{\s*"format_version":\s*\d+,\s*"(machine|target)"',
    rb'\A\s*\{\s*"format_version":\s*\d+,\s*"file":.*\s*"task"',
    rb"\A\s*<!doctype html>(?s:.{0,200})<title>Latency report</title>",
    rb"\A.*; repvit-deploy [\d.]+, python .*; input ",
    rb"\A(\xef\xbb\xbf)?name,[a-z0-9_,]*,exported_ms_difference",
    rb"\A(\x89PNG|%PDF|<\?xml)(?s:.*)" + PLOT_CREATOR.encode(),
)


def _has_matching_content(path: Path, patterns: tuple[bytes, ...]) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        content = file.read(MAX_REPORT_BYTES)  # the predictions of a long video are larger
    return any(re.match(pattern, content) for pattern in patterns)


def require_replaceable_report(path: Path) -> None:
    if not path.is_file() or path.stat().st_size == 0:
        return
    if not _has_matching_content(path, _GATE_REPORT_PATTERNS + _OTHER_REPORT_PATTERNS):
        raise UserError(f"{path} is not one of our reports, and a report would overwrite it. Choose another name.")


def require_replaceable_image(path: Path) -> None:
    if path.exists() and not _has_matching_content(path, (rb"\xff\xd8(?s:.{0,200})" + ANNOTATED_IMAGE_MARKER,)):
        raise UserError(f"{path} is not an image that predict saved, and would be overwritten. Choose another --save.")


def discard_gate_report(path: Path) -> None:
    """Delete the gate report at `path`, so that CI cannot read a stale pass if this gate ends in an error."""
    if _has_matching_content(path, _GATE_REPORT_PATTERNS):
        path.resolve().unlink()
