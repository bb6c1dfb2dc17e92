"""The artifacts that one command adds to a run. They are held in memory, and written together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from repvit_deploy import __version__
from repvit_deploy.core.directories import DirectoryFiles, add_checksums
from repvit_deploy.core.files import compute_sha256
from repvit_deploy.storage.checkpoint_source import CheckpointSource
from repvit_deploy.storage.commit import ArtifactContent, commit_artifacts, require_replaceable_artifacts
from repvit_deploy.storage.manifest import (
    Artifact,
    Check,
    Checkpoint,
    Engine,
    FuseReport,
    Manifest,
    OnnxReport,
    Pruning,
    ReferenceOutputsReport,
    Settings,
)
from repvit_deploy.storage.run_directory import is_artifact_intact
from repvit_deploy.storage.user_state import record_run


@dataclass(frozen=True)
class VerifiedArtifact:
    """The result of an export stage: the bytes of a file, its checks and its reports."""

    content: bytes  # of a directory, its checksum list
    checks: list[Check]
    onnx: OnnxReport | None = None
    engine: Engine | None = None
    pruning: Pruning | None = None
    answers: ReferenceOutputsReport | None = None
    directory_files: DirectoryFiles = field(default_factory=dict)  # empty if the artifact is a single file

    @property
    def stored_content(self) -> ArtifactContent:
        return add_checksums(self.directory_files) if self.directory_files else self.content

    def create_record(self, build_key: str) -> Artifact:
        return Artifact(
            sha256=compute_sha256(self.content),
            build_key=build_key,
            checks=self.checks,
            onnx=self.onnx,
            engine=self.engine,
            pruning=self.pruning,
            answers=self.answers,
        )


@dataclass(frozen=True)
class Run:
    """The result of `fuse` and `export_model`."""

    folder: Path
    manifest: Manifest
    files: list[str]  # the requested files; the last is the one to deploy
    written: list[str]  # the files that this command built
    renamed_files: dict[str, str]  # the archive name of each displaced file
    inherited_settings: dict[str, Any]  # the settings that came from the run, not from the options
    notes: Sequence[str]
    local_checks: Sequence[Check] = ()  # checks of a stored file on this machine; reported instead of its stored checks
    triton_version: Path | None = None  # the version directory that was added to a Triton repository

    @property
    def path(self) -> Path:
        return self.folder / self.files[-1]


def compute_build_key(*inputs: Any) -> str:
    """Hash the package version and `inputs`: everything that an artifact depends on besides the run's settings."""
    return compute_sha256(repr((__version__, inputs)).encode())


class RunTransaction:
    """Collects artifacts for the run of `source`. Stored artifacts are reusable only if `is_run_current`."""

    def __init__(
        self, source: CheckpointSource, checkpoint: Checkpoint, settings: Settings, is_run_current: bool
    ) -> None:
        self.source = source
        self.checkpoint = checkpoint
        self.settings = settings
        self._manifest = source.manifest if is_run_current else None
        self.fuse_report: FuseReport | None = self._manifest.fuse if self._manifest else None
        self._pending_records: dict[str, Artifact] = {}
        self._pending_contents: dict[str, ArtifactContent] = {}
        self._written_files: list[str] = []
        self._renamed_files: dict[str, str] = {}

    def has_artifact(self, name: str, build_key: str | None = None) -> bool:
        """Return True if this user verified the artifact, it is unmodified, and it has `build_key` (if provided)."""
        if self._manifest is None or not self.source.is_local_run:
            return False
        if not is_artifact_intact(self.source.run_directory, self._manifest, name):
            return False
        return build_key is None or build_key == self._manifest.artifacts[name].build_key

    def read_artifact(self, name: str, build_key: str | None = None) -> VerifiedArtifact | None:
        """Return the stored file, or None unless `has_artifact(name, build_key)`."""
        if not self.has_artifact(name, build_key):
            return None
        record = self._get_stored_record(name)
        content = (self.source.run_directory / name).read_bytes()
        return VerifiedArtifact(content, record.checks, record.onnx, record.engine, record.pruning, record.answers)

    def add_artifact(self, name: str, build_key: str, artifact: VerifiedArtifact) -> None:
        self._pending_records[name] = artifact.create_record(build_key)
        self._pending_contents[name] = artifact.stored_content

    def require_replaceable(self, names: list[str]) -> None:
        """Fail before the build if the commit would be rejected because a foreign file has one of `names`."""
        require_replaceable_artifacts(self.source.run_directory, self.source.manifest, names)

    def write_artifacts(self, files: list[str], assumptions: dict[str, str]) -> Manifest:
        """Write the pending artifacts, and list `files` as the newest of the run."""
        assert self.fuse_report is not None
        records = {name: record for name, record in self._pending_records.items() if name not in files}
        for name in files:
            records[name] = self._pending_records.get(name) or self._get_stored_record(name)
        update = Manifest(
            checkpoint=self.checkpoint,
            settings=self.settings,
            assumptions=assumptions,
            fuse=self.fuse_report,
            artifacts=records,
        )
        source = self.source
        self._manifest, renamed_files = commit_artifacts(source.run_directory, update, self._pending_contents)
        self._written_files.extend(self._pending_contents)
        self._renamed_files.update(renamed_files)
        self._pending_records.clear()
        self._pending_contents.clear()
        record_run(source.run_directory, source.sha256, source.options.code or [])
        return self._manifest

    def commit(self, files: list[str], assumptions: dict[str, str], notes: Sequence[str]) -> Run:
        manifest = self.write_artifacts(files, assumptions)
        return Run(
            folder=self.source.run_directory,
            manifest=manifest,
            files=files,
            written=list(self._written_files),
            renamed_files=dict(self._renamed_files),
            inherited_settings=self.source.inherited_settings,
            notes=notes,
        )

    def _get_stored_record(self, name: str) -> Artifact:
        assert self._manifest is not None
        return self._manifest.artifacts[name]
