"""Makes ranks agree on the timings that Inductor takes when a generated kernel first runs."""

import functools
import math
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..faults import users_code
from ..patches import Patches
from ..supply import Build
from . import device, winners, workshop
from .dropouts import Dropouts
from .winners import Timing, Verdict
from .workshop import Workshop

MODULES = ("torch._inductor.runtime.triton_heuristics", "torch._inductor.triton_heuristics")


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.timings: dict[Any, Timing] = {}


_thread = _ThreadState()


def install(patches: Patches) -> None:
    def patch(module: ModuleType) -> None:
        if hasattr(getattr(module, "CachingAutotuner", None), "bench"):
            patches.around(module.CachingAutotuner, "bench", _bench)
            if hasattr(module.CachingAutotuner, "_dynamic_scale_rblock"):
                patches.around(module.CachingAutotuner, "_dynamic_scale_rblock", _add_candidates_unless_decided)

    for name in MODULES:
        patches.on_import(name, patch)


def _add_candidates_unless_decided(original: Callable[[Any], None], tuner: Any) -> None:
    """A rank that loads a kernel late finds the agreed winner in Inductor's own cache.

    Before torch 2.13 it then adds a smaller variant and tunes again, alone.
    """
    if (getattr(tuner, "autotune_cache_info", None) or {}).get("autotune_cache_state") != "hit":
        original(tuner)


def _bench(original: Callable[..., Any], tuner: Any, launcher: Any, /, *args: Any, **kwargs: Any) -> Any:
    shop = workshop.current()
    # The subclass, and the profiler, time a kernel to report on it and not to choose.
    if shop and type(tuner).__name__ == "CachingAutotuner" and not kwargs.get("with_profiler"):
        with shop.faults.shield("sharing Inductor's autotuning", "this rank tunes for itself"):
            if launcher not in _thread.timings and not device.is_capturing():
                # Coordinate descent tries one new launcher at a time.
                launchers = list(tuner.launchers) if launcher in tuner.launchers else [launcher]
                time_one = functools.partial(_time, original, tuner, args, kwargs)
                _thread.timings = _agree(shop, tuner, launchers, time_one)
            if launcher in _thread.timings:
                return _thread.timings.pop(launcher)
    return original(tuner, launcher, *args, **kwargs)


def _time(bench: Callable[..., Any], tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any], launcher: Any) -> Any:
    with users_code():
        return bench(tuner, launcher, *args, **kwargs)


def _agree(shop: Workshop, tuner: Any, launchers: list[Any], time_one: Callable[[Any], Any]) -> dict[Any, Timing]:
    def measure(build: Build) -> Verdict:
        # Inductor's timer counts a stalled host's time, and a scouting pass may have left candidates compiling.
        shop.pool.wait_until_idle(shop.supply.wait_timeout_s() / 4, build.progress)
        timings, dropouts = [math.inf] * len(launchers), Dropouts(tuner.fn.__name__, len(launchers))
        for index, launcher in enumerate(launchers):
            with dropouts.catching(index):
                timings[index] = time_one(launcher)
            build.progress()
        dropouts.conclude(shop.faults, timings)
        return Verdict.of(timings)

    # The generated file's own hash would not do, since the file holds the device index.
    configs = [(each.config.kwargs, each.config.num_warps, each.config.num_stages) for each in launchers]
    identity = (tuner.fn.src, tuner.triton_meta.get("signature"), tuner.size_hints, configs)
    item = winners.item_for(tuner.fn.__name__, "inductor", *identity)
    verdict = winners.agree(shop.supply, item, len(launchers), measure)
    return {launcher: verdict.timing(index) for index, launcher in enumerate(launchers)}
