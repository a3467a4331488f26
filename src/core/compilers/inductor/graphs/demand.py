"""Tells whether an early backward is still worth lowering. Whether the program will run it is not known.

It is, while another rank is lowering or tuning what the job needs now, or once a rank waits for it. Otherwise the other
ranks have gone on, and this one would only hold them up.
"""

import math
import time
from collections.abc import Callable

from ....distributed import process_group
from ....entries import Peers
from ....errors import StoreLostError
from ....utils.signals import suppress
from ...context import CompileContext
from . import backward

GRACE_S = 2.0  # For the forward pass to run. A larger model gets a tenth of the time that it has taken so far.
_REPORT_EVERY_S = 0.25
_WORK = "work"  # The counter that ranks raise while they lower or tune.


def work_reporter(context: CompileContext) -> Callable[[], None]:
    """A function for any thread to call while this one lowers or tunes."""
    if backward.is_early():
        return lambda: None
    reported_at = -math.inf

    def report() -> None:
        nonlocal reported_at
        if time.monotonic() - reported_at > _REPORT_EVERY_S:
            reported_at = time.monotonic()
            with suppress(StoreLostError):
                context.peers.count(_WORK)

    return report


class Demand:
    """The demand for one early backward, whose waiters count themselves under `entry`."""

    def __init__(self, peers: Peers, entry: str) -> None:
        self._peers, self._entry = peers, entry
        self._max_grace_s = (process_group.CollectiveTimeouts().shortest_s() or math.inf) / 4
        self._began_at = self._worked_at = time.monotonic()
        self._work = 0
        self._is_awaited = False

    def has_ended(self) -> bool:
        with suppress(StoreLostError):
            self._is_awaited = self._is_awaited or self._peers.count(self._entry, 0) > 0
            work = self._peers.count(_WORK, 0)
            if work != self._work:
                self._work, self._worked_at = work, time.monotonic()
        grace_s = min(max(GRACE_S, (self._worked_at - self._began_at) / 10), self._max_grace_s)
        return not self._is_awaited and time.monotonic() - self._worked_at > grace_s
