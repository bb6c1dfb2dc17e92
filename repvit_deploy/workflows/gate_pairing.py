"""Select the two models that the gate compares, and reject a pair whose latencies are not comparable."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from repvit_deploy.core.errors import UserError, escape_newlines
from repvit_deploy.core.options.measurement import GateOptions
from repvit_deploy.core.spec import Device, ProgressCallback, Size, format_count
from repvit_deploy.evaluation.latency.frame_set import compute_resized_size, has_letterbox, resolve_frame_size
from repvit_deploy.inference.model_file import ModelFile
from repvit_deploy.inference.model_inspection import inspect_model_file
from repvit_deploy.inference.run_artifacts import has_only_stale_exports, list_current_exports, load_export
from repvit_deploy.storage.checkpoint_source import resolve_checkpoint_source
from repvit_deploy.storage.reports import BenchReport, FrameDescription, MeasurementReport, Timing
from repvit_deploy.tasks.decoders import create_decoder
from repvit_deploy.workflows.source import Source, is_gpu_only_file


class _Variant(NamedTuple):
    """The export settings that two model files share if they are counterparts."""

    runtime: str
    precision: str
    input_dtype: str
    is_pruned: bool
    has_nms: bool


@dataclass
class ModelSelector:
    """Selects model files from the gate's sources, and collects notes about the selection."""

    device: Device
    options: GateOptions
    temporary_directory: Path  # for the export of a source that has none
    progress: ProgressCallback
    notes: list[str] = field(default_factory=list)

    def select_pair(self, baseline: Source, candidate: Source) -> list[ModelFile]:
        """Return the baseline's and the candidate's model file, at the requested shape."""
        baseline_files = self._list_model_files(baseline)
        candidate_files = self._list_model_files(candidate)
        is_file_against_run = baseline.kind == "run" and candidate.kind != "run"
        baseline_file, candidate_file = _match_variants(baseline_files, candidate_files, is_file_against_run)
        if _get_variant(baseline_file) != _get_variant(candidate_file):
            self.notes.append(
                f"The baseline is {_format_variant(baseline_file)}, "
                f"and the candidate is {_format_variant(candidate_file)}."
            )
        model_files = [self._resolve_shape(baseline_file), self._resolve_shape(candidate_file)]
        self._require_same_shape(*model_files)
        if baseline_file.device != candidate_file.device and not any(file.is_compiled for file in model_files):
            return [model_file.model_copy(update={"device": "cpu"}) for model_file in model_files]
        return model_files

    def select_report_pair(self, report: BenchReport, candidate: Source) -> tuple[Timing, ModelFile]:
        """Return the row of `report` and the model file of `candidate` that have the same runtime and settings."""
        rows = [row.model_copy(update={"device": row.device or report.device}) for row in report.rows if row.signals]
        if not rows:
            raise UserError("The baseline report has no row for an ONNX file or an engine.")
        self._require_same_mode(rows)
        model_files = [self._resolve_shape(model_file) for model_file in self._list_model_files(candidate)]
        newest_row = rows[-1]
        if candidate.kind == "run" and all(file.precision != newest_row.precision for file in model_files):
            rows = [newest_row]  # report the missing precision, instead of matching an older row
        pairs = [(row, model_file) for model_file in model_files for row in rows]
        closest_row, model_file = min(pairs, key=lambda pair: len(_list_file_differences(*pair)))
        _reject_differences(_list_file_differences(closest_row, model_file))
        matching_rows = [row for row in rows if not _list_file_differences(row, model_file)]
        same_shape_rows = [row for row in matching_rows if row.shape == model_file.shape]
        matching_rows = same_shape_rows or matching_rows  # end to end, a plain row also matches a --frame file
        same_name_rows = [row for row in matching_rows if row.name in (model_file.name, model_file.path.name)]
        if same_name_rows:
            matching_rows = same_name_rows
        if len(matching_rows) > 1:
            raise UserError(
                f"The baseline report has {len(matching_rows)} rows that match {model_file.name}. "
                "Store one model in each report."
            )
        return matching_rows[0], model_file

    def _require_same_mode(self, rows: list[Timing]) -> None:
        if self.options.end_to_end and not all(row.end_to_end for row in rows):
            raise UserError(
                "The baseline report times only inference, so --end-to-end cannot be compared with it. "
                "Store a new report with bench --end-to-end."
            )
        if not self.options.end_to_end and any(row.end_to_end for row in rows):
            raise UserError("The baseline report includes pre- and post-processing. Add --end-to-end.")

    def _list_model_files(self, source: Source) -> list[ModelFile]:
        """Return the model files of `source` that run on this device, newest first, or else a temporary export."""
        if source.is_model_file:
            return [inspect_model_file(source.path, self.device)]
        model_files = []
        if source.manifest is not None:
            if has_only_stale_exports(source.manifest):
                raise UserError(f"The exports in {source.path} come from earlier settings or code. Export it again.")
            for filename in reversed(list_current_exports(source.manifest)):
                if is_gpu_only_file(source.path / filename) and self.device != "cuda":
                    self.notes.append(f"{source.path / filename} was not timed: an engine runs only on a GPU.")
                else:
                    model_files.append(load_export(source.path, source.manifest, filename, self.device))
        if not model_files:
            model_files.append(self._export_checkpoint(source))
            self.notes.append(f"{source.path} has no exported file, so a temporary FP32 export was timed.")
        return model_files

    def _export_checkpoint(self, source: Source) -> ModelFile:
        checkpoint_source = resolve_checkpoint_source(source.name, self.options)
        from repvit_deploy.workflows.export.context import load_export_context
        from repvit_deploy.workflows.export.onnx_export import export_temporary_onnx

        context = load_export_context(checkpoint_source, self.progress)
        name = f"{checkpoint_source.name} as ONNX"
        return export_temporary_onnx(context, name, self.temporary_directory, device=self.device)

    def _resolve_shape(self, model_file: ModelFile) -> ModelFile:
        input_size = None if self.options.end_to_end and has_letterbox(model_file) else self.options.imgsz
        resolved_file = model_file.resolve_shape(self.options.batch, input_size)
        if resolved_file is None:
            raise UserError(
                f"{model_file.name} takes only the shape {list(model_file.shape)}, not this --batch and --imgsz."
            )
        return resolved_file

    def _require_same_shape(self, baseline_file: ModelFile, candidate_file: ModelFile) -> None:
        if self.options.end_to_end:
            frame_size = resolve_frame_size([baseline_file, candidate_file], self.options.frame)
            baseline_input = _format_network_input(baseline_file, frame_size)
            candidate_input = _format_network_input(candidate_file, frame_size)
            is_same_shape = baseline_input == candidate_input
        else:
            baseline_input, candidate_input = str(list(baseline_file.shape)), str(list(candidate_file.shape))
            is_same_shape = baseline_file.batch_and_size == candidate_file.batch_and_size
        if is_same_shape:
            return
        message = f"The baseline takes {baseline_input}, and the candidate takes {candidate_input}."
        if not self.options.allow_other_shape:
            hint = "Pass a --batch and --imgsz that both accept, or add --allow-other-shape if the change is intended."
            raise UserError(f"{message}\n{hint}")
        self.notes.append(message)


def _format_network_input(model_file: ModelFile, frame_size: Size) -> str:
    """Describe the frames as the network receives them, which neither padding nor an in-graph resize affects."""
    height, width = compute_resized_size(model_file.require_spec(), frame_size)
    return f"batches of {format_count(model_file.shape[0], 'frame')} resized to {height}x{width}"


def _match_variants(
    baseline_files: list[ModelFile], candidate_files: list[ModelFile], is_file_against_run: bool
) -> tuple[ModelFile, ModelFile]:
    """Return a baseline file and a candidate file, from lists that are ordered newest first.

    The baseline's newest file is taken to be the deployed model, so a candidate run that lacks its variant is still
    timed against it. With `is_file_against_run`, the user named the candidate file, so any counterpart is preferred.
    """
    deployed_variant = _get_variant(baseline_files[0])
    has_deployed_variant = any(_get_variant(model_file) == deployed_variant for model_file in candidate_files)
    if has_deployed_variant or is_file_against_run:
        for candidate_file in candidate_files:
            for baseline_file in baseline_files:
                if _get_variant(baseline_file) == _get_variant(candidate_file):
                    return baseline_file, candidate_file
    return baseline_files[0], candidate_files[0]


def _get_variant(model_file: ModelFile) -> _Variant:
    has_nms = model_file.spec is not None and create_decoder(model_file.spec).has_nms
    return _Variant(model_file.runtime, model_file.precision, model_file.dtype, model_file.pruned, has_nms)


def _format_variant(model_file: ModelFile) -> str:
    variant = _get_variant(model_file)
    text = f"{variant.precision} on {variant.runtime} with {variant.input_dtype} input"
    if variant.is_pruned:
        text = f"pruned {text}"
    if variant.has_nms:
        text += " and NMS"
    return text


def require_same_conditions(stored: MeasurementReport, current: MeasurementReport, end_to_end: bool) -> None:
    """Raise `UserError` unless the device, thread count, hardware and runtime versions of both reports are equal."""
    value_pairs: dict[str, tuple[object, object]] = {
        "device": (stored.device, current.device),
        "threads": (stored.threads, current.threads),
        "cpu": (stored.machine.cpu, current.machine.cpu),
        "cores": (stored.machine.cores, current.machine.cores),
        "gpu": (stored.machine.gpu, current.machine.gpu),
        "system": (stored.machine.system, current.machine.system),
    }
    # End to end, the measurement includes the code of this package.
    ignored_packages = ("python",) if end_to_end else ("repvit-deploy", "python")
    for package, version in current.machine.versions.items():
        if package not in ignored_packages:
            value_pairs[f"{package} version"] = (stored.machine.versions.get(package), version)
    _reject_differences(_list_differences(value_pairs))


def require_same_frames(stored: FrameDescription, current: FrameDescription) -> None:
    """Raise `UserError` unless both have the same size and image contents. The location of the images may differ."""
    if stored.size != current.size:
        height, width = stored.size
        raise UserError(f"The stored baseline was measured on frames of {height}x{width}. Remove --frame.")
    if stored.sha256 == current.sha256:
        return
    if stored.data is None:
        raise UserError("The stored baseline was measured on synthetic frames. Remove --data, or store a new report.")
    raise UserError(
        f"The stored baseline was measured on other frames, from --data {escape_newlines(stored.data)}. "
        "Pass the same images as --data, or store a new report."
    )


def _list_file_differences(row: Timing, model_file: ModelFile) -> list[str]:
    value_pairs: dict[str, tuple[object, object]] = {
        "runtime": (row.runtime, model_file.runtime),
        "device": (row.device, model_file.device),
        "precision": (row.precision, model_file.precision),
    }
    if row.end_to_end:
        resized_size = compute_resized_size(model_file.require_spec(), row.end_to_end.frames.size)
        value_pairs["batch"] = (row.shape[0], model_file.shape[0])
        value_pairs["resized frame"] = (row.end_to_end.resized_size, resized_size)
    else:
        value_pairs["shape"] = (row.shape, model_file.shape)
    return _list_differences(value_pairs)


def _list_differences(value_pairs: Mapping[str, tuple[object, object]]) -> list[str]:
    return [
        f"  {name}: {stored_value} in the baseline, {current_value} here"
        for name, (stored_value, current_value) in value_pairs.items()
        if stored_value != current_value
    ]


def _reject_differences(differences: list[str]) -> None:
    if differences:
        hint = "Store a new report on this machine, or pass the baseline's model so that both are timed in this job."
        raise UserError("\n".join(["The stored baseline was measured under other conditions:", *differences, hint]))
