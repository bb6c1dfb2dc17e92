"""Report files: their formats, the escaping of names, and the protection of other files."""

import csv
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import onnx
import pytest
from helpers import create_tiny_yolo, save_images, save_yolo
from markdown_it import MarkdownIt

from repvit_deploy import UserError, inspect_model
from repvit_deploy.cli import formats
from repvit_deploy.cli.describe_gate import describe_measurements
from repvit_deploy.cli.describe_timing import describe_timings
from repvit_deploy.cli.report_paths import check_report_paths
from repvit_deploy.cli.terminal import Table
from repvit_deploy.storage.reports import CompareReport, GateReport

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
MARKUP_NAME = "=[red]<img src=x>|*a*`b`&amp;:smile:"
DYNAMIC_ONNX_TEXT = """<ir_version: 8, opset_import: ["": 18]>
g (float[n, 3, h, w] x, float[n, 1, 1, 1] gain) => (float[n, 3, h, w] y) {y = Mul(x, gain)}"""


def parse_html(html):
    """Return the text nodes and the set of tag names."""
    texts = []
    tags = set()
    parser = HTMLParser()
    parser.handle_data = texts.append
    parser.handle_starttag = lambda tag, _attributes: tags.add(tag)
    parser.feed(html)
    return texts, tags


def test_bench_sweeps_shapes_and_escapes_filename(cli):
    filename = f"{MARKUP_NAME}.onnx"
    onnx.save(onnx.parser.parse_model(DYNAMIC_ONNX_TEXT), filename)
    assert "--imgsz" in cli("bench", filename, "--device", "cpu", code=2)
    sweep_flags = "--batch", 1, "--batch", 2, "--imgsz", "8x16", "--seconds", 0, "--device", "cpu"
    assert filename in cli("bench", filename, *sweep_flags, "--json", "a.json", "--html", "a.html")
    rows = json.loads(Path("a.json").read_text())["rows"]
    assert [(row["group"], row["shape"]) for row in rows] == [(0, [1, 3, 8, 16]), (1, [2, 3, 8, 16])]
    assert rows[0]["peak_mib"] > 0
    assert rows[0]["signals"]["operators"] == {"Mul": 1}
    texts, tags = parse_html(Path("a.html").read_text())
    assert filename in texts
    assert "svg" in tags
    assert not tags & {"img", "script", "link"}


def test_markdown_escapes_names():
    markdown = formats.render_markdown([Table(("Name", "n"), [(MARKUP_NAME, "1")])]).decode()
    texts, tags = parse_html(MarkdownIt("js-default", {"html": True}).render(markdown))
    assert MARKUP_NAME in texts
    assert not tags & {"img", "em", "code"}


def test_tables_show_cuda_graph_use_only_for_gpu_rows():
    report = GateReport.read(STORED_DIRECTORY / "gate-0.2.0.json")
    timings = [report.baseline, report.candidate]
    assert b"CUDA graph" not in formats.render_markdown(describe_measurements(report) + describe_timings(timings))
    report.baseline.cuda_graph = True
    report.candidate.cuda_graph = False
    assert b"| CUDA graph | yes | no |" in formats.render_markdown(describe_measurements(report))
    _, table = describe_timings(timings)
    assert [row[table.headers.index("CUDA graph")] for row in table.rows] == ["yes", "no"]


def test_compare_accepts_checkpoint_and_model_yaml(cli):
    Path("labels").mkdir()
    for image_path in save_images(Path("images"), 4).iterdir():
        Path("labels", f"{image_path.stem}.txt").write_text("0 0.5 0.5 0.4 0.4")
    model = create_tiny_yolo()
    Path("config.yaml").write_text(json.dumps(model.yaml))
    flags = "--csv", "a.csv", "--markdown", "a.md", "--plot", "a.svg", "--seconds", 0, "--device", "cpu"
    assert "mAP50" in cli("compare", save_yolo(model, "=1+1.pt"), "config.yaml", "--data", "images", *flags)
    checkpoint_row, config_row = csv.DictReader(Path("a.csv").read_text("utf-8-sig").splitlines())
    assert checkpoint_row["name"] == "'=1+1.pt"
    assert re.fullmatch(r"[\d.]+", checkpoint_row["map50"])
    assert config_row["map50"] == ""
    assert config_row["parameters_difference"] == "0"
    assert config_row["gflops"] == checkpoint_row["gflops"]
    assert "<svg" in Path("a.svg").read_text()


@pytest.mark.parametrize("filename,content", [("weights.bin", b"PK"), ("notes.md", b"# Mine"), ("a.json", b'{"a": 1}')])
def test_report_does_not_overwrite_other_files(checkpoint, cli, filename, content):
    Path(filename).write_bytes(content)
    assert "not one of our reports" in cli("inspect", checkpoint, "--json", filename, code=2)
    with pytest.raises(UserError, match="not one of our reports"):
        inspect_model(checkpoint).save(Path(filename))
    assert Path(filename).read_bytes() == content


def test_every_report_format_is_recognized_as_replaceable(detector, cli):
    arguments = detector.checkpoint_path, "--seconds", 0, "--device", "cpu"
    report_flags = "--json", "a.json", "--markdown", "a.md", "--csv", "a.csv", "--plot", "a.png"
    cli("compare", *arguments, "--data", detector.data, *report_flags)
    cli("bench", *arguments, "--json", "b.json", "--html", "b.html")
    for file_format in ("svg", "pdf"):
        Path(f"a.{file_format}").write_bytes(formats.render_plot(CompareReport.read(Path("a.json")), file_format))
    report_paths = list(Path().glob("[ab].*"))
    assert len(report_paths) == 8
    check_report_paths(report_paths, [])
