"""`inspect`: report on a model layer by layer."""

from typing import Any

from repvit_deploy.core.locking import serialize_calls
from repvit_deploy.core.options.base import AnyPath
from repvit_deploy.core.options.measurement import InspectOptions
from repvit_deploy.core.spec import ProgressCallback, ignore_progress
from repvit_deploy.storage.checkpoint_source import resolve_checkpoint_source
from repvit_deploy.storage.reports import InspectReport
from repvit_deploy.workflows.source import resolve_source


@serialize_calls
def inspect_model(
    source: AnyPath | None = None, *, progress: ProgressCallback = ignore_progress, **options: Any
) -> InspectReport:
    """Report the shapes, costs, folds and anomalies of each layer.

    `source` is a checkpoint, a run directory (by default the last run) or a model YAML. `options` are the fields of
    `InspectOptions`.
    """
    inspect_options = InspectOptions.parse(options)
    checkpoint_source = resolve_checkpoint_source(resolve_source(source).name, inspect_options, allow_config=True)
    from repvit_deploy.workflows.layer_inspection import inspect_layers

    return inspect_layers(checkpoint_source, inspect_options, progress)
