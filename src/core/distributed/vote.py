"""A vote on the store, on whether something works on every rank.

The first rank to see that a vote is over writes the result, and that one stands. So a rank that comes late, even after
the others have given up on it, learns what they decided.
"""

import hashlib
import json
import math
from collections.abc import Collection
from dataclasses import asdict, dataclass

from ..errors import CompileOnceError
from ..utils.faults import Faults
from ..utils.log import log
from ..utils.text import format_ranks
from .attempt import current_attempt
from .store import StoreClient, StoreConnection
from .waiting import FINISHED, WaitForRanks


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
    """What the ranks decided. It is stored as JSON, so the names of the fields must not change."""

    against: str = ""  # The ranks on which it failed, in words.
    first: int = -1  # The first of them to say so, whose error is `reason`.
    reason: str = ""
    missing: str = ""  # The ranks that did not vote in time, in words.
    is_fatal: bool = False  # A rank called `abort`.


class Vote(WaitForRanks[VoteResult]):
    """One rank's part in one vote. Creating it tells the others to wait for this rank."""

    _logs_absent_ranks = True

    def __init__(self, client: StoreClient, key: str, ranks: Collection[int]) -> None:
        self._client, self._key, self._ranks = client, key, set(ranks)
        self._rank = client.rank
        client.add(f"{key}/count", 1)

    def result(self) -> VoteResult | None:
        return self._client.call(self._poll)[0]

    def cast(self, error: str | None) -> None:
        def post(store: StoreConnection) -> None:
            if error is not None:
                store.compare_set(f"{self._key}/reason", "", json.dumps([self._rank, error]))
                store.append(f"{self._key}/against", f"{self._rank} ")
            store.append(f"{self._key}/voted", f"{self._rank} ")
            store.add(f"{self._key}/count", FINISHED)

        self._client.call(post)

    def abort(self, error: str) -> VoteResult:
        """End the vote at once, whatever the others say. Returns the result, which may have been written earlier."""
        result = VoteResult(format_ranks({self._rank}), self._rank, error, is_fatal=True)
        return self._client.call(self._decide, result)

    def wait(self, label: str, timeout_s: float, absent_timeout_s: float) -> VoteResult:
        """`label` is what the ranks are trying, for the log."""
        self._label = label
        return self._wait(len(self._ranks), timeout_s, absent_timeout_s)

    def _conclude(self, store: StoreConnection, all_finished: bool) -> VoteResult:
        return self._decide(store, self._read_votes(store))

    def _poll(self, store: StoreConnection) -> tuple[VoteResult | None, int]:
        text = store.peek(f"{self._key}/result")
        return VoteResult(**json.loads(text)) if text else None, store.add(f"{self._key}/count", 0)

    def _ranks_in(self, store: StoreConnection, part: str) -> set[int]:
        return set(map(int, store.peek(f"{self._key}/{part}").split()))

    def _read_votes(self, store: StoreConnection) -> VoteResult:
        # Read in the reverse order of writing, so that a rank is never seen to have voted before its error is.
        missing = format_ranks(self._ranks - self._ranks_in(store, "voted"))
        if against := self._ranks_in(store, "against"):
            first, reason = json.loads(store.peek(f"{self._key}/reason"))
            return VoteResult(format_ranks(against), first, reason, missing)
        return VoteResult(missing=missing)

    def _decide(self, store: StoreConnection, result: VoteResult) -> VoteResult:
        return VoteResult(**json.loads(store.compare_set(f"{self._key}/result", "", json.dumps(asdict(result)))))

    def _log_wait(self, store: StoreConnection) -> None:
        if store.add(f"{self._key}/notice", 1) == 1 and (missing := self._read_votes(store).missing):
            log.info("rank %d is waiting for %s to try %s", self._rank, missing, self._label)


def next_vote_key(client: StoreClient, *subject: object) -> str:
    """A key that is the same for every rank's nth vote on a subject, in this attempt of the job."""
    name = hashlib.sha256(repr(subject).encode()).hexdigest()[:16]

    def take(store: StoreConnection) -> str:
        base = f"{current_attempt(store, client.rank_info)}/vote/{name}"
        return f"{base}/{store.add(f'{base}/turn/{client.rank}', 1)}"

    return client.call(take)
