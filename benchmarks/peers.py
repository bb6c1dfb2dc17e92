"""Compare this package's exports with those of Ultralytics or timm on the CPU, in interleaved rounds.

    python benchmarks/peers.py WORK_DIR best.pt [--code blocks.py] [--data data.yaml] [--imgsz 320 640]
    python benchmarks/peers.py WORK_DIR yolo26n yolo11n repvit_m0_9 [--batch 8]

A model name selects that architecture, untrained. `--data` adds INT8, and mAP for a trained checkpoint.
"""

import argparse
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from common import (
    PEER_FP32,
    PEER_OPENVINO,
    compute_median_ms,
    create_file_runner,
    create_untrained_checkpoint,
    export_peer_openvino,
    load_peer_timm,
    load_peer_yolo,
    print_table_row,
)

from repvit_deploy import export_model
from repvit_deploy.backends.runner import Runner, create_wall_clock_timer
from repvit_deploy.cli.formatting import format_speedup
from repvit_deploy.core.options.base import LoadOptions
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data.dataset import DatasetSubset, open_dataset
from repvit_deploy.data.images import create_input_batch, generate_synthetic_image
from repvit_deploy.evaluation.accuracy.evaluator import MAP_METRIC
from repvit_deploy.evaluation.accuracy.validator import AccuracyValidator
from repvit_deploy.evaluation.latency.machine import describe_machine
from repvit_deploy.evaluation.latency.sampling import Rounds, sample_latencies
from repvit_deploy.evaluation.latency.statistics import compute_paired_ratio
from repvit_deploy.frontend.checkpoint.model import load_model
from repvit_deploy.workflows.export.int8_search import Int8Search

UINT8_ROW = "uint8 input, from the image"
PEER_ROWS = {  # the peer that each export is compared with
    "FP32": PEER_FP32,
    "INT8": PEER_FP32,
    "INT8 OpenVINO": PEER_OPENVINO,
    UINT8_ROW: f"{PEER_FP32}, from the image",
}


def export_peer_files(
    checkpoint_path: Path, options: dict, arguments: argparse.Namespace, output_directory: Path
) -> dict[str, Path]:
    """Return the peer's exports by row name. Existing Ultralytics exports in `output_directory` are reused."""
    image_size = options["imgsz"]
    onnx_path = output_directory / f"{checkpoint_path.stem}.onnx"
    paths = {PEER_FP32: onnx_path}
    if "arch" in options:
        example_input = torch.zeros(options["batch"], 3, image_size, image_size)
        torch.onnx.export(load_peer_timm(options["arch"], checkpoint_path), (example_input,), onnx_path, verbose=False)
        return paths
    peer_model = load_peer_yolo(checkpoint_path, output_directory, arguments.code)
    shape_options = {"imgsz": image_size, "batch": options["batch"]}
    if not onnx_path.exists():
        peer_model.export(format="onnx", **shape_options)
    if arguments.data:
        paths[PEER_OPENVINO] = export_peer_openvino(peer_model, output_directory, arguments.data, **shape_options)
    return paths


def export_all_files(
    checkpoint_path: Path, options: dict, arguments: argparse.Namespace, is_trained: bool
) -> dict[str, Path]:
    """Return the exports of the peer and of this package, by row name."""
    output_directory = arguments.work_directory / f"{checkpoint_path.stem}-{options['batch']}x{options['imgsz']}"
    output_directory.mkdir(parents=True, exist_ok=True)
    paths = export_peer_files(checkpoint_path, options, arguments, output_directory)
    variants: dict[str, dict] = {"FP32": {}}
    if is_trained:
        variants[UINT8_ROW] = {"input": "uint8"}
    if arguments.data:
        variants["INT8"] = {"precision": "int8", "data": arguments.data, "max_drop": 1 if is_trained else 1000}
        if PEER_OPENVINO in paths:
            variants["INT8 OpenVINO"] = variants["INT8"] | {"target": "openvino"}
    # An untrained model has no accuracy to validate, so the optimization that trades accuracy for speed is disabled.
    with nullcontext() if is_trained else mock.patch.object(Int8Search, "_search_hard_swishes", return_value=None):
        for row_name, variant_options in variants.items():
            run = export_model(checkpoint_path, out=output_directory / row_name, **variant_options, **options)
            paths[row_name] = run.path
    return paths


def measure_map(paths: dict[str, Path], spec: ModelSpec, data_path: Path) -> dict[str, float]:
    """Return the mAP50-95 of each file with a float input, by row name."""
    dataset = open_dataset(data_path)
    images = DatasetSubset(dataset, dataset.held_out, spec)
    scores = {}
    for row_name, path in paths.items():
        if row_name != UINT8_ROW:
            runner = create_file_runner(row_name, path, thread_count=0)
            evaluation = AccuracyValidator(spec, images, runner, dataset).reference_evaluation
            scores[row_name] = evaluation.metrics[MAP_METRIC].value
    return scores


def preprocess_and_run(runner: Runner, pixels: np.ndarray) -> None:
    """Convert uint8 NHWC `pixels` as Ultralytics does, and run the model."""
    batch = np.ascontiguousarray(pixels[..., ::-1].transpose(0, 3, 1, 2)).astype(np.float32)
    batch /= 255
    runner(batch)


def measure_latencies(paths: dict[str, Path], spec: ModelSpec, thread_count: int, seconds: float) -> dict[str, Rounds]:
    images = [generate_synthetic_image(seed, 3, spec.imgsz) for seed in range(spec.batch)]
    batch = create_input_batch(images, spec)
    pixels = np.stack([image.pixels for image in images])
    runners = {row_name: create_file_runner(row_name, path, thread_count) for row_name, path in paths.items()}
    timers = {
        row_name: runner.create_timer(pixels if row_name == UINT8_ROW else batch)
        for row_name, runner in runners.items()
    }
    if UINT8_ROW in paths:
        timers[PEER_ROWS[UINT8_ROW]] = create_wall_clock_timer(partial(preprocess_and_run, runners[PEER_FP32], pixels))
    return dict(zip(timers, sample_latencies(list(timers.values()), seconds), strict=True))


def measure_model(model_name: str, image_size: int, arguments: argparse.Namespace) -> None:
    is_trained = Path(model_name).is_file()
    if is_trained:
        checkpoint_path, options = Path(model_name), {}
    else:
        checkpoint_path, options = create_untrained_checkpoint(model_name, arguments.work_directory)
    options |= {"imgsz": image_size, "batch": arguments.batch, "code": [arguments.code] if arguments.code else []}
    paths = export_all_files(checkpoint_path, options, arguments, is_trained)
    spec = load_model(checkpoint_path, LoadOptions(**options)).spec
    scores = measure_map(paths, spec, arguments.data) if is_trained and arguments.data else {}
    for thread_count in arguments.threads:
        rounds = measure_latencies(paths, spec, thread_count, arguments.seconds)
        for row_name, peer_name in PEER_ROWS.items():
            if row_name not in rounds:
                continue
            print_table_row(
                [
                    checkpoint_path.stem,
                    f"{spec.batch}x{image_size}",
                    thread_count,
                    row_name,
                    f"{compute_median_ms(rounds[row_name]):.1f}",
                    f"{compute_median_ms(rounds[peer_name]):.1f}",
                    format_speedup(compute_paired_ratio(rounds[peer_name], rounds[row_name])),
                    f"{scores[row_name]:.1f} / {scores[peer_name]:.1f}" if row_name in scores else "",
                ]
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--code", type=Path)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--imgsz", type=int, nargs="+", default=[640])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=15)
    arguments = parser.parse_args()
    print(describe_machine({"onnxruntime", "openvino"}))
    print_table_row(
        ["Model", "Input", "Threads", "Export", "ms", "Peer, ms", "Speed-up (95%)", "mAP50-95, export / peer"]
    )
    for model_name, image_size in product(arguments.models, arguments.imgsz):
        measure_model(model_name, image_size, arguments)


if __name__ == "__main__":
    main()
