"""Agrees on the result of one autotuning, for Triton's tuner and Inductor's alike.

Every rank's tuner goes on to run its own loop, and is fed the agreed timings, so it picks the agreed winner and runs
its own hooks as it always does. A result is an entry with one file::

    winner.json    {"format": 1, "winner": <index>, "timings": [<for each candidate, as its timer gave it>, ...]}

Coordinate descent has no list of candidates. Its result has one timing, and the winner's values under "config".

A result has two keys. Ranks agree on it under `agreed_key`, which leaves out the problem size, as that may differ
between them. It is kept for later jobs under `stored_key`, which includes the size.
"""

import contextlib
import hashlib
import json
import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...cache.entry import Files
from ...errors import DamagedEntryError
from ...exchange.claims import Claims
from ...exchange.records import State
from ...shared_cache import JOB_ONLY, Build, EntryKey, EntryKind
from ...utils.faults import user_code
from ...utils.log import printable
from .. import device
from ..context import CompileContext

FORMAT = 1
FILE = "winner.json"
IDLE_HEAD_START_S = 1.0
_STORE_AS = "store-as"  # A second file, within the job: the name under which each node stores the result.

Timing = float | list[float]


@dataclass(frozen=True)
class AutotuneResult:
    """The winner of one tuning, and the timings of all its candidates."""

    winner: int
    timings: Sequence[Timing]
    is_reusable: bool = True  # False if a candidate failed for a reason that a later job need not meet.
    is_new: bool = True  # False if this node had it from an earlier job.
    config: Mapping[str, int] | None = None

    @classmethod
    def from_timings(cls, timings: Sequence[Any], among: Sequence[int] | None = None) -> "AutotuneResult":
        plain = [[float(part) for part in t] if isinstance(t, list | tuple) else float(t) for t in timings]
        return cls(min(among or range(len(plain)), key=lambda index: _parts(plain[index])), plain)

    @classmethod
    def untimed(cls, winner: int, candidates: int) -> "AutotuneResult":
        """A provisional choice, which is neither published nor stored."""
        return cls(winner, [[0.0 if index == winner else math.inf] * 3 for index in range(candidates)])

    @classmethod
    def read(cls, files: Files, candidates: int) -> "AutotuneResult":
        fields = json.loads(data := files[FILE])
        if fields["winner"] == ON_EVERY_RANK.winner:
            return ON_EVERY_RANK
        if fields["format"] != FORMAT or not 0 <= fields["winner"] < candidates == len(fields["timings"]):
            raise DamagedEntryError(f"{data!r:.80} is not a verdict on {candidates} candidates in format {FORMAT}")
        return cls(fields["winner"], fields["timings"], config=fields.get("config"))

    def files(self) -> dict[str, bytes]:
        fields = {"format": FORMAT, "winner": self.winner, "timings": self.timings}
        return {FILE: json.dumps(fields | ({"config": self.config} if self.config else {})).encode()}

    def timing(self, index: int) -> Timing:
        """A candidate's timing, increased if necessary so that a briefly timed loser never beats the winner."""
        own, best = self.timings[index], median(self.timings[self.winner])
        if index == self.winner or median(own) > best:
            return own
        above = math.nextafter(best, math.inf)
        return [above, *own[1:]] if isinstance(own, list) else above


ON_EVERY_RANK = AutotuneResult(-1, (), is_reusable=False)  # Timing needs all ranks, so each times for itself.


@dataclass(frozen=True)
class Tuning:
    """Identifies one choice between candidates."""

    kernel: str
    candidates: int
    identity: object  # The ranks for which this is equal get one winner.
    conditions: object = ()  # A later job reuses the winner only if this is equal too.

    def stored_key(self) -> EntryKey:
        return self._key("winner-", self.conditions)

    def agreed_key(self, attempt: int) -> EntryKey:
        return self._key(JOB_ONLY, attempt)

    def next_round(self) -> "Tuning":
        """The tuning for those ranks on which this one's winner does not fit."""
        return replace(self, identity=(self.identity, "does not fit"))

    def _key(self, prefix: str, more: object) -> EntryKey:
        digest = hashlib.sha256(stable_repr((FORMAT, device.model(), self.identity, more)).encode()).hexdigest()
        return EntryKey(prefix + digest[:40], f"the tuning of {printable(self.kernel)}", EntryKind.WINNER)


def median(timing: Any) -> float:
    return float(_parts(timing)[0])


def _parts(timing: Any) -> list[float]:
    return list(timing) if isinstance(timing, list | tuple) else [timing]


def find(context: CompileContext, tuning: Tuning) -> AutotuneResult | None:
    """The result that this job has agreed on, or that an earlier one stored. Never waits for a timing."""
    claims = context.membership.claims()
    if claims and (entry := context.job_cache.get(tuning.agreed_key(claims.attempt))):
        return _accept(context, tuning, entry.files)
    if not (entry := context.cache.get(stored := tuning.stored_key())):
        return None
    files: Files = {**entry.files, _STORE_AS: stored.name.encode()}
    if claims:
        files = context.job_cache.publish(tuning.agreed_key(claims.attempt), files)
    return _accept(context, tuning, files)


def agree(
    context: CompileContext,
    tuning: Tuning,
    measure: Callable[[Build], AutotuneResult],
    *,
    idle_first: bool = False,
    before_waiting: Callable[[], object] = lambda: None,
) -> AutotuneResult:
    """The job's result, after `find` returned none. `measure` runs on the one rank that wins the claim.

    With `idle_first`, a rank that is compiling leaves the claim to one that is not, since a timing waits for its rank's
    compiles. Those that do not get it call `before_waiting`.
    """
    stored, claims = tuning.stored_key(), context.membership.claims()
    # With no store, the node's cache is all that its processes share.
    cache, entry_key = (context.job_cache, tuning.agreed_key(claims.attempt)) if claims else (context.cache, stored)
    claimed = None
    if claims and idle_first and not (claimed := _claim_if_idle(context, claims, entry_key)):
        before_waiting()
    # Timing synchronises. A pending receive from a rank that then waited for our result would deadlock us.
    outcome = claimed or cache.get_or_claim(entry_key, before_claim=_synchronize)
    if isinstance(build := outcome, Build):
        with build.abandoned_on_error(), contextlib.ExitStack() as stack:
            stack.callback(context.measuring.discard, build)
            context.measuring.add(build)
            files = (result := measure(build)).files()
            if not (claims or result.is_reusable):
                build.abandon()
                cache.stats.add(EntryKind.WINNER.value)
                return result
            if claims and result.is_reusable:
                files[_STORE_AS] = stored.name.encode()
            outcome = build.publish(files)
        is_archived = context.archive and not context.settings.archive_read_only
        if is_archived and context.membership.rank and _STORE_AS in outcome.files:
            context.cache.publish(stored, _as_stored(outcome.files))  # Rank 0 may never need it, and must archive it.
    assert not isinstance(outcome, Build)
    return _accept(context, tuning, outcome.files) if claims else AutotuneResult.read(outcome.files, tuning.candidates)


def _claim_if_idle(context: CompileContext, claims: Claims, entry_key: EntryKey) -> Build | None:
    deadline = time.monotonic() + IDLE_HEAD_START_S

    def may_claim() -> bool:
        return not context.pool.running or time.monotonic() > deadline

    for _ in claims.client.polls(may_claim):
        if context.job_cache.states([entry_key]) != [State.OPEN]:
            break
        if may_claim():
            _synchronize()
            return context.job_cache.try_claim(entry_key)
    return None


def _accept(context: CompileContext, tuning: Tuning, files: Files) -> AutotuneResult:
    result = AutotuneResult.read(files, tuning.candidates)
    if _STORE_AS not in files:
        return result if result is ON_EVERY_RANK else replace(result, is_reusable=False)
    entry_key = replace(tuning.stored_key(), name=files[_STORE_AS].decode())
    with context.faults.guard("storing a winner", "a later job tunes again"):
        entry = context.cache.replace(entry_key, _as_stored(files))
        return replace(result, is_new=context.cache.is_from_this_job(entry))
    return result


def _as_stored(files: Files) -> Files:
    return {name: data for name, data in files.items() if name != _STORE_AS}


def _synchronize() -> None:
    with user_code():  # This is where an earlier kernel's fault surfaces.
        device.synchronize()


def stable_repr(value: Any) -> str:
    """Text that is the same for equal values in every process."""
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(f"{stable_repr(key)}: {stable_repr(part)}" for key, part in value.items())) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(stable_repr, value))) + "}"
    if isinstance(value, list | tuple):
        return "(" + ", ".join(map(stable_repr, value)) + ")"
    if hasattr(value, "data_ptr"):
        return f"tensor{tuple(getattr(value, 'shape', ()))}"
    return repr(value) if isinstance(value, str) else re.sub(r" at 0x[0-9a-f]+", "", repr(value))
