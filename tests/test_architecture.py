"""Structural rules that the import contracts cannot express."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import repvit_deploy
from repvit_deploy import UserError, export_model
from repvit_deploy.backends.registry import list_backend_names
from repvit_deploy.core.options.export import ExportOptions

PACKAGE_DIRECTORY = Path(repvit_deploy.__file__).parent
HEAD_NAMES = {"raw", "objectness", "end-to-end", "nms-free", "queries", "nms", "classifier", "vector", "plain"}


def find_compared_strings(source):
    """Return the string literals that `source` compares with, or matches against, a value."""
    operands = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            operands += node.comparators
        elif isinstance(node, ast.MatchValue):
            operands.append(node.value)
    literals = [element for operand in operands for element in getattr(operand, "elts", [operand])]
    return {literal.value for literal in literals if isinstance(literal, ast.Constant)}


def find_branches(names, owning_package):
    branches = {}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        compared_names = find_compared_strings(path.read_text()) & names
        if compared_names and not path.is_relative_to(PACKAGE_DIRECTORY / owning_package):
            branches[path.name] = compared_names
    return branches


def test_branch_detection_finds_equality_and_membership():
    assert find_compared_strings("a == 'trt' or b in ('raw', 'nms')") == {"trt", "raw", "nms"}


def test_only_backends_branch_on_a_backend_name():
    assert find_branches({*list_backend_names(), "onnxruntime", "tensorrt", "tensorrt-rtx"}, "backends") == {}


def test_only_tasks_branch_on_a_head_name():
    assert find_branches(HEAD_NAMES, "tasks") == {}


def test_api_rejects_the_options_that_the_cli_rejects(checkpoint):
    with pytest.raises(UserError, match=r"--precision should be 'fp32', 'fp16' or 'int8', not 'fp8'"):
        export_model(checkpoint, precision="fp8")
    with pytest.raises(TypeError, match="unknown options: precison"):
        export_model(checkpoint, precison="fp16")


def test_cli_help_shows_every_option_with_the_api_default(cli):
    help_text = " ".join(cli("export", "--help").split())
    assert all(f"--{name.replace('_', '-')} " in help_text for name in ExportOptions.model_fields)
    assert f"calibrate. [default: {ExportOptions().calibration_images}]" in help_text


def test_timing_exported_files_does_not_import_torch(checkpoint):
    path = str(export_model(checkpoint).path)
    script = f"""import sys, repvit_deploy as rd
assert rd.bench({path!r}, seconds=0, device="cpu").rows and rd.gate({path!r}, {path!r}, time_budget=0, device="cpu")
assert "torch" not in sys.modules"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_gpu_tests_collect_without_the_development_dependencies():
    tests_directory = Path(__file__).parent
    blocked_modules = ["dill", "einops", "hypothesis", "nncf", "openvino", "tensorrt_rtx", "timm", "tritonclient"]
    script = f"""import sys, pytest
class BlockModules:
    def pytest_load_initial_conftests(self):
        sys.modules.update(dict.fromkeys({blocked_modules}))
arguments = ["-m", "gpu", "--collect-only", "-q", "--disable-plugin-autoload", {str(tests_directory)!r}]
sys.exit(pytest.main(arguments, plugins=[BlockModules()]))"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    for path in tests_directory.rglob("test_*.py"):
        if path != Path(__file__) and "pytest.mark.gpu" in path.read_text():
            assert f"{path.name}::" in process.stdout
