"""How long a process waits for rank 0, and for a peer that makes no progress."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..utils.files import write_atomic
from ..utils.log import log
from ..utils.signals import suppress

GRACE = "grace"  # The file's name, in the folder of a rank's run.
_SUSPENDED = "grace-suspended"  # A file beside it.
_UNRESPONSIVE_WAIT_S = 0.5


class GraceState:
    """How often a rank has waited out `leader_grace_s` for rank 0, and whether rank 0 has published for it since.

    It is kept in a file, so that a rank and its workers do not each wait.
    """

    def __init__(self, file: Path | None = None) -> None:
        self._file = file
        self._state = (0, True)

    def read(self) -> tuple[int, bool]:
        if self._file:
            with suppress(OSError, ValueError):
                timeouts, leader_serves = map(int, self._file.read_text().split())
                self._state = timeouts, bool(leader_serves)
        return self._state

    def write(self, timeouts: int, leader_serves: bool) -> None:
        self._state = timeouts, leader_serves
        if self._file:
            with suppress(OSError):
                write_atomic(self._file, f"{timeouts} {leader_serves:d}".encode())

    def is_suspended(self) -> bool:
        return bool(self._file and os.path.exists(self._file.with_name(_SUSPENDED)))

    def set_suspended(self, is_suspended: bool) -> None:
        """Tell the rank's workers that their kernels are not to be left to rank 0 for now."""
        if self._file:
            with suppress(OSError):
                flag = self._file.with_name(_SUSPENDED)
                (flag.touch if is_suspended else flag.unlink)()

    def move_to(self, file: Path | None) -> None:
        state = self.read()
        self._file = file
        self.write(*state)


@dataclass
class WaitPolicy:
    """Decides whether to go on waiting. A peer that has not delivered before gets less time."""

    grace_s: float
    timeout_s: Callable[[], float]
    grace: GraceState = field(default_factory=GraceState)
    is_worker: bool = False
    unresponsive: set[object] = field(default_factory=set)  # Ranks that let a claim run out, until they publish again.
    blocks_without_grace: int = 0

    @contextlib.contextmanager
    def without_grace(self) -> Iterator[None]:
        self.blocks_without_grace += 1
        try:
            self._tell_workers()
            yield
        finally:
            self.blocks_without_grace -= 1
            self._tell_workers()

    def _tell_workers(self) -> None:
        if not self.is_worker:
            self.grace.set_suspended(bool(self.blocks_without_grace))

    def should_wait_for_leader(self, waited_s: float) -> bool:
        timeouts, leader_serves = self.grace.read()
        if not leader_serves or 0 in self.unresponsive or self.blocks_without_grace or self.grace.is_suspended():
            return False
        # The grace halves each time that it runs out, so all such waits add up to at most twice the setting.
        if waited_s < min(math.ldexp(self.grace_s, -timeouts), self.timeout_s()):
            return True
        self.grace.write(timeouts + 1, False)
        return False

    def leader_has_served(self) -> None:
        timeouts, leader_serves = self.grace.read()
        if not leader_serves:
            self.grace.write(timeouts, True)

    def is_overdue(self, owner: int, waiter: int, label: str, silent_s: float) -> bool:
        if owner in self.unresponsive:
            return silent_s > _UNRESPONSIVE_WAIT_S
        if silent_s <= self.timeout_s():
            return False
        self.unresponsive.add(owner)
        log.warning(
            "rank %d has made no progress on %s for %.0f s, so rank %d does the work itself. "
            "If that rank is only slow, raise wait_timeout_s.",
            *(owner, label, silent_s, waiter),
        )
        return True
