"""Agrees on the result of one autotuning, for Triton's tuner and Inductor's alike.

Every rank's tuner goes on to run its own loop, and is fed the agreed timings, so it picks the agreed winner and runs
its own hooks as it always does. A verdict is an entry with one file::

    winner.json    {"format": 1, "winner": <index>, "timings": [<for each candidate, as its timer gave it>, ...]}

A verdict has two names. The ranks of a job agree on it under one that leaves out the size of their work, which may
differ between them. It is stored for later jobs under one that has it.
"""

import hashlib
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..build import Build
from ..cache.entry import Files
from ..errors import DamagedEntryError
from ..faults import users_code
from ..items import JOB_ONLY, Item, Kind
from ..log import printable
from . import device
from .workshop import Workshop

FORMAT = 1
FILE = "winner.json"
_STORE_AS = "store-as"  # A second file, within the job: the name under which each node stores the verdict.

Timing = float | list[float]


@dataclass(frozen=True)
class Verdict:
    winner: int
    timings: Sequence[Timing]
    is_lasting: bool = True  # False if a candidate failed for a reason that a later job need not meet.
    is_new: bool = True  # False if this node had it from an earlier job.

    @classmethod
    def of(cls, timings: Sequence[Any], among: Sequence[int] | None = None) -> "Verdict":
        plain = [[float(part) for part in t] if isinstance(t, list | tuple) else float(t) for t in timings]
        return cls(min(among or range(len(plain)), key=lambda index: _parts(plain[index])), plain)

    @classmethod
    def read(cls, files: Files, candidates: int) -> "Verdict":
        fields = json.loads(files[FILE])
        if fields["winner"] == ON_EVERY_RANK.winner:
            return ON_EVERY_RANK
        if fields["format"] != FORMAT or not 0 <= fields["winner"] < candidates == len(fields["timings"]):
            raise DamagedEntryError(
                f"{files[FILE]!r:.80} is not a verdict on {candidates} candidates in format {FORMAT}"
            )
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


ON_EVERY_RANK = Verdict(-1, (), is_lasting=False)  # No one rank can time the candidates.


@dataclass(frozen=True)
class Tuning:
    """One choice between candidates."""

    kernel: str
    candidates: int
    identity: object  # The ranks for which this is equal get one winner.
    conditions: object = ()  # A later job reuses the winner only if this is equal too.

    def stored_item(self) -> Item:
        return self._item("winner-", self.conditions)

    def agreed_item(self, attempt: int) -> Item:
        return self._item(JOB_ONLY, attempt)

    def next_round(self) -> "Tuning":
        """The choice of the ranks on which this one's winner does not fit."""
        return replace(self, identity=(self.identity, "does not fit"))

    def _item(self, prefix: str, more: object) -> Item:
        digest = hashlib.sha256(stable((FORMAT, device.model(), self.identity, more)).encode()).hexdigest()
        return Item(prefix + digest[:40], f"the tuning of {printable(self.kernel)}", Kind.WINNER)


def median(timing: Any) -> float:
    return float(_parts(timing)[0])


def _parts(timing: Any) -> list[float]:
    return list(timing) if isinstance(timing, list | tuple) else [timing]


def find(shop: Workshop, tuning: Tuning) -> Verdict | None:
    """The verdict that the job has, or that an earlier one stored. Never waits for a timing."""
    claims = shop.peers()
    if claims and (entry := shop.agreements.find(tuning.agreed_item(claims.attempt))):
        return _accept(shop, tuning, entry.files)
    if not (entry := shop.supply.find(stored := tuning.stored_item())):
        return None
    files: Files = {**entry.files, _STORE_AS: stored.name.encode()}
    if claims:
        files = shop.agreements.publish(tuning.agreed_item(claims.attempt), files)
    return _accept(shop, tuning, files)


def agree(shop: Workshop, tuning: Tuning, measure: Callable[[Build], Verdict]) -> Verdict:
    """The job's verdict, after `find` gave none. `measure` runs on the one rank that gets to time the candidates."""
    stored, claims = tuning.stored_item(), shop.peers()
    # With no store, the node's cache is all that its processes share.
    supply, item = (shop.agreements, tuning.agreed_item(claims.attempt)) if claims else (shop.supply, stored)
    # Timing synchronises. A pending receive from a rank that then waited for our verdict would deadlock us.
    outcome = supply.obtain(item, before_claim=_synchronize)
    if isinstance(build := outcome, Build):
        with build.abandoned_on_error():
            files = (verdict := measure(build)).files()
            if not (claims or verdict.is_lasting):
                build.abandon()
                supply.tally.add(Kind.WINNER.value)
                return verdict
            outcome = build.finish(
                files | {_STORE_AS: stored.name.encode()} if claims and verdict.is_lasting else files
            )
    assert not isinstance(outcome, Build)
    return _accept(shop, tuning, outcome.files) if claims else Verdict.read(outcome.files, tuning.candidates)


def _accept(shop: Workshop, tuning: Tuning, files: Files) -> Verdict:
    verdict = Verdict.read(files, tuning.candidates)
    if _STORE_AS not in files:
        return verdict if verdict is ON_EVERY_RANK else replace(verdict, is_lasting=False)
    item = replace(tuning.stored_item(), name=files[_STORE_AS].decode())
    with shop.faults.shield("storing a winner", "a later job tunes again"):
        entry = shop.supply.replace(item, {name: data for name, data in files.items() if name != _STORE_AS})
        return replace(verdict, is_new=shop.supply.is_from_this_job(entry))
    return verdict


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
