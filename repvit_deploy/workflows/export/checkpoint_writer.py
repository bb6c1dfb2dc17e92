"""Writing the files that were made from a checkpoint into its run directory."""

from collections.abc import Sequence

from repvit_deploy.storage.build_cache import store_cached_run
from repvit_deploy.storage.checkpoint_source import CheckpointSource
from repvit_deploy.storage.manifest import Checkpoint
from repvit_deploy.storage.run_directory import FUSED_FILENAME, is_artifact_intact
from repvit_deploy.storage.transaction import Run, RunTransaction, VerifiedArtifact
from repvit_deploy.workflows.export.artifacts import RunFile
from repvit_deploy.workflows.export.context import ExportContext
from repvit_deploy.workflows.export.run_fingerprint import get_run_settings, is_run_current, list_outdated_graphs


class CheckpointRunWriter:
    def __init__(self, source: CheckpointSource, context: ExportContext, cache_request: object) -> None:
        """`context` holds the model as it was loaded, before any export option was applied."""
        self.source = source
        self.context = context
        self._cache_request = cache_request
        self._is_run_current = is_run_current(source, context)
        checkpoint = Checkpoint(
            path=source.checkpoint_reference,
            sha256=source.sha256,
            weights=context.model.weights_source,
            packages=list(context.model.packages),
            training_size=context.model.training_size,
            outdated_graphs=list_outdated_graphs(source, context),
        )
        self._transaction = RunTransaction(source, checkpoint, get_run_settings(source, context), self._is_run_current)

    def has_file(self, name: str, build_key: str | None = None) -> bool:
        return self._transaction.has_artifact(name, build_key)

    def read_file(self, name: str, build_key: str) -> VerifiedArtifact | None:
        """Return a file that this user has verified in this run with `build_key`."""
        return self._transaction.read_artifact(name, build_key)

    def read_unverified_file(self, name: str) -> VerifiedArtifact | None:
        """Return a file that was made from this model by any release or user. The caller must verify what it uses."""
        manifest = self.source.manifest
        directory = self.source.run_directory
        if manifest is None or not self._is_run_current or not is_artifact_intact(directory, manifest, name):
            return None
        record = manifest.artifacts[name]
        return VerifiedArtifact((directory / name).read_bytes(), record.checks, pruning=record.pruning)

    def require_replaceable(self, names: list[str]) -> None:
        self._transaction.require_replaceable(names)

    def write_intermediate_files(self, files: Sequence[RunFile]) -> None:
        """Write `files` now, so that they survive a failure of a later stage."""
        self._add_files(files)
        self._transaction.write_artifacts([], self.context.assumptions)

    def write_run(self, files: Sequence[RunFile], supporting_files: Sequence[RunFile] = ()) -> Run:
        context = self.context
        self._add_files([*supporting_files, *files])
        if self._transaction.fuse_report is None:
            self._transaction.fuse_report = context.create_fuse_report()
        notes = context.dataset.get_notes() if context.dataset else []
        run = self._transaction.commit([file.name for file in files], context.assumptions, notes)
        if self._cache_request is not None:
            model_classes = {type(module) for module in context.model.original_module.modules()}
            store_cached_run(self.source, self._cache_request, run, model_classes)
        return run

    def _add_files(self, files: Sequence[RunFile]) -> None:
        for file in files:
            if file.artifact is None:
                continue
            assert file.build_key is not None
            self._transaction.add_artifact(file.name, file.build_key, file.artifact)
            if file.name == FUSED_FILENAME:
                self._transaction.fuse_report = self.context.create_fuse_report()
