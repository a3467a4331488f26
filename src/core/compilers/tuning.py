"""Shares the work of `@triton.autotune` between ranks.

The hook is the tuner's `_bench`, which runs only for a key that has no winner yet, so a launch costs nothing more.
"""

import contextlib
import functools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from triton.runtime.autotuner import Autotuner

from ..log import log
from ..patches import Patches
from . import device, late, race, winners, workshop
from .candidates import Candidates, describe, jit_function_of, tuning_key
from .explain import untraced
from .winners import Timing, Verdict
from .workshop import Workshop


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.inside = False
        # The tuner asks for one timing after another. The first request decides them all.
        self.round: tuple[object, ...] | None = None
        self.timings: dict[str, list[Timing]] = {}


_thread = _ThreadState()


def why_unsupported() -> str | None:
    missing = [name for name in ("_bench", "prune_configs") if not hasattr(Autotuner, name)]
    return f"Triton's Autotuner has no {missing[0]}" if missing else None


def install(patches: Patches) -> None:
    def cover(tuner_class: Any) -> None:
        if patches.live and "_bench" in vars(tuner_class):
            patches.around(tuner_class, "_bench", _bench)
        for subclass in tuner_class.__subclasses__():
            cover(subclass)

    def on_subclass(tuner_class: Any, /, **kwargs: Any) -> None:
        super(Autotuner, tuner_class).__init_subclass__(**kwargs)
        cover(tuner_class)

    cover(Autotuner)
    patches.set(Autotuner, "__init_subclass__", classmethod(on_subclass))
    if hasattr(Autotuner, "check_disk_cache"):
        patches.around(Autotuner, "check_disk_cache", _skip_disk_cache)


@contextlib.contextmanager
def scouting(shop: Workshop) -> Iterator[list[Callable[[], None]]]:
    """In the block, a tuner with no winner queues its candidates and launches any one that works.

    That choice is taken back at the end of the block. Gives a list that is empty if no such choice was made.
    """
    choices: list[Callable[[], None]] = []
    shop.provisional = choices
    try:
        yield choices
    finally:
        shop.provisional = None
        for take_back in choices:
            take_back()


def _skip_disk_cache(
    original: Callable[..., bool], tuner: Any, key: Any, configs: Any, bench: Callable[[], None]
) -> bool:
    """Triton's own cache has no checksums, ignores the GPU model, and would let a warm node keep a different winner."""
    if workshop.current() is None:
        return original(tuner, key, configs, bench)
    bench()
    return False


def _bench(original: Callable[..., Any], tuner: Any, /, *args: Any, config: Any, **meta: Any) -> Any:
    shop = workshop.current()
    if shop and not _thread.inside and not meta.get("warmup"):
        agreed = functools.partial(_agreed_timing, shop, original, tuner, args, meta, config)
        _thread.inside = True
        try:
            with shop.faults.shield("shared autotuning", "this rank tunes for itself"), late.muted():
                if (timing := untraced(lambda: agreed())()) is not None:
                    return timing
        finally:
            _thread.inside = False
    return original(tuner, *args, config=config, **meta)


def _agreed_timing(
    shop: Workshop, bench: Callable[..., Any], tuner: Any, args: tuple[Any, ...], meta: dict[str, Any], config: Any
) -> Timing | None:
    if jit_function_of(tuner) is None:
        return None
    key, wanted = tuning_key(tuner, meta), describe(config)
    this_round = (id(tuner), key, shop.provisional is None)
    if _thread.round != this_round or not _thread.timings.get(wanted):
        _thread.round = None
        configs = list(tuner.prune_configs(meta))
        if wanted not in map(describe, configs):  # A subclass with a search of its own: agree on each timing it takes.
            configs = [config]
        candidates = Candidates(shop, tuner, bench, args, meta, configs)
        if (verdict := _decide(shop, candidates, key)) is None:
            return None
        _thread.round, _thread.timings = this_round, defaultdict(list)
        for index, each in enumerate(configs):
            _thread.timings[describe(each)].append(verdict.timing(index))
    return _thread.timings[wanted].pop(0)


def _decide(shop: Workshop, candidates: Candidates, key: dict[str, str]) -> Verdict | None:
    count, item = len(candidates.configs), candidates.verdict_item
    entry = shop.supply.find(item)
    timed_here = False

    def measure(build: Any) -> Verdict:
        nonlocal timed_here
        timed_here = True
        return race.run(candidates, build)

    if entry:
        verdict = Verdict.read(entry, count)
    elif device.is_capturing():
        return None
    else:
        if shop.settings.share_work or (shop.provisional is not None and shop.rank() == 0):
            candidates.queue()
        if shop.provisional is not None and (choice := _scout(candidates, shop.provisional)):
            return choice
        try:
            verdict = winners.agree(shop.supply, item, count, measure)
        finally:
            candidates.withdraw()
    is_new = entry is None or shop.supply.is_from_this_job(entry)
    late.note(shop, f"tuned kernel {candidates.name}", key, is_new=is_new, speak=timed_here)
    if timed_here or candidates.fits(verdict.winner):
        return verdict
    # The tuner's key need not cover every argument that decides what fits the GPU.
    log.warning("the agreed winner of %s does not fit this rank's arguments, so it tunes for itself", candidates.name)
    shop.supply.tally.add("fallbacks")
    return race.run(candidates, None)


def _scout(candidates: Candidates, provisional: list[Callable[[], None]]) -> Verdict | None:
    """A stand-in verdict for the candidate that is quickest to compile."""
    tuner = candidates.tuner
    # A tuner with a cache of its own kind, or a search of its own, may keep a choice where we cannot take it back.
    if type(tuner.cache) is not dict or len(candidates.configs) == 1:
        return None
    for index in reversed(candidates.slowest_first()):
        if candidates.fits(index):
            provisional.append(functools.partial(_forget_new_keys, tuner, set(tuner.cache)))
            return Verdict(
                index, [[0.0 if other == index else math.inf] * 3 for other in range(len(candidates.configs))]
            )
    return None


def _forget_new_keys(tuner: Any, known: set[Any]) -> None:
    for key in tuner.cache.keys() - known:
        del tuner.cache[key]
