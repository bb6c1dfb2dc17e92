"""Create the torch runners that benchmarks time."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from repvit_deploy.backends.runner import Runner
from repvit_deploy.core.errors import NOTHING_WRITTEN, CheckFailed, UserError, summarize_error
from repvit_deploy.core.spec import Device
from repvit_deploy.evaluation.equivalence.reference import FP16, Reference
from repvit_deploy.evaluation.latency.benchmark import BenchmarkCase
from repvit_deploy.frontend.graph.activation_statistics import collect_activation_moments
from repvit_deploy.frontend.graph.graph import Graph
from repvit_deploy.frontend.graph.mixed_precision import build_device_module, select_fp16_nodes
from repvit_deploy.frontend.lowering.program import deserialize_program
from repvit_deploy.frontend.runners import cuda_status
from repvit_deploy.frontend.runners.cpu import TorchRunner
from repvit_deploy.frontend.runners.cuda import TorchCudaRunner


def create_module_runner(module: nn.Module, device: Device) -> Runner:
    return TorchRunner(module) if device == "cpu" else TorchCudaRunner(module)


def create_fp32_runner(graph: Graph, device: Device) -> Runner:
    torch_device = cuda_status.DEVICE if device == "cuda" else device
    return create_module_runner(build_device_module(graph, torch_device), device)


def create_fp16_runner(
    graph: Graph, reference: Reference, use_cuda_graph: bool, use_torch_compile: bool
) -> TorchCudaRunner:
    """Return a GPU runner of `graph` in FP16, verified against `reference`. Nodes that would overflow stay in FP32."""
    activation_moments = collect_activation_moments(graph, reference.samples.batches)
    max_abs_values = {node: moments.max_abs for node, moments in activation_moments.items()}
    module = build_device_module(graph, cuda_status.DEVICE, select_fp16_nodes(graph, max_abs_values))
    runner = TorchCudaRunner(module, use_cuda_graph, use_torch_compile)
    reference.verify_outputs(runner, "FP16 torch on the GPU", FP16)
    return runner


def create_fp16_graph_cases(
    unfused_graph: Graph, fused_graph: Graph, reference: Reference, include_compiled: bool
) -> tuple[list[BenchmarkCase], list[str]]:
    """Return the FP16 GPU cases, and a note for each that fails verification or runs out of memory."""
    variants = [  # name, graph, use_cuda_graph, use_torch_compile
        ("fused, FP16", fused_graph, False, False),
        ("unfused, FP16, CUDA graph", unfused_graph, True, False),
        ("fused, FP16, CUDA graph", fused_graph, True, False),
    ]
    if include_compiled:
        variants.append(("fused, FP16, compiled, CUDA graph", fused_graph, True, True))
    cases = []
    notes = []
    for name, graph, use_cuda_graph, use_torch_compile in variants:
        try:
            runner = create_fp16_runner(graph, reference, use_cuda_graph, use_torch_compile)
        except (CheckFailed, torch.OutOfMemoryError) as error:
            reason = " ".join(str(error).split()).removesuffix(NOTHING_WRITTEN)
            notes.append(f"'{name}' was not timed. {reason}")
        else:
            cases.append(BenchmarkCase(name, "fp16", runner, reference.samples.batches[0]))
    return cases, notes


def create_program_case(program_path: Path) -> BenchmarkCase:
    """Return a CPU case for a .pt2 file, with a random input. Loading the file can execute arbitrary code."""
    try:
        module: Any = deserialize_program(program_path.read_bytes())
    except Exception as error:
        raise UserError(f"{program_path} cannot be loaded: {summarize_error(error)}") from error
    input_shape = module.graph.find_nodes(op="placeholder")[0].meta["val"].shape
    images = np.random.default_rng(0).random(input_shape, np.float32)
    return BenchmarkCase(str(program_path), "fp32", TorchRunner(module), images)
