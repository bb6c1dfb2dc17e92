"""Compare the winners of `optimize` with Ultralytics' INT8 OpenVINO export, on one CPU thread, in interleaved rounds.

    python benchmarks/optimize.py WORK_DIR best.pt --data data.yaml [--code blocks.py] [--unseen test.yaml]
    python benchmarks/optimize.py WORK_DIR coco.pt --data camera.mp4 --classes person --max-drop 3 --peer-data coco.yaml
    python benchmarks/optimize.py WORK_DIR best.pt --data data.yaml --runs deploy/best-3f70724b
    python benchmarks/optimize.py WORK_DIR yolo11n --data data.yaml --torch-pruning
    python benchmarks/optimize.py WORK_DIR repvit_m0_9 --data data.yaml

A model name is first trained from scratch: a YOLO config on the dataset, and a timm model on crops of its objects.
A timm model is compared with timm's FP32 export. A seed whose run is already in WORK_DIR is not searched again.
"""

import argparse
import statistics
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from common import (
    PEER_FP32,
    PEER_OPENVINO,
    compute_median_ms,
    create_file_runner,
    export_peer_openvino,
    load_peer_timm,
    load_peer_yolo,
    print_table_row,
    train_yolo,
)
from crops import create_crop_classifier
from magnitude import export_magnitude_pruned

from repvit_deploy import Predictor
from repvit_deploy.backends.runner import Runner
from repvit_deploy.core.options.base import format_flag_name
from repvit_deploy.core.spec import ModelSpec, Size
from repvit_deploy.data.dataset import open_dataset
from repvit_deploy.data.samples import create_example_input
from repvit_deploy.evaluation.accuracy.model_comparison import compare_predictors
from repvit_deploy.evaluation.latency.machine import describe_machine
from repvit_deploy.evaluation.latency.sampling import Rounds, sample_latencies
from repvit_deploy.evaluation.latency.statistics import compute_paired_ratio
from repvit_deploy.inference.model_inspection import inspect_model_file
from repvit_deploy.storage.optimize_report import OPTIMIZE_REPORT_FILENAME, OptimizeReport
from repvit_deploy.storage.plots import PlotPoint, render_accuracy_plot

EXACT = "exact FP32"


@dataclass(frozen=True)
class Row:
    runner: Runner
    spec: ModelSpec
    is_peer: bool
    has_same_classes: bool = True  # as the exact model; otherwise its accuracy is not measured


def prepare_checkpoint(arguments: argparse.Namespace) -> tuple[Path, Path, dict[str, Any]]:
    """Return the checkpoint, its data and its load options. A model name is trained first."""
    model_name = arguments.model
    if Path(model_name).is_file():
        return Path(model_name), arguments.data, {"code": arguments.code}
    if model_name.startswith("yolo"):
        checkpoint_path = arguments.work_directory / f"{model_name}.pt"
        train_yolo(f"{model_name}.yaml", checkpoint_path, arguments.data, epochs=40, imgsz=320)
        return checkpoint_path, arguments.data, {"code": arguments.code}
    return create_crop_classifier(model_name, arguments.data, arguments.work_directory)


def run_optimize(checkpoint_path: Path, run_directory: Path, options: dict[str, Any]) -> Path:
    """Search in a new process, as a user would. Return `run_directory`."""
    if not (run_directory / OPTIMIZE_REPORT_FILENAME).is_file():
        command = [sys.executable, "-m", "repvit_deploy", "optimize", str(checkpoint_path), "-o", str(run_directory)]
        for name, value in options.items():
            if value is not None:
                command += [format_flag_name(name), str(value)]
        subprocess.run(command, check=True)
    return run_directory


def load_run_file(path: Path) -> Row:
    model_file = inspect_model_file(path)
    return Row(model_file.create_runner(1, strict_precision=True), model_file.require_spec(), is_peer=False)


def get_peer_name(size: Size) -> str:
    return f"{PEER_OPENVINO}, {size[0]}x{size[1]}"


def export_yolo_peers(
    checkpoint_path: Path, spec: ModelSpec, sizes: list[Size], arguments: argparse.Namespace
) -> dict[str, Row]:
    rows = {}
    for size in dict.fromkeys(sizes):
        directory = arguments.work_directory / f"{checkpoint_path.stem}-peer-{size[0]}x{size[1]}"
        peer_model = load_peer_yolo(checkpoint_path, directory, arguments.code)
        path = export_peer_openvino(peer_model, directory, arguments.peer_data or arguments.data, imgsz=list(size))
        runner = create_file_runner(PEER_OPENVINO, path, thread_count=1)
        rows[get_peer_name(size)] = Row(runner, replace(spec, imgsz=size), True, arguments.classes is None)
    if arguments.torch_pruning:
        directory = arguments.work_directory / "magnitude"
        path = export_magnitude_pruned(checkpoint_path, arguments.data, spec.imgsz[0], arguments.time_budget, directory)
        runner = create_file_runner(PEER_FP32, path, thread_count=1)
        rows["Torch-Pruning, FP32"] = Row(runner, spec, True, arguments.classes is None)
    return rows


def export_timm_peer(checkpoint_path: Path, spec: ModelSpec, arguments: argparse.Namespace) -> dict[str, Row]:
    onnx_path = arguments.work_directory / f"{arguments.model}.onnx"
    peer_model = load_peer_timm(arguments.model, checkpoint_path)
    torch.onnx.export(peer_model, (torch.zeros(1, 3, *spec.imgsz),), onnx_path, verbose=False)
    return {PEER_FP32: Row(create_file_runner(PEER_FP32, onnx_path, thread_count=1), spec, is_peer=True)}


def measure_accuracies(rows: dict[str, Row], data_path: Path, is_unseen: bool) -> tuple[str, dict[str, float]]:
    """Return the metric and its value for each row. Without labels, it is agreement with the first row."""
    dataset = open_dataset(data_path)
    if not is_unseen:  # without a validation split, the other images were trained on
        dataset = replace(dataset, validation=dataset.held_out)
    names = [name for name, row in rows.items() if row.has_same_classes]
    predictors = (Predictor.from_function(rows[name].spec, rows[name].runner) for name in names)
    comparison = compare_predictors(predictors, EXACT, dataset, max_drop=1)
    return comparison.metric, {name: result.value for name, result in zip(names, comparison.results, strict=True)}


def compute_results(
    rows: dict[str, Row], rounds: dict[str, Rounds], baseline_name: str, accuracies: list[dict[str, float]]
) -> dict[str, list[float | None]]:
    """Return each row's latency, its speedups over the baseline and over the peer of its size, and its accuracies."""
    results = {}
    for name, row in rows.items():
        speedups = [
            compute_paired_ratio(rounds[peer_name], rounds[name]).value if peer_name in rounds else None
            for peer_name in (baseline_name, get_peer_name(row.spec.imgsz))
        ]
        results[name] = [compute_median_ms(rounds[name]), *speedups, *(values.get(name) for values in accuracies)]
    return results


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--code", type=Path)
    parser.add_argument("--classes")
    parser.add_argument("--max-drop", type=float, default=1)
    parser.add_argument("--time-budget", type=float, default=1200)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--runs", type=Path, nargs="+", help="finished runs, in place of new searches")
    parser.add_argument("--unseen", type=Path, help="a dataset or a video that no search has read")
    parser.add_argument("--peer-data", type=Path, help="a data.yaml for Ultralytics' calibration, if --data is not one")
    parser.add_argument("--torch-pruning", action="store_true", help="add magnitude pruning; needs a stock YOLO")
    parser.add_argument("--timing-seconds", type=float, default=10)
    parser.add_argument("--plot", type=Path, help="write a .png of accuracy against latency")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    arguments.work_directory.mkdir(parents=True, exist_ok=True)
    checkpoint_path, data_path, options = prepare_checkpoint(arguments)
    options |= {"data": data_path, "threads": 1}
    options |= {name: getattr(arguments, name) for name in ("classes", "max_drop", "time_budget")}
    run_directories = arguments.runs or [
        run_optimize(
            checkpoint_path, arguments.work_directory / f"{checkpoint_path.stem}-seed{seed}", options | {"seed": seed}
        )
        for seed in arguments.seeds
    ]

    rows = {}
    winner_names = []
    for directory in run_directories:
        report = OptimizeReport.read(directory / OPTIMIZE_REPORT_FILENAME)
        if EXACT not in rows:
            rows[EXACT] = load_run_file(directory / next(row.file for row in report.models if row.exact and row.file))
        winner = next(row for row in report.models if row.file and row.file == report.winner)
        winner_names.append(f"{directory.name} ({report.elapsed_seconds:.0f} s): {winner.name}")
        rows[winner_names[-1]] = load_run_file(directory / winner.file)
    spec = rows[EXACT].spec
    if spec.is_detector:
        peers = export_yolo_peers(checkpoint_path, spec, [row.spec.imgsz for row in rows.values()], arguments)
    else:
        peers = export_timm_peer(checkpoint_path, spec, arguments)
    baseline_name = next(iter(peers))
    rows |= peers

    timers = [row.runner.create_timer(create_example_input(row.spec)) for row in rows.values()]
    rounds = dict(zip(rows, sample_latencies(timers, arguments.timing_seconds), strict=True))
    metric, accuracy = measure_accuracies(rows, data_path, is_unseen=False)
    accuracy_columns = {f"{metric}, held out": accuracy}
    if arguments.unseen:
        unseen_metric, unseen_accuracy = measure_accuracies(rows, arguments.unseen, is_unseen=True)
        accuracy_columns[f"{unseen_metric}, unseen"] = unseen_accuracy
    results = compute_results(rows, rounds, baseline_name, list(accuracy_columns.values()))
    winner_columns = zip(*(results[name] for name in winner_names), strict=True)
    results["The median of the winners"] = [
        None if None in column else statistics.median(column) for column in winner_columns
    ]

    print(describe_machine({"onnxruntime", "openvino"}))
    print_table_row(["File", "ms", f"Against {baseline_name}", "Against it at the same size", *accuracy_columns])
    for name, values in results.items():
        print_table_row([name, *("" if value is None else f"{value:.2f}" for value in values)])
    if arguments.plot:
        points = [
            PlotPoint(
                name.replace("peer", "Ultralytics"), compute_median_ms(rounds[name]), value, not rows[name].is_peer
            )
            for name, value in accuracy.items()
        ]
        arguments.plot.write_bytes(render_accuracy_plot(points, metric, "png", "One CPU thread. Filled: repvit-deploy"))


if __name__ == "__main__":
    main()
