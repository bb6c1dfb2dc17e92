"""The application in README.md runs as written."""

import re
import shutil
from pathlib import Path

import av
from PIL import Image

from repvit_deploy import export_model
from repvit_deploy.demo.shapes import CLASS_NAMES


def test_readme_application_counts_the_objects_in_each_frame(detector, capsys):
    shutil.copy(export_model(detector.checkpoint_path).path, "model.onnx")
    scene = Image.open(detector.images / "val/0.png").convert("RGB").resize((256, 256))
    with av.open("camera.mp4", "w") as container:
        stream = container.add_stream("mpeg4", 10, width=256, height=256, bit_rate=4_000_000)
        for image in (scene, Image.new("RGB", scene.size), scene):
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())

    examples = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL)
    (application,) = [example for example in examples if "predict_stream" in example]
    exec(application, {})

    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [(row[0], int(row[1]) > 0) for row in rows] == [("0", True), ("1", False), ("2", True)]
    assert set(rows[0][2:]) <= set(CLASS_NAMES.values()) and len(rows[0][2:]) == int(rows[0][1])
