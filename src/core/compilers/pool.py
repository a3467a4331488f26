"""Threads that compile autotune candidates. They exist only while there is work, and launch nothing."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ..signals import suppress
from ..tally import Tally

_CLOSE_S = 30.0
_NICENESS = 5


@dataclass(frozen=True)
class Task:
    name: str
    run: Callable[[], None]


class CompilePool:
    def __init__(self, size: Callable[[], int], tally: Tally) -> None:
        self.closed = False
        self.finished = 0
        self._size = size
        self._tally = tally
        self._lock = threading.Lock()
        self._queue: deque[Task] = deque()
        self._unfinished: set[str] = set()
        self._threads: set[threading.Thread] = set()

    @property
    def running(self) -> int:
        return len(self._threads)

    def holds(self, name: str) -> bool:
        return name in self._unfinished

    def submit(self, tasks: Collection[Task]) -> None:
        size = self._size()
        with self._lock:
            for task in tasks:
                if task.name not in self._unfinished:
                    self._unfinished.add(task.name)
                    self._queue.append(task)
                    self._tally.add("candidates")
            for _ in range(min(len(self._queue), size - len(self._threads))):
                thread = threading.Thread(target=self._work, name="compile-once-compile", daemon=True)
                thread.start()
                self._threads.add(thread)

    def withdraw(self, names: Collection[str]) -> None:
        """Drop those of the named tasks that have not started."""
        with self._lock:
            for task in [task for task in self._queue if task.name in names]:
                self._queue.remove(task)
                self._done(task)

    def wait_until_idle(self, timeout_s: float, on_progress: Callable[[], None]) -> None:
        """Gives up after `timeout_s` in which no task ended."""
        seen, progressed = self.finished, time.monotonic()
        while self.running and time.monotonic() - progressed < timeout_s:
            time.sleep(0.02)
            if seen != (seen := self.finished):
                progressed = time.monotonic()
                on_progress()

    def close(self) -> None:
        """Running compiles see `closed` and stop at the end of their current stage."""
        self.closed = True
        self.withdraw(set(self._unfinished))
        deadline = time.monotonic() + _CLOSE_S
        for thread in list(self._threads):
            thread.join(max(0.0, deadline - time.monotonic()))

    def _work(self) -> None:
        # The training thread, which everyone may be waiting for, goes first. `ptxas` inherits this.
        with suppress(OSError):
            me = threading.get_native_id()
            os.setpriority(os.PRIO_PROCESS, me, os.getpriority(os.PRIO_PROCESS, me) + _NICENESS)
        while task := self._next():
            # Whoever needs the kernel compiles it again, and meets the error on the thread that can raise it.
            with suppress(Exception):
                task.run()
            with self._lock:
                self._done(task)

    def _next(self) -> Task | None:
        with self._lock:
            if self._queue:
                return self._queue.popleft()
            self._threads.discard(threading.current_thread())
            return None

    def _done(self, task: Task) -> None:
        self._unfinished.discard(task.name)
        self._tally.add("candidates_done")
        self.finished += 1
