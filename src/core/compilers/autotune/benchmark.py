"""Finds the fastest candidate, on the one rank that times them."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ...entries import Build, State
from ...utils.log import log
from ...utils.polls import polls
from .. import device
from ..error_notes import explain
from . import drops, timer
from .blocked import watching
from .candidates import Candidates
from .drops import Drop, Reason
from .failures import FailedCandidates
from .results import AutotuneResult, median
from .tasks import short_text

_MAX_FINALISTS = 4
_FINALIST_MARGIN = 1.25
# With more threads compiling in the rank itself, each launch waits so long for the GIL that it is quicker to wait.
_MAX_THREADS_WHILE_TIMING = 4


def run(candidates: Candidates, build: Build) -> AutotuneResult:
    """Raises `CannotCopy` or `TimingBlocked` if this rank cannot time them alone."""
    started, timing_s = time.monotonic(), 0.0
    candidates.queue()
    candidates.build_launcher()
    time_on_copies = candidates.timer_on_copies()
    dropped: dict[int, Drop] = {}
    timings: dict[int, Any] = {}
    failures = FailedCandidates(candidates.name, len(candidates.configs))

    def time_one(index: int, bench: timer.Bench | None) -> None:
        nonlocal timing_s
        timings[index] = [math.inf] * 3  # As Triton marks a candidate that it drops.
        before = time.monotonic()
        span = candidates.context.stats.span("timing_s")
        with failures.catching(index), _watching_once_loaded(candidates, index, build), span:
            timings[index] = candidates.timed[index] = time_on_copies(index, bench)
        timing_s += time.monotonic() - before
        build.progress()

    timers = timer.timers_for(device.driver().get_benchmarker()) if candidates.has_quick_timer() else None
    wanted: Sequence[int] = range(len(candidates.configs))
    overlap = bool(timers and timers.tolerates_load)
    while wanted:
        for index, drop in _ready_candidates(candidates, wanted, build, overlap=overlap):
            # A candidate that is wanted in spite of a crash is compiled in the rank, as on stock.
            if drop and drop != dropped.get(index):
                dropped[index] = drop
            else:
                dropped.pop(index, None)
                time_one(index, timers.brief if timers else None)
        wanted = drops.worth_another_look(dropped, _best_kernel(candidates, timings)) if dropped else ()
        candidates.tasks().drops.take_back(wanted)
        if wanted:
            candidates.tasks().queue(wanted)
    finalists = _finalists(timings) if timers else []
    if timers and len(finalists) > 1:
        for index in finalists:
            time_one(index, timers.full)
    if crashed := [index for index, drop in dropped.items() if drop.reason is Reason.CRASHED]:
        _warn_of_crashes(candidates, crashed)
    is_reusable = failures.are_deterministic() and not crashed
    timings |= {index: [math.inf] * 3 for index in dropped}
    candidates.context.stats.add("dropped", len(dropped))
    failures.raise_or_warn(candidates.context.faults, timings.values())
    finalists = [index for index in finalists if math.isfinite(median(timings[index]))]
    result = AutotuneResult.from_timings([timings[index] for index in sorted(timings)], finalists)
    log.debug(
        "%s: %d candidates, %d of them dropped, in %.2f s, of which timing %.2f s; the winner takes %.4f ms with %s",
        *(candidates.name, len(timings), len(dropped), time.monotonic() - started, timing_s),
        *(median(timings[result.winner]), candidates.configs[result.winner]),
    )
    return replace(result, is_reusable=is_reusable)


def _watching_once_loaded(candidates: Candidates, index: int, build: Build) -> contextlib.AbstractContextManager[None]:
    """A compile may take long, and must not look like a blocked timing."""
    try:
        candidates.load(index)
    except Exception as error:
        if not explain.is_droppable(error):
            raise
        explain.explain(error)
        explain.set_config(error, short_text(candidates.configs[index]))  # Triton 2.3's kernel does not know it.
        return contextlib.nullcontext()  # Triton's timing meets the error again, and may drop the candidate.
    return watching(candidates.context, build)


def _best_kernel(candidates: Candidates, timings: dict[int, Any]) -> Any:
    working = [index for index in timings if math.isfinite(median(timings[index]))]
    return candidates.load(min(working, key=lambda index: median(timings[index]))) if working else None


def _warn_of_crashes(candidates: Candidates, crashed: list[int]) -> None:
    candidates.context.faults.warn_once(
        (candidates.name, "crashed"),
        f"the compiler crashed or was killed on {len(crashed)} of the {len(candidates.configs)} autotune candidates "
        f"of {candidates.name}, and the rest were timed. The first is {candidates.configs[min(crashed)]}",
    )


def _finalists(timings: dict[int, Any]) -> list[int]:
    ranked = sorted(timings, key=lambda index: (median(timings[index]), index))[:_MAX_FINALISTS]
    limit = _FINALIST_MARGIN * median(timings[ranked[0]])
    return sorted(index for index in ranked if median(timings[index]) <= limit < math.inf)


def _ready_candidates(
    candidates: Candidates, indices: Sequence[int], build: Build, *, overlap: bool
) -> Iterator[tuple[int, Drop | None]]:
    """Yields each candidate once it is dropped or can be timed. Without `overlap`, timing waits for all compiling."""
    context, tasks = candidates.context, candidates.tasks()
    queue, keys = context.queue, tasks.keys
    waiting = [index for index in keys if index in indices]
    ready = [index for index in indices if index not in keys]
    requeued: set[int] = set()
    seen, progressed = None, time.monotonic()
    for now in polls(0.02):
        # Asked first: a task that ends in between would otherwise look as if no one had taken it.
        is_queued = list(map(tasks.is_pending, waiting))
        states = context.cache.states([keys[index] for index in waiting])
        for index, queued, state in list(zip(waiting, is_queued, states, strict=True)):
            if state is State.CLAIMED or (state is State.OPEN and queued):
                continue
            if state is State.OPEN and (drop := tasks.drops.find([index]).get(index)):
                waiting.remove(index)
                yield index, drop
            elif state is State.OPEN and index not in requeued and context.peers.are_connected():
                requeued.add(index)  # The rank that took it has ended or released it, or has yet to claim it.
                tasks.queue([index])
            else:  # With no store we cannot see another local process's build. Timing then waits on its lock.
                waiting.remove(index)
                ready.append(index)
        if seen != (seen := (len(waiting), queue.finished)):
            progressed = now
            build.progress()
        # Timing a stuck candidate goes through the usual wait, which names its owner and takes the work over.
        is_stuck = now - progressed > context.peers.wait_timeout_s() / 4
        in_this_process = queue.running - context.workers.running
        if is_stuck or (in_this_process <= _MAX_THREADS_WHILE_TIMING if overlap else not (waiting or queue.running)):
            yield from ((index, None) for index in (ready if overlap else sorted(ready)))
            ready = []
            if is_stuck or not waiting:
                yield from ((index, None) for index in waiting)
                return
