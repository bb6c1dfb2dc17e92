"""An artifact that is a directory has the same guarantees as a file."""

import errno
import os
from pathlib import Path

import pytest
from helpers import read_files

from repvit_deploy import UserError
from repvit_deploy.core.directories import serialize_checksums
from repvit_deploy.core.files import PARTIAL_SUFFIX
from repvit_deploy.storage.commit import commit_artifacts
from repvit_deploy.storage.manifest import Checkpoint, Manifest, Settings
from repvit_deploy.storage.run_directory import is_artifact_intact, read_manifest
from repvit_deploy.storage.transaction import VerifiedArtifact

RUN = Path("run")
NAME = "model.fp32_ncnn_model"
MODEL = RUN / NAME


def commit_directory(weights, build_key="key", size=32):
    files = {"model.param": b"graph", "model.bin": weights}
    artifact = VerifiedArtifact(serialize_checksums(files), [], directory_files=files)
    update = Manifest(
        checkpoint=Checkpoint(path="best.pt", sha256="0", weights="model", packages=[]),
        settings=Settings(imgsz=(size, size), batch=1, head="raw", fold_identity="auto", graph_sha256=str(size)),
        fuse=None,
        artifacts={NAME: artifact.create_record(build_key)},
    )
    return commit_artifacts(RUN, update, {NAME: artifact.stored_content})[1]


def is_intact(name=NAME):
    return is_artifact_intact(RUN, read_manifest(RUN), name)


@pytest.mark.parametrize("options", [{"build_key": "other"}, {"size": 64}])
def test_displaced_directory_is_retained_with_the_files_of_the_user(options):
    commit_directory(b"old")
    (MODEL / "notes.txt").write_text("mine")
    archive_name = commit_directory(b"new", **options)[NAME]
    assert archive_name.startswith("model.32x32.") and archive_name.endswith("_ncnn_model")
    assert (RUN / archive_name / "model.bin").read_bytes() == b"old"
    assert (RUN / archive_name / "notes.txt").read_text() == "mine"
    assert (MODEL / "model.bin").read_bytes() == b"new"
    assert is_intact() and is_intact(archive_name)


def test_rebuild_retains_the_files_of_the_user():
    commit_directory(b"old")
    (MODEL / "notes.txt").write_text("mine")
    assert commit_directory(b"new") == {}
    assert (MODEL / "notes.txt").read_text() == "mine"
    assert (MODEL / "model.bin").read_bytes() == b"new"
    assert is_intact()
    assert {path.name for path in RUN.iterdir()} - {".lock"} == {NAME, "manifest.json"}


@pytest.mark.parametrize("filename", ["model.bin", "SHA256SUMS"])
def test_modified_directory_is_not_intact_and_is_not_replaced(filename):
    commit_directory(b"old")
    (MODEL / filename).write_bytes(b"")
    files_before = read_files(RUN)
    assert not is_intact()
    with pytest.raises(UserError, match="has changed since it was verified"):
        commit_directory(b"new")
    assert read_files(RUN) == files_before


def test_foreign_directory_is_not_replaced():
    MODEL.mkdir(parents=True)
    (MODEL / "model.bin").write_bytes(b"mine")
    with pytest.raises(UserError, match="is a directory that repvit-deploy did not write"):
        commit_directory(b"new")
    assert (MODEL / "model.bin").read_bytes() == b"mine"


@pytest.mark.parametrize("build_key", ["key", "other"])
@pytest.mark.parametrize("successful_write_count", [1, 3])
def test_full_disk_leaves_the_run_unchanged(monkeypatch, build_key, successful_write_count):
    commit_directory(b"old")
    files_before, paths_before = read_files(RUN), set(RUN.iterdir())
    descriptors = []

    def fail_on_full_disk(descriptor):
        descriptors.append(descriptor)
        if len(descriptors) > successful_write_count:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_on_full_disk)
    with pytest.raises(OSError, match="No space left"):
        commit_directory(b"new", build_key)
    assert (read_files(RUN), set(RUN.iterdir())) == (files_before, paths_before)


def test_partial_directory_of_a_killed_process_is_removed():
    partial_directory = RUN / f".{NAME}.0000{PARTIAL_SUFFIX}"
    partial_directory.mkdir(parents=True)
    (partial_directory / "model.bin").write_bytes(b"ol")
    commit_directory(b"new")
    assert not partial_directory.exists()
