"""In a large job a node reads the changes to all records in batches, and its processes read them from its disk.

Whoever changes a record also adds a line, `[<key>, <value>]`, to the newest page of a list in the store. What a node
has may be late or incomplete. That is safe, since a claim is a `compare_set`, whose answer corrects the copy.
"""

import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from ..distributed.store import StoreClient, StoreConnection
from ..utils.signals import suppress
from .records import Record, State

PAGE_LINES = 32
PAGE_BYTES = 300 * PAGE_LINES
_STALE_S = 5.0
_POSITION = "position"


class ChangeList:
    """The list in the store. Only its last `pages` pages are kept."""

    def __init__(self, prefix: str, limit_bytes: int) -> None:
        self._prefix = prefix
        self.pages = max(2, limit_bytes // PAGE_BYTES)

    def add(self, store: StoreConnection, key: str, value: str) -> None:
        page, line = divmod(store.add(f"{self._prefix}/count", 1) - 1, PAGE_LINES)
        store.append(f"{self._prefix}/{page}", json.dumps([key, value]) + "\n")
        if line == 0 and page >= self.pages:
            store.delete(f"{self._prefix}/{page - self.pages}")

    def read(self, store: StoreConnection, page: int) -> list[str]:
        return store.peek(f"{self._prefix}/{page}").split("\n")[:-1]

    def newest_page(self, store: StoreConnection) -> int:
        return store.add(f"{self._prefix}/count", 0) // PAGE_LINES


@dataclass
class _Position:
    """How far a node has read."""

    page: int = 0
    line: int = 0
    moved_at: float = 0.0


class Mirror:
    """The records as this node knows them. With no node memory, each is read from the store."""

    def __init__(self, client: StoreClient, changes: ChangeList, timeout_s: Callable[[], float]) -> None:
        self._client, self._memory, self._changes, self._timeout_s = client, client.node_memory, changes, timeout_s

    @property
    def stale_s(self) -> float:
        """The age past which a record that may still change is read from the store. Progress is not on the list."""
        return min(max(_STALE_S, 4 * self._client.poll_interval_s), self._timeout_s() / 4)

    def lag_s(self) -> float:
        """How much later than the store this node may know of a change."""
        age_s = self._memory.age_s(_POSITION)
        return age_s if age_s <= self.stale_s else 0.0

    def read(self, store: StoreConnection, key: str, waited_s: float = 0.0) -> str:
        if self._is_due(waited_s):
            with self._memory.turn_to_ask(_POSITION, timeout_s=0) as is_ours:
                if is_ours and self._is_due(waited_s):
                    self._catch_up(store)
        if self._memory.age_s(_POSITION) > self.stale_s:  # As when the neighbour whose turn it is has frozen.
            return self.read_from_store(store, key)
        value = os.fsdecode(self._memory.recall(key) or b"")
        if value and not _is_done(value) and self._memory.age_s(key) > self.stale_s:
            return self.read_from_store(store, key)
        return value

    def read_from_store(self, store: StoreConnection, key: str) -> str:
        return self.remember(key, store.peek(key))

    def remember(self, key: str, value: str) -> str:
        self._memory.remember(key, os.fsencode(value))
        return value

    def _is_due(self, waited_s: float) -> bool:
        interval_s = min(self._client.node_interval_s(waited_s), self.stale_s)
        return bool(self._memory.folder) and self._memory.age_s(_POSITION) > interval_s

    def _catch_up(self, store: StoreConnection) -> None:
        position = _Position()
        with suppress(ValueError, TypeError):
            position = _Position(**json.loads(self._memory.recall(_POSITION) or b""))
        while True:
            lines = self._changes.read(store, position.page)
            for line in lines[position.line :]:
                self._apply(line)
                position.line, position.moved_at = position.line + 1, time.time()
            next_page = position.page + 1 if len(lines) >= PAGE_LINES else self._page_after_gap(store, position, lines)
            if next_page == position.page:
                break
            position = _Position(next_page, 0, time.time())
        self._memory.remember(_POSITION, json.dumps(vars(position)).encode())

    def _page_after_gap(self, store: StoreConnection, position: _Position, lines: list[str]) -> int:
        """A page never fills if it has been deleted, or if a writer died before it added its line."""
        is_deleted = not lines and position.line > 0
        if not is_deleted and abs(time.time() - position.moved_at) <= self.stale_s:
            return position.page
        position.moved_at, newest = time.time(), self._changes.newest_page(store)
        return max(position.page + 1, newest - self._changes.pages + 1) if newest > position.page else position.page

    def _apply(self, line: str) -> None:
        """Lines can be out of order, and a publication is the last word."""
        with suppress(ValueError, TypeError):
            key, value = map(str, json.loads(line))
            if _is_done(value) or not _is_done(os.fsdecode(self._memory.recall(key) or b"")):
                self.remember(key, value)


def _is_done(value: str) -> bool:
    return Record.parse(value, attempt=0).state is State.DONE
