"""Read the projects' requirements, and run commands in new virtual environments."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
FIND_PYTHON = ROOT / "scripts/find-python.sh"
UV = (sys.executable, "-m", "uv")


def run_command(*arguments, expected_code=0, **environment_overrides):
    """Run a process that cannot import from this checkout, assert its exit code, and return stdout and stderr."""
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MAKEFLAGS", "VENV")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # otherwise each process compiles torch again
    result = subprocess.run(
        [str(argument) for argument in arguments],
        env=environment | environment_overrides,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert result.returncode == expected_code, f"{arguments}\n{result.stdout}"
    return result.stdout


def read_project(directory):
    return tomllib.loads((ROOT / directory / "pyproject.toml").read_text())["project"]


def read_requirements(directory, extras):
    """Return the third-party requirements of the project in `directory` with `extras`."""
    project = read_project(directory)
    lines = list(project["dependencies"])
    for extra in extras:
        lines += project["optional-dependencies"][extra]
    requirements = [Requirement(line) for line in lines]
    return [requirement for requirement in requirements if requirement.name != project["name"]]


def get_bounds(requirement):
    return {specifier.operator: Version(specifier.version) for specifier in requirement.specifier}


def copy_project():
    """Copy the files that a build reads to `clone/`."""
    for name in ("device", "server", "repvit_deploy"):
        shutil.copytree(ROOT / name, Path("clone", name), ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "pdm_build.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "clone")


def get_python(version):
    """Return an interpreter of Python `version`. If there is none, install it with micromamba or skip the test."""
    result = subprocess.run([FIND_PYTHON, version], capture_output=True, text=True, check=False)
    if result.returncode == 0:
        return Path(result.stdout.strip())
    if not shutil.which("micromamba"):
        pytest.skip(f"neither Python {version} nor micromamba is installed")
    prefix = Path("conda").resolve()
    run_command("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", f"python={version}")
    return prefix / "bin/python"


def list_installed_versions():
    packages = json.loads(run_command(*UV, "pip", "list", "-q", "--python", "env/bin/python", "--format", "json"))
    return {canonicalize_name(package["name"]): Version(package["version"]) for package in packages}
