"""Run the whole GPU comparison unattended, and print median latencies.

python benchmarks/gpu.py WORK_DIR [--minutes 7.5]
python benchmarks/gpu.py WORK_DIR --throughput    # frames to boxes; under a minute, besides exports and engine builds

A benchmark whose packages are not installed, or that exceeds the time limit, is reported as skipped.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import torch
from common import create_untrained_checkpoint, load_peer_timm, load_peer_yolo, print_table_row
from gpu_throughput import run_throughput_benchmark

from repvit_deploy import export_model
from repvit_deploy.backends.tensorrt.library import list_installed_libraries
from repvit_deploy.cli.formatting import format_cuda_graph_use, format_milliseconds
from repvit_deploy.core.errors import summarize_error
from repvit_deploy.core.options.base import LoadOptions
from repvit_deploy.core.spec import ignore_progress
from repvit_deploy.evaluation.latency.benchmark import BenchmarkCase, create_file_case, run_benchmark
from repvit_deploy.frontend.runners.cuda import TorchCudaRunner
from repvit_deploy.frontend.runners.cuda_status import find_torch_cuda_problem
from repvit_deploy.inference.model_inspection import inspect_model_file
from repvit_deploy.storage.checkpoint_source import resolve_checkpoint_source
from repvit_deploy.workflows.export.context import load_export_context
from repvit_deploy.workflows.torch_benchmarks import create_fp16_cases, create_fp32_cases

MODEL_PACKAGES = {"yolo26n-repvit-a": "ultralytics", "yolo26s": "ultralytics", "repvit_m0_9": "timm"}
# Mode and batch size, in descending order of information per second.
CONFIGURATIONS = (("torch", 1), ("torch", 32), ("engine", 1), ("compiled", 1), ("engine", 32))
SECONDS_PER_BENCHMARK = 2


class HalfPrecisionWrapper(torch.nn.Module):
    """Runs `model` in FP16 on an FP32 input, and returns its first output."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model.eval().half()

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        outputs = self.model(images.half())
        return [outputs if isinstance(outputs, torch.Tensor) else outputs[0]]


def try_peer_case(create_case: Callable[[], BenchmarkCase], case_name: str) -> list[BenchmarkCase]:
    """Return the case, or none if it fails. On TensorRT 11, Ultralytics' FP16 export needs nvidia-modelopt."""
    try:
        case = create_case()
        case.runner(case.images)
    except Exception as error:
        print(f"No row for {case_name}: {summarize_error(error)}")
        return []
    return [case]


def create_torch_cases(
    model_name: str, batch_size: int, work_directory: Path, include_compiled: bool
) -> list[BenchmarkCase]:
    checkpoint_path, options = create_untrained_checkpoint(model_name, work_directory)
    source = resolve_checkpoint_source(checkpoint_path, LoadOptions(batch=batch_size, **options))
    context = load_export_context(source, ignore_progress)
    fp32_cases, _ = create_fp32_cases(context, "cuda")
    fp16_cases, notes = create_fp16_cases(context, include_compiled)
    for note in notes:
        print(note)
    peer_name = f"{MODEL_PACKAGES[model_name]}, fused, FP16"

    def create_peer_case() -> BenchmarkCase:
        if MODEL_PACKAGES[model_name] == "timm":
            model = load_peer_timm(model_name, checkpoint_path)
        else:
            model = load_peer_yolo(checkpoint_path, work_directory / "peer").model.fuse(verbose=False)
        return BenchmarkCase(peer_name, "fp16", TorchCudaRunner(HalfPrecisionWrapper(model)), fp32_cases[0].images)

    return [*fp32_cases, *fp16_cases, *try_peer_case(create_peer_case, peer_name)]


def create_engine_cases(model_name: str, batch_size: int, work_directory: Path) -> list[BenchmarkCase]:
    checkpoint_path, options = create_untrained_checkpoint(model_name, work_directory)
    run_directory = work_directory / f"{model_name}-{batch_size}"
    engine_path = export_model(checkpoint_path, trt=True, batch=batch_size, out=run_directory, **options).path
    case = create_file_case(inspect_model_file(engine_path, "cuda", "repvit-deploy engine"), thread_count=1)
    if MODEL_PACKAGES[model_name] != "ultralytics" or "tensorrt" not in list_installed_libraries():
        return [case]
    peer_name = "Ultralytics engine"

    def create_peer_case() -> BenchmarkCase:
        peer_model = load_peer_yolo(checkpoint_path, work_directory / "peer")
        peer_path = Path(peer_model.export(format="engine", quantize=16, batch=batch_size))
        return create_file_case(inspect_model_file(peer_path, "cuda", peer_name), thread_count=1)

    return [*try_peer_case(create_peer_case, peer_name), case]


def run_configuration(mode: str, model_name: str, batch_size: int, work_directory: Path) -> None:
    if mode == "engine":
        cases = create_engine_cases(model_name, batch_size, work_directory)
    else:
        cases = create_torch_cases(model_name, batch_size, work_directory, include_compiled=mode == "compiled")
    print_table_row(["Model", "CUDA graph", "Median, ms", "Median with copies, ms", "Median speedup"])
    for timing in run_benchmark(cases, 1, SECONDS_PER_BENCHMARK, ignore_progress):
        latencies = map(format_milliseconds, (timing.median_ms, timing.with_copies_ms))
        print_table_row([timing.name, format_cuda_graph_use(timing), *latencies, f"{timing.speedup.value:.2f}x"])


def run_all_configurations(work_directory: Path, timeout_seconds: float) -> None:
    """Run each in a subprocess, so that a slow build can be stopped and a crash affects no other."""
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    deadline = time.monotonic() + timeout_seconds
    for (mode, batch_size), model_name in product(CONFIGURATIONS, MODEL_PACKAGES):
        print(f"\n{model_name}, batch {batch_size}, {mode}", flush=True)
        if not find_spec(MODEL_PACKAGES[model_name]):
            print(f"Skipped: {MODEL_PACKAGES[model_name]} is not installed.")
            continue
        if mode == "engine" and not list_installed_libraries():
            print("Skipped: TensorRT is not installed.")
            continue
        command = [sys.executable, __file__, work_directory, "--configuration", mode, model_name, str(batch_size)]
        try:
            subprocess.run(command, timeout=max(deadline - time.monotonic(), 0), check=False)
        except subprocess.TimeoutExpired:
            print("Skipped: --minutes has elapsed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--minutes", type=float, default=7.5)
    parser.add_argument("--throughput", action="store_true")
    parser.add_argument("--configuration", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    cuda_problem = find_torch_cuda_problem()
    if cuda_problem:
        sys.exit(f"Nothing was timed, because {cuda_problem}")
    if arguments.throughput:
        run_throughput_benchmark(arguments.work_directory)
    elif arguments.configuration:
        mode, model_name, batch_size = arguments.configuration
        run_configuration(mode, model_name, int(batch_size), arguments.work_directory)
    else:
        run_all_configurations(arguments.work_directory, 60 * arguments.minutes)


if __name__ == "__main__":
    main()
