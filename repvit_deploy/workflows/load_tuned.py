"""`load_tuned`: load the fused model in its fastest torch configuration on a GPU."""

from collections.abc import Callable, Sequence
from typing import Any

from repvit_deploy.core.installation import require_torch
from repvit_deploy.core.locking import serialize_calls
from repvit_deploy.core.options.base import AnyPath, LoadOptions
from repvit_deploy.core.spec import ProgressCallback, ignore_progress
from repvit_deploy.storage.checkpoint_source import resolve_checkpoint_source
from repvit_deploy.workflows.source import resolve_source


@serialize_calls
def load_tuned(
    source: AnyPath | None = None,
    *,
    compile: bool = False,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> Callable[[Any], Sequence[Any]]:
    """Return the fused model of `source` in FP16 and channels-last, replayed as a CUDA graph and verified on this GPU.

    The callable takes an FP32 batch of the run's shape and returns GPU tensors, which its next call overwrites.
    `compile` also applies `torch.compile`. `options` are the fields of `LoadOptions`.
    """
    require_torch("load_tuned")
    from repvit_deploy.frontend.runners.benchmark_runners import create_fp16_runner
    from repvit_deploy.frontend.runners.cuda_status import require_cuda
    from repvit_deploy.workflows.export.context import load_export_context

    require_cuda()
    checkpoint_source = resolve_checkpoint_source(resolve_source(source).name, LoadOptions.parse(options))
    context = load_export_context(checkpoint_source, progress)
    graph = context.remove_auxiliary_outputs(context.get_verified_graph().graph)
    return create_fp16_runner(graph, context.reference, use_cuda_graph=True, use_torch_compile=compile).run_on_device
