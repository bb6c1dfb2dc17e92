"""A new output layout needs one new file in `tasks/decoders/`, and no other edit."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import repvit_deploy

DECODER_SOURCE = '''
"""An FCOS-style feature map: batch x (distances to the left, top, right and bottom edges, class logits) x H x W."""

from dataclasses import replace

import numpy as np

from repvit_deploy.tasks.decoders.dense import DenseDecoder


class DistanceMapDecoder(DenseDecoder):
    name = "distance-map"
    layout_summary = "a map of edge distances and class logits"

    @classmethod
    def match_outputs(cls, spec, sample):
        output = sample.outputs[0]
        if len(sample.outputs) != 1 or output.ndim != 4 or output.shape[1] <= 4:
            return None
        return replace(spec, class_count=output.shape[1] - 4)

    def convert_to_dense(self, output):
        stride = self.spec.imgsz[0] / output.shape[1]
        y, x = (np.indices(output.shape[1:]).reshape(2, -1) + 0.5) * stride
        values = output.reshape(len(output), -1)
        left, top, right, bottom = values[:4]
        boxes = [x + (right - left) / 2, y + (bottom - top) / 2, left + right, top + bottom]
        return np.concatenate([boxes, 1 / (1 + np.exp(-values[4:]))]).astype(output.dtype)

    def describe_primary_output(self, shape):
        columns = ["left", "top", "right", "bottom", *(f"logit {index}" for index in range(shape[1] - 4))]
        return {"meaning": self.layout_summary, "column_axis": 1, "columns": columns}
'''

SCRIPT = """
import json
from pathlib import Path

import repvit_deploy as rd
from repvit_deploy.backends.onnxruntime.runner import OrtRunner

run = rd.export_model("model.pt", imgsz=64, normalize="none", out="run")
artifact = run.manifest.artifacts["model.onnx"]
result = {
    "package": rd.__file__,
    "head": artifact.onnx.metadata.head,
    "verified_parts": sorted({part for check in artifact.checks for part in check.parts}),
    "latencies": [row.median_ms for row in rd.bench(run.path, seconds=0, device="cpu").rows],
    "detections": [detection.model_dump() for detection in rd.predict(run.path, "image.png").images[0].detections],
}

original_call = OrtRunner.__call__


def call_with_shifted_boxes(runner, images):
    (output,) = original_call(runner, images)
    output[:, 0] += 1
    return [output]


OrtRunner.__call__ = call_with_shifted_boxes
try:
    rd.export_model("model.pt", imgsz=64, normalize="none", out="corrupted")
except rd.CheckFailed as error:
    result["error"] = str(error)
Path("result.json").write_text(json.dumps(result))
"""


def create_color_detector():
    """Detect each red (class 0) or green (class 1) cell of 8x8 pixels, with edge distances of 4, 3, 6 and 5."""
    conv = torch.nn.Conv2d(3, 6, 8, stride=8).requires_grad_(False)
    conv.weight.zero_()
    conv.weight[4:] = torch.tensor([[12.0, 0, -12], [0, 11, -11]])[..., None, None] / 64
    conv.bias.copy_(torch.tensor([4.0, 3, 6, 5, -9, -9]))
    return torch.nn.Sequential(conv)


def test_decoder_in_one_new_file_exports_verifies_times_and_predicts(tmp_path):
    package_directory = tmp_path / "site" / "repvit_deploy"
    shutil.copytree(Path(repvit_deploy.__file__).parent, package_directory)
    (package_directory / "tasks" / "decoders" / "distance_map.py").write_text(DECODER_SOURCE)
    torch.save(create_color_detector(), "model.pt")
    pixels = np.zeros((64, 128, 3), np.uint8)  # the letterbox halves it, and pads 16 rows at the top
    pixels[16:32, 32:48, 0] = 255
    pixels[32:48, 96:112, 1] = 255
    Image.fromarray(pixels).save("image.png")

    environment = os.environ | {"PYTHONPATH": str(package_directory.parent)}
    process = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    result = json.loads(Path("result.json").read_text())

    assert Path(result["package"]).parent == package_directory
    assert result["head"] == "distance-map"
    assert result["verified_parts"] == ["boxes", "scores"]
    assert len(result["latencies"]) == 1 and result["latencies"][0] > 0
    rows = [[*detection["box"], detection["score"], detection["class_id"]] for detection in result["detections"]]
    expected_rows = [[32, 18, 52, 34, 1 / (1 + np.exp(-3)), 0], [96, 34, 116, 50, 1 / (1 + np.exp(-2)), 1]]
    np.testing.assert_allclose(rows, expected_rows, atol=1e-4)
    assert "boxes: relative error" in result["error"] and "scores:" not in result["error"]
    assert not Path("corrupted").exists()
