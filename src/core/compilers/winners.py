"""Agrees on the result of one autotuning, for Triton's tuner and Inductor's alike.

Every rank's tuner goes on to run its own loop, and is fed the agreed timings, so it picks the agreed winner and runs
its own hooks as it always does. A verdict is an entry with one file::

    winner.json    {"format": 1, "winner": <index>, "timings": [<for each candidate, as its timer gave it>, ...]}
"""

import hashlib
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..build import Build
from ..cache.node import Entry
from ..errors import DamagedEntryError
from ..faults import users_code
from ..items import Item, Kind
from ..log import printable
from ..supply import Supply
from . import device

FORMAT = 1
FILE = "winner.json"

Timing = float | list[float]


@dataclass(frozen=True)
class Verdict:
    winner: int
    timings: Sequence[Timing]

    @classmethod
    def of(cls, timings: Sequence[Any], among: Sequence[int] | None = None) -> "Verdict":
        plain = [[float(part) for part in t] if isinstance(t, list | tuple) else float(t) for t in timings]
        return cls(min(among or range(len(plain)), key=lambda index: _parts(plain[index])), plain)

    @classmethod
    def read(cls, entry: Entry, candidates: int) -> "Verdict":
        fields = json.loads(entry.files[FILE])
        if fields["format"] != FORMAT or not 0 <= fields["winner"] < candidates == len(fields["timings"]):
            raise DamagedEntryError(f"{entry.folder} is not a verdict on {candidates} candidates in format {FORMAT}")
        return cls(fields["winner"], fields["timings"])

    def files(self) -> dict[str, bytes]:
        return {FILE: json.dumps({"format": FORMAT, "winner": self.winner, "timings": self.timings}).encode()}

    def timing(self, index: int) -> Timing:
        """As measured, except that a loser's brief timing is never below the winner's full one."""
        own, best = self.timings[index], median(self.timings[self.winner])
        if index == self.winner or median(own) > best:
            return own
        above = math.nextafter(best, math.inf)
        return [above, *own[1:]] if isinstance(own, list) else above


def median(timing: Any) -> float:
    return float(_parts(timing)[0])


def _parts(timing: Any) -> list[float]:
    return list(timing) if isinstance(timing, list | tuple) else [timing]


def item_for(kernel: str, *identity: object) -> Item:
    digest = hashlib.sha256(stable((FORMAT, device.model(), identity)).encode()).hexdigest()
    return Item(f"winner-{digest[:40]}", f"the tuning of {printable(kernel)}", Kind.WINNER)


def agree(supply: Supply, item: Item, candidates: int, measure: Callable[[Build], Verdict]) -> Verdict:
    """The job's verdict. `measure` runs on the one rank that gets to time the candidates."""
    # Timing synchronises. A pending receive from a rank that then waited for our verdict would deadlock us.
    outcome = supply.obtain(item, before_claim=_synchronize)
    if isinstance(outcome, Build):
        build = outcome
        try:
            outcome = build.finish(measure(build).files())
        except BaseException as error:
            build.abandon(error)
            raise
    return Verdict.read(outcome, candidates)


def _synchronize() -> None:
    with users_code():  # This is where an earlier kernel's fault surfaces.
        device.synchronize()


def stable(value: Any) -> str:
    """Text that is the same for equal values in every process."""
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(f"{stable(key)}: {stable(part)}" for key, part in value.items())) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(stable, value))) + "}"
    if isinstance(value, list | tuple):
        return "(" + ", ".join(map(stable, value)) + ")"
    if hasattr(value, "data_ptr"):
        return f"tensor{tuple(getattr(value, 'shape', ()))}"
    return repr(value) if isinstance(value, str) else re.sub(r" at 0x[0-9a-f]+", "", repr(value))
