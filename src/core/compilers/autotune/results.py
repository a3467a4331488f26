"""Agrees on the result of one autotuning, for Triton's tuner and Inductor's alike.

Every rank's tuner goes on to run its own loop, and is fed the agreed timings, so it picks the agreed winner and runs
its own hooks as it always does. A result is an entry with one file::

    winner.json    {"format": 1, "winner": <index>, "timings": [<for each candidate, as its timer gave it>, ...]}

It may also have the sizes that were timed, under "load". Coordinate descent has no list of candidates. Its result has
one timing, and the winner's values under "config".

A result has two keys. Ranks agree on it under `agreed_key`, which leaves out the problem size, as that may differ
between them. Those whose load is unlike the result's go on to agree under the key of the next group. It is kept for
later jobs under `stored_key`, which includes the size.
"""

import contextlib
import hashlib
import itertools
import json
import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...entries import Build, Entry, EntryKey, EntryKind, Files, State
from ...errors import DamagedEntryError
from ...utils.faults import user_code
from ...utils.log import printable
from .. import device
from ..context import CompileContext
from .conditions import Load, are_alike

FORMAT = 1
FILE = "winner.json"
IDLE_HEAD_START_S = 1.0
_GROUPS_BY_RATIO = 8  # Groups are found one after another, so past this many, ranks are grouped by class of size.
_STORE_AS = "store-as"  # A second file, within the job: the name under which each node stores the result.
_FOUND_FOR = "found-for"  # A third: the load of the rank that found a stored result, which may have none of its own.

Timing = float | list[float]


@dataclass(frozen=True)
class AutotuneResult:
    """The winner of one tuning, and the timings of all its candidates."""

    winner: int
    timings: Sequence[Timing]
    is_reusable: bool = True  # False if a candidate failed for a reason that a later job need not meet.
    is_new: bool = True  # False if this node had it from an earlier job.
    config: Mapping[str, int] | None = None
    load: Load = ()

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
        return cls(fields["winner"], fields["timings"], config=fields.get("config"), load=fields.get("load", ()))

    def files(self) -> dict[str, bytes]:
        fields = {"format": FORMAT, "winner": self.winner, "timings": self.timings}
        optional = {name: value for name, value in {"config": self.config, "load": self.load}.items() if value}
        return {FILE: json.dumps(fields | optional).encode()}

    def timing(self, index: int) -> Timing:
        """A candidate's timing, increased if necessary so that a briefly timed loser never beats the winner."""
        own, best = self.timings[index], median(self.timings[self.winner])
        if index == self.winner or median(own) > best:
            return own
        above = math.nextafter(best, math.inf)
        return [above, *own[1:]] if isinstance(own, list) else above


ON_EVERY_RANK = AutotuneResult(-1, (), is_reusable=False)  # One rank cannot time it alone.


@dataclass(frozen=True)
class Tuning:
    """Identifies one choice between candidates."""

    kernel: str
    candidates: int
    identity: object  # The ranks for which this is equal get one winner, if their loads are alike.
    conditions: object = ()  # A later job reuses the winner only if this is equal too.
    load: Load = ()
    repeat: int = 0  # How often the program has thrown this tuning's winner away, to have it timed again.

    def stored_key(self) -> EntryKey:
        return self._key(EntryKind.WINNER, self.conditions)

    def agreed_key(self, group: int = 0) -> EntryKey:
        return self._key(EntryKind.AGREEMENT, (self.repeat, group if group < _GROUPS_BY_RATIO else self.conditions))

    def is_served_by(self, files: Files, group: int) -> bool:
        """Whether the result of a group was timed on a load like this one."""
        result = AutotuneResult.read(files, self.candidates)
        timed = result.load or json.loads(files.get(_FOUND_FOR, b"[]"))
        # A rank's own stored result is always used, or it would publish that for every group.
        has_same_classes = group >= _GROUPS_BY_RATIO or files.get(_STORE_AS) == self.stored_key().name.encode()
        return result is ON_EVERY_RANK or has_same_classes or are_alike(timed, self.load)

    def next_round(self) -> "Tuning":
        """The tuning for those ranks on which this one's winner does not fit."""
        return replace(self, identity=(self.identity, "does not fit"))

    def _key(self, kind: EntryKind, more: object) -> EntryKey:
        digest = hashlib.sha256(stable_repr((FORMAT, device.model(), self.identity, more)).encode()).hexdigest()
        return EntryKey(f"winner-{digest[:40]}", f"the tuning of {printable(self.kernel)}", kind)


def median(timing: Any) -> float:
    return float(_parts(timing)[0])


def _parts(timing: Any) -> list[float]:
    return list(timing) if isinstance(timing, list | tuple) else [timing]


def find(context: CompileContext, tuning: Tuning) -> AutotuneResult | None:
    """The result that this job has agreed on, or that an earlier one stored. Never waits for a timing."""
    if not context.peers.are_connected():
        files = _stored(context, tuning)
        return _accept(context, tuning, files) if files else None
    for group in itertools.count():
        key = tuning.agreed_key(group)
        if entry := context.cache.get(key):
            files = entry.files
        elif files := _stored(context, tuning):
            files = context.peers.put(key, files).files
        else:
            break
        if tuning.is_served_by(files, group):
            return _accept(context, tuning, files)
    return None


def _stored(context: CompileContext, tuning: Tuning) -> Files | None:
    key = tuning.stored_key()
    entry = None if tuning.repeat else context.cache.get(key)
    if not entry:
        return None
    return {**entry.files, _STORE_AS: key.name.encode(), _FOUND_FOR: json.dumps(tuning.load).encode()}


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
    if not context.peers.are_connected():
        return _agree_within_node(context, tuning, measure)
    group = 0
    while True:
        with contextlib.ExitStack() as scope:
            key = tuning.agreed_key(group)
            claimed = _claim_if_idle(context, key, scope) if idle_first else None
            if idle_first and not claimed:
                before_waiting()
            # Rank 0 may never come to another group's tuning, or to a repeated one.
            with context.peers.without_grace() if group or tuning.repeat else contextlib.nullcontext():
                # Timing synchronises. A pending receive from a rank that then waited for our result would deadlock us.
                outcome = claimed or context.cache.get_or_claim(key, scope, before_claim=_synchronize)
            files = _measure_for_job(context, tuning, measure, outcome) if isinstance(outcome, Build) else outcome.files
        if tuning.is_served_by(files, group):
            return _accept(context, tuning, files)
        group += 1


def _measure_for_job(
    context: CompileContext, tuning: Tuning, measure: Callable[[Build], AutotuneResult], build: Build
) -> Files:
    """Returns the first publication, which is another rank's if that took the work over."""
    result = _measure(context, tuning, measure, build)
    name = {_STORE_AS: tuning.stored_key().name.encode()} if result.is_reusable else {}
    files = build.publish(result.files() | name).files
    if context.rank != 0 and _STORE_AS in files:
        context.cache.keep_for_later_jobs(_key_to_store(tuning, files), _as_stored(files))
    return files


def _agree_within_node(
    context: CompileContext, tuning: Tuning, measure: Callable[[Build], AutotuneResult]
) -> AutotuneResult:
    """With no store, the node's cache is all that its processes share."""
    key = tuning.stored_key()
    with contextlib.ExitStack() as scope:
        if tuning.repeat:
            outcome: Entry | Build = context.cache.rebuild(key, scope)
        else:
            outcome = context.cache.get_or_claim(key, scope, before_claim=_synchronize)
        if isinstance(outcome, Entry):
            return AutotuneResult.read(outcome.files, tuning.candidates)
        result = _measure(context, tuning, measure, outcome)
        if result.is_reusable:
            return AutotuneResult.read(outcome.publish(result.files()).files, tuning.candidates)
    context.stats.add(key.row.counter)
    return result


def _measure(
    context: CompileContext, tuning: Tuning, measure: Callable[[Build], AutotuneResult], build: Build
) -> AutotuneResult:
    context.measuring.add(build)
    try:
        result = measure(build)
    finally:
        context.measuring.discard(build)
    return result if result is ON_EVERY_RANK else replace(result, load=tuning.load)


def _claim_if_idle(context: CompileContext, entry_key: EntryKey, scope: contextlib.ExitStack) -> Build | None:
    deadline = time.monotonic() + IDLE_HEAD_START_S

    def may_claim() -> bool:
        return not context.queue.running or time.monotonic() > deadline

    for _ in context.peers.polls(may_claim):
        if context.cache.states([entry_key]) != [State.OPEN]:
            break
        if may_claim():
            _synchronize()
            return context.cache.try_claim(entry_key, scope)
    return None


def _accept(context: CompileContext, tuning: Tuning, files: Files) -> AutotuneResult:
    result = AutotuneResult.read(files, tuning.candidates)
    if _STORE_AS not in files:
        return result if result is ON_EVERY_RANK else replace(result, is_reusable=False)
    with context.faults.guard("storing a winner", "a later job tunes again"):
        entry = context.cache.replace(_key_to_store(tuning, files), _as_stored(files))
        return replace(result, is_new=context.cache.is_from_this_job(entry))
    return result


def _key_to_store(tuning: Tuning, files: Files) -> EntryKey:
    return replace(tuning.stored_key(), name=files[_STORE_AS].decode())


def _as_stored(files: Files) -> Files:
    return {name: data for name, data in files.items() if name not in (_STORE_AS, _FOUND_FOR)}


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
