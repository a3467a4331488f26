"""A barrier on the store that ranks may skip, reach late or fail in.

Each name has a current round. A rank joins whichever round is open when it enters, so one that missed a round is in
step again at the next. The first rank to see that a round is over writes its result and opens the next one.
"""

from urllib.parse import quote

from ..utils.log import log
from ..utils.text import format_ranks
from .attempt import current_attempt
from .store import StoreClient, StoreConnection
from .waiting import FINISHED, WaitForRanks

ABSENT_TIMEOUT_S = 5.0  # How long to wait for ranks that have not entered, once all the others have left.
_ALL_LEFT = "ok"


class Barrier(WaitForRanks[str]):
    """One rank's use of a barrier. Creating it enters, and never blocks."""

    _logs_absent_ranks = False

    def __init__(self, client: StoreClient, name: str) -> None:
        self._client = client
        self._name = name
        self._rank, self._world_size = client.rank, client.world_size
        self._base, self._round = "", 0
        self._has_left = False
        self._entered = client.submit(self._enter)

    def fail(self, error: str) -> None:
        """End the round, so that peers stop waiting and name this rank."""
        self._client.result(self._entered)
        self._client.call(self._decide, f"rank {self._rank} failed with {error}")

    def close(self) -> None:
        """Count this rank as having left, if it has not, as when a signal came on its way out. Does not wait."""
        self._client.submit(self._mark_left)

    def leave(self, timeout_s: float) -> str | None:
        """Wait for the other ranks. Returns what went wrong, or `None` if all of them came."""
        self._client.result(self._entered)
        self._client.call(self._mark_left)
        result = self._wait(self._world_size, timeout_s, ABSENT_TIMEOUT_S + self._client.poll_interval_s)
        return None if result == _ALL_LEFT else result

    def _key(self, part: str, rounds_ago: int = 0) -> str:
        return f"{self._base}/{self._round - rounds_ago}/{part}"

    def _enter(self, store: StoreConnection) -> None:
        name = quote(self._name, safe="", errors="replace")
        self._base = f"{current_attempt(store, self._client.rank_info)}/barrier/{name}"
        self._round = int(store.compare_set(f"{self._base}/round", "", "0"))
        self._mark(store, "entered", 1)

    def _mark_left(self, store: StoreConnection) -> None:
        if not self._has_left:
            self._has_left = True
            self._mark(store, "left", FINISHED)

    def _mark(self, store: StoreConnection, part: str, amount: int) -> None:
        store.append(self._key(part), f"{self._rank} ")
        store.add(self._key("count"), amount)

    def _poll(self, store: StoreConnection) -> tuple[str | None, int]:
        if int(store.peek(f"{self._base}/round")) != self._round:
            return store.peek(self._key("verdict")) or f"rank {self._rank} left long after the others", 0
        return None, store.add(self._key("count"), 0)

    def _conclude(self, store: StoreConnection, all_finished: bool) -> str:
        return self._decide(store, _ALL_LEFT if all_finished else self._missing(store))

    def _decide(self, store: StoreConnection, result: str) -> str:
        result = store.compare_set(self._key("verdict"), "", result)
        store.compare_set(f"{self._base}/round", str(self._round), str(self._round + 1))
        if self._round >= 2 and store.add(self._key("tidied"), 1) == 1:
            for part in ("entered", "left", "count", "verdict", "notice", "tidied"):
                store.delete(self._key(part, rounds_ago=2))
        return result

    def _missing(self, store: StoreConnection) -> str:
        entered, left = ({int(rank) for rank in store.peek(self._key(part)).split()} for part in ("entered", "left"))
        groups = {"did not enter": set(range(self._world_size)) - entered, "did not finish": entered - left}
        return " and ".join(f"{format_ranks(ranks)} {what}" for what, ranks in groups.items() if ranks) or _ALL_LEFT

    def _log_wait(self, store: StoreConnection) -> None:
        if store.add(self._key("notice"), 1) == 1:
            log.info("rank %d is waiting at barrier %r: so far %s", self._rank, self._name, self._missing(store))
