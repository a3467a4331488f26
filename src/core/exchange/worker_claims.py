"""Releases the claims of a rank's worker processes that have ended, since ranks on other hosts cannot see that."""

import collections
import threading
from pathlib import Path

from ..cache.usage import append
from ..errors import StoreLostError
from ..signals import suppress
from . import processes
from .claims import Claims

_JOURNAL = "claims"
_CHECK_S = 0.4
_MOST_AT_ONCE = 16  # No worker holds more claims than this, so its earlier ones have ended.


def note(run: Path, name: str) -> None:
    """A worker calls this before it claims an entry."""
    with suppress(OSError):
        append(run / _JOURNAL, f"{processes.own_id()} {name}")


class WorkerClaims:
    """A thread of the rank that reads its workers' journal of claims. It asks the store only when one has ended."""

    def __init__(self, run: Path, claims: Claims) -> None:
        self._journal, self._claims = run / _JOURNAL, claims
        self._offset = 0
        self._names: dict[str, collections.deque[str]] = {}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="compile-once-worker-claims", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join(_CHECK_S)

    def _watch(self) -> None:
        with suppress(StoreLostError):
            while not self._stop.wait(_CHECK_S):
                self._read()
                for worker in list(filter(processes.has_ended, self._names)):
                    for name in self._names.pop(worker):
                        self._claims.release_if_orphaned(name)

    def _read(self) -> None:
        with suppress(OSError), self._journal.open("rb") as journal:
            journal.seek(self._offset)
            while (line := journal.readline()).endswith(b"\n"):
                self._offset += len(line)
                worker, _, name = line[:-1].decode(errors="replace").partition(" ")
                self._names.setdefault(worker, collections.deque(maxlen=_MOST_AT_ONCE)).append(name)
