"""Finds the fastest candidate, on the one rank that times them."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..build import Build
from ..exchange.link import polls
from ..exchange.records import State
from ..log import log
from . import device, timer
from .candidates import Candidates
from .dropouts import Dropouts
from .winners import Verdict, median

FINALISTS = 4
_CONTENDS_WITHIN = 1.25
# With more threads compiling, each launch waits so long for the GIL that it is quicker to let them finish.
_MOST_THREADS_WHILE_TIMING = 4


def run(candidates: Candidates, build: Build | None) -> Verdict:
    started, timing_s = time.monotonic(), 0.0
    candidates.queue()
    timers = _quick_timers(candidates)
    timings: dict[int, Any] = {}
    dropouts = Dropouts(candidates.name, len(candidates.configs))

    def time_one(index: int, bench: timer.Bench | None) -> None:
        nonlocal timing_s
        before = time.monotonic()
        timings[index] = [math.inf] * 3  # As Triton marks a candidate that it drops.
        with dropouts.catching(index):
            timings[index] = candidates.time(index, bench)
        timing_s += time.monotonic() - before
        if build:
            build.progress()

    with candidates.running_alone():
        for index in _as_compiled(candidates, build, overlap=bool(timers and timers.tolerates_load)):
            time_one(index, timers.brief if timers else None)
        finalists = _finalists(timings) if timers else None
        if timers and finalists and len(finalists) > 1:
            for index in finalists:
                time_one(index, timers.full)
    is_lasting = dropouts.are_lasting()
    dropouts.conclude(candidates.shop.faults, timings.values())
    finalists = [index for index in finalists or () if math.isfinite(median(timings[index]))]
    verdict = Verdict.of([timings[index] for index in sorted(timings)], finalists)
    log.debug(
        "%s: %d candidates in %.2f s, of which timing %.2f s; the winner takes %.4f ms with %s",
        *(candidates.name, len(timings), time.monotonic() - started, timing_s),
        *(median(timings[verdict.winner]), candidates.configs[verdict.winner]),
    )
    return replace(verdict, is_lasting=is_lasting)


def _quick_timers(candidates: Candidates) -> timer.Timers | None:
    """`None` if the tuner is to be timed its own way, as when the user gave it a `do_bench`."""
    own = getattr(candidates.tuner, "do_bench", None)
    if own and candidates.shop.settings.quick_tuning and own == device.driver().get_benchmarker():
        return timer.timers_for(own)
    return None


def _finalists(timings: dict[int, Any]) -> list[int]:
    ranked = sorted(timings, key=lambda index: (median(timings[index]), index))[:FINALISTS]
    limit = _CONTENDS_WITHIN * median(timings[ranked[0]])
    return sorted(index for index in ranked if median(timings[index]) <= limit < math.inf)


def _as_compiled(candidates: Candidates, build: Build | None, *, overlap: bool) -> Iterator[int]:
    """Yields each candidate when it can be timed. Without `overlap` that is once all compiling here has ended."""
    pool, supply, items = candidates.shop.pool, candidates.shop.supply, candidates.items
    waiting = list(items)
    ready = [index for index in range(len(candidates.configs)) if index not in items]
    retaken: set[int] = set()
    seen, progressed = None, time.monotonic()
    for now in polls(0.02):
        # Asked first: a task that ends in between would otherwise look as if no one had taken it.
        is_queued = [pool.holds(items[index].name) for index in waiting]
        states = supply.states([items[index] for index in waiting])
        for index, queued, state in list(zip(waiting, is_queued, states, strict=True)):
            if state is State.CLAIMED or (state is State.OPEN and queued):
                continue
            if state is State.OPEN and index not in retaken and candidates.shop.peers():
                retaken.add(index)  # Its owner has let it go.
                candidates.queue_again(index)
            else:  # With no store, a neighbour's build is invisible here, and the timing waits on its lock.
                waiting.remove(index)
                ready.append(index)
        if seen != (seen := (len(waiting), pool.finished)):
            progressed = now
            if build:
                build.progress()
        # Loading a stuck candidate then waits for its owner, names it, and takes the work over.
        is_stuck = now - progressed > supply.wait_timeout_s() / 4
        if is_stuck or (pool.running <= _MOST_THREADS_WHILE_TIMING if overlap else not (waiting or pool.running)):
            yield from ready if overlap else sorted(ready)
            ready = []
            if is_stuck or not waiting:
                yield from waiting
                return
