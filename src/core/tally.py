"""Counts a rank's work as it happens, that of its worker processes included."""

import contextlib
import json
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .cache.usage import append
from .signals import suppress
from .timeline import MAX_EVENTS, Event

_EVENT = "event"


class Tally:
    """A worker appends its counts to the rank's journal, and the rank reads them from there."""

    def __init__(self, journal: Path | None = None, *, worker: bool = False) -> None:
        self._journal = journal
        self._worker = worker
        self._offset = 0
        self._counts: dict[str, float] = defaultdict(int)
        self._events: list[Event] = []
        self._lock = threading.Lock()
        self._pid = os.getpid()

    def add(self, name: str, amount: float = 1) -> None:
        self._enter(name, amount)

    def record(self, event: Event) -> None:
        self._enter(_EVENT, asdict(event))

    def events(self) -> list[Event]:
        self.counts()
        return list(self._events)

    def _enter(self, name: str, value: Any) -> None:
        if not self._worker and self._pid == os.getpid():
            with self._lock:
                self._take(name, value)
        elif self._journal:
            # The journal is gone once the rank has closed its job, and no one is left to read the count.
            with suppress(OSError):
                append(self._journal, json.dumps([name, value]))

    def _take(self, name: str, value: Any) -> None:
        if name != _EVENT:
            self._counts[name] += value
        elif len(self._events) < MAX_EVENTS:
            self._events.append(Event(**value))

    @contextlib.contextmanager
    def working(self, name: str) -> Iterator[None]:
        """Count the block's seconds. While it runs, `busy` is one higher."""
        started = time.monotonic()
        self.add("busy")
        try:
            yield
        finally:
            self.add("busy", -1)
            self.add(name, time.monotonic() - started)

    def counts(self) -> dict[str, float]:
        with self._lock:
            if self._journal and not self._worker:
                self._catch_up(self._journal)
            return dict(self._counts)

    def _catch_up(self, path: Path) -> None:
        with suppress(OSError, ValueError), path.open("rb") as journal:
            journal.seek(self._offset)
            while (line := journal.readline()).endswith(b"\n"):
                self._offset += len(line)
                self._take(*json.loads(line))
