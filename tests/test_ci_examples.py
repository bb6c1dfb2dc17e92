"""The GitHub Actions and GitLab CI examples in docs/gate.md."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from fakes import install_in_process_worker

from repvit_deploy.storage.reports import GateReport

ROOT = Path(__file__).parents[1]


def load_examples():
    github, gitlab = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/gate.md").read_text(), re.S))
    return github["jobs"]["gate"], gitlab["gate"]


def parse_gate_arguments(commands):
    (command,) = [command for command in commands if command.startswith("repvit-deploy ")]
    return shlex.split(command)[1:]


def test_both_examples_run_one_command_whose_flags_exist(cli):
    github_job, gitlab_job = load_examples()
    arguments = parse_gate_arguments(gitlab_job["script"])
    assert parse_gate_arguments(step.get("run", "") for step in github_job["steps"]) == arguments
    example_flags = {argument for argument in arguments if argument.startswith("-")}
    cli_flags = set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", cli(arguments[0], "--help"), re.MULTILINE))
    assert {"--code", "--data"} <= example_flags <= cli_flags


@pytest.mark.slow
def test_example_command_gates_checkpoints_and_writes_the_uploaded_reports(detector, cli, monkeypatch):
    install_in_process_worker(monkeypatch)
    shutil.copytree(detector.data.parent, "dataset")
    Path("models").mkdir()
    shutil.copy(ROOT / "tests/stored/run-3/best.pt", "models/released.pt")
    shutil.copy(ROOT / "tests/stored/run-3/best.pt", "models/best.pt")
    shutil.copy(ROOT / "tests/stored/run-3/detector.py", "models/blocks.py")
    github_job, gitlab_job = load_examples()
    arguments = parse_gate_arguments(gitlab_job["script"])
    arguments[arguments.index("--max-slowdown") + 1] = "1e6"  # the verdict must not depend on the machine's load

    assert "PASS: end-to-end latency" in cli(*arguments, "--device", "cpu")

    (report_directory,) = gitlab_job["artifacts"]["paths"]
    assert github_job["steps"][-1]["with"]["path"] == report_directory
    assert sorted(path.name for path in Path(report_directory).iterdir()) == ["gate.json", "gate.md", "gate.xml"]
    assert Path(gitlab_job["artifacts"]["reports"]["junit"]).is_file()
    assert GateReport.read(Path(report_directory) / "gate.json").accuracy.drop == pytest.approx(0)
