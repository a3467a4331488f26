"""Releases the claims of a rank's worker processes that have ended, since ranks on other hosts cannot see that."""

import collections
import threading
from pathlib import Path

from ..errors import StoreLostError
from ..utils import processes
from ..utils.files import LineFollower, append_line
from ..utils.signals import suppress
from .claims import Claims

_JOURNAL = "claims"
_CHECK_S = 0.4
_MAX_CLAIMS_PER_WORKER = 16  # No worker holds more claims than this, so its earlier ones have ended.


def note(run_dir: Path, name: str) -> None:
    """A worker calls this before it claims an entry."""
    with suppress(OSError):
        append_line(run_dir / _JOURNAL, f"{processes.own_id()} {name}")


class WorkerClaims:
    """A thread of the rank that reads its workers' journal of claims. It asks the store only when one has ended."""

    def __init__(self, run_dir: Path, claims: Claims) -> None:
        self._journal, self._claims = LineFollower(run_dir / _JOURNAL), claims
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
                for line in self._journal.read_new():
                    worker, _, name = line.decode(errors="replace").partition(" ")
                    self._names.setdefault(worker, collections.deque(maxlen=_MAX_CLAIMS_PER_WORKER)).append(name)
                for worker in list(filter(processes.has_ended, self._names)):
                    for name in self._names.pop(worker):
                        self._claims.release_if_orphaned(name)
