"""Keeps what a job has put in its store within a limit, by letting the oldest go.

When a payload goes, its record turns into an offer by the node that published it. Small payloads have a share of their
own, so that kernels do not push out the winners on which ranks must agree. So have the records.
"""

import json
from collections.abc import Callable

from . import blobs
from .link import Keys
from .records import Record

SMALL_BYTES = 8 << 10
_RECORD_BYTES = 1 << 10
_FEWEST_RECORDS = 16
_PASSED = "passed"


class _Queue:
    """Numbered keys in the store. Whoever adds to it removes from its other end, so it needs no owner."""

    def __init__(self, name: str, capacity: int, evict: Callable[..., None]) -> None:
        self.name, self.capacity, self._evict = name, capacity, evict

    def admit(self, keys: Keys, cost: int, *note: str) -> None:
        slot = json.dumps([cost, *note])
        while keys.swap(key := f"{self.name}/{keys.add(f'{self.name}/last', 1)}", "", slot) != slot:
            keys.delete(key)
        held = keys.add(f"{self.name}/held", cost)
        while held > self.capacity:
            # A slot that is numbered but not yet filled is closed, and its owner takes a later one.
            if (oldest := keys.swap(key := f"{self.name}/{keys.add(f'{self.name}/gone', 1)}", "", _PASSED)) == _PASSED:
                return
            cost, *fields = json.loads(oldest)
            self._evict(keys, *fields)
            keys.delete(key)
            held = keys.add(f"{self.name}/held", -cost)


class Budget:
    def __init__(self, limit_bytes: int) -> None:
        eighth = limit_bytes // 8
        self._records = _Queue("records", max(eighth, _FEWEST_RECORDS * _RECORD_BYTES), _forget)
        self._small = _Queue("small", max(eighth, 2 * SMALL_BYTES), _take_back)
        self._large = _Queue("large", 6 * eighth, _take_back)
        self.largest_payload = max(SMALL_BYTES, self._large.capacity // 2)

    def add_record(self, keys: Keys, key: str) -> None:
        self._records.admit(keys, _RECORD_BYTES, key)

    def add_payload(self, keys: Keys, key: str, publication: Record, offer: Record) -> None:
        queue = self._large if publication.number > SMALL_BYTES else self._small
        queue.admit(keys, publication.number + _RECORD_BYTES, key, str(publication), str(offer))


class Roll:
    """Follows the keys of the job's records, as they are made."""

    def __init__(self) -> None:
        self._seen = 0
        self._unfilled: list[int] = []

    def news(self, keys: Keys, most: int = 1000) -> list[str]:
        gone, last = keys.add("records/gone", 0), keys.add("records/last", 0)
        first = max(gone, self._seen) + 1
        self._seen = min(last, first + most - 1)
        numbers = [number for number in self._unfilled if number > gone] + list(range(first, self._seen + 1))
        slots = {number: keys.peek(f"records/{number}") for number in numbers}
        self._unfilled = [number for number, slot in slots.items() if not slot]
        return [json.loads(slot)[1] for slot in slots.values() if slot not in ("", _PASSED)]


def _forget(keys: Keys, key: str) -> None:
    for part in (key, f"{key}/notice", f"{key}/helpers"):
        keys.delete(part)


def _take_back(keys: Keys, key: str, publication: str, offer: str) -> None:
    """The record changes first, so a rank that finds chunks missing can tell this from damage."""
    keys.swap(key, publication, offer)
    record = Record.parse(publication, attempt=0)
    blobs.remove(keys, record.token, record.number, record.note)
