"""Measure the wall time and peak memory of each command as a whole process, through the CLI and the Python API.

python benchmarks/commands.py WORK_DIR [--models demo yolo11s-seg ...]
"""

import argparse
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from common import create_untrained_checkpoint, print_table_row
from PIL import Image

MODEL_NAMES = ["demo", "yolo11s-seg", "repvit_m2_3"]
CLI_COMMAND = [sys.executable, "-m", "repvit_deploy"]
EXPORT_ROUND_COUNT = 5
# A child's peak RSS starts at that of its parent, so a small process launches each command.
LAUNCHER_SCRIPT = """import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(usage.ru_maxrss, os.waitstatus_to_exitcode(status))"""


@dataclass(frozen=True)
class ProcessUsage:
    seconds: float
    peak_rss_kib: int
    exit_code: int

    def __str__(self) -> str:
        decimal_count = 1 if self.seconds < 10 else 0
        text = f"{self.seconds:.{decimal_count}f} s, {self.peak_rss_kib / 2**20:.1f} GiB"
        return f"{text} (exit {self.exit_code})" if self.exit_code else text


def measure_command(command: list, work_directory: Path) -> ProcessUsage:
    launcher_command = [sys.executable, "-S", "-c", LAUNCHER_SCRIPT, *map(str, command)]
    start_time = time.perf_counter()
    launcher = subprocess.run(launcher_command, cwd=work_directory, capture_output=True, check=True)
    seconds = time.perf_counter() - start_time
    peak_rss_kib, exit_code = map(int, launcher.stdout.split())
    return ProcessUsage(seconds, peak_rss_kib, exit_code)


def compare_export_with_ultralytics(work_directory: Path) -> None:
    checkpoint_path, _ = create_untrained_checkpoint("yolo26n", work_directory)
    export_command = [*CLI_COMMAND, "export", checkpoint_path]
    peer_command = [Path(sys.executable).with_name("yolo"), "export", f"model={checkpoint_path}", "format=onnx"]
    commands = [export_command, peer_command, export_command, [*export_command, "--batch", 32, "-o", "deploy/32"]]
    rounds = []
    for _ in range(EXPORT_ROUND_COUNT):
        shutil.rmtree(work_directory / "deploy", ignore_errors=True)
        rounds.append([measure_command(command, work_directory).seconds for command in commands])
    export_seconds, peer_seconds, cached_seconds, batch_32_seconds = map(median, zip(*rounds, strict=True))
    print(
        f"export of YOLO26n: {export_seconds:.1f} s; yolo export: {peer_seconds:.1f} s; "
        f"{export_seconds / peer_seconds:.2f}x; again: {cached_seconds:.2f} s"
    )
    print(f"batch 32: {batch_32_seconds:.1f} s; {batch_32_seconds / export_seconds:.2f}x batch 1")
    single_commands = {
        "batch 64": [*export_command, "--batch", 64, "-o", "deploy/64"],
        "--help": [*CLI_COMMAND, "--help"],
        "usage error": [*CLI_COMMAND, "fuse"],
        "batch 400": [*export_command, "--batch", 400, "-o", "rejected"],
    }
    for name, command in single_commands.items():
        print(f"{name}: {measure_command(command, work_directory)}", flush=True)


def measure_all_commands(model_name: str, work_directory: Path) -> None:
    if model_name == "demo":
        checkpoint_path = work_directory / "demo/best.pt"
        load_options = {"code": "demo/detector.py"}
    else:
        checkpoint_path, load_options = create_untrained_checkpoint(model_name, work_directory)
    run_directory = f"run-{model_name}"
    onnx_path = f"{run_directory}/model.onnx"
    steps = [  # command, API function, arguments, options
        ("fuse", "fuse", [checkpoint_path], load_options | {"out": run_directory}),
        ("export", "export_model", [run_directory], {}),
        ("export", "export_model", [run_directory], {}),
        ("predict", "predict", [onnx_path, "photos"], {}),
        ("bench", "bench", [run_directory], {}),
        ("inspect", "inspect_model", [run_directory], {}),
        ("compare", "compare", [run_directory], {}),
        ("gate", "gate", [onnx_path, onnx_path], {}),
    ]
    cli_usages = []
    for command_name, _, arguments, options in steps:
        command = [*CLI_COMMAND, command_name, *arguments]
        for option_name, value in options.items():
            command += ["-o" if option_name == "out" else f"--{option_name}", value]
        cli_usages.append(measure_command(command, work_directory))
    shutil.rmtree(work_directory / run_directory)
    api_usages = []
    for _, function_name, arguments, options in steps:
        script = f"import repvit_deploy; repvit_deploy.{function_name}(*{list(map(str, arguments))}, **{options})"
        api_usages.append(measure_command([sys.executable, "-c", script], work_directory))
    print_table_row([f"{model_name}, CLI", *cli_usages])
    print_table_row([f"{model_name}, API", *api_usages])


def measure_calibration(image_count: int, work_directory: Path) -> None:
    """Export INT8 with `image_count` copies of the demo's images, which suffice to measure time and memory."""
    image_directory = work_directory / f"images-{image_count}"
    image_directory.mkdir()
    source_paths = cycle(sorted(work_directory.glob("demo/images/train/*.jpg")))
    for index, source_path in enumerate(islice(source_paths, image_count)):
        shutil.copy(source_path, image_directory / f"{index}.jpg")
    data_path = work_directory / f"{image_count}.yaml"
    data_path.write_text(f"train: {image_directory.name}\nval: demo/images/val\n")
    int8_flags = ["--precision", "int8", "--max-drop", 5, "--data", data_path, "--calibration-images", image_count]
    command = [*CLI_COMMAND, "export", "demo/best.pt", "--code", "demo/detector.py", *int8_flags]
    print(f"INT8 of the demo on {image_count} images: {measure_command(command, work_directory)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--models", nargs="*", default=MODEL_NAMES)
    arguments = parser.parse_args()
    work_directory = arguments.work_directory.resolve()
    (work_directory / "photos").mkdir(parents=True)
    subprocess.run([sys.executable, "-m", "repvit_deploy.demo", work_directory / "demo"], check=True)
    for index in range(10):
        image = Image.open(work_directory / f"demo/images/val/{index}.jpg")
        image.resize((4000, 3000)).save(work_directory / f"photos/{index}.jpg")
    compare_export_with_ultralytics(work_directory)
    print_table_row(["Model", "fuse", "export", "export again", "predict", "bench", "inspect", "compare", "gate"])
    for model_name in arguments.models:
        measure_all_commands(model_name, work_directory)
    for image_count in (50, 5000):
        measure_calibration(image_count, work_directory)


if __name__ == "__main__":
    main()
