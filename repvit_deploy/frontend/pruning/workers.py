"""Run independent batches in parallel threads. The operators of a narrow model are too small to split across cores."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch

_MAX_WORKER_COUNT = 4  # beyond it, the workers wait for the GIL


@dataclass(frozen=True)
class Workers:
    count: int = 1
    thread_count: int = 0  # of each worker's operators; 0 is the runtime's default
    _executor: ThreadPoolExecutor | None = None

    def map[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Return the results in the order of `items`. torch's gradient mode does not carry over into `function`."""
        if self._executor is None:
            return [function(item) for item in items]
        return list(self._executor.map(function, items))

    @contextmanager
    def reserve_cores(self) -> Iterator[None]:
        """Limit the calling thread to a worker's thread count, because idle OpenMP threads spin on their cores."""
        thread_count = torch.get_num_threads()
        torch.set_num_threads(self.thread_count or thread_count)
        try:
            yield
        finally:
            torch.set_num_threads(thread_count)


@contextmanager
def start_workers(device: str) -> Iterator[Workers]:
    total_thread_count = torch.get_num_threads()
    count = min(total_thread_count, _MAX_WORKER_COUNT)
    if device != "cpu" or count == 1:
        yield Workers(thread_count=total_thread_count)
        return
    thread_count = total_thread_count // count
    try:
        with ThreadPoolExecutor(count, initializer=_limit_threads, initargs=(thread_count,)) as executor:
            yield Workers(count, thread_count, executor)
    finally:
        torch.set_num_threads(total_thread_count)  # a worker's setting is also the default of later threads


def _limit_threads(thread_count: int) -> None:
    torch.get_num_threads()  # a thread's first call initializes its setting, which would overwrite the next one
    torch.set_num_threads(thread_count)
