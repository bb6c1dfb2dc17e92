"""A backend is one new file: the registry discovers it, and every command can use it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import save_images
from PIL import Image
from torch import nn

import repvit_deploy
from repvit_deploy import UserError
from repvit_deploy.backends.registry import find_backend_for_file, get_backend

BACKEND_SOURCE = '''
"""The reference evaluator of the onnx package. Each call logs its process ID."""

import os

from repvit_deploy.backends.base import Backend
from repvit_deploy.backends.runner import Runner


class EvaluatorRunner(Runner):
    runtime = "onnx"

    def __init__(self, model):
        from onnx.reference import ReferenceEvaluator

        self.evaluator = ReferenceEvaluator(model if isinstance(model, bytes) else str(model))

    def __call__(self, images):
        with open(os.environ["CALL_LOG"], "a") as log:
            log.write(f"{os.getpid()}\\n")
        outputs = self.evaluator.run(None, {self.evaluator.input_names[0]: images})
        return [output * float(os.environ["OUTPUT_SCALE"]) for output in outputs]


class EvaluatorBackend(Backend):
    name = "evaluator"
    runtime = EvaluatorRunner.runtime

    def create_runner(self, model, **options):
        return EvaluatorRunner(model)


BACKEND = EvaluatorBackend()
'''

SCRIPT = """
import json, os
from pathlib import Path
import repvit_deploy as rd

results = {"package": rd.__file__, "pid": os.getpid(), "pids": {}}
call_log = Path(os.environ["CALL_LOG"])

def record_calls(step):
    results["pids"][step] = sorted(set(map(int, call_log.read_text().split())))
    call_log.write_text("")

options = {"target": "evaluator", "imgsz": 8, "task": "classify", "normalize": "none"}
os.environ["OUTPUT_SCALE"] = "1.05"
try:
    rd.export_model("net.pt", out="rejected", **options)
except rd.CheckFailed as error:
    results["rejection"] = str(error)
record_calls("rejected export")
os.environ["OUTPUT_SCALE"] = "1"
try:
    rd.export_model("net.pt", precision="int8", data="images", **options)
except rd.UserError as error:
    results["int8 error"] = str(error)
run = rd.export_model("net.pt", out="run", **options)
results["stages"] = [check.stage for check in run.manifest.artifacts[run.path.name].checks]
record_calls("export")
report = rd.bench(run.path, seconds=0, device="cpu")
results["runtimes"] = [row.runtime for row in report.rows]
results["versions"] = report.machine.versions
record_calls("bench")
results["prediction"] = rd.predict(run.path, "images").model_dump(mode="json")
record_calls("predict")
Path("results.json").write_text(json.dumps(results))
"""


def test_backend_in_one_new_file_exports_verifies_times_and_predicts(tmp_path):
    package_directory = tmp_path / "site" / "repvit_deploy"
    shutil.copytree(Path(repvit_deploy.__file__).parent, package_directory)
    (package_directory / "backends" / "evaluator.py").write_text(BACKEND_SOURCE)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5)
    model = nn.Sequential(*layers).eval().requires_grad_(False)
    torch.save(model, "net.pt")
    (image_path,) = save_images(tmp_path / "images", 1, size=(8, 8)).iterdir()
    environment = os.environ | {"PYTHONPATH": str(package_directory.parent), "CALL_LOG": str(tmp_path / "calls.log")}

    process = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)

    assert process.returncode == 0, process.stderr
    results = json.loads(Path("results.json").read_text())
    assert Path(results["package"]).parent == package_directory
    assert "first at model.onnx on onnx." in results["rejection"]
    assert not Path("rejected").exists()
    assert "--target evaluator does not support --precision int8" in results["int8 error"]
    assert "model.onnx on onnx" in results["stages"]
    assert results["runtimes"] == ["onnx"]
    assert results["versions"]["onnx"] == onnx.__version__
    for step, pids in results["pids"].items():
        assert results["pid"] in pids, step
    assert len(results["pids"]["bench"]) > 1  # the timing worker is another process
    pixels = torch.from_numpy(np.array(Image.open(image_path))).permute(2, 0, 1)[None] / 255
    probabilities = model(pixels).softmax(1)[0]
    top_class = results["prediction"]["images"][0]["top_classes"][0]
    assert top_class["class_id"] == probabilities.argmax()
    assert top_class["score"] == pytest.approx(probabilities.max().item(), abs=1e-4)


def test_registry_imports_no_runtime():
    script = """
import sys
from repvit_deploy.backends.registry import list_backends
list_backends()
print(sorted({"onnx", "onnx_ir", "onnxruntime", "openvino", "tensorrt_rtx", "torch", "cuda"} & set(sys.modules)))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert process.stdout.strip() == "[]"


def test_unknown_backend_error_lists_the_names():
    with pytest.raises(UserError, match=r"no target 'base'\. The targets are .*ort, openvino, trt"):
        get_backend("base")


@pytest.mark.parametrize("filename,expected_name", [("a.engine", "trt"), ("a.PLAN", "trt"), ("a.onnx", None)])
def test_compiled_file_is_matched_to_its_backend_by_suffix(filename, expected_name):
    backend = find_backend_for_file(Path(filename))
    assert (backend and backend.name) == expected_name
