"""Measure the gate's error rates: on a model against itself, and against one with 10% more of the same layers.

    python benchmarks/gate_errors.py [--trials 100] [--busy]

With --busy, both series run concurrently, next to a process that uses a core and memory bandwidth in random bursts.
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import onnx
from onnx import helper

from repvit_deploy import gate


def save_conv_chain(layer_count: int, onnx_path: Path) -> Path:
    weight = np.random.default_rng(0).normal(0, 1 / 17, (32, 32, 3, 3)).astype(np.float32)
    nodes = [
        helper.make_node("Conv", [f"x{index}", "weight"], [f"x{index + 1}"], pads=[1] * 4)
        for index in range(layer_count)
    ]
    shape = [1, 32, 40, 40]
    graph_input = helper.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, shape)
    graph_output = helper.make_tensor_value_info(f"x{layer_count}", onnx.TensorProto.FLOAT, shape)
    initializer = onnx.numpy_helper.from_array(weight, "weight")
    graph = helper.make_graph(nodes, "chain", [graph_input], [graph_output], [initializer])
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)]), onnx_path)
    return onnx_path


def generate_background_load() -> None:
    buffer = np.ones(2**23)
    while True:
        burst_deadline = time.monotonic() + random.uniform(0.05, 1)
        while time.monotonic() < burst_deadline:
            buffer *= 1
        time.sleep(random.uniform(0.05, 1))


def run_trials(series_name: str, baseline_path: Path, candidate_path: Path, trial_count: int) -> None:
    reports = []
    for trial_index in range(trial_count):
        report = gate(baseline_path, candidate_path, device="cpu")
        reports.append(report)
        print(f"  {series_name}, {trial_index + 1}: {report.verdict} in {report.seconds:.0f} s", file=sys.stderr)
    verdict_counts = dict(Counter(report.verdict for report in reports))
    median_change = median(report.ratio.value for report in reports) - 1
    durations = [report.seconds for report in reports]
    print(
        f"{series_name}: {verdict_counts}; median change {median_change:+.1%}; "
        f"median {median(durations):.0f} s, longest {max(durations):.0f} s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--busy", action="store_true")
    arguments = parser.parse_args()
    if arguments.busy:
        multiprocessing.Process(target=generate_background_load, daemon=True).start()
    # Each series needs its own process to run concurrently, because the API serializes the calls within one.
    worker_count = 2 if arguments.busy else 1
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(worker_count) as pool:
        baseline_path = save_conv_chain(10, Path(directory, "10.onnx"))
        candidate_paths = {"itself": baseline_path, "10% more layers": save_conv_chain(11, Path(directory, "11.onnx"))}
        futures = [
            pool.submit(run_trials, series_name, baseline_path, candidate_path, arguments.trials)
            for series_name, candidate_path in candidate_paths.items()
        ]
        for future in futures:
            future.result()


if __name__ == "__main__":
    main()
