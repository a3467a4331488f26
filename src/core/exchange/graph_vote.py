"""Agrees on which archived graphs a job takes: those that every rank has fetched and found intact.

A verdict is written once, by compare-and-swap. It is "yes" only after every rank has said so, and any rank can make
it "no" before then, so no one need wait for anyone.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial

from .link import Keys, Link

Source = tuple[str, int]  # A pack's path and size.
_RANKS_PER_KEY = 32


class GraphVote:
    def __init__(self, link: Link, prefix: str) -> None:
        self._link, self._prefix = link, f"{prefix}/graphs"
        self._rank, self._world_size = link.seat.rank, link.seat.world_size

    def agree_on_name(self, name: str) -> str:
        return self._link.call(partial(Keys.swap, key=f"{self._prefix}/name", old="", new=name))

    def propose(self, sources: Sequence[Sequence[Source]]) -> None:
        """For each rank, where its section of each generation is."""
        for first in range(0, self._world_size, _RANKS_PER_KEY):
            text = json.dumps(sources[first : first + _RANKS_PER_KEY])
            self._link.call(partial(Keys.set, key=f"{self._prefix}/proposal/{first}", value=text))

    def proposal(self, stop: Callable[[], bool]) -> list[Source]:
        seat = self._rank % _RANKS_PER_KEY
        for _ in self._link.polls(stop):
            if text := self._link.call(partial(Keys.peek, key=f"{self._prefix}/proposal/{self._rank - seat}")):
                return [(str(path), int(size)) for path, size in json.loads(text)[seat]]
            if stop() or self._is_void():
                break
        return []

    def cast(self, number: int, *, yes: bool) -> None:
        tally = partial(Keys.add, key=f"{self._prefix}/yes/{number}", amount=1)
        if not yes or self._link.call(tally) == self._world_size:
            self._decide(number, "yes" if yes else "no")

    def abstain(self) -> None:
        """Say that this rank will not vote, or no longer. Does not wait."""
        self._link.submit(partial(Keys.set, key=f"{self._prefix}/void", value="1"))

    def is_carried(self, number: int, deadline: float) -> bool:
        for now in self._link.polls():
            verdict = self._link.call(partial(Keys.peek, key=f"{self._prefix}/verdict/{number}"))
            if not verdict and (now >= deadline or self._is_void()):
                verdict = self._decide(number, "no")
            if verdict:
                return verdict == "yes"
        raise AssertionError("polls() is endless")

    def say_learnt(self) -> None:
        """One rank's new graph makes all ranks write theirs, since a generation needs them all. Does not wait."""
        self._link.submit(partial(Keys.set, key=f"{self._prefix}/learnt", value="1"))

    def anyone_learnt(self) -> bool:
        return bool(self._link.call(partial(Keys.peek, key=f"{self._prefix}/learnt")))

    def _decide(self, number: int, verdict: str) -> str:
        return self._link.call(partial(Keys.swap, key=f"{self._prefix}/verdict/{number}", old="", new=verdict))

    def _is_void(self) -> bool:
        return bool(self._link.call(partial(Keys.peek, key=f"{self._prefix}/void")))
