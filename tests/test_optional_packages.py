"""What works without the extras, the errors that name them, the size of a device install, and OpenCV's builds."""

import ctypes
import json
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from environments import ROOT, UV, copy_project, get_python, list_installed_versions, read_project, run_command
from PIL import Image

from repvit_deploy import export_model, predict
from repvit_deploy.core import image_ops, installation

MAX_INSTALL_BYTES = 300_000_000
BLOCKED_PACKAGES = [*installation.EXTRA_BY_PACKAGE, "torch", "onnxscript", "onnxsim", "safetensors", "supervision"]
# Runs each command of argv[2] without the packages of argv[1], and prints each exit code and output as JSON.
RUN_COMMANDS_SCRIPT = """import contextlib, io, json, sys
sys.modules.update(dict.fromkeys(json.loads(sys.argv[1])))
from repvit_deploy.cli.app import run_cli
results = []
for command in json.loads(sys.argv[2]):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        results.append([run_cli(command), output.getvalue()])
print(json.dumps(results))"""


def run_without_extras(commands):
    """Return the exit code and the output of each of `commands`."""
    arguments = json.dumps(BLOCKED_PACKAGES), json.dumps([list(map(str, command)) for command in commands])
    process = subprocess.run([sys.executable, "-c", RUN_COMMANDS_SCRIPT, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return [(code, " ".join(output.split())) for code, output in json.loads(process.stdout)]


def assert_predictions_match(model_path, image_path):
    """Compare `predictions.json` with the prediction of this process, which resizes with Pillow too."""
    with mock.patch.object(image_ops, "load_opencv", lambda: None):
        (expected_image,) = predict(model_path, image_path).images
    (actual_image,) = json.loads(Path("predictions.json").read_text())["images"]
    assert expected_image.detections
    for actual, expected in zip(actual_image["detections"], expected_image.detections, strict=True):
        assert actual["box"] == pytest.approx(expected.box, abs=0.01)


@pytest.fixture
def photo(detector):
    """An image that must be resized."""
    Image.open(detector.images / "val/0.png").resize((150, 140)).save("photo.png")
    return "photo.png"


def test_predict_needs_no_extra_and_other_commands_name_theirs(detector, photo):
    export_model(detector.checkpoint_path, out="run")
    Path("clip.mp4").write_bytes(b"\0\0\0\x18ftypisom")
    failing_commands = [
        ("bench", "run"),
        ("compare", "run"),
        ("gate", "run", "run"),
        ("export", "run", "--triton", "models"),
        ("predict", "run", "clip.mp4"),
    ]
    predict_command = "predict", "run", photo, "--json", "predictions.json", "--save", "annotated"
    commands = [predict_command, ["doctor"], *failing_commands]
    prediction, diagnosis, *failures = run_without_extras(commands)

    assert prediction[0] == 0, prediction
    assert_predictions_match("run", photo)
    assert Path("annotated/photo.jpg").is_file()
    assert diagnosis[0] == 0 and "onnxruntime yes" in diagnosis[1]
    assert "It needs onnx," not in diagnosis[1]  # no extra gives this machine a GPU build of onnxruntime
    assert "Video no" in diagnosis[1] and "bench, compare, gate no" in diagnosis[1]
    for code, output in failures:
        assert code == 2 and output.count("which is not installed") == 1 and "pip install" in output, output


@pytest.mark.parametrize(
    "has_torch,has_gpu_build,extra,expected",
    [
        (False, False, "tools", 'pip install "./device[tools]"'),
        (False, False, "cu13", 'pip install "./server[cu13]"'),
        (False, True, "ncnn", 'pip install "./server[ncnn]"'),
        (False, True, "video", "pip install ./server"),
        (True, True, "ncnn", 'pip install ".[ncnn]"'),
        (True, False, "tools", "pip install ."),
    ],
)
def test_install_command_names_the_installed_project(monkeypatch, has_torch, has_gpu_build, extra, expected):
    monkeypatch.setattr(installation, "has_torch", lambda: has_torch)
    monkeypatch.setattr(installation.metadata, "distributions", lambda name: [name] if has_gpu_build else [])
    assert installation.format_install_command(extra) == expected


def test_every_advised_extra_exists():
    extras = read_project("device")["optional-dependencies"].keys() | {"yolo", "timm"}
    assert set(installation.EXTRA_BY_PACKAGE.values()) <= extras


def test_missing_submodule_of_an_installed_package_is_not_blamed_on_an_extra():
    assert installation.explain_import_error(ModuleNotFoundError(name="scipy.removed"), "bench") is None


@pytest.mark.parametrize("has_libgl,expected_name", [(True, "ultralytics"), (False, "ultralytics-opencv-headless")])
def test_build_hook_selects_the_ultralytics_build_that_loads(monkeypatch, has_libgl, expected_name):
    def load_library(name):
        if name == "libGL.so.1" and not has_libgl:
            raise OSError(name)

    monkeypatch.setattr(ctypes, "CDLL", load_library)
    monkeypatch.setattr(sys, "platform", "linux")
    project = read_project(".")
    context = SimpleNamespace(config=SimpleNamespace(metadata=project))
    runpy.run_path(str(ROOT / "pdm_build.py"))["pdm_build_initialize"](context)
    assert [line.partition(">")[0] for line in project["optional-dependencies"]["yolo"]] == [expected_name]


def measure_directory_bytes(directory):
    return sum(path.stat().st_size for path in Path(directory).rglob("*") if path.is_file() and not path.is_symlink())


def hide_libgl():
    """Return the environment variables with which the dynamic loader fails to load libGL."""
    Path("libraries").mkdir()
    Path("libraries/libGL.so.1").touch()
    return {"LD_LIBRARY_PATH": str(Path("libraries").resolve())}


@pytest.mark.slow
def test_pip_install_that_predicts_with_ncnn_is_under_300_mb(detector, photo):
    model_path = export_model(detector.checkpoint_path, out="run", target="ncnn").path
    copy_project()
    run_command(get_python("3.12"), "-m", "venv", "env")
    run_command("env/bin/pip", "install", "./clone/device[ncnn]")
    assert measure_directory_bytes("env/lib") < MAX_INSTALL_BYTES

    options = "--json", "predictions.json", "--save", "annotated"
    run_command("env/bin/repvit-deploy", "predict", model_path, photo, *options, **hide_libgl())
    assert_predictions_match(model_path, photo)
    assert '"./device[tools]"' in run_command("env/bin/repvit-deploy", "bench", "run", expected_code=2)


@pytest.mark.slow
@pytest.mark.parametrize("python_version", ["3.10", "3.11", "3.12", "3.13"])
def test_aarch64_has_all_wheels_and_predicts_in_under_300_mb(python_version):
    copy_project()
    # Raspberry Pi OS 12 has glibc 2.36.
    platform = "--python-platform", "aarch64-manylinux_2_36", "--python-version", python_version
    options = "--python", sys.executable, *platform, "--only-binary", ":all:"
    project_path = "clone/device/pyproject.toml"
    extras = [f"--extra={extra}" for extra in ("ncnn", "opencv", "video", "tools", "openvino")]
    assert "ncnn==" in run_command(*UV, "pip", "compile", project_path, *extras, *options)
    run_command(*UV, "pip", "install", "--target", "packages", "-r", project_path, "--extra=ncnn", *options)
    assert list(Path("packages/ncnn").glob("*aarch64*.so"))
    assert measure_directory_bytes("packages") < MAX_INSTALL_BYTES


@pytest.mark.slow
@pytest.mark.parametrize("distribution", ["opencv-python", "opencv-python-headless"])
def test_device_install_keeps_an_existing_opencv_and_predicts_without_libgl(detector, photo, distribution):
    model_path = export_model(detector.checkpoint_path, out="run").path
    copy_project()
    run_command(*UV, "venv", "--python", sys.executable, "env")
    for requirement in (distribution, "./clone/device[ncnn,video,tools]"):
        run_command(*UV, "pip", "install", "--python", "env/bin/python", requirement)
    assert [name for name in list_installed_versions() if "opencv" in name] == [distribution]

    run_command("env/bin/repvit-deploy", "predict", model_path, photo, "--json", "predictions.json", **hide_libgl())
    assert_predictions_match(model_path, photo)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux builds of OpenCV link libGL")
def test_yolo_extra_exports_without_libgl(detector):
    environment = hide_libgl()
    copy_project()
    run_command(*UV, "venv", "--python", sys.executable, "env")
    run_command(*UV, "pip", "install", "--python", "env/bin/python", "./clone[yolo]", **environment)
    assert [name for name in list_installed_versions() if "opencv" in name] == [
        "opencv-python-headless",
        "ultralytics-opencv-headless",
    ]
    run_command("env/bin/repvit-deploy", "export", detector.checkpoint_path, "--data", detector.data, **environment)
