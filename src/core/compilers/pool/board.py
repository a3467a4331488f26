"""Tells all ranks of compiles that only one knows of, so that they put them on their queues. Such a task is text."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from ...entries import Peers, TaskBoard
from ...utils import resources, threads
from ...utils.faults import Faults
from ...utils.files import digest_of
from .queue import Batch, CompileQueue, Priority

_BATCH_CHARACTERS = 150_000  # Compressed, such a batch fits in a slot of the board.
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 0.1
_PRIORITIES = (Priority.NOW, Priority.GRAPH, Priority.EARLY_GRAPH, Priority.GUESS)


@dataclass(frozen=True)
class Runner:
    """How this process runs a task."""

    in_thread: Callable[[str], None]
    in_worker: Callable[[str], "Future[None]"] | None  # `None` while it has no worker processes that are ready.
    limit: int  # Of tasks at once.


class Board:
    """Posts and reads batches for as long as a block of `open` runs."""

    def __init__(self, queue: CompileQueue, peers: Peers, faults: Faults, *, share_work: bool) -> None:
        self._queue, self._peers, self._faults, self._share_work = queue, peers, faults, share_work
        self._lock = queue.changed
        self._batches: dict[str, Batch] = {}
        self._unposted: list[tuple[Batch, Sequence[str]]] = []
        self._runner = Runner(lambda task: None, None, limit=0)
        self._blocks = self._idle_blocks = 0
        self._takes_any = False
        self._width = 0  # This process's share of the cores. It is 0 until the store has said who else takes tasks.
        self._slots, self._busy_at = 0, 0.0
        self._task: threads.Task | None = None
        self._in_store: TaskBoard | None = None

    @contextlib.contextmanager
    def open(self, runner: Runner, *, is_idle: bool) -> Iterator[None]:
        """Take tasks during the block. Only an idle rank runs them on threads, which would slow its own Python down."""
        with self._lock:
            self._runner = runner
            self._blocks, self._idle_blocks = self._blocks + 1, self._idle_blocks + is_idle
        try:
            with self._lock:
                if not self._task or self._task.is_cancelled:
                    self._slots, self._busy_at = resources.compile_slots(), time.monotonic()
                    self._task = threads.every(_SHORTEST_PAUSE_S, "board", self._tick)
                self._wake()
            yield
        finally:
            with self._lock:
                self._blocks, self._idle_blocks = self._blocks - 1, self._idle_blocks - is_idle
                self._wake()

    def post(
        self, runner: Runner, tasks: Sequence[str], identity: Callable[[str], str], priority: Priority
    ) -> list[Batch]:
        """Ranks whose tasks have equal identities share one batch."""
        batches = []
        with self._lock:
            self._wake()
            self._runner = runner
            for part in _split(tasks):
                name = digest_of("".join(map(identity, part)).encode())[:32]
                if name not in self._batches:
                    self._unposted.append((self._add(name, priority, part), part))
                batches.append(self._batches[name])
        return batches

    def finish(self, runner: Runner, batches: Sequence[Batch], on_progress: Callable[[], None]) -> None:
        """Work on these batches until all their tasks are taken, and this process's threads are idle again."""
        for batch in batches:
            batch.is_awaited = True
        with self.open(runner, is_idle=False):
            self._queue.wait(lambda: all(map(self._queue.is_done, batches)), on_progress)
        self._queue.wait_until_idle(on_progress)

    def _wake(self) -> None:
        if self._task:
            self._task.wake()

    def _add(self, name: str, priority: int, tasks: Sequence[str]) -> Batch:
        if name not in self._batches:
            run = functools.partial(self._run, tasks)
            batch = Batch(name if self._share_work else "", priority, len(tasks), run, self._has_room)
            self._batches[name] = self._queue.add(batch)
        return self._batches[name]

    def _run(self, tasks: Sequence[str], number: int) -> "Future[None] | None":
        runner = self._runner
        if runner.in_worker:
            return runner.in_worker(tasks[number])
        runner.in_thread(tasks[number])
        return None

    def _is_wanted(self, batch: Batch) -> bool:
        can_take_any = self._takes_any and bool(self._runner.in_worker or self._idle_blocks)
        return self._blocks > 0 and batch.taken < batch.size and (can_take_any or batch.is_awaited)

    def _has_room(self, batch: Batch) -> bool:
        running = self._queue.begun(*_PRIORITIES)
        # What is needed now does not wait for other batches' tasks to end.
        in_its_way = len(self._queue.numbers_in(batch)) if batch.priority == Priority.NOW else running
        is_below_limit = running < min(self._runner.limit, 2 * self._width)
        return self._is_wanted(batch) and in_its_way < self._width and is_below_limit

    def _tick(self) -> None:
        takers, pause_s = 1, _SHORTEST_PAUSE_S + (time.monotonic() - self._busy_at) / 50
        with self._faults.guard("reading the job's tasks", "each rank compiles its own", can_raise=False):
            self._takes_any = self._share_work or self._peers.rank == 0
            if self._share_work:
                takers = self._exchange()
                pause_s += 2 * self._peers.poll_interval_s()
        with self._lock:
            assert self._task
            self._task.interval_s = min(pause_s, _LONGEST_PAUSE_S)
            has_work = takers and any(map(self._is_wanted, self._batches.values()))
            self._width = min(self._runner.limit, math.ceil(self._slots / takers)) if has_work else 0
            if has_work:
                self._busy_at = time.monotonic()
                self._queue.begin_tasks()
            if not self._blocks or self._queue.closed:
                self._stop()

    def _exchange(self) -> int:
        """Post our batches and read the others'. Returns how many processes share these cores; 0 if we want no task."""
        board = self._in_store = self._peers.board()
        with self._lock:
            unposted, self._unposted = self._unposted, []
        if not board:
            return 1
        for batch, tasks in unposted:
            if self._peers.is_among_first(f"posts-{batch.name}", 1):
                board.post(batch.name, batch.priority, tasks)
        helps = board.is_helper and bool(self._runner.in_worker or self._idle_blocks)
        posted = board.read_new() if helps else []
        with self._lock:
            for fields in posted:
                self._add(*fields)
            is_wanted = any(map(self._is_wanted, self._batches.values()))
        board.set_taking(helps or is_wanted or self._queue.begun(*_PRIORITIES) > 0)
        return board.takers() if is_wanted else 0

    def _stop(self) -> None:
        assert self._task
        self._task.cancel()
        self._batches = {name: batch for name, batch in self._batches.items() if not self._queue.is_done(batch)}
        self._unposted = [(batch, tasks) for batch, tasks in self._unposted if batch.taken < batch.size]
        if self._in_store:
            self._in_store.set_taking(False)


def _split(tasks: Sequence[str]) -> Iterator[Sequence[str]]:
    size = max(1, _BATCH_CHARACTERS // max(map(len, tasks), default=1))
    return (tasks[first : first + size] for first in range(0, len(tasks), size))
