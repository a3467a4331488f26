"""Counts a rank's work as it happens, that of its worker processes included."""

import contextlib
import json
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path


class Tally:
    """A worker appends its counts to the rank's journal, and the rank reads them from there."""

    def __init__(self, journal: Path | None = None, *, worker: bool = False) -> None:
        self._journal = journal
        self._worker = worker
        self._offset = 0
        self._counts: dict[str, float] = defaultdict(int)
        self._lock = threading.Lock()

    def add(self, name: str, amount: float = 1) -> None:
        if not (self._worker and self._journal):
            with self._lock:
                self._counts[name] += amount
            return
        # The journal is gone once the rank has closed its job, and no one is left to read the count.
        with contextlib.suppress(OSError):
            descriptor = os.open(self._journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, json.dumps([name, amount]).encode() + b"\n")
            finally:
                os.close(descriptor)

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
        with contextlib.suppress(OSError, ValueError), path.open("rb") as journal:
            journal.seek(self._offset)
            while (line := journal.readline()).endswith(b"\n"):
                self._offset += len(line)
                name, amount = json.loads(line)
                self._counts[name] += amount
