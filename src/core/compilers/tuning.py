"""Shares the work of `@triton.autotune` between ranks.

The hook is the tuner's `_bench`, which runs only for a key that has no winner yet, so a launch costs nothing more.
"""

import contextlib
import functools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

from triton.runtime.autotuner import Autotuner

from .. import patch_table
from ..build import Build
from ..log import log
from ..patches import Patches
from . import device, late, race, winners, workshop
from .candidates import Candidates, describe, jit_function_of, tuning_key
from .communication import Communicates
from .explain import untraced
from .modes import hiding_dispatch_modes
from .winners import ON_EVERY_RANK, Timing, Tuning, Verdict
from .workshop import Workshop


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.inside = False
        # The tuner asks for one timing after another. The first request decides them all.
        self.round: tuple[object, ...] | None = None
        self.timings: dict[str, list[Timing | None]] = {}
        self.pruned: tuple[Any, Any] = (None, None)  # A tuner, and the configs that it is about to time.


_thread = _ThreadState()


def install(patches: Patches) -> None:
    def cover(base: Any, name: str, hook: Callable[..., Any]) -> None:
        if patches.live and name in vars(base):
            patches.around(base, name, hook)
        for subclass in base.__subclasses__():
            cover(subclass, name, hook)

    def on_subclass(subclass: Any, /, **kwargs: Any) -> None:
        super(Autotuner, subclass).__init_subclass__(**kwargs)
        cover(subclass, "_bench", _bench)
        cover(subclass, "prune_configs", _prune)

    patches.with_targets(patch_table.TUNER_BENCH, functools.partial(cover, hook=_bench))
    patches.with_targets(patch_table.TUNER_PRUNING, functools.partial(cover, hook=_prune))
    patches.with_targets(
        patch_table.TUNER_SUBCLASSES, lambda base, name: patches.set(base, name, classmethod(on_subclass))
    )
    patches.apply(patch_table.TUNER_DISK_CACHE, _skip_disk_cache)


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
    if workshop.sharing() is None:
        return original(tuner, key, configs, bench)
    bench()
    return False


def _prune(original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Remembers the result, so that the user's function need not be called again."""
    configs = None
    if (shop := workshop.current()) and shop.scouted_configs and args:
        with shop.faults.shield("looking up the warm-up's configs", "they are pruned again"):
            configs = shop.scouted_configs.pop((tuner, str(tuning_key(tuner, args[0]))), None)
    configs = configs or original(tuner, *args, **kwargs)
    _thread.pruned = tuner, configs
    return configs


def _bench(original: Callable[..., Any], tuner: Any, /, *args: Any, config: Any, **meta: Any) -> Any:
    if _thread.inside or meta.get("warmup") or not (shop := workshop.sharing()):
        return original(tuner, *args, config=config, **meta)
    agreed = functools.partial(_agreed_timing, shop, original, tuner, args, meta, config)
    _thread.inside = True
    try:
        with late.muted():
            with shop.faults.shield("shared autotuning", "this rank tunes for itself"):
                if (timing := untraced(lambda: agreed())()) is not None:
                    return timing
            return original(tuner, *args, config=config, **meta)
    finally:
        _thread.inside = False


def _agreed_timing(
    shop: Workshop, bench: Callable[..., Any], tuner: Any, args: tuple[Any, ...], meta: dict[str, Any], config: Any
) -> Timing | None:
    """`None` if this rank is to take the timing itself."""
    if jit_function_of(tuner) is None:
        return None
    key, wanted = tuning_key(tuner, meta), describe(config)
    this_round = (id(tuner), key, shop.provisional is None)
    if _thread.pruned[0] is tuner or _thread.round != this_round or not _thread.timings.get(wanted):
        _thread.round = None
        configs = _take_pruned(tuner)
        if wanted not in map(describe, configs):  # A subclass with a search of its own: agree on each timing it takes.
            configs = [config]
        with hiding_dispatch_modes():
            verdict = _decide(shop, Candidates(shop, tuner, bench, args, meta, configs), key)
        _thread.round, _thread.timings = this_round, defaultdict(list)
        for index, each in enumerate(configs):
            _thread.timings[describe(each)].append(None if verdict is ON_EVERY_RANK else verdict.timing(index))
    return _thread.timings[wanted].pop(0)


def _take_pruned(tuner: Any) -> list[Any]:
    (pruned_by, configs), _thread.pruned = _thread.pruned, (None, None)
    if pruned_by is tuner:
        return list(configs) if isinstance(configs, Collection) else []  # An iterator is the tuner's to use up.
    return [] if tuner.early_config_prune or tuner.perf_model else list(tuner.configs)


def _decide(shop: Workshop, candidates: Candidates, key: dict[str, str]) -> Verdict:
    if reason := candidates.why_on_every_rank():
        return _leave_to_every_rank(shop, candidates, reason)
    tuning = candidates.tuning
    for _ in candidates.configs:
        timed_here: list[Verdict] = []
        if not (verdict := _find(shop, tuning)):
            if device.is_capturing():
                return ON_EVERY_RANK
            _help_compile(shop, candidates, tuning)
            if shop.provisional is not None and (choice := _scout(shop, candidates, key)):
                return choice
            try:
                verdict = winners.agree(shop, tuning, functools.partial(_measure, candidates, timed_here))
            finally:
                candidates.withdraw()
        if verdict is ON_EVERY_RANK:
            return _leave_to_every_rank(shop, candidates, "its timer or a hook communicates")
        if tuning is candidates.tuning:
            late.note(shop, f"tuned kernel {candidates.name}", key, is_new=verdict.is_new, speak=bool(timed_here))
        if verdict.winner in (own.winner for own in timed_here) or candidates.fits(verdict.winner):
            return verdict
        # The tuner's key need not cover every argument that decides what fits the GPU.
        shop.faults.warn_once(
            (candidates.name, "does not fit"),
            f"the agreed winner of {candidates.name} does not fit this rank's arguments, so another is chosen "
            "for the ranks that it does not fit",
        )
        shop.supply.tally.add("fallbacks")
        tuning = tuning.next_round()
    return _measure(candidates, [], None)


def _find(shop: Workshop, tuning: Tuning) -> Verdict | None:
    verdict = winners.find(shop, tuning)
    # A rank that is a pass ahead may have found this out. The others make a provisional choice first, as it did.
    return None if verdict is ON_EVERY_RANK and shop.provisional is not None else verdict


def _help_compile(shop: Workshop, candidates: Candidates, tuning: Tuning) -> None:
    helps = shop.settings.share_work and (shop.rank() == 0 or shop.supply.enlist(tuning.agreed_item(0)))
    if helps or (shop.provisional is not None and shop.rank() == 0):
        candidates.queue()


def _measure(candidates: Candidates, results: list[Verdict], build: Build | None) -> Verdict:
    try:
        results.append(race.run(candidates, build))
    except Communicates:
        return ON_EVERY_RANK
    return results[-1]


def _leave_to_every_rank(shop: Workshop, candidates: Candidates, reason: str) -> Verdict:
    """The candidates are still compiled once, and before any is timed."""
    if shop.rank() == 0:
        _say_once(f"{candidates.name} is timed on every rank, as {reason}")
    if not device.is_capturing():
        _help_compile(shop, candidates, candidates.tuning)
        shop.pool.wait_until_idle(shop.supply.wait_timeout_s() / 4, lambda: None)
    return ON_EVERY_RANK


@functools.cache
def _say_once(message: str) -> None:
    log.info("%s", message)


def _scout(shop: Workshop, candidates: Candidates, key: dict[str, str]) -> Verdict | None:
    """A stand-in verdict for the candidate that is quickest to compile."""
    tuner = candidates.tuner
    # A tuner with a cache of its own kind, or a search of its own, may keep a choice where we cannot take it back.
    if type(tuner.cache) is not dict or len(candidates.configs) == 1:
        return None
    for index in reversed(candidates.slowest_first()):
        if candidates.fits(index):
            assert shop.provisional is not None
            shop.provisional.append(functools.partial(_forget_new_keys, tuner, set(tuner.cache)))
            shop.scouted_configs[tuner, str(key)] = candidates.configs
            return Verdict(
                index, [[0.0 if other == index else math.inf] * 3 for other in range(len(candidates.configs))]
            )
    return None


def _forget_new_keys(tuner: Any, known: set[Any]) -> None:
    for key in tuner.cache.keys() - known:
        del tuner.cache[key]
