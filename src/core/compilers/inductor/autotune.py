"""Makes ranks agree on the timings that Inductor takes when a generated kernel first runs."""

import contextlib
import functools
import math
import os
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ... import patch_table
from ...entries import Build
from ...patches import Patches
from ...utils.faults import user_code
from .. import device
from ..autotune import blocked, communication, conditions, results
from ..autotune.dispatch_modes import hiding_dispatch_modes
from ..autotune.failures import FailedCandidates
from ..autotune.results import ON_EVERY_RANK, AutotuneResult, Timing, Tuning
from ..context import CompileContext, sharing_context
from . import decisions
from .graphs import demand


class _ThreadState(threading.local):
    """What a timing on this thread is answered with, if not with a new agreement."""

    def __init__(self) -> None:
        self.timings: dict[Any, Timing | None] = {}  # Not yet asked for by Inductor. This rank times a `None`.
        self.fixed_timing: Timing | None = None


_thread = _ThreadState()


def install(patches: Patches) -> None:
    patches.apply(patch_table.INDUCTOR_BENCH, _bench)
    patches.apply(patch_table.EXTRA_CANDIDATES, _add_candidates_unless_decided)


def _add_candidates_unless_decided(original: Callable[[Any], None], tuner: Any) -> None:
    """Keep Inductor from adding a smaller variant to a kernel whose winner is cached.

    Before torch 2.13 a rank that loads the kernel late would do that, and then tune again alone.
    """
    if (getattr(tuner, "autotune_cache_info", None) or {}).get("autotune_cache_state") != "hit":
        original(tuner)


def _bench(original: Callable[..., Any], tuner: Any, launcher: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _thread.fixed_timing is not None:
        return _thread.fixed_timing
    context = sharing_context()
    if not context or kwargs.get("with_profiler"):  # That times a kernel to report on it, and not to choose a config.
        return original(tuner, launcher, *args, **kwargs)
    with context.stats.span("timing_s"):
        with context.faults.guard("sharing Inductor's autotuning", "this rank tunes for itself"):
            if launcher not in _thread.timings and is_shared(context, tuner, args):
                # A search that has no hook of its own tries one new launcher at a time.
                launchers = list(tuner.launchers) if launcher in tuner.launchers else [launcher]
                _thread.timings = _agree(context, original, tuner, launchers, args, kwargs)
            if (timing := _thread.timings.pop(launcher, None)) is not None:
                return timing
        return original(tuner, launcher, *args, **kwargs)


@contextlib.contextmanager
def answering_with(timing: Timing) -> Iterator[None]:
    """In the block a launcher is not timed, and so not launched."""
    _thread.fixed_timing = timing
    try:
        yield
    finally:
        _thread.fixed_timing = None


def is_shared(context: CompileContext, tuner: Any, args: tuple[Any, ...]) -> bool:
    """Whether the job agrees on this tuner's timings. A `DebugAutotuner` takes them only to report them."""
    if type(tuner).__name__ != "CachingAutotuner" or decisions.is_measuring() or device.is_capturing():
        return False
    if getattr(tuner, "inductor_meta", {}).get("force_disable_caches"):
        return False
    if not tuner.custom_kernel:  # A generated kernel may write to symmetric memory, but never waits for other ranks.
        return True
    name = re.sub(r"_\d+$", "", tuner.fn.__name__)  # Inductor adds a number to the user's name.
    return not communication.why_needs_peers(context.settings, name, [_source_of(tuner.filename, tuner.fn.src)], args)


@functools.lru_cache(maxsize=64)
def _source_of(filename: str | None, kernel_source: str) -> str:
    """A user's kernel with its helpers, which Inductor copies into one file that is named after its content."""
    text = Path(filename).read_text() if filename and os.path.exists(filename) else kernel_source
    return text.partition("@triton.jit")[2] or text


def _agree(
    context: CompileContext, bench: Any, tuner: Any, launchers: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[Any, Timing | None]:
    timed: dict[Any, Timing] = {}

    def measure(build: Build) -> AutotuneResult:
        # A busy host skews Inductor's timer, and a warm-up pass may have left candidates compiling.
        context.queue.wait_until_idle(build.progress)
        failures = FailedCandidates(tuner.fn.__name__, len(launchers))
        report_work = demand.work_reporter(context)
        for index, launcher in enumerate(launchers):
            report_work()
            watch = blocked.watching(context, build) if tuner.custom_kernel else contextlib.nullcontext()
            try:
                with watch, failures.catching(index), user_code(), hiding_dispatch_modes():
                    timed[launcher] = bench(tuner, launcher, *args, **kwargs)
            except blocked.TimingBlocked:
                return ON_EVERY_RANK
            build.progress()
        timings = [timed.get(launcher, math.inf) for launcher in launchers]
        is_reusable = failures.are_deterministic()
        failures.raise_or_warn(context.faults, timings)
        return replace(AutotuneResult.from_timings(timings), is_reusable=is_reusable)

    tuning = tuning_of(tuner, launchers, args)
    with context.peers.without_grace():
        result = results.find(context, tuning) or results.agree(context, tuning, measure, idle_first=True)
    if result is ON_EVERY_RANK:
        return {launcher: timed.get(launcher) for launcher in launchers}
    if not result.is_reusable:
        tuner.save_cache_hook = None  # Inductor would keep the winner in its own cache.
    return {launcher: result.timing(index) for index, launcher in enumerate(launchers)}


def tuning_of(tuner: Any, launchers: list[Any], args: tuple[Any, ...]) -> Tuning:
    reuse_conditions = (conditions.of_arguments(args), conditions.of_environment())
    load = conditions.load_of(args)
    return Tuning(tuner.fn.__name__, len(launchers), _identity(tuner, launchers), reuse_conditions, load)


def _identity(tuner: Any, launchers: list[Any]) -> tuple[Any, ...]:
    """All that Inductor tells its tuners apart by. The generated file's hash would not do: it has the device index."""
    compiled_with = {name: value for name, value in tuner.triton_meta.items() if name not in ("device", "configs")}
    grid = {name: value for name, value in getattr(tuner, "inductor_meta", {}).items() if "grid" in name}
    # A binary's hash, where the launcher has one, covers the kernel's helpers and their constants too.
    configs = [(one.config.kwargs, one.config.num_warps, one.config.num_stages, _binary_of(one)) for one in launchers]
    return "inductor", tuner.fn.src, compiled_with, tuner.size_hints, grid, configs


def _binary_of(launcher: Any) -> str | None:
    binary = getattr(launcher, "__globals__", {}).get("bin")
    return getattr(launcher, "cache_hash", None) or getattr(binary, "hash", None)
