"""Releases the claims of a rank's worker processes that have ended, since ranks on other hosts cannot see that."""

import collections
from pathlib import Path

from ..errors import StoreLostError
from ..utils import processes, threads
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
    """Reads the workers' journal of claims, in the rank. It asks the store only when one has ended."""

    def __init__(self, run_dir: Path, claims: Claims) -> None:
        self._journal, self._claims = LineFollower(run_dir / _JOURNAL), claims
        self._names: dict[str, collections.deque[str]] = {}
        self._task = threads.every(_CHECK_S, "worker-claims", self._check)

    def close(self) -> None:
        self._task.cancel(wait_s=_CHECK_S)

    def _check(self) -> None:
        for line in self._journal.read_new():
            worker, _, name = line.decode(errors="replace").partition(" ")
            self._names.setdefault(worker, collections.deque(maxlen=_MAX_CLAIMS_PER_WORKER)).append(name)
        for worker in list(filter(processes.has_ended, self._names)):
            for name in self._names.pop(worker):
                with suppress(StoreLostError):
                    self._claims.release_if_orphaned(name)
