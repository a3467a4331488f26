"""Runs all of the library's work that is not on the program's own threads: now, after a delay, or again and again.

Each running task has a thread to itself, so one that blocks on the store or on a disk delays no other. A thread ends
when no task is left for it. They are daemons, since a call to a frozen store or mount may never return.
"""

import math
import os
import threading
import time
from collections.abc import Callable

from .condition import Condition

_IDLE_NAME = "compile-once-idle"


def run(name: str, action: Callable[[], object], *, after_s: float = 0.0) -> "Task":
    return _start(Task(name, action, None), after_s)


def every(interval_s: float, name: str, action: Callable[[], object], *, after_s: float | None = None) -> "Task":
    """The interval is the pause between two runs. By default the first run comes after one too."""
    return _start(Task(name, action, interval_s), interval_s if after_s is None else after_s)


def is_ours() -> bool:
    return threading.current_thread() in _scheduler().threads


def wait_until_ended(timeout_s: float) -> None:
    """Call this after all tasks have been cancelled."""
    scheduler, deadline = _scheduler(), time.monotonic() + timeout_s
    with scheduler.changed:
        others = scheduler.threads - {threading.current_thread()}
    for thread in others:
        thread.join(max(0.0, deadline - time.monotonic()))


class Task:
    """A handle on one action. Its runs never overlap, and one that raises is the last."""

    def __init__(self, name: str, action: Callable[[], object], interval_s: float | None) -> None:
        self.name, self.action, self.interval_s = name, action, interval_s
        self.due_at = math.inf
        self.thread: threading.Thread | None = None  # Set while it runs.
        self.finished_runs = 0
        self.is_cancelled = False
        self._scheduler = _scheduler()

    @property
    def has_ended(self) -> bool:
        """In a forked child it has, since the child has none of its parent's threads."""
        return (self.is_cancelled and self.thread is None) or self._scheduler is not _scheduler()

    def wake(self) -> None:
        """Run it now or, if it is running, again right after."""
        if not self.has_ended:
            self._scheduler.add(self, time.monotonic())

    def wake_and_wait(self, timeout_s: float) -> bool:
        """Returns whether a run that began after this call has finished in time."""
        if self.has_ended:
            return True
        with self._scheduler.changed:
            wanted = self.finished_runs + (2 if self.thread else 1)
            self.wake()
            return self._scheduler.changed.wait_for(lambda: self.finished_runs >= wanted or self.has_ended, timeout_s)

    def wait(self, timeout_s: float | None) -> bool:
        """Returns whether it has ended in time."""
        if self.has_ended or self.thread is threading.current_thread():
            return self.has_ended
        with self._scheduler.changed:
            return self._scheduler.changed.wait_for(lambda: self.has_ended, timeout_s)

    def cancel(self, wait_s: float | None = 0.0) -> None:
        """No further run begins. Waits up to `wait_s` for one that has begun."""
        if not self.has_ended:
            self._scheduler.remove(self)
            self.wait(wait_s)


class _Scheduler:
    """The tasks and threads of one process."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.changed = Condition()
        self.threads: set[threading.Thread] = set()
        self._idle: set[threading.Thread] = set()
        self._waiting: list[Task] = []

    def add(self, task: Task, due_at: float) -> None:
        with self.changed:
            self.changed.notify_all()  # First, since a signal handler may raise at any later line.
            task.due_at = due_at
            if not (task.is_cancelled or task.thread or task in self._waiting):
                self._waiting.append(task)
            self._start_threads()

    def remove(self, task: Task) -> None:
        with self.changed:
            self.changed.notify_all()
            task.is_cancelled = True
            self._waiting = [other for other in self._waiting if other is not task]

    @property
    def has_idle_thread(self) -> bool:
        return bool(self._idle)

    def _threads_wanted(self) -> int:
        """One for each task that is due, and one to wait for the rest."""
        now = time.monotonic()
        due = sum(task.due_at <= now for task in self._waiting)
        return due + (due < len(self._waiting))

    def _start_threads(self) -> None:
        self.threads = {thread for thread in self.threads if thread.is_alive()}
        for _ in range(self._threads_wanted() - len(self._idle)):
            thread = threading.Thread(target=self._work, name=_IDLE_NAME, daemon=True)
            try:
                thread.start()
            except RuntimeError as error:  # Python is shutting down, or the process may have no more threads.
                if "can't" not in str(error):
                    raise
                return
            self.threads.add(thread)
            self._idle.add(thread)

    def _work(self) -> None:
        thread = threading.current_thread()
        while self._run_next(thread):
            pass

    def _run_next(self, thread: threading.Thread) -> bool:
        task = self._take(thread)
        if task is None:
            return False
        thread.name, repeats = f"compile-once-{task.name}", False
        try:
            task.action()
            repeats = task.interval_s is not None
        finally:
            thread.name = _IDLE_NAME
            with self.changed:
                task.thread, task.finished_runs = None, task.finished_runs + 1
                if repeats:
                    self._idle.add(thread)
                    self.add(task, min(task.due_at, time.monotonic() + (task.interval_s or 0.0)))
                else:
                    self.remove(task)
        return True

    def _take(self, thread: threading.Thread) -> Task | None:
        """Waits for the next task that is due. `None` if this thread is not needed."""
        with self.changed:
            self.threads.add(thread)
            self._idle.add(thread)
            # One thread more than is wanted stays, or each run of a periodic task would start a new one.
            while self._waiting and len(self._idle) <= self._threads_wanted() + 1:
                task = min(self._waiting, key=lambda each: each.due_at)
                left_s = task.due_at - time.monotonic()
                if left_s > 0:
                    self.changed.wait(min(left_s, threading.TIMEOUT_MAX))
                    continue
                self._waiting.remove(task)
                self._idle.remove(thread)
                task.thread, task.due_at = thread, math.inf
                self._start_threads()
                return task
            self._idle.remove(thread)
            return None


_current = _Scheduler()


def _scheduler() -> _Scheduler:
    global _current
    if _current.pid != os.getpid():
        _current = _Scheduler()
    return _current


def _start(task: Task, after_s: float) -> Task:
    scheduler = _scheduler()
    with scheduler.changed:
        try:
            scheduler.add(task, time.monotonic() + after_s)
            if not scheduler.has_idle_thread:
                raise RuntimeError("no thread can be started")
        except BaseException:
            scheduler.remove(task)
            raise
    return task
