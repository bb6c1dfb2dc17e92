"""The examples and the relative links in README.md and docs/."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import create_conv
from PIL import Image
from torch import nn

from repvit_deploy import export_model
from repvit_deploy.demo.shapes import CLASS_NAMES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_heading_anchors(page):
    text = page.read_text()
    headings = re.findall(r"^#+ (.*)$", text, re.MULTILINE)
    generated_anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return generated_anchors + re.findall(r'<a id="(.+?)">', text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_point_to_existing_files_and_headings(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), link
        if anchor:
            assert anchor in list_heading_anchors(target), link


def test_python_api_examples_run_as_written(detector, capsys):
    shutil.copytree(detector.data.parent, ".", dirs_exist_ok=True)
    shutil.copy(detector.checkpoint_path, "best.pt")
    Path("blocks.py").write_text("import torch\n\nclass Block(torch.nn.Identity):\n    pass\n")
    Image.open(detector.images / "val/0.png").save("photo.jpg")
    # The baseline is many times slower than the detector, so the gate decides after its minimum number of processes.
    baseline = nn.Sequential(create_conv(3, 64), nn.ReLU(), create_conv(64, 64), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    torch.save({"model": baseline, "imgsz": 64}, "released.pt")
    shutil.copy(export_model("released.pt").path, "released.onnx")

    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python-api.md").read_text(), re.DOTALL)
    namespace = {}
    for example in examples:
        exec(example, namespace)

    lines = capsys.readouterr().out.splitlines()
    first_words = {line.split()[0] for line in lines}
    assert int(lines[0]) > 0
    assert first_words & set(CLASS_NAMES.values())
    assert {"train-mode", "fused", "model.int8.onnx"} <= first_words
    assert lines[-1] == "pass"
    assert namespace["model"](torch.zeros(1, 3, 64, 64)).shape[:2] == (1, 4 + len(CLASS_NAMES))


def test_predictor_example_runs_as_written(detector, capsys):
    shutil.copy(export_model(detector.checkpoint_path).path, "model.onnx")
    Image.open(detector.images / "val/0.png").save("photo.jpg", quality=95)
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/consuming.md").read_text(), re.DOTALL)[0], {})
    assert capsys.readouterr().out.split()[0] in CLASS_NAMES.values()
    assert Image.open("annotated.jpg").size == Image.open("photo.jpg").size
