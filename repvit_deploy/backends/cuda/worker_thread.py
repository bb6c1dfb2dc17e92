"""A single thread that runs tasks in order, for a runtime that stores state per thread.

`ThreadPoolExecutor` rejects tasks once the main thread has returned, although the application's threads still run.
"""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from repvit_deploy.backends.cuda.driver import activate_context

_WorkItem = tuple[Callable[[], Any], "Future[Any]"]


class WorkerThread:
    def __init__(self) -> None:
        self._queue: SimpleQueue[_WorkItem | None] = SimpleQueue()
        self._thread = threading.Thread(target=_run_tasks, args=(self._queue,), name="repvit-deploy-cuda", daemon=True)
        self._request_stop = weakref.finalize(self, self._queue.put, None)
        self._request_stop.atexit = False
        self._thread.start()

    def submit_task(self, task: Callable[[], Any]) -> "Future[Any]":
        future: Future[Any] = Future()
        self._queue.put((task, future))
        return future

    def stop_thread(self) -> None:
        """Wait for the submitted tasks, and end the thread."""
        self._request_stop()
        self._thread.join()


def _run_tasks(queue: "SimpleQueue[_WorkItem | None]") -> None:
    while work_item := queue.get():
        _run_task(*work_item)
        del work_item  # it refers to the runner, which could then never be collected


def _run_task(task: Callable[[], Any], future: "Future[Any]") -> None:
    try:
        activate_context()
        future.set_result(task())
    except BaseException as error:
        future.set_exception(error)
