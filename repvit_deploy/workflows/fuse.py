"""`fuse`: a checkpoint to a verified `fused.pt2`."""

from typing import Any

from repvit_deploy.core.locking import serialize_calls
from repvit_deploy.core.options.base import AnyPath, LoadOptions
from repvit_deploy.core.spec import ProgressCallback, ignore_progress
from repvit_deploy.storage.build_cache import find_cached_run
from repvit_deploy.storage.checkpoint_source import resolve_checkpoint_source
from repvit_deploy.storage.run_directory import FUSED_FILENAME
from repvit_deploy.storage.transaction import Run
from repvit_deploy.workflows.export.cache_request import create_fuse_request, open_optional_dataset


@serialize_calls
def fuse(checkpoint: AnyPath, *, progress: ProgressCallback = ignore_progress, **options: Any) -> Run:
    """Fuse `checkpoint`, verify equivalence, and write `fused.pt2`. `options` are the fields of `LoadOptions`."""
    source = resolve_checkpoint_source(checkpoint, LoadOptions.parse(options))
    dataset = open_optional_dataset(source.options.data, progress)
    cache_request = create_fuse_request(dataset)
    cached_run = find_cached_run(source, cache_request)
    if cached_run:
        return cached_run

    # Imported here, because an invalid file or a cached run must not wait for torch.
    from repvit_deploy.workflows.export.checkpoint_writer import CheckpointRunWriter
    from repvit_deploy.workflows.export.context import load_export_context
    from repvit_deploy.workflows.export.fused_program import create_fused_file

    context = load_export_context(source, progress, dataset=dataset)
    writer = CheckpointRunWriter(source, context, cache_request)
    writer.require_replaceable([FUSED_FILENAME])
    return writer.write_run([create_fused_file(context, writer)])
