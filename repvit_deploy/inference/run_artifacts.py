"""Selection and loading of the exported models in a run directory."""

import math
from pathlib import Path

from repvit_deploy.backends.registry import find_backend_for_file
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import DEFAULT_HEAD_OPTION, Device, Size
from repvit_deploy.inference.model_file import ModelFile
from repvit_deploy.inference.model_inspection import inspect_model_file
from repvit_deploy.storage import run_directory
from repvit_deploy.storage.manifest import Artifact, Manifest, Settings


def list_current_exports(manifest: Manifest) -> list[str]:
    """Return the names of the ONNX files and compiled models that have the run's settings, oldest first."""
    return [name for name in _list_exports(manifest) if not manifest.artifacts[name].settings]


def list_all_exports(manifest: Manifest) -> list[str]:
    """Return the names of all exports, including those from other settings, closest to the checkpoint first."""
    return sorted(_list_exports(manifest), key=lambda name: _rank_export(name, manifest.artifacts[name]))


def get_artifact_settings(manifest: Manifest, name: str) -> Settings:
    return manifest.artifacts[name].settings or manifest.settings


def find_first_export_size(manifest: Manifest) -> Size | None:
    names = _list_exports(manifest)
    return get_artifact_settings(manifest, names[0]).imgsz if names else None


def list_exact_exports(manifest: Manifest, size: Size, head: str) -> list[str]:
    """Return the unpruned FP32 ONNX files at `size` with `head` and all classes, without in-graph NMS or resizing.

    Current files come first.
    """
    names = []
    for name in list_all_exports(manifest):
        settings = get_artifact_settings(manifest, name)
        if (settings.imgsz, settings.head, settings.classes) == (size, head, None) and not any(
            _list_deviations(name, manifest.artifacts[name])
        ):
            names.append(name)
    return names


def list_reference_candidates(manifest: Manifest, size: Size) -> list[str]:
    """Return the exports of the run's current model: those nearest to `size` first, and then the most exact."""

    def rank_candidate(name: str) -> tuple[object, ...]:
        settings = get_artifact_settings(manifest, name)
        distance = sum(abs(math.log(length / target)) for length, target in zip(settings.imgsz, size, strict=True))
        deviations = _list_deviations(name, manifest.artifacts[name])
        return settings.classes is not None, distance, deviations, settings.head != DEFAULT_HEAD_OPTION

    names = [name for name in list_all_exports(manifest) if not _is_from_earlier_model(manifest, name)]
    return sorted(names, key=rank_candidate)


def _is_from_earlier_model(manifest: Manifest, name: str) -> bool:
    """Return True if the export `name` has other weights, preprocessing or code than the run now has."""
    settings = get_artifact_settings(manifest, name)
    model_fields = {"arch", "weights", "normalize", "activation", "task"}
    if settings.model_dump(include=model_fields) != manifest.settings.model_dump(include=model_fields):
        return True
    if settings.graph_sha256 in manifest.checkpoint.outdated_graphs:
        return True
    # With equal settings, only the code can change the graph.
    all_settings = [*(get_artifact_settings(manifest, other) for other in manifest.artifacts), manifest.settings]
    newest_graphs = {
        (other.imgsz, other.batch, other.head, other.classes): other.graph_sha256 for other in all_settings
    }
    return newest_graphs[settings.imgsz, settings.batch, settings.head, settings.classes] != settings.graph_sha256


def has_only_stale_exports(manifest: Manifest) -> bool:
    """Return whether the run has exports, and all of them come from other settings or other code."""
    return not list_current_exports(manifest) and any(artifact.onnx for artifact in manifest.artifacts.values())


def load_newest_export(directory: Path, device: Device) -> ModelFile:
    """Load the newest current export that can run on `device`."""
    manifest = run_directory.read_manifest(directory)
    for name in reversed(list_current_exports(manifest)):
        backend = find_backend_for_file(directory / name)
        if device == "cuda" or backend is None or backend.compiled_device == "cpu":
            return load_export(directory, manifest, name, device)
    raise UserError(f"{directory} has no exported file. Export it first.")


def load_export(directory: Path, manifest: Manifest, name: str, device: Device) -> ModelFile:
    run_directory.require_intact_artifact(directory, manifest, name)
    return inspect_model_file(directory / name, device)


def _list_exports(manifest: Manifest) -> list[str]:
    return [name for name, artifact in manifest.artifacts.items() if artifact.onnx or artifact.engine]


def _rank_export(name: str, artifact: Artifact) -> tuple[bool, ...]:
    is_archived = not run_directory.is_canonical_filename(name)
    return artifact.settings is not None, *_list_deviations(name, artifact), is_archived


def _list_deviations(name: str, artifact: Artifact) -> tuple[bool, ...]:
    """Return a flag for each difference from the checkpoint, the most significant first."""
    report = artifact.onnx or artifact.engine
    precision = report.precision if report else None
    metadata = artifact.onnx.metadata if artifact.onnx else None
    has_graph_nms = bool(metadata and metadata.nms and metadata.nms.in_graph)
    has_graph_resize = bool(metadata and metadata.resize.in_graph)
    return (
        ".pruned." in name,
        precision == "int8",
        precision == "fp16",
        artifact.engine is not None,
        has_graph_nms or has_graph_resize,
    )
