"""A barrier on the store that ranks may skip, reach late or fail in.

Each name has a current round. A rank joins whichever round is open when it enters, so one that missed a round is in
step again at the next. The first rank to see that a round is over writes the verdict and opens the next one.
"""

import time
from functools import partial
from urllib.parse import quote

from ..log import log
from .attempt import sign_in
from .claims import NOTICE_S
from .link import Keys, Link
from .vote import name_ranks

ABSENT_S = 5.0
_ALL_LEFT = "ok"
_LEFT = 1 << 32  # One counter holds both counts, so that they are read together.


class Visit:
    """One rank's passage through a barrier. Creating it enters, and never blocks."""

    def __init__(self, link: Link, name: str) -> None:
        self._link = link
        self._name = name
        self._rank, self._world_size = link.seat.rank, link.seat.world_size
        self._base, self._number = "", 0
        self._has_left = False
        self._entered = link.submit(self._enter)

    def fail(self, error: str) -> None:
        """End the round, so that peers stop waiting and name this rank."""
        self._link.result(self._entered)
        self._link.call(partial(self._decide, verdict=f"rank {self._rank} failed with {error}"))

    def close(self) -> None:
        """Count this rank as having left, if it has not, as when a signal came on its way out. Does not wait."""
        self._link.submit(self._sign_out)

    def leave(self, timeout_s: float) -> str | None:
        """Wait for the other ranks. Gives what went wrong, unless all of them came."""
        self._link.result(self._entered)
        self._link.call(self._sign_out)
        started = changed = time.monotonic()
        seen, noticed = None, False
        for now in self._link.polls():
            verdict, count = self._link.call(self._look)
            left, entered = divmod(count, _LEFT)
            if count != seen:
                seen, changed = count, now
            if verdict is None:
                if left >= self._world_size:
                    verdict = self._link.call(partial(self._decide, verdict=_ALL_LEFT))
                elif now - started > timeout_s or (left >= entered and now - changed > ABSENT_S + self._link.pace_s):
                    verdict = self._link.call(lambda keys: self._decide(keys, self._missing(keys)))
                elif now - started > NOTICE_S and left < entered and not noticed:
                    noticed = True
                    self._link.call(self._give_notice)
            if verdict is not None:
                return None if verdict == _ALL_LEFT else verdict
        raise AssertionError("polls() is endless")

    def _key(self, part: str, rounds_ago: int = 0) -> str:
        return f"{self._base}/{self._number - rounds_ago}/{part}"

    def _enter(self, keys: Keys) -> None:
        self._base = f"{sign_in(keys, self._link.seat)}/barrier/{quote(self._name, safe='', errors='replace')}"
        self._number = int(keys.swap(f"{self._base}/round", "", "0"))
        self._sign(keys, "entered", 1)

    def _sign_out(self, keys: Keys) -> None:
        if not self._has_left:
            self._has_left = True
            self._sign(keys, "left", _LEFT)

    def _sign(self, keys: Keys, roster: str, amount: int) -> None:
        keys.append(self._key(roster), f"{self._rank} ")
        keys.add(self._key("count"), amount)

    def _look(self, keys: Keys) -> tuple[str | None, int]:
        if int(keys.peek(f"{self._base}/round")) != self._number:
            return keys.peek(self._key("verdict")) or f"rank {self._rank} left long after the others", 0
        return None, keys.add(self._key("count"), 0)

    def _decide(self, keys: Keys, verdict: str) -> str:
        verdict = keys.swap(self._key("verdict"), "", verdict)
        keys.swap(f"{self._base}/round", str(self._number), str(self._number + 1))
        if self._number >= 2 and keys.add(self._key("tidied"), 1) == 1:
            for part in ("entered", "left", "count", "verdict", "notice", "tidied"):
                keys.delete(self._key(part, rounds_ago=2))
        return verdict

    def _missing(self, keys: Keys) -> str:
        entered, left = ({int(rank) for rank in keys.peek(self._key(part)).split()} for part in ("entered", "left"))
        groups = {"did not enter": set(range(self._world_size)) - entered, "did not finish": entered - left}
        return " and ".join(f"{name_ranks(ranks)} {what}" for what, ranks in groups.items() if ranks) or _ALL_LEFT

    def _give_notice(self, keys: Keys) -> None:
        if keys.add(self._key("notice"), 1) == 1:
            log.info("rank %d is waiting at barrier %r: so far %s", self._rank, self._name, self._missing(keys))
