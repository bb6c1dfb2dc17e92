"""Deferred handling of Ctrl-C, for work that can stop only at safe points."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_interrupts(interrupted: threading.Event) -> Iterator[None]:
    """Make SIGINT set `interrupted` instead of raising, unless the program has installed its own handler."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def defer_termination() -> Iterator[threading.Event]:
    """Yield an event that SIGINT and SIGTERM set. The signal's own handler runs after the block, if it has no error."""
    interrupted = threading.Event()
    received_signals = []

    def record_signal(signal_number: int, _: object) -> None:
        received_signals.append(signal_number)
        interrupted.set()

    handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                handlers[signal_number] = signal.signal(signal_number, record_signal)
    try:
        yield interrupted
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)
    if received_signals:
        signal.raise_signal(received_signals[0])
