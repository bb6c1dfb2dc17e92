"""Exports on a machine that has neither the checkpoint nor torch."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import create_box_shift, create_tiny_classifier, read_files
from PIL import Image

from repvit_deploy import CheckFailed, export_model
from repvit_deploy.core.files import compute_file_sha256

SCRIPT_WITHOUT_TORCH = """import sys
sys.modules["torch"] = None
from repvit_deploy.cli.app import run_cli
for code, *command in {}:
    assert run_cli(command) == code, command"""


@pytest.fixture(scope="module")
def exported_run(detector, tmp_path_factory):
    directory = tmp_path_factory.mktemp("elsewhere") / "deep"
    directory.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        shutil.copy(detector.checkpoint_path, "best.pt")
        export_model("best.pt", out="run", target="trt", frame="90x160", nms=True, dynamic="batch")
        export_model("run", target="trt", precision="int8", data=detector.data, max_drop=3)
        export_model("run", target="trt")
    return directory / "run"


@pytest.fixture
def copied_run(exported_run):
    return Path(shutil.copytree(exported_run, "run"))


def update_manifest_hash(name):
    manifest = json.loads(Path("run/manifest.json").read_text())
    manifest["artifacts"][name]["sha256"] = compute_file_sha256(Path("run", name))
    Path("run/manifest.json").write_text(json.dumps(manifest))


def list_device_commands(detector):
    image, cpu_option = str(detector.images / "val/0.png"), ("--device", "cpu")
    return [
        (0, "export", "run", "--trt", "--triton", "models"),
        (0, "bench", "run", "--seconds", "0", *cpu_option),
        (0, "predict", "run/model.onnx", image, "--save", "drawn"),
        (0, "compare", "run", "--data", str(detector.data), "--seconds", "0", "--plot", "a.png", *cpu_option),
        (0, "gate", "run", "run", "--max-slowdown", "1e6", "--data", str(detector.data), *cpu_option),
        (0, "doctor"),
        (2, "export", "run"),
        (2, "inspect", "run"),
        (2, "fuse", str(detector.checkpoint_path)),
    ]


def test_commands_on_exported_files_work_without_torch(copied_run, detector):
    pytest.importorskip("tensorrt_rtx")
    script = SCRIPT_WITHOUT_TORCH.format(list_device_commands(detector))
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert (
        process.stderr.count("needs torch") == 3 and "model.onnx matches the run's reference outputs" in process.stdout
    )
    assert Path("run/model.fp16.engine").stat().st_size > 20_000 and Path("drawn/0.jpg").exists()


@pytest.mark.parametrize(
    "options,engine",
    [
        ({}, "model.fp16.engine"),
        ({"precision": "fp32"}, "model.fp32.engine"),
        ({"precision": "int8"}, "model.int8.engine"),
        ({"nms": True}, "model.fp16.engine"),
    ],
)
def test_engine_is_verified_against_stored_reference_outputs(copied_run, trt, options, engine):
    trt.corrupt_outputs = lambda content, outputs: (
        [0 * outputs[0]] if "nms" in options else create_box_shift(40.0)(outputs)
    )
    before = read_files("run")
    with pytest.raises(CheckFailed, match="engine"):
        export_model("run", trt=True, **options)
    assert read_files("run") == before
    trt.corrupt_outputs = lambda content, outputs: outputs
    run = export_model("run", trt=True, **options)
    assert run.path.name == engine and run.manifest.artifacts[engine].engine.status == "verified"
    assert (
        "Not checked: the engine's accuracy" in run.notes[-1] and export_model("run", trt=True, **options).written == []
    )


def test_int8_engine_over_the_budget_is_rejected_with_data(copied_run, trt, detector):
    trt.corrupt_outputs = lambda content, outputs: create_box_shift(0.8)(outputs) if len(outputs) else outputs
    with pytest.raises(CheckFailed, match=r"INT8 engine, against model.int8.onnx, loses"):
        export_model("run", trt=True, precision="int8", data=detector.data)


def alter_weights():
    model = onnx.load("run/model.onnx")
    weight = max(model.graph.initializer, key=lambda item: len(item.raw_data))
    weight.raw_data = (1.01 * onnx.numpy_helper.to_array(weight)).tobytes()
    onnx.save(model, "run/model.onnx")
    return "model.onnx"


def alter_reference_outputs():
    arrays = dict(np.load("run/model.onnx.npz"))
    arrays["batch1.output0"][0, 0, 3] += 1
    np.savez("run/model.onnx.npz", **arrays)
    return "model.onnx.npz"


@pytest.mark.parametrize("alter", [alter_weights, alter_reference_outputs])
def test_altered_file_is_rejected_even_with_a_matching_hash(copied_run, trt, cli, alter):
    name = alter()
    assert f"{name} is missing, or has changed" in cli("export", "run", "--trt", code=2)
    update_manifest_hash(name)
    assert "differs from the original" in cli("export", "run", "--trt", code=1)
    assert trt.built_engines == []


def test_reference_outputs_cannot_run_code(copied_run, trt, cli):
    np.savez("run/model.onnx.npz", pictures=np.array([print], object))
    update_manifest_hash("model.onnx.npz")
    assert "does not contain reference outputs" in cli("export", "run", "--trt", code=2)


def test_options_that_need_the_checkpoint_are_rejected(copied_run, trt, cli):
    assert "was not made with this --prune" in cli("export", "run", "--trt", "--prune", code=2)
    assert "This needs the checkpoint" in cli("export", "run", "--precision", "fp16", code=2)


def test_dataset_images_are_stored_only_with_keep_images(detector):
    user_images = {np.asarray(Image.open(path)).tobytes() for path in detector.images.rglob("*.png")}
    for keep in (False, True):
        directory = export_model(detector.checkpoint_path, data=detector.data, keep_images=keep).folder
        assert [item.tobytes() in user_images for item in np.load(directory / "model.onnx.npz")["pictures"]] == [
            keep,
            keep,
        ]


def test_reference_outputs_of_a_large_tensor_are_subsampled():
    torch.save(torch.nn.Conv2d(3, 64, 1), "wide.pt")
    assert (export_model("wide.pt", imgsz=384).folder / "model.onnx.npz").stat().st_size < 500_000


def test_external_onnx_file_is_compiled_and_verified_against_onnxruntime(trt, cli):
    batch = {"input": {0: torch.export.Dim("n")}}
    torch.onnx.export(
        create_tiny_classifier(), torch.rand(2, 3, 32, 32), "external.onnx", dynamic_shapes=batch, input_names=["x"]
    )
    trt.corrupt_outputs = lambda content, outputs: [1.1 * outputs[0]]
    assert "against model.onnx" in cli("export", "external.onnx", "--trt", "-o", "run", code=1)
    trt.corrupt_outputs = lambda content, outputs: outputs
    assert "is unverified" in cli("export", "external.onnx", "--trt", "-o", "run")
    assert "model.onnx" in cli("bench", "run", "--seconds", 0, "--device", "cpu")
