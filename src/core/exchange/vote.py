"""A vote on the store, on whether something works on every rank.

The first rank to see that a vote is over writes the result, and that one stands. So a rank that comes late, even after
the others have given up on it, learns what they decided.
"""

import hashlib
import json
import time
from collections.abc import Collection
from dataclasses import asdict, dataclass
from functools import partial

from ..faults import Faults
from ..log import log
from .attempt import sign_in
from .claims import NOTICE_S
from .link import Keys, Link

_VOTED = 1 << 32  # One counter holds both counts, so that they are read together.


@dataclass(frozen=True)
class Voter:
    """What a rank brings to a vote. With no `link` it decides alone."""

    faults: Faults
    rank: int
    link: Link | None = None
    entered_s: float = 0.0
    absent_s: float = 0.0


@dataclass(frozen=True)
class Result:
    against: str = ""  # The ranks on which it failed, in words.
    first: int = -1  # The first of them to say so, whose error is `reason`.
    reason: str = ""
    missing: str = ""
    is_fatal: bool = False


class Vote:
    """One rank's part in one vote. Creating it says that the rank's ballot is on its way."""

    def __init__(self, link: Link, key: str, ranks: Collection[int]) -> None:
        self._link, self._key, self._ranks = link, key, set(ranks)
        self._rank = link.seat.rank
        link.call(partial(Keys.add, key=f"{key}/count", amount=1))

    def standing(self) -> Result | None:
        return self._link.call(self._look)[0]

    def cast(self, error: str | None) -> None:
        def post(keys: Keys) -> None:
            if error is not None:
                keys.swap(f"{self._key}/reason", "", json.dumps([self._rank, error]))
                keys.append(f"{self._key}/against", f"{self._rank} ")
            keys.append(f"{self._key}/voted", f"{self._rank} ")
            keys.add(f"{self._key}/count", _VOTED)

        self._link.call(post)

    def abort(self, error: str) -> Result:
        """End the vote at once, whatever the others say. Gives the result that stands, which may be an earlier one."""
        result = Result(name_ranks({self._rank}), self._rank, error, is_fatal=True)
        return self._link.call(partial(self._decide, result=result))

    def wait(self, label: str, *, entered_s: float, absent_s: float) -> Result:
        """Waits `entered_s` for ranks that are at work, and `absent_s` after the last news for those that are not."""
        started = changed = time.monotonic()
        seen, noticed = None, False
        for now in self._link.polls():
            result, count = self._link.call(self._look)
            if result:
                return result
            voted, entered = divmod(count, _VOTED)
            if count != seen:
                seen, changed = count, now
            is_overdue = now - started > entered_s or (voted >= entered and now - changed > absent_s)
            if voted >= len(self._ranks) or is_overdue:
                return self._link.call(lambda keys: self._decide(keys, self._count(keys)))
            if now - started > NOTICE_S and not noticed:
                noticed = True
                self._link.call(partial(self._give_notice, label=label))
        raise AssertionError("polls() is endless")

    def _look(self, keys: Keys) -> tuple[Result | None, int]:
        text = keys.peek(f"{self._key}/result")
        return Result(**json.loads(text)) if text else None, keys.add(f"{self._key}/count", 0)

    def _roster(self, keys: Keys, roster: str) -> set[int]:
        return set(map(int, keys.peek(f"{self._key}/{roster}").split()))

    def _count(self, keys: Keys) -> Result:
        # In the reverse order of writing, so that no rank is counted as having voted without its objection.
        missing = name_ranks(self._ranks - self._roster(keys, "voted"))
        if against := self._roster(keys, "against"):
            first, reason = json.loads(keys.peek(f"{self._key}/reason"))
            return Result(name_ranks(against), first, reason, missing)
        return Result(missing=missing)

    def _decide(self, keys: Keys, result: Result) -> Result:
        return Result(**json.loads(keys.swap(f"{self._key}/result", "", json.dumps(asdict(result)))))

    def _give_notice(self, keys: Keys, label: str) -> None:
        if keys.add(f"{self._key}/notice", 1) == 1 and (missing := self._count(keys).missing):
            log.info("rank %d is waiting for %s to try %s", self._rank, missing, label)


def next_key(link: Link, *subject: object) -> str:
    """A rank's nth election on a subject meets the nth of every other rank, in this attempt of the job."""
    name = hashlib.sha256(repr(subject).encode()).hexdigest()[:16]

    def take(keys: Keys) -> str:
        base = f"{sign_in(keys, link.seat)}/vote/{name}"
        return f"{base}/{keys.add(f'{base}/turn/{link.seat.rank}', 1)}"

    return link.call(take)


def name_ranks(ranks: Collection[int], most: int = 8) -> str:
    more = f" and {len(ranks) - most} more" * (len(ranks) > most)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)[:most]))}{more}" if ranks else ""
