"""Read frames in a thread, so that decoding overlaps inference."""

import sys
import threading
from collections import deque
from collections.abc import Generator
from contextlib import closing

from repvit_deploy.data.frames import Frame

_QUEUE_CAPACITY = 4  # in frames
_REFILL_LENGTH = 1  # refilling in bursts saves thread switches, which are costly on one core
_POLL_INTERVAL = 0.1  # in seconds
_JOIN_TIMEOUT = 2.0  # in seconds. A thread that is blocked in its source exits when that read returns.


class FrameReader:
    """An iterable of at most `max_frames` of `frames`. An exception from `frames` follows the frames before it.

    With `drop_frames`, a new frame replaces the one that is waiting. Otherwise the thread waits for a full queue.
    The iteration ends early once `interrupted` is set, which a signal handler may do.
    """

    def __init__(
        self,
        frames: Generator[Frame, None, None],
        drop_frames: bool,
        max_frames: int | None = None,
        interrupted: threading.Event | None = None,
    ) -> None:
        self.is_exhausted = False  # True once the iteration has reached the end of `frames`
        self._frames = frames
        self._drop_frames = drop_frames
        self._max_frames = max_frames
        self._interrupted = interrupted or threading.Event()
        self._condition = threading.Condition()  # guards the attributes below
        self._queue: deque[Frame] = deque()
        self._dropped_count = 0
        self._is_closed = False
        self._has_finished = False
        self._error: BaseException | None = None

    def __iter__(self) -> Generator[Frame, None, None]:
        thread = threading.Thread(target=self._fill_queue, name="repvit-deploy frame reader", daemon=True)
        thread.start()
        try:
            frame_count = 0
            while frame_count != self._max_frames and (frame := self._wait_for_frame()) is not None:
                frame_count += 1
                yield frame
        finally:
            self._stop_thread(thread)

    def can_read_ahead(self, frame_count: int) -> bool:
        """Return True if `frame_count` frames are waiting, or the queue is full. A live frame would only get stale."""
        with self._condition:
            return not self._drop_frames and len(self._queue) >= min(frame_count, _QUEUE_CAPACITY)

    def _wait_for_frame(self) -> Frame | None:
        with self._condition:
            while not (self._queue or self._has_finished or self._interrupted.is_set()):
                self._condition.wait(_POLL_INTERVAL)
            if self._interrupted.is_set():
                return None
            if self._queue:
                frame = self._queue.popleft()
                frame.dropped_count = self._dropped_count
                if len(self._queue) <= _REFILL_LENGTH:
                    self._condition.notify()
                return frame
        if self._error is not None:
            raise self._error
        self.is_exhausted = True
        return None

    def _stop_thread(self, thread: threading.Thread) -> None:
        if sys.is_finalizing():  # the interpreter has frozen the thread, which may hold the lock
            return
        with self._condition:
            self._is_closed = True
            self._queue.clear()
            self._condition.notify()
        if thread is not threading.current_thread():  # any thread can garbage-collect an abandoned generator
            thread.join(_JOIN_TIMEOUT)

    def _fill_queue(self) -> None:
        try:
            with closing(self._frames):
                for frame in self._frames:
                    if not self._enqueue_frame(frame):
                        break
        except BaseException as error:
            self._error = error
        with self._condition:
            self._has_finished = True
            self._condition.notify()

    def _enqueue_frame(self, frame: Frame) -> bool:
        """Return True once the queue has room for another frame, or False if the iteration has ended."""
        with self._condition:
            if self._drop_frames and self._queue:
                self._queue.clear()
                self._dropped_count += 1
            self._queue.append(frame)
            self._condition.notify()
            while len(self._queue) >= _QUEUE_CAPACITY and not self._is_closed:
                self._condition.wait()
            return not self._is_closed
