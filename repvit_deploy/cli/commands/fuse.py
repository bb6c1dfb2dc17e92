"""The `fuse` command."""

from typing import Annotated, Any

from typer import Argument

import repvit_deploy as api
from repvit_deploy.cli.options import VerboseOption, add_option_flags
from repvit_deploy.core.options.base import LoadOptions


@add_option_flags(LoadOptions)
def run_fuse(
    checkpoint: Annotated[str, Argument(help="A checkpoint, or an hf-hub: name.")],
    verbose: VerboseOption = False,
    **options: Any,
) -> None:
    """Fold BN and branches into the weights, and verify."""
    from repvit_deploy.cli import describe_run, terminal

    with terminal.display_progress() as progress:
        run = api.fuse(checkpoint, progress=progress, **options)
    terminal.print_document(describe_run.describe_fused_run(run, verbose))
