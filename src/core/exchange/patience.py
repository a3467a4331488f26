"""How long a process waits for its peers, which depends on how they have served it so far."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ..cache.whole_file import write_whole
from ..log import log
from ..signals import suppress
from .link import polls

GRACE = "grace"  # The file's name, in the folder of a rank's run.
HEAD_START_S = 0.25
_SUSPECT_WAIT_S = 0.5


class Grace:
    """How often rank 0 has left a rank waiting, and whether it has served the rank since.

    It is kept in a file, if it has one, since a rank and its workers pay the grace only once between them.
    """

    def __init__(self, file: Path | None = None) -> None:
        self._file = file
        self._state = (0, True)

    def read(self) -> tuple[int, bool]:
        if self._file:
            with suppress(OSError, ValueError):
                times, serves = map(int, self._file.read_text().split())
                self._state = times, bool(serves)
        return self._state

    def write(self, times: int, serves: bool) -> None:
        self._state = times, serves
        if self._file:
            with suppress(OSError):
                write_whole(self._file, f"{times} {serves:d}".encode())

    def move_to(self, file: Path | None) -> None:
        state = self.read()
        self._file = file
        self.write(*state)


@dataclass
class Patience:
    grace_s: float
    timeout_s: Callable[[], float]
    grace: Grace = field(default_factory=Grace)
    node_serves: bool = True
    suspects: set[object] = field(default_factory=set)  # Ranks that let a claim run out, until they publish again.

    def defers_to_leader(self, waited_s: float) -> bool:
        times, leader_serves = self.grace.read()
        if not leader_serves or 0 in self.suspects:
            return False
        # Halving bounds the grace that a rank pays in its whole life at twice the setting.
        if waited_s < min(math.ldexp(self.grace_s, -times), self.timeout_s()):
            return True
        self.grace.write(times + 1, False)
        return False

    def leader_has_served(self) -> None:
        times, leader_serves = self.grace.read()
        if not leader_serves:
            self.grace.write(times, True)

    def leaves_it_to_the_node(self, arrived: Callable[[], bool], pace_s: float) -> bool:
        """Gives the node's first rank a head start, so that a node asks the store once and not once for each rank.

        A rank that this did not help goes without, until a neighbour next brings it an entry.
        """
        if self.node_serves:
            deadline = time.monotonic() + min(pace_s, HEAD_START_S)
            next(now for now in polls() if arrived() or now > deadline)
            self.node_serves = arrived()
        return self.node_serves

    def is_overdue(self, owner: int, waiter: int, label: str, silent_s: float) -> bool:
        if owner in self.suspects:
            return silent_s > _SUSPECT_WAIT_S
        if silent_s <= self.timeout_s():
            return False
        self.suspects.add(owner)
        log.warning(
            "rank %d has made no progress on %s for %.0f s, so rank %d does the work itself. "
            "If that rank is only slow, raise wait_timeout_s.",
            *(owner, label, silent_s, waiter),
        )
        return True
