"""How long a process waits for its peers, which depends on how they have served it so far."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ..log import log
from .link import polls

HEAD_START_S = 0.25
_SUSPECT_WAIT_S = 0.5


@dataclass
class Patience:
    grace_s: float
    timeout_s: Callable[[], float]
    leader_serves: bool = True
    node_serves: bool = True
    suspects: set[object] = field(default_factory=set)  # Ranks that let a claim run out, until they publish again.

    def defers_to_leader(self, waited_s: float) -> bool:
        if not self.leader_serves or 0 in self.suspects:
            return False
        if waited_s < min(self.grace_s, self.timeout_s()):
            return True
        self.left_waiting()
        return False

    def left_waiting(self) -> None:
        # Halving bounds the grace that a rank pays in its whole life at twice the setting.
        self.leader_serves = False
        self.grace_s /= 2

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
