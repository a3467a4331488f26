"""Agrees on which archived graphs a job uses: those that every rank has fetched and found intact.

A result is written once, with `compare_set`. It is "yes" only after every rank has said so. Until then any rank can
make it "no", so no rank depends on another to go on.
"""

import json
from collections.abc import Callable, Sequence

from ..distributed.store import StoreClient, StoreConnection

Source = tuple[str, int]  # A pack's path and size.
_RANKS_PER_KEY = 32


class GraphVote:
    """One rank's part in the vote on each generation of graphs."""

    def __init__(self, client: StoreClient, prefix: str) -> None:
        self._client, self._prefix = client, f"{prefix}/graphs"
        self._rank, self._world_size = client.rank, client.world_size

    def agree_on_name(self, name: str) -> str:
        return self._client.compare_set(f"{self._prefix}/name", "", name)

    def propose(self, sources: Sequence[Sequence[Source]]) -> None:
        """Rank 0 tells each rank which pack has its graphs, for each generation."""
        for first in range(0, self._world_size, _RANKS_PER_KEY):
            text = json.dumps(sources[first : first + _RANKS_PER_KEY])
            self._client.set(f"{self._prefix}/proposal/{first}", text)

    def proposal(self, stop: Callable[[], bool]) -> list[Source]:
        offset = self._rank % _RANKS_PER_KEY
        for _ in self._client.polls(stop):
            if text := self._client.peek(f"{self._prefix}/proposal/{self._rank - offset}"):
                return [(str(path), int(size)) for path, size in json.loads(text)[offset]]
            if stop() or self._is_cancelled():
                break
        return []

    def cast(self, number: int, *, yes: bool) -> None:
        if not yes or self._client.add(f"{self._prefix}/yes/{number}", 1) == self._world_size:
            self._decide(number, "yes" if yes else "no")

    def cancel(self) -> None:
        """Say that this rank will not vote, or no longer. Does not wait."""
        self._client.submit(StoreConnection.set, f"{self._prefix}/void", "1")

    def is_accepted(self, number: int, deadline: float) -> bool:
        polls, result = self._client.polls(), ""
        while not result:
            now, result = next(polls), self._client.peek(f"{self._prefix}/verdict/{number}")
            if not result and (now >= deadline or self._is_cancelled()):
                result = self._decide(number, "no")
        return result == "yes"

    def report_new_graph(self) -> None:
        """One rank's new graph makes all ranks write theirs, since a generation needs them all. Does not wait."""
        self._client.submit(StoreConnection.set, f"{self._prefix}/learnt", "1")

    def any_new_graph(self) -> bool:
        return bool(self._client.peek(f"{self._prefix}/learnt"))

    def _decide(self, number: int, result: str) -> str:
        return self._client.compare_set(f"{self._prefix}/verdict/{number}", "", result)

    def _is_cancelled(self) -> bool:
        return bool(self._client.peek(f"{self._prefix}/void"))
