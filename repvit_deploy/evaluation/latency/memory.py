"""Measure the peak host memory of a call."""

import threading
from collections.abc import Callable

import psutil

_POLL_INTERVAL_SECONDS = 0.001


def measure_peak_rss_mib(function: Callable[[], object]) -> float:
    """Call `function`, and return the peak growth of resident memory in MiB.

    The result is meaningful only in a new process, which has no freed memory to reuse.
    """
    process = psutil.Process()
    finished = threading.Event()
    rss_samples = [process.memory_info().rss]

    def poll_rss() -> None:
        while not finished.wait(_POLL_INTERVAL_SECONDS):
            rss_samples.append(process.memory_info().rss)

    threading.Thread(target=poll_rss, daemon=True).start()
    try:
        _result = function()  # referenced until after the last sample
        rss_samples.append(process.memory_info().rss)
    finally:
        finished.set()
    return (max(rss_samples) - rss_samples[0]) / 2**20
