"""`compare`: tabulate the size, accuracy and latency of checkpoints and exports, timed in interleaved rounds."""

import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from repvit_deploy.core.directories import get_size_bytes
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.locking import serialize_calls
from repvit_deploy.core.options.base import AnyPath
from repvit_deploy.core.options.measurement import CompareOptions
from repvit_deploy.core.spec import Device, ProgressCallback, ignore_progress
from repvit_deploy.data.dataset import Dataset, open_dataset
from repvit_deploy.evaluation.accuracy.model_comparison import (
    AccuracyComparison,
    AccuracyResult,
    compare_accuracy,
    find_incompatibility,
)
from repvit_deploy.evaluation.latency.benchmark import BenchmarkCase, create_file_case, run_benchmark
from repvit_deploy.evaluation.latency.machine import describe_machine, resolve_thread_count
from repvit_deploy.evaluation.latency.model_statistics import read_model_statistics
from repvit_deploy.evaluation.latency.statistics import compute_median_interval, compute_paired_ratio
from repvit_deploy.inference.model_file import ModelFile
from repvit_deploy.inference.model_inspection import inspect_model_file
from repvit_deploy.inference.run_artifacts import (
    get_artifact_settings,
    list_all_exports,
    list_reference_candidates,
    load_export,
)
from repvit_deploy.storage.checkpoint_source import CheckpointSource, resolve_checkpoint_source
from repvit_deploy.storage.manifest import GraphCounts, Manifest
from repvit_deploy.storage.reports import CompareReport, ComparisonRow, Timing
from repvit_deploy.workflows.device_selection import select_command_device
from repvit_deploy.workflows.run_reference import get_reference_size, load_context, select_run_reference
from repvit_deploy.workflows.source import Source, get_required_runtimes, is_gpu_only_file, resolve_source

if TYPE_CHECKING:
    from repvit_deploy.workflows.export.context import ExportContext


@dataclass
class _Entry:
    """The inputs and measurements of one row of the report."""

    path: Path
    model_file: ModelFile | None  # None if the file cannot run on this machine
    is_checkpoint: bool = False  # `model_file` is then a temporary export
    is_trained: bool = True
    counts: GraphCounts | None = None
    torch_cases: list[BenchmarkCase] = field(default_factory=list)  # train-mode and fused
    timings: list[Timing] = field(default_factory=list)  # of `torch_cases`, and last of `model_file`
    accuracy: AccuracyResult | None = None


@serialize_calls
def compare(*models: AnyPath, progress: ProgressCallback = ignore_progress, **options: Any) -> CompareReport:
    """Compare `models`: checkpoints, model YAMLs, ONNX files, engines, and run directories with all their exports.

    `options` are the fields of `CompareOptions`.
    """
    if not models:
        raise UserError("compare needs at least one model.")
    compare_options = CompareOptions.parse(options)
    sources = [resolve_source(model) for model in models]
    runtimes = get_required_runtimes(sources, include_checkpoints=False)
    runtimes.add("onnx")  # checkpoints are compared as ONNX exports
    selection = select_command_device(compare_options.device, runtimes)
    thread_count = resolve_thread_count(compare_options.threads)
    dataset = open_dataset(compare_options.data, progress) if compare_options.data else None
    notes = list(selection.notes)
    with tempfile.TemporaryDirectory() as temporary_directory:
        factory = _EntryFactory(compare_options, selection.device, Path(temporary_directory), progress, notes)
        entries = [entry for source in sources for entry in factory.create_entries(source, source is sources[0])]
        if not any(entry.model_file for entry in entries):
            raise UserError("\n".join(["None of the models can run on this machine.", *notes]))
        names = _get_display_names([entry.path for entry in entries])
        for entry, name in zip(entries, names, strict=True):
            if entry.model_file:
                entry.model_file = entry.model_file.model_copy(update={"name": name})
        comparison = None
        if dataset:
            comparison = _measure_accuracy(entries, dataset, thread_count, compare_options.max_drop, progress, notes)
        _measure_latency(entries, thread_count, compare_options.seconds, progress)
        baseline_timing = next(entry.timings[-1] for entry in entries if entry.timings)
        rows = [_create_row(entry, name, baseline_timing) for entry, name in zip(entries, names, strict=True)]
    if _has_mixed_preprocessing(entries):
        notes.append("The latency of a --frame export includes resizing, and that of the other models does not.")
    return CompareReport(
        machine=describe_machine({timing.runtime for entry in entries for timing in entry.timings}, selection.gpu),
        device=selection.device,
        threads=thread_count,
        models=rows,
        metric=comparison.metric if comparison else None,
        images=comparison.image_count if comparison else None,
        max_drop=compare_options.max_drop,
        fastest=_find_fastest_model(entries, rows),
        notes=notes,
    )


@dataclass
class _EntryFactory:
    """Creates the entries of each source, and appends to `notes` what it could not run as requested."""

    options: CompareOptions
    device: Device
    temporary_directory: Path
    progress: ProgressCallback
    notes: list[str]
    shape_options: dict[str, object] = field(default_factory=dict)  # of the first checkpoint, applied to the others

    def create_entries(self, source: Source, is_baseline: bool) -> list[_Entry]:
        """Return the rows of `source`. The first row of a run is its reference."""
        if is_gpu_only_file(source.path) and source.path.is_file() and self.device != "cuda":
            return [self._create_skipped_entry(source.path, "an engine runs only on a GPU.")]
        if source.is_model_file:
            return [self._create_file_entry(source.path, inspect_model_file(source.path, self.device))]
        manifest = source.manifest
        if manifest is None or not list_all_exports(manifest):
            return [self._load_checkpoint_entry(source)]
        entries = {name: self._create_export_entry(source, manifest, name) for name in list_all_exports(manifest)}
        reference_entry, description = self._select_reference_entry(source, manifest, entries)
        if description and is_baseline:
            self.notes.append(f"Reference: {description}")
        return [reference_entry, *(entry for entry in entries.values() if entry is not reference_entry)]

    def _select_reference_entry(
        self, run: Source, manifest: Manifest, entries: dict[str, _Entry]
    ) -> tuple[_Entry, str | None]:
        """Return the entry that best represents the checkpoint at its training size, and a description of it."""
        problem = run.checkpoint_problem
        if problem is None:
            try:
                return self._create_reference_entry(run, entries)
            except UserError as error:
                if self.options.code or self.options.trust:  # the user asked to load the checkpoint
                    raise
                problem = " ".join(str(error).split()).removesuffix(".")
        size, size_description = get_reference_size(manifest, manifest.checkpoint.training_size, self.options.imgsz)
        for filename in list_reference_candidates(manifest, size):
            if entries[filename].model_file:
                file_size = "{}x{}".format(*get_artifact_settings(manifest, filename).imgsz)
                return entries[filename], (
                    f"{filename}, exported at {file_size}, and not the checkpoint: {problem}. "
                    f"It is the most exact file nearest to {size_description}."
                )
        if any(entry.model_file for entry in entries.values()):
            raise UserError(
                f"{run.name} has no reference: its runnable files come from earlier code or weights, and its "
                f"checkpoint cannot be used: {problem}.\nPass the files to compare, with the reference first."
            )
        return next(iter(entries.values())), None

    def _create_reference_entry(self, run: Source, entries: dict[str, _Entry]) -> tuple[_Entry, str]:
        reference = select_run_reference(run, self.options, self.progress)
        description = f"the checkpoint at {reference.size_description}"
        if reference.filename:
            return entries[reference.filename], f"{reference.filename}, which is equivalent to {description}."
        assert reference.context is not None
        entry = self._create_checkpoint_entry(reference.checkpoint_source, reference.context)
        return entry, f"{description}, exported temporarily: the run has no current exact FP32 file at that size."

    def _create_export_entry(self, run: Source, manifest: Manifest, filename: str) -> _Entry:
        path = run.path / filename
        try:
            return self._create_file_entry(path, load_export(run.path, manifest, filename, self.device))
        except UserError as error:
            return self._create_skipped_entry(path, str(error))

    def _create_skipped_entry(self, path: Path, reason: str) -> _Entry:
        self.notes.append(f"{path.name} was not run: {reason}")
        return _Entry(path, None)

    def _create_file_entry(self, path: Path, model_file: ModelFile) -> _Entry:
        resolved_file = model_file.resolve_shape(self.options.batch, self.options.imgsz)
        if resolved_file is None:
            self.notes.append(f"{path.name} takes only {list(model_file.shape)}, and was run at that shape.")
            return _Entry(path, model_file)
        return _Entry(path, resolved_file)

    def _load_checkpoint_entry(self, source: Source) -> _Entry:
        checkpoint_source = resolve_checkpoint_source(source.name, self.options, allow_config=True)
        context = load_context(checkpoint_source, self.progress, **self.shape_options)
        # The checkpoint's run supplies the size that it exported last, which can be less accurate.
        is_size_inherited = "imgsz" in checkpoint_source.inherited_settings and not self.shape_options
        if is_size_inherited and context.model.training_size not in (None, context.spec.imgsz):
            context = load_context(checkpoint_source, self.progress, imgsz=context.model.training_size)
        self.shape_options = {"imgsz": context.spec.imgsz, "batch": context.spec.batch}
        entry = self._create_checkpoint_entry(checkpoint_source, context)
        return replace(entry, path=source.path, is_trained=source.kind != "model_config")

    def _create_checkpoint_entry(self, source: CheckpointSource, context: "ExportContext") -> _Entry:
        from repvit_deploy.workflows.export.onnx_export import export_temporary_onnx
        from repvit_deploy.workflows.torch_benchmarks import FUSED_MODE, TRAIN_MODE, create_fp32_cases

        cases, fuse_report = create_fp32_cases(context, self.device)
        return _Entry(
            Path(source.hub_name or source.checkpoint_path),
            export_temporary_onnx(context, source.name, self.temporary_directory, device=self.device),
            is_checkpoint=True,
            counts=fuse_report.unused_removed,
            torch_cases=[case for case in cases if case.name in (TRAIN_MODE, FUSED_MODE)],
        )


def _measure_accuracy(
    entries: list[_Entry],
    dataset: Dataset,
    thread_count: int,
    max_drop: float,
    progress: ProgressCallback,
    notes: list[str],
) -> AccuracyComparison | None:
    """Set the `accuracy` of each entry that is comparable with the first. Return None if no entry can be evaluated."""
    evaluated_entries: list[_Entry] = []
    model_files: list[ModelFile] = []
    for entry in entries:
        model_file = entry.model_file
        if model_file is None or not entry.is_trained:
            continue
        if model_file.spec is None:
            notes.append(f"{model_file.name} has no accuracy: it has no metadata about its input and outputs.")
        elif model_files and (problem := find_incompatibility(model_files[0], model_file)):
            notes.append(f"{model_file.name} has no accuracy against {model_files[0].name}: {problem}.")
        else:
            evaluated_entries.append(entry)
            model_files.append(model_file)
    if not model_files:
        return None
    comparison = compare_accuracy(model_files, dataset, thread_count, progress, max_drop)
    for entry, result in zip(evaluated_entries, comparison.results, strict=True):
        entry.accuracy = result
    notes += comparison.notes
    return comparison


def _measure_latency(entries: list[_Entry], thread_count: int, seconds: float, progress: ProgressCallback) -> None:
    """Set the `timings` of each entry that has a model file, all from one benchmark."""
    cases = []
    case_entries = []
    for entry in entries:
        if entry.model_file:
            for case in (*entry.torch_cases, create_file_case(entry.model_file, thread_count)):
                cases.append(case)
                case_entries.append(entry)
    for entry, timing in zip(case_entries, run_benchmark(cases, thread_count, seconds, progress), strict=True):
        entry.timings.append(timing)


def _create_row(entry: _Entry, name: str, baseline_timing: Timing) -> ComparisonRow:
    if entry.model_file is None:
        file_bytes = get_size_bytes(entry.path) if entry.path.exists() else None
        return ComparisonRow(name=name, shape=(), file_bytes=file_bytes)
    statistics = read_model_statistics(entry.model_file)
    timing = entry.timings[-1]
    flops = entry.counts.flops if entry.counts else statistics.flops
    row = ComparisonRow(
        name=name,
        shape=timing.shape,
        runtime=timing.runtime,
        precision=timing.precision,
        file_bytes=statistics.file_bytes,
        gflops=flops / 1e9 if flops else None,
        exported_ms=timing.median_ms,
        exported_interval_ms=compute_median_interval(timing),
        exported_speedup=compute_paired_ratio(baseline_timing.rounds_ms, timing.rounds_ms),
    )
    if entry.counts:
        train_mode_timing, fused_timing, _ = entry.timings
        row.parameters = entry.counts.parameters
        row.train_mode_ms = train_mode_timing.median_ms
        row.fused_ms = fused_timing.median_ms
    if entry.accuracy:
        row.accuracy = float(entry.accuracy.value)
        row.drop = float(entry.accuracy.drop)
        row.drop_interval = entry.accuracy.drop_interval
        row.metrics = entry.accuracy.metrics
        row.classes = entry.accuracy.classes
        row.violations = entry.accuracy.violations
        values = {name: metric.candidate for name, metric in row.metrics.items()}
        row.map50 = values.get("mAP50")
        row.map50_95 = values.get("mAP50-95")
    return row


def _has_mixed_preprocessing(entries: list[_Entry]) -> bool:
    """Return True if some models contain a letterbox and others do not."""
    specs = [entry.model_file.spec for entry in entries if entry.model_file and entry.model_file.spec]
    return len({spec.letterbox is None for spec in specs}) > 1


def _find_fastest_model(entries: list[_Entry], rows: list[ComparisonRow]) -> str | None:
    """Return the name of the violation-free row with the lowest latency per image. Exports precede checkpoints."""
    candidates = [
        (entry.is_checkpoint, row.exported_ms / row.shape[0], row.name)
        for entry, row in zip(entries, rows, strict=True)
        if row.exported_ms and entry.accuracy and not row.violations
    ]
    if not candidates:
        return None
    _, _, name = min(candidates)
    return name


def _get_display_names(paths: list[Path]) -> list[str]:
    """Return the file names if they are unique, and otherwise the paths: most checkpoints are named best.pt."""
    filenames = [path.name for path in paths]
    if all(filenames) and len(set(filenames)) == len(filenames):
        return filenames
    return [str(path) for path in paths]
