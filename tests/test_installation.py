"""Package metadata, the Makefile's interpreter selection, and installation into new virtual environments."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from environments import (
    FIND_PYTHON,
    ROOT,
    UV,
    copy_project,
    get_bounds,
    get_python,
    list_installed_versions,
    read_project,
    read_requirements,
    run_command,
)
from packaging.utils import canonicalize_name

from repvit_deploy import export_model

CURRENT_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
JETPACK_PIP = "pip==22.0.2"
JETPACK_SETUPTOOLS = "setuptools==59.6.0"
QUICK_TIMING = ("--seconds", "0", "--device", "cpu")

requires_make = pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")


def install_lower_bounds(directory, python_version, extras):
    """Install the project in `directory` into `env/`, with the lowest version of each direct dependency."""
    project_path = Path("clone", directory).resolve()
    run_command(*UV, "venv", "--python", get_python(python_version), "env")
    install = (*UV, "pip", "install", "--python", "env/bin/python")
    extra_options = [f"--extra={extra}" for extra in extras]
    run_command(*install, "--resolution", "lowest-direct", "-r", project_path / "pyproject.toml", *extra_options)
    run_command(*install, "--no-deps", project_path)


def find_untested_bounds(directory, extras):
    """Return the names of the requirements whose version in `env/` is not their lower bound."""
    installed_versions = list_installed_versions()
    names = set()
    for requirement in read_requirements(directory, extras):
        if requirement.marker and not requirement.marker.evaluate():
            continue
        name = canonicalize_name(requirement.name)
        version = installed_versions.get(name) or installed_versions[f"{name}-opencv-headless"]  # without libGL
        if version != get_bounds(requirement)[">="]:
            names.add(requirement.name)
    return names


def create_jetpack_venv():
    """Create `env/` as on JetPack 6: Python 3.10, pip 22.0.2, and setuptools 59.6 in the system's site-packages."""
    python = get_python("3.10").resolve()
    standard_library = Path(run_command(python, "-c", "import sysconfig; print(sysconfig.get_path('stdlib'))").strip())
    # A second prefix for the same interpreter has a site-packages directory that the test may write to.
    prefix = Path("system").resolve()
    site_packages = prefix / "lib/python3.10/site-packages"
    site_packages.mkdir(parents=True)
    for path in standard_library.iterdir():
        if path.name != "site-packages":
            (site_packages.parent / path.name).symlink_to(path)
    for path in standard_library.parent.glob("lib*.so*"):
        (prefix / "lib" / path.name).symlink_to(path)
    (prefix / "bin").mkdir()
    system_python = shutil.copy(python, prefix / "bin/python3.10")

    run_command(system_python, "-m", "venv", "--system-site-packages", "env")
    install = (*UV, "pip", "install", "--python", "env/bin/python")
    run_command(*install, "--target", site_packages, JETPACK_SETUPTOOLS, "wheel==0.37.1", "packaging==21.3")
    run_command(*install, JETPACK_PIP, JETPACK_SETUPTOOLS)


def assert_device_commands_work(detector):
    """Export a run directory in this process, and run each device command on a copy of it in `env/`."""
    assert "torch" not in list_installed_versions()
    export_model(detector.checkpoint_path, out="original", target="trt", frame="90x160", nms=True, dynamic="batch")
    export_model("original", target="trt", precision="int8", data=detector.data, max_drop=3)
    export_model("original", target="trt")
    shutil.copytree("original", "run")

    program = "env/bin/repvit-deploy"
    run_command(program, "doctor")
    run_command(program, "export", "run", "--trt", "--triton", "models")
    assert Path("run/model.fp16.engine").stat().st_size > 20_000
    run_command(program, "bench", "run", *QUICK_TIMING)
    run_command(program, "predict", "run/model.onnx", detector.images / "val/0.png", "--save", "annotated")
    assert Path("annotated/0.jpg").is_file()
    run_command(program, "compare", "run", "--data", detector.data, "--plot", "plot.png", *QUICK_TIMING)
    assert Path("plot.png").is_file()
    run_command(program, "gate", "run", "run", "--max-slowdown", "1e6", "--data", detector.data, "--device", "cpu")
    for command in (("export", "run"), ("inspect", "run"), ("fuse", detector.checkpoint_path)):
        assert "torch" in run_command(program, *command, expected_code=2)


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def run_make_venv(python_version=CURRENT_VERSION, expected_code=0):
    """Run the Makefile's rule that creates the virtual environment, for `env/`."""
    venv = Path("env").resolve()
    variables = f"VENV={venv}", f"PYTHON={sys.executable}", f"PYTHON_VERSION={python_version}"
    return run_command("make", "-C", ROOT, *variables, venv / "pyvenv.cfg", expected_code=expected_code)


def test_server_dependencies_are_a_subset_of_the_full_dependencies():
    server_only = set(read_requirements("server", [])) - set(read_requirements(".", []))
    assert {requirement.name for requirement in server_only} == {"cuda-bindings"}


def test_server_requires_the_device_extras_and_another_onnxruntime():
    difference = set(read_requirements("server", [])) ^ set(read_requirements("device", ["tools", "video"]))
    assert {requirement.name for requirement in difference} == {"onnxruntime", "onnxruntime-gpu"}


@pytest.mark.parametrize("directory", [".", "device", "server"])
def test_requirements_have_lower_bounds_and_only_cuda_12_caps(directory):
    requirements = read_requirements(directory, read_project(directory)["optional-dependencies"])
    assert all(">=" in get_bounds(requirement) for requirement in requirements)
    capped = {requirement.name for requirement in requirements if len(requirement.specifier) > 1}
    assert capped <= {"cuda-bindings", "onnxruntime-gpu"}


def test_find_python_skips_a_failing_shim(tmp_path):
    write_script(tmp_path / f"shims/python{CURRENT_VERSION}", "echo 'pyenv: command not found' >&2; exit 127")
    write_script(tmp_path / f"with space/python{CURRENT_VERSION}", f'exec "{sys.executable}" "$@"')
    output = run_command(FIND_PYTHON, CURRENT_VERSION, PATH=f"{tmp_path}/shims:{tmp_path}/with space")
    assert output.strip() == sys.executable


def test_find_python_explains_how_to_install_a_missing_version():
    output = run_command(FIND_PYTHON, "3.99", expected_code=1)
    assert "Python 3.99 was not found" in output
    assert "uv python install 3.99" in output


@requires_make
def test_make_recreates_the_venv_only_if_its_interpreter_differs():
    write_script(Path("env/bin/python"), "exit 0")  # the version probe prints nothing, as with another version
    for name in ("pyvenv.cfg", "bin/pip", ".dev"):
        Path("env", name).touch()

    assert "is not a working Python 3.99" in run_make_venv("3.99", expected_code=2)
    assert Path("env/.dev").exists()

    run_make_venv()
    assert not Path("env/.dev").exists()
    assert run_command("env/bin/python", "--version").startswith(f"Python {CURRENT_VERSION}.")

    Path("env/.dev").touch()
    run_make_venv()
    assert Path("env/.dev").exists()


def test_make_never_deletes_an_environment_that_it_did_not_install():
    write_script(Path("env/bin/python"), "exit 0")
    Path("env/pyvenv.cfg").write_text("user")
    assert "VENV=DIRECTORY" in run_make_venv(expected_code=2)
    assert Path("env/pyvenv.cfg").read_text() == "user"


@pytest.mark.slow
def test_server_requires_only_the_gpu_build_of_onnxruntime():
    copy_project()
    options = "--python", sys.executable, "--python-platform", "x86_64-manylinux_2_35", "--no-header", "--no-annotate"
    output = run_command(*UV, "pip", "compile", "-q", "clone/server/pyproject.toml", "--extra", "cu13", *options)
    names = {line.partition("==")[0] for line in output.splitlines()}
    assert {"onnxruntime-gpu", "nvidia-cudnn-cu13"} <= names
    assert not {"onnxruntime", "torch"} & names


@pytest.mark.slow
@pytest.mark.parametrize("extra", ["cu12", "cu13", "trt", "rtx", "trt-cu12", "trt-cu13", "rtx-cu12", "rtx-cu13"])
def test_gpu_extra_resolves_to_one_cuda_version_with_curand(extra):
    copy_project()
    options = "--python", sys.executable, "--python-platform", "x86_64-manylinux_2_35", "--no-header", "--no-annotate"
    output = run_command(*UV, "pip", "compile", "-q", "clone/pyproject.toml", "--extra", extra, *options)
    versions = dict(line.split("==") for line in output.splitlines())
    if extra.endswith("cu12"):
        assert versions["cuda-bindings"].startswith("12.")
        assert {"nvidia-curand-cu12", "nvidia-cudnn-cu12"} <= versions.keys()
        assert not [name for name in versions if "cu13" in name]
    else:
        assert versions["cuda-bindings"].startswith("13.")
        assert {"nvidia-curand", "nvidia-cudnn-cu13"} <= versions.keys()
        assert not [name for name in versions if "cu12" in name]


@pytest.mark.slow
def test_commands_work_with_the_lower_bounds_on_python_3_12(detector):
    extras = ["yolo", "timm", "openvino"]
    copy_project()
    install_lower_bounds(".", "3.12", extras)
    # torch pins cuda-bindings. The device test installs that lower bound.
    assert find_untested_bounds(".", extras) <= {"cuda-bindings"}

    program = "env/bin/repvit-deploy"
    run_command(program, "export", detector.checkpoint_path, "-o", "run")
    for target in ("openvino", "ort"):
        int8_options = "--precision", "int8", "--target", target, "--data", detector.data, "--max-drop", "5"
        run_command(program, "export", "run", *int8_options)
    assert Path("run/model.int8.onnx").is_file()
    run_command(program, "predict", "run/model.onnx", detector.images / "val/0.png", "--json", "predictions.json")
    assert json.loads(Path("predictions.json").read_text())["images"][0]["detections"]
    run_command(program, "bench", "run", "--html", "bench.html", *QUICK_TIMING)
    run_command(program, "compare", "run", "--data", detector.data, "--plot", "plot.png", *QUICK_TIMING)
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")

    save_timm_model = (
        "import timm, safetensors.torch\n"
        "model = timm.create_model('lcnet_035')\n"
        "safetensors.torch.save_file(model.state_dict(), 'lcnet.safetensors')"
    )
    run_command("env/bin/python", "-c", save_timm_model)
    run_command(program, "fuse", "lcnet.safetensors", "--arch", "lcnet_035", "--imgsz", "32")


@pytest.mark.slow
def test_device_commands_work_with_the_lower_bounds_on_python_3_10(detector):
    copy_project()
    extras = ["tools", "video", "opencv", "ncnn", "openvino"]
    install_lower_bounds("device", "3.10", [*extras, "rtx"])
    assert not find_untested_bounds("device", extras)
    assert_device_commands_work(detector)


@pytest.mark.slow
def test_device_install_works_with_the_pip_and_setuptools_of_jetpack_6(detector):
    create_jetpack_venv()
    # Control: this environment reproduces the failure of a project that setuptools builds.
    Path("control").mkdir()
    Path("control/pyproject.toml").write_text(
        '[build-system]\nrequires = ["setuptools>=77"]\nbuild-backend = "setuptools.build_meta"\n'
        '[project]\nname = "control"\nversion = "1"\n'
    )
    assert "Successfully built UNKNOWN" in run_command("env/bin/pip", "wheel", "./control")

    copy_project()
    assert "requires a different Python" in run_command(
        "env/bin/pip", "install", "--no-deps", "./clone", expected_code=1
    )
    run_command("env/bin/pip", "install", "./clone/device[tools]")
    run_command("env/bin/repvit-deploy", "doctor")

    # NVIDIA's source distributions build with setuptools, so the TensorRT extras need the documented pip upgrade.
    run_command("env/bin/pip", "install", "--upgrade", "pip")
    run_command("env/bin/pip", "install", "./clone/device[rtx]")
    assert_device_commands_work(detector)
