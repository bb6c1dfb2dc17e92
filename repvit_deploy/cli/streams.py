"""Write to stdout and stderr, whose reading process may have exited, as in `repvit-deploy gate ... | head -1`.

The command then discards its remaining output, but still writes its report files and returns its own exit code.
"""

import os
from typing import IO


def redirect_to_null_device(stream: IO[str]) -> None:
    """Make later writes to `stream` succeed, including the flush at interpreter shutdown."""
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null_descriptor, stream.fileno())
    os.close(null_descriptor)


def print_line(text: str, stream: IO[str] | None) -> None:
    """Print `text` to `stream`, which is None if the process started with that descriptor closed."""
    if stream is None:
        return
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:
        redirect_to_null_device(stream)


def flush_stream(stream: IO[str] | None) -> None:
    """Flush `stream`, and discard what cannot be written: a failure at shutdown would set the exit code to 120."""
    if stream is None:
        return
    try:
        stream.flush()
    except OSError:
        redirect_to_null_device(stream)
