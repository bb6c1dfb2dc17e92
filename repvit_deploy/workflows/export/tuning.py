"""`--tune`: timing the optional rule sets on this machine's runtime and hardware."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from repvit_deploy.backends.registry import get_backend
from repvit_deploy.backends.runner import Runner
from repvit_deploy.core.errors import AccuracyBudgetExceeded
from repvit_deploy.core.options.export import OnnxOptions
from repvit_deploy.data.samples import create_example_input
from repvit_deploy.evaluation.latency.benchmark import measure_speedups
from repvit_deploy.storage.manifest import Ratio, TuningTrial
from repvit_deploy.storage.transaction import VerifiedArtifact
from repvit_deploy.workflows.export.context import ExportContext
from repvit_deploy.workflows.export.onnx_export import export_onnx_file
from repvit_deploy.workflows.export.pre_post_processing import get_exported_spec

_SECONDS_PER_CANDIDATE = 1.5


def select_fastest_onnx(
    context: ExportContext, options: OnnxOptions, create_runner: Callable[[bytes], Runner]
) -> VerifiedArtifact:
    backend = get_backend(options.resolved_target)
    default_rules = backend.get_rewrite_rules(options.resolved_precision)
    candidates = {default_rules: export_onnx_file(context, options, default_rules)}
    exported_graphs = [context.get_verified_graph(default_rules)]
    for rules in backend.tuning_rule_sets:
        verified_graph = context.get_verified_graph(rules)
        if any(verified_graph is graph for graph in exported_graphs):  # many rule sets give the same graph
            continue
        exported_graphs.append(verified_graph)
        with suppress(AccuracyBudgetExceeded):  # an equivalent graph can be more sensitive to INT8
            candidates[rules] = export_onnx_file(context, options, rules)

    def measure_files(files: list[VerifiedArtifact]) -> list[Ratio]:
        runners = [create_runner(file.content) for file in files]
        images = create_example_input(get_exported_spec(context, options))
        return measure_speedups(runners, images, _SECONDS_PER_CANDIDATE * len(files), context.progress)

    speedups = dict(zip(candidates, measure_files(list(candidates.values())), strict=True))
    best_rules = max(speedups, key=lambda rules: speedups[rules].value)
    if best_rules != default_rules:
        # The maximum of noisy measurements is biased upward, so a second measurement must confirm it.
        _, confirmed_speedup = measure_files([candidates[default_rules], candidates[best_rules]])
        if confirmed_speedup.low <= 1:
            best_rules = default_rules
    best_file = candidates[best_rules]
    assert best_file.onnx is not None
    trials = [TuningTrial(rules=rules, speedup=speedup) for rules, speedup in speedups.items()]
    return replace(best_file, onnx=best_file.onnx.model_copy(update={"tuning": trials}))
