"""Keeps what a job puts in its store within a limit, by deleting the oldest.

When a payload is deleted, its record turns into an offer by the node that published it. Records and small payloads
each have a share of their own, so that kernels do not evict the autotune results on which ranks must agree.
"""

import json
from collections.abc import Callable

from ..distributed import blobs
from ..distributed.store import StoreConnection
from .records import Record

SMALL_BYTES = 8 << 10
_RECORD_BYTES = 1 << 10
_MIN_RECORDS = 16
_SKIPPED = "passed"
_COUNTER = "counter:"


class _Queue:
    """A queue of numbered keys in the store. Whoever pushes also evicts from the other end, so it needs no owner."""

    def __init__(self, name: str, capacity: int, evict: Callable[..., None]) -> None:
        self.name, self.capacity, self._evict = name, capacity, evict

    def push(self, store: StoreConnection, cost: int, *note: str) -> None:
        slot = json.dumps([cost, *note])
        while store.compare_set(key := f"{self.name}/{store.add(f'{self.name}/last', 1)}", "", slot) != slot:
            store.delete(key)
        held = store.add(f"{self.name}/held", cost)
        while held > self.capacity:
            # If the oldest slot is numbered but not yet written, mark it as skipped. Its writer then takes a new one.
            key = f"{self.name}/{store.add(f'{self.name}/gone', 1)}"
            if (oldest := store.compare_set(key, "", _SKIPPED)) == _SKIPPED:
                return
            cost, *fields = json.loads(oldest)
            self._evict(store, *fields)
            store.delete(key)
            held = store.add(f"{self.name}/held", -cost)


class StoreBudget:
    """The three queues that divide the limit between records, small payloads and large ones."""

    def __init__(self, limit_bytes: int) -> None:
        eighth = limit_bytes // 8
        self._records = _Queue("records", max(eighth, _MIN_RECORDS * _RECORD_BYTES), _evict_record)
        self._small = _Queue("small", max(eighth, 2 * SMALL_BYTES), _evict_payload)
        self.task_bytes = eighth // 4  # For the `TaskBoard`, which evicts by itself.
        self.change_bytes = eighth // 16  # For the `ChangeList`, which does too.
        self._large = _Queue("large", 6 * eighth - self.task_bytes - self.change_bytes, _evict_payload)
        self.largest_payload = max(SMALL_BYTES, 3 * eighth)

    def add_record(self, store: StoreConnection, key: str) -> None:
        self._records.push(store, _RECORD_BYTES, key)

    def add_counter(self, store: StoreConnection, key: str) -> None:
        """Counted as a record, under a key that `RecordFeed`'s readers do not take for an entry's."""
        self._records.push(store, _RECORD_BYTES, f"{_COUNTER}{key}")

    def add_payload(self, store: StoreConnection, key: str, publication: Record, offer: Record) -> None:
        queue = self._large if publication.size > SMALL_BYTES else self._small
        queue.push(store, publication.size + _RECORD_BYTES, key, str(publication), str(offer))


class RecordFeed:
    """Reads the keys of the job's new records from the budget's queue."""

    def __init__(self) -> None:
        self._seen = 0
        self._unfilled: list[int] = []

    def read_new(self, store: StoreConnection, limit: int = 1000) -> list[str]:
        gone, last = store.add("records/gone", 0), store.add("records/last", 0)
        first = max(gone, self._seen) + 1
        self._seen = min(last, first + limit - 1)
        numbers = [number for number in self._unfilled if number > gone] + list(range(first, self._seen + 1))
        slots = {number: store.peek(f"records/{number}") for number in numbers}
        self._unfilled = [number for number, slot in slots.items() if not slot]
        return [json.loads(slot)[1] for slot in slots.values() if slot not in ("", _SKIPPED)]


def _evict_record(store: StoreConnection, key: str) -> None:
    for part in (key.removeprefix(_COUNTER), f"{key}/notice"):
        store.delete(part)


def _evict_payload(store: StoreConnection, key: str, publication: str, offer: str) -> None:
    """The record changes first, so a rank that finds chunks missing can tell this from damage."""
    store.compare_set(key, publication, offer)
    record = Record.parse(publication, attempt=0)
    blobs.remove(store, record.sha256, record.size, record.nonce)
