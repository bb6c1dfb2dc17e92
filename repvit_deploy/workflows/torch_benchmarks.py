"""The benchmark cases of a checkpoint. Each differs from another in one optimization, which isolates its gain."""

import copy

from repvit_deploy.core.spec import Device
from repvit_deploy.evaluation.latency.benchmark import BenchmarkCase
from repvit_deploy.frontend.fusion.phases import TORCH_RULES
from repvit_deploy.frontend.runners.benchmark_runners import (
    create_fp16_graph_cases,
    create_fp32_runner,
    create_module_runner,
)
from repvit_deploy.storage.manifest import FuseReport
from repvit_deploy.workflows.export.context import ExportContext

TRAIN_MODE = "train-mode"
FUSED_MODE = "fused"


def create_fp32_cases(context: ExportContext, device: Device) -> tuple[list[BenchmarkCase], FuseReport]:
    """Return the FP32 cases from the original module to the fused graph, and the report of that fusion."""
    rules = TORCH_RULES if device == "cpu" else ()
    fused_graph = context.get_verified_graph(rules).graph
    report = context.create_fuse_report(rules)
    runners = {TRAIN_MODE: create_module_runner(copy.deepcopy(context.model.module), device)}
    if report.unused_removed.flops < report.as_trained.flops:
        runners["unused head removed"] = create_fp32_runner(context.remove_auxiliary_outputs(context.graph), device)
    runners[FUSED_MODE] = create_fp32_runner(context.remove_auxiliary_outputs(fused_graph), device)
    images = context.reference.samples.batches[0]
    return [BenchmarkCase(name, "fp32", runner, images) for name, runner in runners.items()], report


def create_fp16_cases(context: ExportContext, include_compiled: bool) -> tuple[list[BenchmarkCase], list[str]]:
    """Return the FP16 GPU cases, and a note for each that cannot be timed."""
    fused_graph = context.remove_auxiliary_outputs(context.get_verified_graph().graph)
    unfused_graph = context.remove_auxiliary_outputs(context.graph)
    return create_fp16_graph_cases(unfused_graph, fused_graph, context.reference, include_compiled)
