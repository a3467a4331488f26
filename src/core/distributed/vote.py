"""The one way in which ranks learn an outcome together. The barrier, the warm-up and `choose()` all use it.

A rank enters a vote, casts its ballot, and waits. The first rank to see that the vote is over writes the result, and
that one stands. So a rank that comes late, even after the others have given up on it, learns what they decided.
"""

import functools
import hashlib
import json
import math
import time
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from typing import TypeVar

from ..errors import CompileOnceError
from ..utils.faults import Faults
from ..utils.log import log
from ..utils.text import format_ranks
from .attempt import current_attempt, has_ended
from .store import NOTICE_S, StoreClient, StoreConnection

_T = TypeVar("_T")

PARTS = ("entered", "voted", "against", "reason", "count", "result", "notice")  # The keys of one vote.
# A rank adds 1 to the count when it enters and this when it has voted, so that one request reads both.
_VOTED = 1 << 32
_OPEN_VOTE = "vote"  # A node remembers only one, since a job may have a barrier in every step.


@dataclass(frozen=True)
class Voter:
    """What a rank needs to take part in votes. With no `client` it decides alone."""

    faults: Faults
    rank: int
    client: StoreClient | None = None
    timeout_s: float = 0.0  # For ranks that have entered the vote.
    absent_timeout_s: float = 0.0  # For ranks that have not.

    def check_ranks(self, ranks: object) -> None:
        """Refuse a `ranks=` that is not a set of this job's ranks with this one among them."""
        numbers = list(ranks) if isinstance(ranks, Collection) else []
        limit = self.client.world_size if self.client else math.inf
        if ranks is not None and not (self.rank in numbers and all(type(n) is int and 0 <= n < limit for n in numbers)):
            raise CompileOnceError(
                f"ranks={ranks!r:.60} cannot be used: expected the global ranks that make this call, with this one, "
                f"{self.rank}, among them, as in dist.get_process_group_ranks(group). Leave it out if every rank does."
            )


@dataclass(frozen=True)
class VoteResult:
    """What the ranks decided. Ranks are given in words."""

    against: str = ""  # The ranks on which it failed.
    first: int = -1  # The first of them to say so, whose error is `reason`.
    reason: str = ""
    missing: str = ""  # The ranks that did not vote in time. Those are either of the next two.
    absent: str = ""
    unfinished: str = ""
    is_fatal: bool = False  # A rank called `abort`.


class Vote:
    """One rank's part in one vote. Creating it enters without blocking, so that the others wait for this rank.

    Its key begins with the number of the job's attempt.
    """

    def __init__(self, client: StoreClient, key: str, ranks: Collection[int]) -> None:
        self._client, self._key, self._ranks = client, key, ranks
        self._has_voted = False
        self._entered = client.submit(self._enter)

    def result(self) -> VoteResult | None:
        return self._call(self._poll)[0]

    def has_objection(self) -> bool:
        return bool(self._call(lambda store: store.peek(f"{self._key}/reason")))

    def cast(self, error: str | None = None) -> None:
        """Only a rank's first ballot counts. Does not wait."""
        self._client.submit(self._cast, error)

    def abort(self, error: str) -> VoteResult:
        """End the vote at once, whatever the others say. Returns the result, which may have been written earlier."""
        rank = self._client.rank
        result = VoteResult(format_ranks({rank}), rank, error, is_fatal=True)
        return self._call(lambda store: self._decide(store, result))

    def wait(self, label: str, timeout_s: float, absent_timeout_s: float) -> VoteResult:
        """Waits `timeout_s` for ranks that entered, and `absent_timeout_s` after the last change for the others.

        `label` is what the ranks are doing, for the log. The ranks of an attempt that has ended are not waited for.
        """
        started = changed = time.monotonic()
        seen, has_logged, polls = None, False, self._client.polls()
        check_attempt_after_s = NOTICE_S
        while True:
            now = next(polls)
            # No rank is given up on the word of a count that a neighbour has read.
            is_last_look = seen is not None and seen // _VOTED >= seen % _VOTED and now - changed > absent_timeout_s
            max_age_s = 0.0 if is_last_look else self._client.node_interval_s(now - started)
            result, count = self._call(functools.partial(self._poll_for_node, max_age_s=max_age_s))
            if result is not None:
                return result
            if count != seen:
                seen, changed = count, now
            voted, entered = divmod(count, _VOTED)
            is_complete = voted >= len(self._ranks)
            is_overdue = now - started > timeout_s or (voted >= entered and now - changed > absent_timeout_s)
            if not is_overdue and now - started > check_attempt_after_s:
                check_attempt_after_s *= 2  # Every rank asks, so a long wait must cost few requests.
                is_overdue = self._client.call(self._attempt_has_ended)
            if is_complete or is_overdue:
                return self._client.call(self._conclude, is_complete)
            if now - started > NOTICE_S and not has_logged and (voted < entered or absent_timeout_s > 2 * NOTICE_S):
                has_logged = True
                self._client.call(self._log_wait, label)

    def _call(self, action: Callable[[StoreConnection], _T]) -> _T:
        self._client.result(self._entered)
        return self._client.call(action)

    def _enter(self, store: StoreConnection) -> None:
        store.append(f"{self._key}/entered", f"{self._client.rank} ")
        store.add(f"{self._key}/count", 1)

    def _cast(self, store: StoreConnection, error: str | None) -> None:
        if self._has_voted:
            return
        self._has_voted, rank = True, self._client.rank
        if error is not None:
            store.compare_set(f"{self._key}/reason", "", json.dumps([rank, error]))
            store.append(f"{self._key}/against", f"{rank} ")
        store.append(f"{self._key}/voted", f"{rank} ")
        store.add(f"{self._key}/count", _VOTED)

    def _poll(self, store: StoreConnection) -> tuple[VoteResult | None, int]:
        """The result, if a rank has written it, and the count."""
        return self._written_result(store), store.add(f"{self._key}/count", 0)

    def _poll_for_node(self, store: StoreConnection, max_age_s: float) -> tuple[VoteResult | None, int]:
        """If a neighbour has just found the vote still open, its count will do."""
        memory = self._client.node_memory
        recent = memory.recall(_OPEN_VOTE, max_age_s) or b""
        key, _, counted = recent.rpartition(b" ")
        if key == self._key.encode() and counted.isdigit():
            return None, int(counted)
        result, count = self._poll(store)
        if result is None:
            memory.remember(_OPEN_VOTE, f"{self._key} {count}".encode())
        return result, count

    def _attempt_has_ended(self, store: StoreConnection) -> bool:
        return has_ended(store, self._client.rank_info, int(self._key.partition("/")[0]))

    def _written_result(self, store: StoreConnection) -> VoteResult | None:
        text = store.peek(f"{self._key}/result")
        return VoteResult(**json.loads(text)) if text else None

    def _conclude(self, store: StoreConnection, is_complete: bool) -> VoteResult:
        return self._decide(store, self._tally(store, is_complete))

    def _tally(self, store: StoreConnection, is_complete: bool) -> VoteResult:
        def ranks_in(part: str) -> set[int]:
            return set(map(int, store.peek(f"{self._key}/{part}").split()))

        # Read in the reverse order of writing, so that a rank is never seen to have voted before its error is.
        missing = set() if is_complete else set(self._ranks) - ranks_in("voted")
        absent = missing - ranks_in("entered") if missing else missing
        against = ranks_in("against")
        first, reason = json.loads(store.peek(f"{self._key}/reason")) if against else (-1, "")
        unfinished = format_ranks(missing - absent)
        return VoteResult(format_ranks(against), first, reason, format_ranks(missing), format_ranks(absent), unfinished)

    def _decide(self, store: StoreConnection, result: VoteResult) -> VoteResult:
        return VoteResult(**json.loads(store.compare_set(f"{self._key}/result", "", json.dumps(asdict(result)))))

    def _log_wait(self, store: StoreConnection, label: str) -> None:
        """Only the first waiter logs, or a thousand ranks would print a thousand lines."""
        key = f"{self._key}/notice"
        is_first = self._client.node_memory.is_new(key) and store.add(key, 1) == 1
        if is_first and (missing := self._tally(store, is_complete=False).missing):
            log.info("rank %d is waiting for %s to %s", self._client.rank, missing, label)


def next_vote_key(client: StoreClient, *subject: object) -> str:
    """A key that is the same for every rank's nth vote on a subject, in this attempt of the job."""
    name = hashlib.sha256(repr(subject).encode()).hexdigest()[:16]

    def take(store: StoreConnection) -> str:
        base = f"{current_attempt(store, client.rank_info)}/vote/{name}"
        return f"{base}/{store.add(f'{base}/turn/{client.rank}', 1)}"

    return client.call(take)
