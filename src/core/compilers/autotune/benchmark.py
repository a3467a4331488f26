"""Finds the fastest candidate, on the one rank that times them."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...distributed.store import polls
from ...exchange.records import State
from ...shared_cache import Build
from ...utils.log import log
from .. import device
from . import timer
from .candidates import Candidates
from .failures import FailedCandidates
from .results import AutotuneResult, median

_MAX_FINALISTS = 4
_FINALIST_MARGIN = 1.25
# With more threads compiling, each launch waits so long for the GIL that it is quicker to let them finish.
_MAX_THREADS_WHILE_TIMING = 4


def run(candidates: Candidates, build: Build | None) -> AutotuneResult:
    started, timing_s = time.monotonic(), 0.0
    candidates.queue()
    timers = _quick_timers(candidates)
    timings: dict[int, Any] = {}
    failures = FailedCandidates(candidates.name, len(candidates.configs))

    def time_one(index: int, bench: timer.Bench | None) -> None:
        nonlocal timing_s
        before = time.monotonic()
        timings[index] = [math.inf] * 3  # As Triton marks a candidate that it drops.
        with failures.catching(index):
            timings[index] = candidates.time(index, bench)
        timing_s += time.monotonic() - before
        if build:
            build.progress()

    with candidates.without_side_effects():
        for index in _ready_candidates(candidates, build, overlap=bool(timers and timers.tolerates_load)):
            time_one(index, timers.brief if timers else None)
        finalists = _finalists(timings) if timers else []
        if timers and len(finalists) > 1:
            for index in finalists:
                time_one(index, timers.full)
    is_reusable = failures.are_deterministic()
    failures.raise_or_warn(candidates.context.faults, timings.values())
    finalists = [index for index in finalists if math.isfinite(median(timings[index]))]
    result = AutotuneResult.from_timings([timings[index] for index in sorted(timings)], finalists)
    log.debug(
        "%s: %d candidates in %.2f s, of which timing %.2f s; the winner takes %.4f ms with %s",
        *(candidates.name, len(timings), time.monotonic() - started, timing_s),
        *(median(timings[result.winner]), candidates.configs[result.winner]),
    )
    return replace(result, is_reusable=is_reusable)


def _quick_timers(candidates: Candidates) -> timer.Timers | None:
    """`None` if the tuner's own timer must be used, as when the user gave it a `do_bench`."""
    own = getattr(candidates.tuner, "do_bench", None)
    if own and candidates.context.settings.quick_tuning and own == device.driver().get_benchmarker():
        return timer.timers_for(own)
    return None


def _finalists(timings: dict[int, Any]) -> list[int]:
    ranked = sorted(timings, key=lambda index: (median(timings[index]), index))[:_MAX_FINALISTS]
    limit = _FINALIST_MARGIN * median(timings[ranked[0]])
    return sorted(index for index in ranked if median(timings[index]) <= limit < math.inf)


def _ready_candidates(candidates: Candidates, build: Build | None, *, overlap: bool) -> Iterator[int]:
    """Yields each candidate when it can be timed. Without `overlap` that is once all compiling here has ended."""
    pool, cache, keys = candidates.context.pool, candidates.context.cache, candidates.entry_keys
    waiting = list(keys)
    ready = [index for index in range(len(candidates.configs)) if index not in keys]
    requeued: set[int] = set()
    seen, progressed = None, time.monotonic()
    for now in polls(0.02):
        # Asked first: a task that ends in between would otherwise look as if no one had taken it.
        is_queued = [pool.is_pending(keys[index].name) for index in waiting]
        states = cache.states([keys[index] for index in waiting])
        for index, queued, state in list(zip(waiting, is_queued, states, strict=True)):
            if state is State.CLAIMED or (state is State.OPEN and queued):
                continue
            if state is State.OPEN and index not in requeued and candidates.context.membership.claims():
                requeued.add(index)  # Its owner has released it.
                candidates.queue_again(index)
            else:  # With no store we cannot see another local process's build. Timing then waits on its lock.
                waiting.remove(index)
                ready.append(index)
        if seen != (seen := (len(waiting), pool.finished)):
            progressed = now
            if build:
                build.progress()
        # Timing a stuck candidate goes through the usual wait, which names its owner and takes the work over.
        is_stuck = now - progressed > candidates.context.membership.wait_timeout_s() / 4
        if is_stuck or (pool.running <= _MAX_THREADS_WHILE_TIMING if overlap else not (waiting or pool.running)):
            yield from ready if overlap else sorted(ready)
            ready = []
            if is_stuck or not waiting:
                yield from waiting
                return
