"""Startup, exit codes and closed pipes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

STORED_GATE_REPORT = Path(__file__).parents[1] / "stored" / "gate-0.2.0.json"


def test_help_and_usage_errors_import_no_large_library():
    script = """import sys
from repvit_deploy.cli.app import run_cli
commands = [["--help"], ["gate", "--help"], ["fuse"], ["export", "--precision", "fp8"]]
assert [run_cli(command) for command in commands] == [0, 0, 2, 2]
assert not {"torch", "numpy", "onnx"} & set(sys.modules)"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("closed_streams", [["stdout"], ["stdout", "stderr"]])
def test_closed_pipe_keeps_exit_code_and_report(closed_streams):
    script = f"""import atexit, pathlib, repvit_deploy
from repvit_deploy.cli.app import main
from repvit_deploy.storage.reports import GateReport

def run_fake_gate(*sources, progress, **options):
    progress("Timing")
    report = GateReport.read(pathlib.Path({str(STORED_GATE_REPORT)!r}))
    return report.model_copy(update={{"verdict": "undecided"}})

repvit_deploy.gate = run_fake_gate
atexit.register(pathlib.Path("finalized").touch)
main()"""
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    streams = {"stderr": subprocess.PIPE} | dict.fromkeys(closed_streams, write_descriptor)
    command = [sys.executable, "-c", script, "gate", "old", "new", "--markdown", "a.md"]
    process = subprocess.run(command, **streams, text=True, check=False)
    os.close(write_descriptor)
    assert process.returncode == 3, process.stderr
    assert process.stderr in (None, "Timing ...\n")
    assert Path("a.md").read_text().startswith("UNDECIDED")
    assert Path("finalized").exists()


def test_internal_error_has_its_own_exit_code(checkpoint, cli, monkeypatch):
    monkeypatch.setattr("repvit_deploy.fuse", lambda *_sources, **_options: 1 / 0)
    output = cli("fuse", checkpoint, code=4)
    assert "Internal error in repvit-deploy" in output
    assert "ZeroDivisionError" in output


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="/dev/full does not exist")
def test_full_disk_error_names_the_file(checkpoint, cli):
    assert "Error: Cannot write /dev/full: No space left" in cli("inspect", checkpoint, "--json", "/dev/full", code=2)
