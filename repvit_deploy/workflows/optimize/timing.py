"""Timing the files of a search, and cheap previews of files that have not been exported yet."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from repvit_deploy.backends.base import CompiledModel
from repvit_deploy.backends.registry import get_reference_backend
from repvit_deploy.backends.runner import Runner
from repvit_deploy.core.spec import ignore_progress
from repvit_deploy.data.images import iterate_batches
from repvit_deploy.data.samples import create_example_input
from repvit_deploy.evaluation.latency.benchmark import BenchmarkCase, run_benchmark
from repvit_deploy.onnx_passes.editor import serialize_model
from repvit_deploy.onnx_passes.quantization.calibrated_model import CalibratedModel, QuantizationConfig
from repvit_deploy.storage.reports import Timing
from repvit_deploy.workflows.export.fp32 import export_fp32_model
from repvit_deploy.workflows.optimize.models import ExportedModel, SearchModel
from repvit_deploy.workflows.optimize.variants import Variant

_PROBE_IMAGE_COUNT = 2  # for calibration: the ranges of an INT8 model do not affect its latency
_COMPARISON_SECONDS = 0.5
FINAL_SECONDS_PER_FILE = 0.75


@dataclass
class LatencyMeter:
    """Times each model beside the first one that it timed, so that a drift in the machine's speed cancels."""

    thread_count: int
    _anchor: tuple[BenchmarkCase, float] | None = field(default=None, init=False)  # with its latency in ms

    def probe_variants(self, model: SearchModel, variants: Sequence[Variant]) -> dict[Variant, float]:
        """Return the network's latency for each of `variants` that it supports, without validating any of them."""
        context = model.graph.context
        example_input = create_example_input(context.spec)
        calibrated_models = {}
        cases = {}
        for variant in variants:
            network, _ = export_fp32_model(context, variant.backend.get_rewrite_rules(variant.precision))
            if variant.precision == "int8":
                if network not in calibrated_models:
                    images = islice(model.budget.select_images(context.spec).calibration, _PROBE_IMAGE_COUNT)
                    batches = (batch for _, batch in iterate_batches(images, context.spec))
                    create_runner = get_reference_backend().create_runner
                    calibrated_models[network] = CalibratedModel(network, batches, create_runner)
                if not calibrated_models[network].convs:
                    continue
                network = variant.backend.quantize_model(calibrated_models[network], QuantizationConfig())
            runner = self._create_runner(variant, serialize_model(network))
            cases[variant] = BenchmarkCase(variant.name, variant.precision, runner, example_input)
        if not cases:
            return {}
        context.progress(f"Timing {model.name} in {len(cases)} variants")
        return dict(zip(cases, self._measure_latencies(list(cases.values())), strict=True))

    def measure_file(self, exported: ExportedModel) -> float:
        return self._measure_latencies([self._create_file_case(exported)])[0]

    def benchmark_files(self, exported_models: Sequence[ExportedModel]) -> list[Timing]:
        """Time all files in interleaved rounds. Speedups are relative to the first."""
        cases = list(map(self._create_file_case, exported_models))
        return run_benchmark(cases, self.thread_count, FINAL_SECONDS_PER_FILE * len(cases), ignore_progress)

    def _measure_latencies(self, cases: list[BenchmarkCase]) -> list[float]:
        if self._anchor is None:
            timings = run_benchmark(cases, self.thread_count, _COMPARISON_SECONDS, ignore_progress)
            anchor_ms = timings[0].median_ms
            self._anchor = cases[0], anchor_ms
        else:
            anchor_case, anchor_ms = self._anchor
            timings = run_benchmark([anchor_case, *cases], self.thread_count, _COMPARISON_SECONDS, ignore_progress)[1:]
        return [anchor_ms / timing.speedup.value for timing in timings]

    def _create_file_case(self, exported: ExportedModel) -> BenchmarkCase:
        file = exported.deployed_file
        if file.engine:
            compiled = CompiledModel(file.content, file.engine, file.directory_files)
            runner = exported.variant.backend.load_compiled_model(compiled, self.thread_count)
        else:
            runner = self._create_runner(exported.variant, file.content)
        example_input = create_example_input(exported.artifact.reference_model.spec)
        return BenchmarkCase(exported.name, exported.variant.precision, runner, example_input)

    def _create_runner(self, variant: Variant, content: bytes) -> Runner:
        """Load `content` with the precision at which it is verified, and at which `Predictor` runs it."""
        is_strict = variant.precision != "int8"
        return variant.backend.create_runner(content, thread_count=self.thread_count, strict_precision=is_strict)
