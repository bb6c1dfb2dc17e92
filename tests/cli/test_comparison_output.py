"""The reports of `compare`, the wording of speed-ups, and repeated options."""

import csv
from pathlib import Path

import pytest

from repvit_deploy.cli import describe_run, formats
from repvit_deploy.cli.describe_comparison import describe_comparison
from repvit_deploy.cli.formatting import format_speedup
from repvit_deploy.core.report_files import require_replaceable_report
from repvit_deploy.storage.accuracy import ClassResult, MetricResult
from repvit_deploy.storage.manifest import Ratio
from repvit_deploy.storage.reports import CompareReport, ComparisonRow

STORED_REPORT = Path(__file__).parents[1] / "stored" / "compare-0.2.0.json"


def create_row(name, metric_name, value, class_names):
    metrics = {
        "mAP50-95": MetricResult(baseline=60, candidate=60, drop=0),
        metric_name: MetricResult(baseline=40, candidate=value, drop=40 - value),
    }
    return ComparisonRow(
        name=name,
        shape=(1, 3, 8, 8),
        exported_ms=1,
        map50_95=60,
        drop=0,
        metrics=metrics,
        classes=[ClassResult(name=class_name, samples=7, metrics=metrics) for class_name in class_names],
        violations=[f"loses {40 - value} points of {metric_name}"] if value < 40 else [],
    )


def create_report(metric_name, class_names=("=cat|",)):
    rows = [create_row("a.onnx", metric_name, 40, class_names), create_row("b.onnx", metric_name, 3, class_names)]
    update = {"models": rows, "metric": "mAP50-95", "images": 20, "max_drop": 1, "fastest": "a.onnx", "notes": []}
    return CompareReport.read(STORED_REPORT).model_copy(update=update)


@pytest.mark.parametrize("kind", ["mask", "keypoint", "rotated"])
def test_reports_show_the_task_metric_and_each_class(kind):
    metric_name = f"{kind} mAP50-95"
    report = create_report(metric_name)
    document = describe_comparison(report)
    table, class_table = document[1:3]
    assert [row[table.headers.index(metric_name.capitalize().replace("map", "mAP"))] for row in table.rows] == [
        "40.0",
        "3.0",
    ]
    assert ("=cat|", metric_name, "7", "40.0", "3.0") in class_table.rows
    assert f"b.onnx loses 37 points of {metric_name}." in document
    assert f"| =cat\\| | {metric_name} | 7 | 40.0 | 3.0 |" in formats.render_markdown(document).decode()

    Path("a.csv").write_bytes(formats.render_csv(report))
    require_replaceable_report(Path("a.csv"))
    _, row = csv.DictReader(Path("a.csv").read_text("utf-8-sig").splitlines())
    assert row[f"{kind}_map50_95"] == row[f"{kind}_map50_95[=cat|]"] == "3.0"
    assert row["violations"] == f"loses 37 points of {metric_name}"


def test_long_class_table_retains_the_class_that_loses_most():
    report = create_report("mask mAP50-95", [f"class{index}" for index in range(1000)])
    report.models[1].classes[-1].metrics = {"mAP50-95": MetricResult(baseline=60, candidate=0, drop=60)}
    class_names = {row[0] for row in describe_comparison(report)[2].rows}
    assert len(class_names) == 100 and "class999" in class_names


@pytest.mark.parametrize(
    "low,high,expected",
    [(0.9, 1.4, "inconclusive"), (1, 1.4, "inconclusive"), (1.1, 1.4, "faster"), (0.5, 0.9, "SLOWER")],
)
def test_speedup_is_inconclusive_if_its_interval_includes_1(low, high, expected):
    speedup = Ratio(value=(low + high) / 2, low=low, high=high)
    assert ("inconclusive" in format_speedup(speedup)) == (expected == "inconclusive")
    line = describe_run._format_int8_speedup(speedup, "the float model")
    assert [word for word in ("inconclusive", "faster", "SLOWER") if word in line] == [expected]


@pytest.mark.parametrize(
    "arguments,flag",
    [
        *(
            (f"{name} a.pt --imgsz 32 --imgsz=64", "--imgsz")
            for name in ("fuse", "export", "inspect", "compare", "gate")
        ),
        ("compare a.pt --batch 1 --batch 2", "--batch"),
        ("export a.pt -o a --out b", "--out"),
        ("export a.pt --precision fp16 --precision int8", "--precision"),
        ("bench a.pt --threads 1 --threads 2", "--threads"),
        ("predict a.onnx a.png --json a.json --json b.json", "--json"),
    ],
)
def test_single_valued_option_rejects_different_values(cli, arguments, flag):
    assert f"{flag} takes one value" in cli(*arguments.split(), code=2)


@pytest.mark.parametrize(
    "arguments", ["fuse a.pt --imgsz 32 --imgsz 32 -v -v", "bench a.pt --imgsz 32 --imgsz 64 --code a --code b"]
)
def test_equal_values_and_repeatable_options_are_accepted(cli, arguments):
    assert "a.pt" in cli(*arguments.split(), code=2)  # the next error is the missing file
