"""Serialization of the API calls that depend on process-wide state."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_PROCESS_LOCK = threading.RLock()


def serialize_calls(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Run at most one decorated function at a time.

    torch's tracer and the import of `--code` patch process-wide state, and a concurrent call would distort a timing.
    """

    @wraps(function)
    def call_with_lock(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with _PROCESS_LOCK:
            return function(*args, **kwargs)

    return call_with_lock
