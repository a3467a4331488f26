"""Makes ranks agree on the timings that Inductor takes when a generated kernel first runs."""

import functools
import math
import os
import re
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .. import patch_table
from ..build import Build
from ..faults import users_code
from ..patches import Patches
from . import communication, conditions, device, winners, workshop
from .dropouts import Dropouts
from .modes import hiding_dispatch_modes
from .winners import Timing, Tuning, Verdict
from .workshop import Workshop


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.timings: dict[Any, Timing] = {}


_thread = _ThreadState()


def install(patches: Patches) -> None:
    patches.apply(patch_table.INDUCTOR_BENCH, _bench)
    patches.apply(patch_table.EXTRA_CANDIDATES, _add_candidates_unless_decided)


def _add_candidates_unless_decided(original: Callable[[Any], None], tuner: Any) -> None:
    """A rank that loads a kernel late finds the agreed winner in Inductor's own cache.

    Before torch 2.13 it then adds a smaller variant and tunes again, alone.
    """
    if (getattr(tuner, "autotune_cache_info", None) or {}).get("autotune_cache_state") != "hit":
        original(tuner)


def _bench(original: Callable[..., Any], tuner: Any, launcher: Any, /, *args: Any, **kwargs: Any) -> Any:
    shop = workshop.sharing()
    # The subclass, and the profiler, time a kernel to report on it and not to choose.
    if shop and type(tuner).__name__ == "CachingAutotuner" and not kwargs.get("with_profiler"):
        with shop.faults.shield("sharing Inductor's autotuning", "this rank tunes for itself"):
            if launcher not in _thread.timings and not device.is_capturing() and _is_shared(shop, tuner, args):
                # Coordinate descent tries one new launcher at a time.
                launchers = list(tuner.launchers) if launcher in tuner.launchers else [launcher]
                time_one = functools.partial(_time, original, tuner, args, kwargs)
                _thread.timings = _agree(shop, tuner, launchers, args, time_one)
            if launcher in _thread.timings:
                return _thread.timings.pop(launcher)
    return original(tuner, launcher, *args, **kwargs)


def _is_shared(shop: Workshop, tuner: Any, args: tuple[Any, ...]) -> bool:
    if getattr(tuner, "inductor_meta", {}).get("force_disable_caches"):
        return False
    # A generated kernel may write to symmetric memory, but only one of the user's waits for other ranks.
    return not (tuner.custom_kernel and communication.why_known_to(shop.settings, _functions_of(tuner), args))


def _functions_of(tuner: Any) -> list[Any]:
    """A user's kernel and its helpers, which Inductor copies into one file. It numbers the kernel's name."""
    name = re.sub(r"_\d+$", "", tuner.fn.__name__)
    text = Path(tuner.filename).read_text() if tuner.filename and os.path.exists(tuner.filename) else tuner.fn.src
    return [SimpleNamespace(__name__=name, src=text.partition("@triton.jit")[2] or text)]


def _time(bench: Callable[..., Any], tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any], launcher: Any) -> Any:
    with users_code(), hiding_dispatch_modes():
        return bench(tuner, launcher, *args, **kwargs)


def _agree(
    shop: Workshop, tuner: Any, launchers: list[Any], args: tuple[Any, ...], time_one: Callable[[Any], Any]
) -> dict[Any, Timing]:
    def measure(build: Build) -> Verdict:
        # Inductor's timer counts a stalled host's time, and a scouting pass may have left candidates compiling.
        shop.pool.wait_until_idle(shop.supply.wait_timeout_s() / 4, build.progress)
        timings, dropouts = [math.inf] * len(launchers), Dropouts(tuner.fn.__name__, len(launchers))
        for index, launcher in enumerate(launchers):
            with dropouts.catching(index):
                timings[index] = time_one(launcher)
            build.progress()
        is_lasting = dropouts.are_lasting()
        dropouts.conclude(shop.faults, timings)
        return replace(Verdict.of(timings), is_lasting=is_lasting)

    like_work = (conditions.of_arguments(args), conditions.of_environment())
    tuning = Tuning(tuner.fn.__name__, len(launchers), _identity(tuner, launchers), like_work)
    verdict = winners.find(shop, tuning) or winners.agree(shop, tuning, measure)
    if not verdict.is_lasting:
        tuner.save_cache_hook = None  # Inductor would keep the winner in its own cache.
    return {launcher: verdict.timing(index) for index, launcher in enumerate(launchers)}


def _identity(tuner: Any, launchers: list[Any]) -> tuple[Any, ...]:
    """All that Inductor tells its tuners apart by. The generated file's hash would not do: it has the device index."""
    compiled_with = {name: value for name, value in tuner.triton_meta.items() if name not in ("device", "configs")}
    grid = {name: value for name, value in getattr(tuner, "inductor_meta", {}).items() if "grid" in name}
    # Where a launcher has its binary's name, that covers the kernel's helpers and their constants too.
    configs = [
        (each.config.kwargs, each.config.num_warps, each.config.num_stages, _binary_of(each)) for each in launchers
    ]
    return "inductor", tuner.fn.src, compiled_with, tuner.size_hints, grid, configs


def _binary_of(launcher: Any) -> str | None:
    binary = getattr(launcher, "__globals__", {}).get("bin")
    return getattr(launcher, "cache_hash", None) or getattr(binary, "hash", None)
