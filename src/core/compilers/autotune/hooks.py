"""Shares the work of `@triton.autotune` between ranks.

The hook is the tuner's `_bench`, which runs only for a key that has no winner yet, so a launch costs nothing more.
"""

import contextlib
import functools
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

from triton.runtime.autotuner import Autotuner

from ... import patch_table
from ...entries import Build
from ...patches import Patches
from ...utils.log import log, printable
from .. import device
from ..context import CompileContext, current_context, sharing_context
from ..error_notes.explain import without_dynamo
from ..triton import compile_state, miss_reasons
from . import background, benchmark, kept_winners, results
from .blocked import TimingBlocked
from .candidates import Args, Candidates, Meta, describe_config, jit_function_of, tuning_key
from .copies import CannotCopy
from .dispatch_modes import hiding_dispatch_modes
from .results import ON_EVERY_RANK, AutotuneResult, Timing, Tuning


class _ThreadState(threading.local):
    """The tuning that this thread is in."""

    # The tuner asks for one config's timing at a time. The first request fills `timings` for all of them.
    round: tuple[object, ...] | None = None  # The tuner and key that `timings` belongs to.
    timings: dict[str, list[Timing | None]]
    pruned: tuple[Any, Any] = (None, None)  # A tuner, and the configs that it is about to time.


_thread = _ThreadState()
# How often each tuner has been given a winner for a key. It asks again only if the program has cleared its cache.
_winners_given: weakref.WeakKeyDictionary[Any, Counter[str]] = weakref.WeakKeyDictionary()


def install(patches: Patches, *, in_background: bool) -> None:
    def patch_with_subclasses(base: Any, name: str, hook: Callable[..., Any]) -> None:
        if patches.live and name in vars(base):
            patches.around(base, name, hook)
        for subclass in base.__subclasses__():
            patch_with_subclasses(subclass, name, hook)

    def on_subclass(subclass: Any, /, **kwargs: Any) -> None:
        super(Autotuner, subclass).__init_subclass__(**kwargs)
        patch_with_subclasses(subclass, "_bench", _bench)
        patch_with_subclasses(subclass, "prune_configs", _prune)

    patches.with_targets(patch_table.TUNER_BENCH, functools.partial(patch_with_subclasses, hook=_bench))
    patches.with_targets(patch_table.TUNER_PRUNING, functools.partial(patch_with_subclasses, hook=_prune))
    patches.with_targets(patch_table.TUNER_SUBCLASSES, functools.partial(patches.set, value=classmethod(on_subclass)))
    kept_winners.install(patches)
    if in_background:
        patches.apply(patch_table.TUNER_RUN, background.note_launch)


@contextlib.contextmanager
def deferred_tuning(context: CompileContext) -> Iterator[list[Callable[[], None]]]:
    """In the block, a tuner with no winner queues its candidates and launches any one that works.

    Those provisional choices are undone at the end of the block. Yields a list that is empty if there were none.
    """
    choices: list[Callable[[], None]] = []
    context.provisional = choices
    try:
        yield choices
    finally:
        context.provisional = None
        for undo in choices:
            undo()


def _prune(original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Records the pruned configs, so that the user's pruning function is called only once for a key."""
    configs = None
    if (context := current_context()) and context.pruned_configs and args:
        with context.faults.guard("looking up the warm-up's configs", "they are pruned again"):
            configs = context.pruned_configs.pop((tuner, str(tuning_key(tuner, args[0]))), None)
    configs = configs or original(tuner, *args, **kwargs)
    _thread.pruned = tuner, configs
    return configs


def _bench(original: Callable[..., Any], tuner: Any, /, *args: Any, config: Any, **meta: Any) -> Any:
    if compile_state.state.is_tuning or meta.get("warmup") or not (context := sharing_context()):
        return original(tuner, *args, config=config, **meta)
    agreed = functools.partial(_job_timing, context, original, tuner, args, meta, config)
    with compile_state.tuning():
        with context.faults.guard("shared autotuning", "this rank tunes for itself"), context.stats.span("compiling_s"):
            if (timing := without_dynamo(lambda: agreed())()) is not None:
                return timing
        kept_winners.note_stock_timing()
        with context.stats.span("timing_s"):
            return original(tuner, *args, config=config, **meta)


def _job_timing(context: CompileContext, bench: Any, tuner: Any, args: Args, meta: Meta, config: Any) -> Timing | None:
    """The job's timing of one config. `None` if this rank must time it itself."""
    if jit_function_of(tuner) is None:
        return None
    key, wanted = tuning_key(tuner, meta), describe_config(config)
    this_round = (id(tuner), key, context.provisional is None)
    if _thread.pruned[0] is tuner or _thread.round != this_round or not _thread.timings.get(wanted):
        _thread.round = None
        configs = _take_pruned(tuner)
        if wanted not in map(describe_config, configs):
            configs = [config]  # A subclass runs its own search, so ranks agree on each timing separately.
        with hiding_dispatch_modes():
            candidates = Candidates(context, tuner, bench, args, meta, configs)
            result = _decide(context, candidates, key, may_defer=True)
        _thread.round, _thread.timings = this_round, defaultdict(list)
        for index, each in enumerate(configs):
            # A blocked timing counts as this rank's own. Its peers may expect as many launches of it as they make.
            timing = candidates.timed.get(index) if result is ON_EVERY_RANK else result.timing(index)
            _thread.timings[describe_config(each)].append(timing)
    return _thread.timings[wanted].pop(0)


def _take_pruned(tuner: Any) -> list[Any]:
    (pruned_by, configs), _thread.pruned = _thread.pruned, (None, None)
    if pruned_by is tuner:
        return list(configs) if isinstance(configs, Collection) else []  # We must not consume an iterator.
    return [] if tuner.early_config_prune or tuner.perf_model else list(tuner.configs)


def _decide(context: CompileContext, candidates: Candidates, key: dict[str, str], *, may_defer: bool) -> AutotuneResult:
    """`may_defer` is false for a key that has been met before, and given a provisional config in the background."""
    if reason := candidates.why_on_every_rank:
        _note_not_plain(context, candidates, reason, should_log=context.rank == 0)
        return _tune_on_every_rank(context, candidates)
    given, name = _winners_given.setdefault(candidates.tuner, Counter()), results.stable_repr(candidates.identity)
    # On stock, a tuner whose winners Triton keeps on disk is not timed again.
    tuning = first = candidates.tuning(repeat=0 if kept_winners.is_keeping() else given[name])
    label = f"tuned kernel {candidates.name}"
    for _ in candidates.configs:
        timed_here: list[AutotuneResult] = []
        result = results.find(context, tuning)
        # ON_EVERY_RANK may come from a rank in the second warm-up pass. One in the first still chooses provisionally.
        if not result or (result is ON_EVERY_RANK and context.provisional is not None):
            if device.is_capturing():
                return ON_EVERY_RANK
            if may_defer and tuning is first and (choice := _tune_in_background(candidates, tuning)):
                miss_reasons.note_if_late(context, label, key, is_new=True, warn=context.rank == 0)
                return choice
            _help_compile(context, candidates, tuning)
            if may_defer and context.provisional is not None and (choice := _choose_provisionally(candidates, key)):
                return choice
            try:
                result = results.agree(context, tuning, functools.partial(_measure, candidates, timed_here))
            finally:
                candidates.cancel()
        if result is ON_EVERY_RANK:
            return _tune_on_every_rank(context, candidates)
        if may_defer and tuning is first:
            miss_reasons.note_if_late(context, label, key, is_new=result.is_new, warn=bool(timed_here))
        if result.winner in (own.winner for own in timed_here) or candidates.fits(result.winner):
            given[name] += 1
            return result
        # The tuner's key need not cover every argument that decides what fits the GPU.
        context.faults.warn_once(
            (candidates.name, "does not fit"),
            f"the agreed winner of {candidates.name} does not fit this rank's arguments, so another is chosen "
            "for the ranks that it does not fit",
        )
        context.stats.add("fallbacks")
        tuning = tuning.next_round()
    return ON_EVERY_RANK


def _tune_in_background(candidates: Candidates, tuning: Tuning) -> AutotuneResult | None:
    context = candidates.context
    if not (later := background.of(context)):
        return None
    tune_now = functools.partial(_tune_now, context, candidates.tuner, candidates.bench, candidates.configs)
    index = later.defer(candidates, tuning, without_dynamo(tune_now))
    return None if index is None else AutotuneResult.untimed(index, len(candidates.configs))


def _tune_now(context: CompileContext, tuner: Any, bench: Any, configs: list[Any], args: Args, meta: Meta) -> Any:
    """The winner of a tuning that waited in the background. Rank 0 may not come to it until its next step."""
    guard = context.faults.guard("timing a kernel's candidates", "this rank keeps its provisional config")
    with compile_state.tuning(), guard, hiding_dispatch_modes(), context.peers.without_grace():
        candidates = Candidates(context, tuner, bench, args, meta, configs)
        result = _decide(context, candidates, tuning_key(tuner, meta), may_defer=False)
        if result is not ON_EVERY_RANK:
            tuner.configs_timings = {config: result.timing(index) for index, config in enumerate(configs)}
            return configs[result.winner]
        context.faults.warn_once(
            (candidates.name, "provisional"),
            f"{candidates.name} keeps its provisional config, since one rank cannot time it alone. "
            "Name it in tune_on_every_rank.",
        )
    return None


def _help_compile(context: CompileContext, candidates: Candidates, tuning: Tuning) -> None:
    is_rank_0 = context.rank == 0
    helps = context.settings.share_work and (is_rank_0 or context.peers.should_help(tuning.agreed_key().name))
    if helps or (is_rank_0 and context.provisional is not None):
        candidates.queue()


def _measure(candidates: Candidates, measured: list[AutotuneResult], build: Build) -> AutotuneResult:
    try:
        measured.append(benchmark.run(candidates, build))
    except (CannotCopy, TimingBlocked) as reason:
        _note_not_plain(candidates.context, candidates, str(reason), should_log=True)
        return ON_EVERY_RANK
    return measured[-1]


def _tune_on_every_rank(context: CompileContext, candidates: Candidates) -> AutotuneResult:
    """Let each rank time the tuner itself. The candidates are still compiled once, and before any is timed."""
    if not device.is_capturing():
        _help_compile(context, candidates, Tuning(candidates.name, len(candidates.configs), candidates.identity))
        context.queue.wait_until_idle()
    return ON_EVERY_RANK


def _note_not_plain(context: CompileContext, candidates: Candidates, reason: str, *, should_log: bool) -> None:
    line = printable(f"{candidates.name} is timed on every rank, as {reason}")
    if line not in context.tuned_on_every_rank:
        context.tuned_on_every_rank.append(line)
        if should_log:
            log.info("%s", line)


def _choose_provisionally(candidates: Candidates, key: dict[str, str]) -> AutotuneResult | None:
    """A result that picks the candidate that is quickest to compile, without timing any."""
    tuner, context = candidates.tuner, candidates.context
    # A tuner with a custom cache class or a custom search may store its choice where we cannot undo it.
    if type(tuner.cache) is not dict or len(candidates.configs) == 1:
        return None
    if (index := candidates.quickest()) is None:
        return None
    assert context.provisional is not None
    context.provisional.append(functools.partial(_forget_next_key, tuner, set(tuner.cache)))
    context.pruned_configs[tuner, str(key)] = candidates.configs
    return AutotuneResult.untimed(index, len(candidates.configs))


def _forget_next_key(tuner: Any, known: set[Any]) -> None:
    """Later keys may have real winners, from a rank that was ahead of this one."""
    for key in [key for key in tuner.cache if key not in known][:1]:
        del tuner.cache[key]
