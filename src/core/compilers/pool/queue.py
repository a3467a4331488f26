"""Spreads compiles that only one rank knows of over the cores of all ranks that can spare them.

A rank posts a batch of tasks, and a counter in the store hands each task to one process. A task only fills the cache,
so nothing depends on it: whoever needs a kernel that is still missing compiles it in the usual way.
"""

import contextlib
import functools
import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from enum import IntEnum

from ...exchange.claims import MAX_HELPERS, Claims
from ...exchange.membership import Membership
from ...exchange.worker_env import WorkerMembership
from ...shared_cache import JOB_ONLY
from ...utils import resources
from ...utils.condition import Condition
from ...utils.faults import Faults
from ...utils.files import digest_of
from .threads import CompileThreadPool

_BATCH_CHARACTERS = 150_000  # Compressed, such a batch fits in a slot of the board.
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 0.1


class Priority(IntEnum):
    """Lower values are taken first."""

    NOW = 0  # A rank is waiting to time these.
    GRAPH = 1
    EARLY_GRAPH = 2  # For a backward graph whose forward has yet to run.
    GUESS = 3


@dataclass(frozen=True)
class Runner:
    """How this process runs a task, which is text."""

    in_thread: Callable[[str], None]
    in_worker: Callable[[str], "Future[None]"] | None  # `None` while it has no worker processes that are ready.
    limit: int  # Of tasks at once.


@dataclass(eq=False)
class Batch:
    """Tasks that are needed together."""

    name: str
    priority: int
    tasks: Sequence[str]
    needs_posting: bool = False
    is_awaited: bool = False
    taken: int = 0  # By all processes, as far as this one knows.
    running: int = 0  # In this process.

    @property
    def has_tasks_left(self) -> bool:
        return self.taken < len(self.tasks)


class CompileQueue:
    """One process's batches, and the thread that posts and takes tasks for as long as a block of `open` runs."""

    def __init__(
        self, pool: CompileThreadPool, membership: Membership | WorkerMembership, faults: Faults, *, share_work: bool
    ) -> None:
        self._pool, self._membership, self._faults, self._share_work = pool, membership, faults, share_work
        self._changed = Condition()
        self._batches: dict[str, Batch] = {}
        self._runner: Runner | None = None
        self._blocks = self._idle_blocks = self._running = self._finished = 0
        self._has_news = False
        self._thread: threading.Thread | None = None

    @contextlib.contextmanager
    def open(self, runner: Runner, *, is_idle: bool) -> Iterator[None]:
        """Take tasks during the block. Only an idle rank runs them on threads, which would slow its own Python down."""
        with self._changed:
            self._announce()
            self._runner = runner
            self._blocks, self._idle_blocks = self._blocks + 1, self._idle_blocks + is_idle
        try:
            with self._changed:
                if not self._thread:
                    thread = threading.Thread(target=self._work, name="compile-once-queue", daemon=True)
                    thread.start()
                    self._thread = thread
            yield
        finally:
            with self._changed:
                self._announce()
                self._blocks, self._idle_blocks = self._blocks - 1, self._idle_blocks - is_idle

    def post(
        self,
        runner: Runner,
        tasks: Sequence[str],
        identity: Callable[[str], str],
        priority: Priority,
    ) -> list[Batch]:
        """Ranks whose tasks have equal identities share one batch."""
        batches = []
        with self._changed:
            self._announce()
            self._runner = runner
            for part in _split(tasks):
                name = f"{JOB_ONLY}tasks-{digest_of(''.join(map(identity, part)).encode())[:32]}"
                batches.append(self._batches.setdefault(name, Batch(name, priority, part, needs_posting=True)))
        return batches

    def finish(self, runner: Runner, batches: Sequence[Batch], on_progress: Callable[[], None]) -> None:
        """Work on these batches until all their tasks are taken, and this process's threads are idle again."""
        timeout_s = self._membership.wait_timeout_s() / 4
        with self.open(runner, is_idle=False), self._changed:
            self._announce()
            for batch in batches:
                batch.is_awaited = True
                self._batches[batch.name] = batch
            seen, progressed = self._finished, time.monotonic()
            while any(batch.has_tasks_left or batch.running for batch in batches):
                self._changed.wait(_LONGEST_PAUSE_S)
                if seen != (seen := self._finished):
                    progressed = time.monotonic()
                    on_progress()
                if not self._thread or time.monotonic() - progressed > timeout_s:
                    break
        self._pool.wait_until_idle(timeout_s, on_progress)

    def _announce(self) -> None:
        """Wake the waiters. They run once the caller frees the lock, and so see all that it changes until then."""
        self._has_news = True
        self._changed.notify_all()

    def _work(self) -> None:
        slots, claims, last_news = resources.compile_slots(), None, time.monotonic()
        failures = 0  # In a row. One may be a lost store. After two the thread ends, so that `finish` returns.
        try:
            while failures < 2:
                failures += 1
                with self._faults.guard("sharing compiles between ranks", "each compiles what it needs"):
                    claims = self._membership.claims() if self._share_work else None
                    if self._take_tasks(claims, slots):
                        last_news = time.monotonic()
                    failures = 0
                pause_s = _SHORTEST_PAUSE_S + (time.monotonic() - last_news) / 50
                pause_s += 2 * claims.client.poll_interval_s if claims else 0
                with self._changed:
                    self._changed.wait_for(lambda: self._has_news, min(pause_s, _LONGEST_PAUSE_S))
                    self._has_news = False
                    if not self._blocks or self._pool.closed:
                        self._stop(claims)
                        return
        finally:
            with self._changed:
                if self._thread is threading.current_thread():
                    self._stop(claims)

    def _stop(self, claims: Claims | None) -> None:
        self._thread = None
        self._batches = {name: batch for name, batch in self._batches.items() if batch.has_tasks_left}
        if claims:
            claims.board.set_taking(False)

    def _take_tasks(self, claims: Claims | None, slots: int) -> bool:
        """Returns whether there was any work."""
        with self._changed:
            runner, batches = self._runner, list(self._batches.values())
        assert runner
        for batch in batches:
            if batch.needs_posting and claims:
                batch.needs_posting = False
                if claims.count(f"{batch.name}-{claims.attempt}-posts") == 1:
                    claims.board.post(batch.name, batch.priority, batch.tasks)
        takes_any = bool(runner.in_worker or self._idle_blocks) and (self._share_work or self._membership.rank == 0)
        # In a large job a few ranks help, and the others keep to their own batches.
        helps = claims and takes_any and not claims.client.rank % math.ceil(claims.client.world_size / MAX_HELPERS)
        if claims and helps:
            posted = claims.board.read_new()
            with self._changed:
                batches += [self._batches.setdefault(fields[0], Batch(*fields)) for fields in posted]
        wanted = [batch for batch in batches if batch.has_tasks_left and (takes_any or batch.is_awaited)]
        if claims:
            claims.board.set_taking(bool(helps or wanted or self._running))
        if not wanted:
            return False
        width = min(runner.limit, math.ceil(slots / (claims.board.takers() if claims else 1)))
        for batch in sorted(wanted, key=lambda batch: (not batch.is_awaited, batch.priority)):
            # What is needed now does not wait for other batches' tasks to end.
            is_now = batch.priority == Priority.NOW
            while batch.has_tasks_left and (batch.running if is_now else self._running) < width:
                if self._running >= min(runner.limit, 2 * width):
                    break
                self._take_one(batch, claims, runner, 2 * width)
        return True

    def _take_one(self, batch: Batch, claims: Claims | None, runner: Runner, threads: int) -> None:
        taken = claims.count(f"{batch.name}-{claims.attempt}") if claims else batch.taken + 1
        with self._changed:
            self._announce()
            batch.taken = taken
            if taken > len(batch.tasks):
                return
            batch.running, self._running = batch.running + 1, self._running + 1
        task = batch.tasks[taken - 1]
        try:
            if runner.in_worker:
                runner.in_worker(task).add_done_callback(lambda _: self._end_task(batch))
            else:
                self._pool.submit({uuid.uuid4().hex: functools.partial(self._run, batch, runner, task)}, threads)
        except (RuntimeError, OSError):  # The workers have ended, or Python is shutting down.
            self._end_task(batch)

    def _run(self, batch: Batch, runner: Runner, task: str) -> None:
        try:
            runner.in_thread(task)
        finally:
            self._end_task(batch)

    def _end_task(self, batch: Batch) -> None:
        with self._changed:
            self._announce()
            batch.running, self._running, self._finished = batch.running - 1, self._running - 1, self._finished + 1


def _split(tasks: Sequence[str]) -> Iterator[Sequence[str]]:
    size = max(1, _BATCH_CHARACTERS // max(map(len, tasks), default=1))
    return (tasks[first : first + size] for first in range(0, len(tasks), size))
