"""Migration of old manifests on load. No other module knows of format version 1.

Version 1 has a `code_sha256` setting and no `graph_sha256`. Migration derives a surrogate graph hash from the operator,
parameter and FLOP counts, and the next commit of the same model replaces the surrogate with the real hash.
"""

import json
from typing import TYPE_CHECKING, Any, Final

from repvit_deploy.core.files import compute_sha256

if TYPE_CHECKING:
    from repvit_deploy.storage.manifest import GraphCounts, Manifest, Settings

MANIFEST_VERSION: Final = 2


def migrate_manifest(document: Any) -> Any:
    """Return the parsed JSON `document` in the current format, leaving invalid parts for validation to report."""
    if not isinstance(document, dict):
        return document
    migrated = dict(document)
    if document.get("format_version") == 1:
        migrated["format_version"] = MANIFEST_VERSION
    # Release 0.2.0 copied version 1 settings into version 2 manifests, so these steps do not depend on the version.
    fuse_report = document.get("fuse")
    counts = fuse_report.get("unused_removed") if isinstance(fuse_report, dict) else None
    migrated = _migrate_settings(migrated, counts)
    if isinstance(document.get("artifacts"), dict):
        artifacts = document["artifacts"]
        migrated["artifacts"] = {name: _migrate_settings(artifact, None) for name, artifact in artifacts.items()}
    return migrated


def is_same_model(manifest: "Manifest", settings: "Settings", counts: "GraphCounts") -> bool:
    """Return True if the run's artifacts were built with `settings`, which include the hash of the graph.

    `counts` are those of the captured graph after unused nodes are removed.
    """
    if manifest.settings == settings:
        return True
    surrogate_hash = _compute_surrogate_hash(counts.model_dump())
    return manifest.settings == settings.model_copy(update={"graph_sha256": surrogate_hash})


def _migrate_settings(record: Any, counts: Any) -> Any:
    """Return a copy of the manifest or artifact `record` whose settings have `graph_sha256` and no `code_sha256`."""
    if not isinstance(record, dict) or not isinstance(record.get("settings"), dict):
        return record
    settings = dict(record["settings"])
    code_sha256 = settings.pop("code_sha256", None)
    if settings.get("graph_sha256") is None:
        # The counts of an archived artifact were not stored, so its surrogate matches no graph.
        settings["graph_sha256"] = _compute_surrogate_hash(counts or code_sha256)
    return record | {"settings": settings}


def _compute_surrogate_hash(value: Any) -> str:
    return "surrogate:" + compute_sha256(json.dumps(value, sort_keys=True).encode())
