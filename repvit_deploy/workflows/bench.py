"""`bench`: time checkpoints, runs and model files in interleaved rounds."""

import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.installation import require_torch
from repvit_deploy.core.locking import serialize_calls
from repvit_deploy.core.options.base import AnyPath, LoadOptions
from repvit_deploy.core.options.measurement import BenchOptions
from repvit_deploy.core.spec import Device, ProgressCallback, Size, ignore_progress
from repvit_deploy.data.dataset import open_dataset
from repvit_deploy.evaluation.latency.benchmark import (
    BenchmarkCase,
    create_file_case,
    run_benchmark,
    run_end_to_end_benchmark,
)
from repvit_deploy.evaluation.latency.frame_set import create_frame_set, has_letterbox
from repvit_deploy.evaluation.latency.machine import describe_machine, resolve_thread_count
from repvit_deploy.evaluation.latency.model_statistics import read_model_statistics
from repvit_deploy.evaluation.latency.worker import WorkerRequest, run_in_subprocess
from repvit_deploy.inference.model_file import ModelFile
from repvit_deploy.inference.model_inspection import inspect_model_file
from repvit_deploy.inference.run_artifacts import list_current_exports, load_export
from repvit_deploy.storage.checkpoint_source import resolve_checkpoint_source
from repvit_deploy.storage.manifest import FuseReport, Manifest
from repvit_deploy.storage.reports import BenchReport, Timing
from repvit_deploy.workflows.device_selection import select_command_device
from repvit_deploy.workflows.source import Source, get_required_runtimes, resolve_source


@serialize_calls
def bench(*sources: AnyPath, progress: ProgressCallback = ignore_progress, **options: Any) -> BenchReport:
    """Time `sources`: checkpoints, run directories, ONNX files and engines. The default is the last run.

    `options` are the fields of `BenchOptions`.
    """
    bench_options = BenchOptions.parse(options)
    sweep = bench_options.expand_sweep()
    resolved_sources = [resolve_source(source) for source in sources] or [resolve_source(None)]
    selection = select_command_device(bench_options.device, get_required_runtimes(resolved_sources))
    if bench_options.compile and selection.device != "cuda":
        raise UserError("--compile adds a GPU row, so it needs --device cuda.")
    thread_count = resolve_thread_count(bench_options.threads)
    dataset = open_dataset(bench_options.data, progress) if bench_options.end_to_end and bench_options.data else None
    rows: list[Timing] = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        factory = _CaseFactory(
            device=selection.device,
            thread_count=thread_count,
            include_compiled=bench_options.compile,
            end_to_end=bench_options.end_to_end,
            prefix_names=len(resolved_sources) > 1,
            temporary_directory=Path(temporary_directory),
            progress=progress,
        )
        for group_index, load_options in enumerate(sweep):
            cases = [case for source in resolved_sources for case in factory.create_cases(source, load_options)]
            if not cases:
                continue
            if bench_options.end_to_end:
                progress("Preparing the frames")
                model_files = _list_named_files(cases)
                frame_set = create_frame_set(model_files, bench_options.frame, dataset, Path(temporary_directory))
                factory.notes += frame_set.notes
                timings = run_end_to_end_benchmark(
                    model_files, frame_set, thread_count, bench_options.seconds, progress
                )
            else:
                timings = run_benchmark(cases, thread_count, bench_options.seconds, progress)
            progress("Measuring memory and profiling")
            for case, timing in zip(cases, timings, strict=True):
                timing.group = group_index
                _add_memory_and_profile(timing, case, thread_count)
            rows += timings
    notes = list(dict.fromkeys([*selection.notes, *factory.notes]))
    if not rows:
        raise UserError("\n".join([*notes, "Export with --dynamic, or bench the checkpoint."]))
    return BenchReport(
        format_version=2 if bench_options.end_to_end else 1,
        machine=describe_machine({row.runtime for row in rows}, selection.gpu, bench_options.end_to_end),
        device=selection.device,
        threads=thread_count,
        rows=rows,
        fused=factory.fuse_reports,
        notes=notes,
    )


def _list_named_files(cases: list[BenchmarkCase]) -> list[ModelFile]:
    return [case.model_file.model_copy(update={"name": case.name}) for case in cases if case.model_file]


def _add_memory_and_profile(timing: Timing, case: BenchmarkCase, thread_count: int) -> None:
    """Set the peak memory of `timing`, and for a model file also its statistics and profile."""
    if case.model_file is None:
        timing.peak_mib = case.runner.measure_peak_memory_mib(case.images)
        return
    result = run_in_subprocess(WorkerRequest(model_files=[case.model_file], thread_count=thread_count))
    timing.peak_mib = result.peak_mib
    timing.profile = result.profile
    timing.signals = read_model_statistics(case.model_file)


@dataclass
class _CaseFactory:
    """Creates the benchmark cases of each source, and collects a note for each model that it skips."""

    device: Device
    thread_count: int
    include_compiled: bool  # add a `torch.compile` case
    end_to_end: bool  # create only the cases of model files, since `Predictor` runs no torch module
    prefix_names: bool  # prefix the cases of a checkpoint or run with the name of the source
    temporary_directory: Path
    progress: ProgressCallback
    fuse_reports: dict[str, FuseReport] = field(default_factory=dict)  # by source name
    notes: list[str] = field(default_factory=list)

    def create_cases(self, source: Source, options: LoadOptions) -> list[BenchmarkCase]:
        if source.kind == "program":
            return [self._create_program_case(source.path, options)]
        if source.is_model_file:
            model_file = inspect_model_file(source.path, self.device)
            input_size = None if self.end_to_end and has_letterbox(model_file) else options.imgsz
            return self._create_file_cases(model_file, model_file.name, options.batch, input_size)
        if source.manifest is not None and source.checkpoint_problem:
            self.notes.append(
                f"Only the files in {source.name} were timed, and not its checkpoint: {source.checkpoint_problem}."
            )
            cases = self._create_run_cases(source.path, source.manifest, options.batch, options.imgsz)
        else:
            cases = self._create_checkpoint_cases(source, options)
        if self.prefix_names:
            return [replace(case, name=f"{source.name}: {case.name}") for case in cases]
        return cases

    def _create_program_case(self, program_path: Path, options: LoadOptions) -> BenchmarkCase:
        if self.end_to_end:
            raise UserError(
                f"--end-to-end times exported files, and {program_path} is not one. Pass its run directory."
            )
        if not options.trust or self.device != "cpu":
            raise UserError(
                f"Loading {program_path} can execute arbitrary code. "
                "Pass its run directory, or add --trust --device cpu."
            )
        require_torch(f"Loading {program_path}")
        from repvit_deploy.frontend.runners.benchmark_runners import create_program_case

        return create_program_case(program_path)

    def _create_checkpoint_cases(self, source: Source, options: LoadOptions) -> list[BenchmarkCase]:
        """Return the torch cases, and then the run's current exports or, on a CPU or end to end, a temporary one."""
        checkpoint_source = resolve_checkpoint_source(source.name, options)
        from repvit_deploy.workflows.export.context import load_export_context
        from repvit_deploy.workflows.export.onnx_export import export_temporary_onnx
        from repvit_deploy.workflows.export.run_fingerprint import is_run_current_at_stored_shape
        from repvit_deploy.workflows.torch_benchmarks import create_fp16_cases, create_fp32_cases

        context = load_export_context(checkpoint_source, self.progress)
        torch_cases: list[BenchmarkCase] = []
        if not self.end_to_end:
            torch_cases, self.fuse_reports[source.name] = create_fp32_cases(context, self.device)
        if torch_cases and self.device == "cuda":
            fp16_cases, fp16_notes = create_fp16_cases(context, self.include_compiled)
            torch_cases += fp16_cases
            self.notes += fp16_notes
        file_cases = []
        manifest = checkpoint_source.manifest
        if manifest and list_current_exports(manifest):
            run_directory = checkpoint_source.run_directory
            if is_run_current_at_stored_shape(checkpoint_source, context):
                file_cases = self._create_run_cases(run_directory, manifest, context.spec.batch, context.spec.imgsz)
            else:
                self.notes.append(
                    f"The files in {run_directory} were not timed: they come from other settings or code."
                )
        if not file_cases and (self.device == "cpu" or self.end_to_end):
            model_file = export_temporary_onnx(
                context, "ONNX (not saved)", self.temporary_directory, device=self.device
            )
            file_cases = [create_file_case(model_file, self.thread_count)]
        return torch_cases + file_cases

    def _create_run_cases(
        self, run_directory: Path, manifest: Manifest, batch_size: int | None, image_size: Size | None
    ) -> list[BenchmarkCase]:
        cases = []
        for filename in list_current_exports(manifest):
            try:
                model_file = load_export(run_directory, manifest, filename, self.device)
                input_size = None if has_letterbox(model_file) else image_size
                cases += self._create_file_cases(model_file, filename, batch_size, input_size)
            except UserError as error:
                self.notes.append(f"{filename} was not timed. {error}")
        return cases

    def _create_file_cases(
        self, model_file: ModelFile, name: str, batch_size: int | None, image_size: Size | None
    ) -> list[BenchmarkCase]:
        """Return one case, or none if `model_file` does not accept `batch_size` and `image_size`."""
        resolved_file = model_file.resolve_shape(batch_size, image_size)
        if resolved_file is None:
            self.notes.append(f"{name} takes only {list(model_file.shape)}, so it was not timed at other shapes.")
            return []
        return [replace(create_file_case(resolved_file, self.thread_count), name=name)]
