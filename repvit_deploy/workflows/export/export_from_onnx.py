"""The first stage of an export without a checkpoint, and the writer of its run directory."""

from collections.abc import Sequence
from dataclasses import dataclass

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.files import compute_sha256
from repvit_deploy.storage import run_directory
from repvit_deploy.storage.commit import commit_artifacts, require_replaceable_artifacts
from repvit_deploy.storage.manifest import Check, Manifest
from repvit_deploy.storage.transaction import Run, VerifiedArtifact, compute_build_key
from repvit_deploy.storage.user_state import write_last_run
from repvit_deploy.workflows.export.artifacts import ExportJob, OnnxArtifact, RunFile
from repvit_deploy.workflows.export.cache_request import get_dataset_fingerprint
from repvit_deploy.workflows.export.onnx_reference import OnnxReference
from repvit_deploy.workflows.export.onnx_source import OnnxSource, open_onnx_source
from repvit_deploy.workflows.source import Source


def load_onnx(source: Source, job: ExportJob) -> OnnxArtifact:
    """Select the ONNX file, and verify it against the reference outputs that its run stores."""
    onnx_source = open_onnx_source(source, job.options, job.backend)
    reference_model = OnnxReference(onnx_source, job)
    job.progress(f"Checking {onnx_source.name}")
    source_checks = reference_model.verify_source()

    report = onnx_source.report
    has_accuracy_evidence = onnx_source.reference_outputs is not None or job.dataset is not None
    if job.backend.is_compilation_requested(job.options) and report.precision == "int8" and not has_accuracy_evidence:
        raise UserError(f"An INT8 engine of {onnx_source.name} can be validated only on real images. Add --data.")

    file_key = compute_build_key(compute_sha256(onnx_source.content), onnx_source.spec.batch, onnx_source.spec.imgsz)
    new_file = None if onnx_source.is_in_run else VerifiedArtifact(onnx_source.content, [], onnx=report)
    stored_manifest = run_directory.read_matching_manifest(
        onnx_source.directory, onnx_source.manifest.checkpoint.sha256
    )
    return OnnxArtifact(
        content=onnx_source.content,
        precision=report.precision,
        metadata=report.metadata,
        is_pruned=".pruned." in onnx_source.name,
        build_key=compute_build_key(file_key, get_dataset_fingerprint(job.dataset), job.options.max_drop),
        reference_model=reference_model,
        writer=_OnnxRunWriter(onnx_source, stored_manifest, source_checks, job),
        files=(RunFile(onnx_source.name, file_key, new_file),),
    )


@dataclass(frozen=True)
class _OnnxRunWriter:
    """Implements `RunWriter`."""

    source: OnnxSource
    stored_manifest: Manifest | None
    source_checks: list[Check]
    job: ExportJob

    def has_file(self, name: str, build_key: str) -> bool:
        if self.stored_manifest is None:
            return False
        return run_directory.has_build_key(self.source.directory, self.stored_manifest, name, build_key)

    def require_replaceable(self, names: list[str]) -> None:
        require_replaceable_artifacts(self.source.directory, self.stored_manifest, names)

    def write_run(self, files: Sequence[RunFile], supporting_files: Sequence[RunFile] = ()) -> Run:
        """A file that was only read retains its position, because other commands select the newest file."""
        directory = self.source.directory
        records = {}
        contents = {}
        for file in (*supporting_files, *files):
            if file.artifact:
                assert file.build_key is not None
                records[file.name] = file.artifact.create_record(file.build_key)
                contents[file.name] = file.artifact.stored_content
        manifest = self.stored_manifest or self.source.manifest
        renamed_files: dict[str, str] = {}
        if contents:
            update = self.source.manifest.model_copy(update={"artifacts": records})
            manifest, renamed_files = commit_artifacts(directory, update, contents)
        write_last_run(directory)
        filenames = [file.name for file in files]
        return Run(
            directory, manifest, filenames, list(contents), renamed_files, {}, self._get_notes(), self.source_checks
        )

    def _get_notes(self) -> list[str]:
        source = self.source
        dataset = self.job.dataset
        noun = self.job.backend.compiled_noun
        notes = dataset.get_notes() if dataset else []
        if source.reference_outputs is None:
            reason = "The run has no reference outputs for it" if source.is_in_run else "It has no checkpoint"
            notes.append(f"{source.name} is unverified, and is itself the reference for an {noun}. {reason}.")
        else:
            notes.append(f"The checkpoint was not loaded: {source.name} matches the run's reference outputs.")
        if self.job.backend.is_compilation_requested(self.job.options) and dataset is None:
            notes.append(f"Not checked: the {noun}'s accuracy on a set of real images. --data does that.")
        return notes
