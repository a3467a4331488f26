"""A barrier that ranks may skip, reach late or fail in. It is a series of votes under one name.

A rank joins whichever vote is open when it enters, so one that missed a round is in step again at the next. Whoever
writes a round's result opens the next round.
"""

from urllib.parse import quote

from .attempt import current_attempt
from .store import StoreClient, StoreConnection
from .vote import PARTS, Vote, VoteResult

ABSENT_TIMEOUT_S = 5.0  # How long to wait for ranks that have not entered, once all the others have left.


class Barrier(Vote):
    """One rank's use of a barrier. Creating it enters, and never blocks."""

    def __init__(self, client: StoreClient, name: str) -> None:
        self._name = name
        self._series, self._round = "", 0
        super().__init__(client, "", range(client.world_size))

    def leave(self, timeout_s: float) -> str | None:
        """Wait for the other ranks. Returns what went wrong, or `None` if all of them came."""
        self.cast()
        result = self.wait(f"leave barrier {self._name!r}", timeout_s, ABSENT_TIMEOUT_S + self._client.poll_interval_s)
        if result.against:
            return f"{result.against} failed with {result.reason}"
        missing = {"did not enter": result.absent, "did not finish": result.unfinished}
        return result.reason or " and ".join(f"{ranks} {what}" for what, ranks in missing.items() if ranks) or None

    def _enter(self, store: StoreConnection) -> None:
        name = quote(self._name, safe="", errors="replace")
        self._series = f"{current_attempt(store, self._client.rank_info)}/barrier/{name}"
        self._round = int(store.compare_set(f"{self._series}/round", "", "0"))
        self._key = f"{self._series}/{self._round}"
        super()._enter(store)

    def _poll(self, store: StoreConnection) -> tuple[VoteResult | None, int]:
        """No rank leaves before the next round is open, or it could enter this one again."""
        if int(store.peek(f"{self._series}/round")) == self._round:
            return None, store.add(f"{self._key}/count", 0)
        too_late = VoteResult(reason=f"rank {self._client.rank} left long after the others")
        return self._written_result(store) or too_late, 0

    def _decide(self, store: StoreConnection, result: VoteResult) -> VoteResult:
        result = super()._decide(store, result)
        store.compare_set(f"{self._series}/round", str(self._round), str(self._round + 1))
        if self._round >= 2 and store.add(f"{self._key}/tidied", 1) == 1:
            for part in (*PARTS, "tidied"):
                store.delete(f"{self._series}/{self._round - 2}/{part}")
        return result
