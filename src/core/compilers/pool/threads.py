"""Threads that compile autotune candidates. They exist only while there is work, and launch nothing."""

import threading
import time
from collections.abc import Callable, Collection, Mapping

from ...reporting.stats import Stats
from ...utils.signals import suppress
from . import interrupt

_CLOSE_S = 30.0
Task = Callable[[], None]


class CompileThreadPool:
    """A queue of named compiles, and the threads that run them."""

    def __init__(self, size: Callable[[], int], stats: Stats) -> None:
        self.closed = False
        self.finished = 0
        self._size = size
        self._stats = stats
        self._lock = threading.Lock()
        self._queue: dict[str, Task] = {}
        self._unfinished: set[str] = set()
        self._threads: set[threading.Thread] = set()
        interrupt.keep_exit_status()

    @property
    def running(self) -> int:
        return len(self._threads)

    def is_pending(self, name: str) -> bool:
        return name in self._unfinished

    def submit(self, tasks: Mapping[str, Task], size: int | None = None) -> None:
        """Queue tasks by name. A name that is already queued or running is skipped. `size` overrides the pool's."""
        size = size or self._size()
        with self._lock:
            for name, task in tasks.items():
                if name not in self._unfinished:
                    self._unfinished.add(name)
                    self._queue[name] = task
                    self._stats.add("candidates")
            for _ in range(min(len(self._queue), size - len(self._threads))):
                thread = threading.Thread(target=self._work, name="compile-once-compile", daemon=True)
                thread.start()
                self._threads.add(thread)

    def cancel(self, names: Collection[str]) -> None:
        """Drop those of the named tasks that have not started."""
        with self._lock:
            for name in self._queue.keys() & names:
                del self._queue[name]
                self._done(name)

    def wait_until_idle(self, timeout_s: float, on_progress: Callable[[], None]) -> None:
        """Wait for all tasks, but at most `timeout_s` since the last one ended."""
        seen, progressed = self.finished, time.monotonic()
        while self.running and time.monotonic() - progressed < timeout_s:
            time.sleep(0.02)
            if seen != (seen := self.finished):
                progressed = time.monotonic()
                on_progress()

    def close(self) -> None:
        """Running compiles see `closed` and stop at the end of their current stage."""
        self.closed = True
        self.cancel(set(self._unfinished))

    def join(self) -> None:
        deadline = time.monotonic() + _CLOSE_S
        for thread in list(self._threads):
            thread.join(max(0.0, deadline - time.monotonic()))

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._threads.discard(threading.current_thread())
                    return
                name = next(iter(self._queue))
                task = self._queue.pop(name)
            # Whoever needs the kernel compiles it again, and meets the error on the thread that can raise it.
            with suppress(Exception):
                task()
            with self._lock:
                self._done(name)

    def _done(self, name: str) -> None:
        self._unfinished.discard(name)
        self._stats.add("candidates_done")
        self.finished += 1
