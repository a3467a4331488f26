"""The one way in which compiles are handed out: autotune candidates, Inductor's kernels and those of the background.

Ranks that know a batch count its tasks off on one counter in the store, each as it has room. A task only fills the
cache, so nothing depends on it: whoever needs a kernel that is still missing compiles it in the usual way.
"""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from enum import IntEnum

from ...entries import Peers
from ...recorder.stats import Stats
from ...utils import threads
from ...utils.condition import Condition
from ...utils.faults import Faults
from ...utils.signals import suppress
from . import interrupt

_CLOSE_S = 30.0


class Priority(IntEnum):
    """Lower values are taken first."""

    CANDIDATE = 0  # Of a `@triton.autotune` kernel.
    NOW = 1  # A rank is waiting to time these kernels of Inductor's.
    GRAPH = 2
    EARLY_GRAPH = 3  # For a backward graph whose forward has yet to run.
    GUESS = 4
    BACKGROUND = 5  # No timing waits for these to end.


@dataclass(eq=False)
class Batch:
    """Tasks that are needed together. They are numbered from 0."""

    name: str  # Ranks share the batches of one name. With an empty one, it is this process's alone.
    priority: int
    size: int
    run: Callable[[int], "Future[None] | None"]  # It returns a future if another process goes on with the task.
    has_room: Callable[["Batch"], bool]  # Whether this process may begin another of its tasks now.
    is_awaited: bool = False
    taken: int = 0  # By all processes, as far as this one knows.


@dataclass(eq=False)
class _Slot:
    """A task that this process has begun."""

    batch: Batch
    number: int | None = None  # `None` until the store has said which task it is.
    is_on_thread: bool = True


class CompileQueue:
    """One process's batches. Each task runs on a thread of its own, which launches nothing."""

    def __init__(self, peers: Peers, stats: Stats, faults: Faults) -> None:
        self.closed = False
        self.finished = 0
        self.changed = Condition()
        self._peers, self._stats, self._faults = peers, stats, faults
        self._batches: list[Batch] = []
        self._slots: list[_Slot] = []
        interrupt.keep_exit_status()

    @property
    def running(self) -> int:
        """The tasks that keep this process busy, and that may hold claims."""
        with self.changed:
            return sum(slot.is_on_thread and slot.batch.priority != Priority.BACKGROUND for slot in self._slots)

    def begun(self, *priorities: Priority) -> int:
        with self.changed:
            return sum(slot.batch.priority in priorities for slot in self._slots)

    def numbers_in(self, batch: Batch) -> list[int | None]:
        """The batch's tasks that run here."""
        with self.changed:
            return [slot.number for slot in self._slots if slot.batch is batch]

    def is_pending(self, batch: Batch, number: int) -> bool:
        """Whether a task runs here, or may still come to."""
        with self.changed:
            return number >= batch.taken or not {number, None}.isdisjoint(self.numbers_in(batch))

    def is_done(self, batch: Batch) -> bool:
        """As far as this process is concerned. Others may still be running its tasks."""
        with self.changed:
            return batch.taken == batch.size and not self.numbers_in(batch)

    def add(self, batch: Batch) -> Batch:
        """Returns the batch of that name, which is an earlier one if that is not yet done."""
        with self.changed:
            earlier = next((each for each in self._batches if each.name and each.name == batch.name), None)
            if not earlier:
                self._batches.append(batch)
                self._show_progress(batch, "candidates", batch.size)
            self.begin_tasks()
            return earlier or batch

    def cancel(self, batches: Iterable[Batch]) -> None:
        """This process takes no more of their tasks."""
        with self.changed:
            for batch in batches:
                self._advance(batch, batch.size)
            self.begin_tasks()

    def begin_tasks(self) -> None:
        """Call this when a batch may have gained room."""
        with self.changed:
            self.changed.notify_all()  # First, since a signal handler may raise at any later line.
            for batch in self._batches if self.closed else ():
                self._advance(batch, batch.size)
            self._batches = [batch for batch in self._batches if not self.is_done(batch)]
            for batch in sorted(self._batches, key=lambda each: (not each.is_awaited, each.priority)):
                while batch.taken + self.numbers_in(batch).count(None) < batch.size and batch.has_room(batch):
                    slot = _Slot(batch)
                    threads.run("compile", functools.partial(self._run, slot))
                    self._slots.append(slot)

    def wait(self, is_over: Callable[[], bool], on_progress: Callable[[], None]) -> None:
        """Gives up if no task ends for a while. Whoever then needs a kernel waits for its claim, or compiles it."""
        timeout_s = self._peers.wait_timeout_s() / 4
        with self._stats.span("compiling_s"):
            while self._wait_for_one(is_over, timeout_s):
                on_progress()

    def wait_until_idle(self, on_progress: Callable[[], None] = lambda: None) -> None:
        self.wait(lambda: not self.running, on_progress)

    def close(self) -> None:
        """Running compiles see `closed` and stop at the end of their current stage."""
        self.closed = True
        self.begin_tasks()

    def join(self) -> None:
        with self.changed:
            self.changed.wait_for(lambda: not any(slot.is_on_thread for slot in self._slots), _CLOSE_S)

    def _wait_for_one(self, is_over: Callable[[], bool], timeout_s: float) -> bool:
        with self.changed:
            before = self.finished
            return self.changed.wait_for(lambda: is_over() or self.finished > before, timeout_s) and not is_over()

    def _run(self, slot: _Slot) -> None:
        with self.changed:
            if slot not in self._slots:  # A signal's handler raised just after this thread was started.
                return
        future = None
        try:
            number = self._take(slot)
            # Whoever needs the kernel compiles it again, and meets the error on the thread that can raise it.
            with suppress(Exception):
                future = slot.batch.run(number) if number < slot.batch.size else None
        finally:
            if future:
                with self.changed:
                    slot.is_on_thread = False
                    self.changed.notify_all()
                future.add_done_callback(lambda _: self._end(slot))
            else:
                self._end(slot)

    def _take(self, slot: _Slot) -> int:
        """The number of the batch's next task, which is past its size if none is left."""
        batch, counted = slot.batch, 0
        with self._faults.guard("sharing compiles between ranks", "each compiles what it needs", can_raise=False):
            counted = self._peers.count(f"tasks-{batch.name}") if batch.name else 0
        with self.changed:
            slot.number = counted - 1 if counted else batch.taken
            self._advance(batch, slot.number + 1)
            return slot.number

    def _end(self, slot: _Slot) -> None:
        with self.changed, suppress(RuntimeError):  # Python starts no thread while it shuts down.
            self._slots.remove(slot)
            self.finished += 1
            self.begin_tasks()

    def _advance(self, batch: Batch, taken: int) -> None:
        more = min(taken, batch.size) - batch.taken
        if more > 0:
            batch.taken += more
            self._show_progress(batch, "candidates_done", more)

    def _show_progress(self, batch: Batch, figure: str, amount: int) -> None:
        if batch.priority in (Priority.CANDIDATE, Priority.BACKGROUND):
            self._stats.add(figure, amount)
