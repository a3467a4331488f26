"""Keeps what a job has put in its store within a limit, by letting the oldest go.

A large payload goes first, and its record turns into an offer by the node that published it. A record, with its
payload if that is small, stays for much longer, since it is what makes a late rank adopt the job's winner.
"""

import json
from collections.abc import Callable

from . import blobs
from .link import Keys
from .records import Record, State

SMALL_BYTES = 8 << 10
_RECORD_BYTES = SMALL_BYTES + (1 << 10)
_RECORDS_SHARE = 4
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
        for_records = limit_bytes // _RECORDS_SHARE
        self._records = _Queue("records", max(for_records, _FEWEST_RECORDS * _RECORD_BYTES), _forget)
        self._payloads = _Queue("payloads", limit_bytes - for_records, _take_back)
        self.largest_payload = max(SMALL_BYTES, self._payloads.capacity // 2)

    def add_record(self, keys: Keys, key: str) -> None:
        self._records.admit(keys, _RECORD_BYTES, key)

    def add_payload(self, keys: Keys, key: str, publication: Record, offer: Record) -> None:
        if publication.number > SMALL_BYTES:
            self._payloads.admit(keys, publication.number, key, str(publication), str(offer))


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
    record = Record.parse(keys.peek(key), attempt=0)
    keys.delete(key)
    for counter in ("notice", "helpers"):
        keys.delete(f"{key}/{counter}")
    if record.state is State.DONE and record.number <= SMALL_BYTES:
        blobs.remove(keys, record.token, record.number, record.note)


def _take_back(keys: Keys, key: str, publication: str, offer: str) -> None:
    """The record changes first, so a rank that finds chunks missing can tell this from damage."""
    keys.swap(key, publication, offer)
    record = Record.parse(publication, attempt=0)
    blobs.remove(keys, record.token, record.number, record.note)
