"""Our own client of the job's `TCPStore`, on which no call can outlast its deadline."""

import contextlib
import queue
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from ..errors import StoreLostError
from ..utils import threads
from ..utils.log import describe
from ..utils.polls import polls
from .compare_set import CompareSet
from .node_memory import NodeMemory

PROTOCOL = 3
_PREFIX = f"compile_once/{PROTOCOL}"
_P = ParamSpec("_P")
_T = TypeVar("_T")
_Call = tuple[Callable[["StoreConnection"], Any], "Reply[Any]"]
_ABSENT = "\x01"
POLLS_PER_S = 4000  # For all ranks together. The store has one thread, which NCCL's monitor needs too.
LARGE_JOB = 64  # Past this many ranks, the processes of a node share the store's answers, though that delays them.
NOTICE_S = 5.0  # A wait that lasts this long is logged.
_WAKE_CHECK_S = 0.05
_LONGEST_NODE_INTERVAL_S = 4.0
_random = random.SystemRandom()  # Drawing from `random` would change the program's results.


@dataclass(frozen=True)
class RankInfo:
    """The address of a job's store, and one rank's place in that job."""

    host: str
    port: int
    rank: int
    world_size: int


class StoreConnection:
    """A connection to the store, under our prefix. An operation blocks for ever if the server is frozen."""

    def __init__(self, rank_info: RankInfo, timeout_s: float, check_open: Callable[[], None] = lambda: None) -> None:
        """`check_open` raises once the client is closed, which ends any loop over these operations."""
        import torch
        from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

        client = TCPStore(rank_info.host, rank_info.port, timeout=timedelta(seconds=timeout_s), wait_for_workers=False)
        self._check_open = check_open
        self._prefixed: Any = PrefixStore(_PREFIX, client)
        self._send_compare_set: Callable[[str, str, str], bytes] = self._prefixed.compare_set
        if torch.__version__ < "2.5":  # torch compares its version as a version, not as text.
            self._send_compare_set = CompareSet(rank_info.host, rank_info.port, _PREFIX, timeout_s)

    @property
    def _store(self) -> Any:
        self._check_open()
        return self._prefixed

    def _compare_set(self, key: str, old: str, new: str) -> bytes:
        self._check_open()
        return self._send_compare_set(key, old, new)

    def peek(self, key: str) -> str:
        """The value, or "" for a key that is not set. `get` would block on that."""
        return self.compare_set(key, _ABSENT, _ABSENT)

    def compare_set(self, key: str, old: str, new: str) -> str:
        """Replace `old` by `new` atomically, where "" stands for not set. Returns the value afterwards."""
        value: str = self._compare_set(key, old, new).decode(errors="replace")
        # For a key that is not set, the store answers with `old`, as if that were still its value.
        return "" if value == _ABSENT or value == old != new else value

    def add(self, key: str, amount: int) -> int:
        return int(self._store.add(key, amount))

    def set(self, key: str, value: str | bytes) -> None:
        self._store.set(key, value)
        self._confirm(key)

    def append(self, key: str, text: str) -> None:
        self._store.append(key, text)
        self._confirm(key)

    def read(self, key: str) -> bytes:
        """The value, or the one byte 1 for a key that is not set. The caller's own format must tell the two apart."""
        return self._compare_set(key, _ABSENT, _ABSENT)

    def await_value(self, key: str) -> bytes:
        """Block until the key is set. Only for a connection that has no other use."""
        self._store.set_timeout(timedelta(days=20))
        return bytes(self._store.get(key))

    def delete(self, key: str) -> None:
        self._store.delete_key(key)

    def _confirm(self, key: str) -> None:
        # A write has no reply, and torch 2.7 drops a connection on some runs of unanswered writes.
        self._store.check([key])


class Reply(Generic[_T]):
    """The outcome of a queued action. Unlike a `Future`, it has no lock that an interrupted waiter can leave held."""

    value: _T

    def __init__(self) -> None:
        self.error: Exception | None = None
        self.has_arrived = False
        self._arrival: queue.SimpleQueue[None] = queue.SimpleQueue()

    def deliver(self) -> None:
        self.has_arrived = True
        self._arrival.put(None)

    def wait(self, timeout_s: float) -> bool:
        """Returns whether the reply has arrived. Only one thread may wait."""
        with contextlib.suppress(queue.Empty):
            self._arrival.get(block=not self.has_arrived, timeout=timeout_s)
        return self.has_arrived


class StoreClient:
    """A client on which every call has a deadline. One thread makes the calls, since torch's client can block for ever.

    After the first failure the store counts as lost for good, and every call raises `StoreLostError` at once.
    """

    def __init__(self, rank_info: RankInfo, timeout_s: float) -> None:
        self.rank_info = rank_info
        self.rank, self.world_size = rank_info.rank, rank_info.world_size
        self.is_large_job = self.world_size > LARGE_JOB
        self.timeout_s = timeout_s
        self.node_memory = NodeMemory()
        self.lost: str | None = None  # Why the store is lost. It completes "The job's store at host:port ...".
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._task = threads.run("store", self._serve)

    def submit(
        self, action: Callable[Concatenate[StoreConnection, _P], _T], *args: _P.args, **kwargs: _P.kwargs
    ) -> Reply[_T]:
        """Queue an action without waiting for it. Actions run in order."""
        reply: Reply[_T] = Reply()
        if not self.lost:
            self._calls.put((lambda store: action(store, *args, **kwargs), reply))
        return reply

    def result(self, reply: Reply[_T]) -> _T:
        if not reply.wait(0 if self.lost else self.timeout_s):
            self.lost = self.lost or f"has not answered for {self.timeout_s:g} s"
            raise self._error()
        if reply.error is not None:
            raise reply.error
        return reply.value

    def call(self, action: Callable[Concatenate[StoreConnection, _P], _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Run `action(connection, ...)` and wait for it. All its operations together have one deadline."""
        return self.result(self.submit(action, *args, **kwargs))

    def peek(self, key: str) -> str:
        return self.call(StoreConnection.peek, key)

    def read(self, key: str) -> bytes:
        return self.call(StoreConnection.read, key)

    def set(self, key: str, value: str | bytes) -> None:
        self.call(StoreConnection.set, key, value)

    def add(self, key: str, amount: int) -> int:
        return self.call(StoreConnection.add, key, amount)

    def compare_set(self, key: str, old: str, new: str) -> str:
        return self.call(StoreConnection.compare_set, key, old, new)

    def share_answers_in(self, folder: str) -> None:
        """Rank 0 always asks for itself, since the others wait for it."""
        if folder and self.is_large_job and self.rank:
            self.node_memory.folder = Path(folder)

    @property
    def poll_interval_s(self) -> float:
        """The mean pause between two polls of a rank other than 0."""
        return min(self.world_size / POLLS_PER_S, self.timeout_s / 4)

    def node_interval_s(self, waited_s: float) -> float:
        """In a large job, the pause between two polls of a node. It grows to a tenth of the wait so far."""
        wanted_s = max(2 * self.poll_interval_s, waited_s / 10)
        return max(self.poll_interval_s, min(wanted_s, _LONGEST_NODE_INTERVAL_S, self.timeout_s / 4))

    def polls(self, wake: Callable[[], bool] = lambda: False) -> Iterator[float]:
        """The usual `polls()`, slowed with the job's size to keep the store's load flat. `wake` ends a pause."""
        poll_interval_s = self.poll_interval_s if self.rank else 0.0
        for now in polls():
            yield now
            until = time.monotonic() + poll_interval_s * _random.uniform(0.5, 1.5)
            while (left_s := until - time.monotonic()) > 0 and not wake():
                time.sleep(min(left_s, _WAKE_CHECK_S))

    def close(self) -> None:
        """Finish what is queued, and disconnect."""
        self._calls.put(None)
        try:
            self._task.wait(0.1 if self.lost else self.timeout_s)
        finally:
            self.lost = self.lost or "was left"

    def _check_open(self) -> None:
        if self.lost:
            raise self._error()

    def _error(self) -> StoreLostError:
        return StoreLostError(f"The job's store at {self.rank_info.host}:{self.rank_info.port} {self.lost}")

    def _serve(self) -> None:
        store = None
        while call := self._calls.get():
            action, reply = call
            try:
                self._check_open()
                store = store or StoreConnection(self.rank_info, self.timeout_s, self._check_open)
                reply.value = action(store)
            except (RuntimeError, OSError) as error:  # torch reports every network failure as one of these
                self.lost = self.lost or f"is gone ({describe(error)})"
                reply.error = self._error()
            except Exception as error:
                reply.error = error
            reply.deliver()
