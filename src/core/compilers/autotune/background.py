"""`background_tuning`: tuners launch a provisional config while their candidates compile beside the training steps.

A thread finds out when a tuning's candidates are ready. The timing itself is left to the next launch with that key,
which has the arguments, and runs on the thread that the program launches from.
"""

import functools
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from ...exchange.records import State
from ...utils.log import log
from ...utils.text import plural
from .. import device
from ..context import CompileContext, sharing_context
from ..pool.threads import CompileThreadPool, Task
from ..versions import triton_version
from .candidates import Args, Candidates, Meta
from .results import Tuning
from .tasks import ended_note

TuneNow = Callable[[Args, Meta], Any]  # Returns the winning config, or `None` if the provisional one must stay.

_POLL_S = 0.1
_UNUSED_S = 30.0  # The log line does not wait longer than this for a key that is ready to be launched again.
# A task's own Python takes the GIL from the step, so tasks are started at a pace that holds it to this share.
_GIL_SHARE = 1 / 3
_SHORTEST_PAUSE_S = 0.02


@dataclass(eq=False)
class _Pending:
    """A key that has a provisional config."""

    config: Any
    tuning: Tuning
    tune_now: TuneNow
    kernels: list[str]  # Those whose compiles are not yet known to have ended.
    needs_idle_pool: bool  # Its timer would count the stalls of a busy host.
    progressed_at: float = field(default_factory=time.monotonic)
    is_ready: bool = False


class _ProvisionalCache(dict[Any, Any]):
    """Stands in for a tuner's `cache` while that has provisional configs.

    Deleting a key would make Triton tune again, but also run its reset hook on the arguments of a later launch.
    """

    def __init__(self, background: "BackgroundTuning", tuner: Any) -> None:
        super().__init__(tuner.cache)
        self.pending: dict[Any, _Pending] = {}
        self.tuner, self.original, self._background = tuner, tuner.cache, background

    def __contains__(self, key: object) -> bool:
        if key in self.pending:
            self._background.before_launch(self, key, sys._getframe(1))
        return super().__contains__(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({key: config for key, config in self.items() if key not in self.pending},)

    def put_back(self) -> None:
        if self.tuner.cache is self:
            self.original.update(self)
            for key in self.original.keys() - self.keys():
                del self.original[key]
            self.tuner.cache = self.original


class BackgroundTuning:
    """A rank's pending tunings, the pool that compiles for them, and the thread that watches them."""

    def __init__(self, context: CompileContext) -> None:
        self.context = context
        self._pool = CompileThreadPool(self._pool_size, context.stats)
        self._caches: list[_ProvisionalCache] = []
        self._lock, self._pace_lock = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._next_task_at = self._began_at = self._last_winner_at = 0.0
        self._winners = 0
        context.on_close.callback(self._close)

    def defer(self, candidates: Candidates, tuning: Tuning, tune_now: TuneNow) -> int | None:
        """Queue the candidates, and return the one to launch meanwhile. `None` if the tuner must be tuned at once."""
        tuner = candidates.tuner
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        launch = next((frame for frame in frames if _is_launch_of(tuner, frame)), None)
        if not launch or type(tuner.cache) not in (dict, _ProvisionalCache) or len(candidates.configs) == 1:
            return None
        # A later launch cannot be timed in place: that would reset its arguments, where stock does not.
        if not candidates.can_be_copied() or (index := candidates.quickest()) is None:
            return None
        tasks = candidates.tasks().for_background()
        if self._should_help(tuning):
            self._pool.submit({name: functools.partial(self._paced, task) for name, task in tasks.items()})
        config, is_quick = candidates.configs[index], candidates.has_quick_timer()
        self._add(tuner, launch.f_locals["key"], _Pending(config, tuning, tune_now, [*tasks], not is_quick))
        return index

    def before_launch(self, cache: _ProvisionalCache, key: object, launch: FrameType) -> None:
        if device.is_capturing():
            self.context.faults.warn_once(
                "provisional capture",
                "a CUDA graph is being captured with a provisional autotune config, and will keep it. Capture it after "
                "the log says that background tuning has ended, or turn background_tuning off.",
            )
            return
        pending = cache.pending.get(key)
        if not (pending and pending.is_ready and _is_launch_of(cache.tuner, launch)):
            return
        if sharing_context() is not self.context or launch.f_locals["kwargs"].get("warmup"):
            return
        is_ours = cache.get(key) is pending.config  # Otherwise the program has removed or replaced it.
        if is_ours and (winner := pending.tune_now(launch.f_locals["args"], launch.f_locals["kwargs"])):
            cache[key] = winner
        with self._lock:
            self._winners, self._last_winner_at = self._winners + 1, time.monotonic()
            cache.pending.pop(key, None)
            if not cache.pending:
                cache.put_back()
                self._caches = [other for other in self._caches if other is not cache]

    def _add(self, tuner: Any, key: object, pending: _Pending) -> None:
        with self._lock:
            if type(tuner.cache) is dict:
                tuner.cache = _ProvisionalCache(self, tuner)
                self._caches.append(tuner.cache)
            tuner.cache.pending[key] = pending
            if not self._thread:
                self._began_at, self._winners = time.monotonic(), 0
                self._thread = threading.Thread(target=self._watch, name="compile-once-tuning", daemon=True)
                self._thread.start()

    def _should_help(self, tuning: Tuning) -> bool:
        key = tuning.agreed_key(0)
        if self.context.settings.share_work:
            return self.context.cache.should_help(key)
        rank = str(self.context.membership.rank)
        return self.context.notes.set_default(f"helper-{key.name}", rank) == rank

    def _pool_size(self) -> int:
        """Low priority does not protect the step from a container's CPU quota, so it is left a core."""
        return max(1, self.context.membership.compile_threads() - 1) if self.context.workers.is_enabled else 1

    def _paced(self, task: Task) -> None:
        with self._pace_lock:
            # None starts during a timing, which it would disturb.
            while (time.monotonic() < self._next_task_at or self.context.measuring) and not self._closed.is_set():
                self._closed.wait(max(_SHORTEST_PAUSE_S, self._next_task_at - time.monotonic()))
            self._next_task_at = time.monotonic() + _SHORTEST_PAUSE_S
        started = time.thread_time()
        try:
            if not self.context.pool.closed:
                task()
        finally:
            used_s = time.thread_time() - started
            self._next_task_at = max(self._next_task_at, time.monotonic()) + used_s * (1 / _GIL_SHARE - 1)

    def _watch(self) -> None:
        pause_s = _POLL_S
        while not self._closed.wait(pause_s):
            with self._lock:
                pending = [each for cache in self._caches for each in cache.pending.values()]
                if all(each.is_ready and time.monotonic() - each.progressed_at > _UNUSED_S for each in pending):
                    self._thread = None
                    self._log_end(len(pending))
                    return
            waiting = [each for each in pending if not each.is_ready]
            with self.context.faults.guard("watching the background's compiles", "this rank tunes now"):
                for each in waiting:
                    self._check(each)
                claims = self.context.membership.claims()
                pause_s = max(_POLL_S, 2 * len(waiting) * claims.client.poll_interval_s if claims else 0)
                continue
            for each in waiting:
                each.is_ready = True

    def _check(self, pending: _Pending) -> None:
        context, claims = self.context, self.context.membership.claims()

        def has_ended(kernel: str) -> bool:
            return any(context.notes.get([ended_note(kernel)])) if claims else not self._pool.is_pending(kernel)

        while pending.kernels and has_ended(pending.kernels[-1]):
            pending.kernels.pop()
            pending.progressed_at = time.monotonic()
        is_ready = not pending.kernels and not (pending.needs_idle_pool and self._pool.running)
        # Another rank may be timing it already, or the one that took a candidate may have died.
        is_begun = claims and context.job_cache.states([pending.tuning.agreed_key(claims.attempt)]) != [State.OPEN]
        is_overdue = time.monotonic() - pending.progressed_at > context.settings.barrier_timeout_s
        if is_ready or is_begun or (is_overdue and not self._pool.running):
            pending.progressed_at, pending.is_ready = time.monotonic(), True

    def _log_end(self, unused: int) -> None:
        if self.context.membership.rank == 0:
            seconds = max(0.0, self._last_winner_at - self._began_at)
            rest = f"; {unused} more will be timed if their kernels are launched again" * bool(unused)
            log.info(
                "background tuning has ended, with %s after %.1f s%s", plural(self._winners, "winner"), seconds, rest
            )

    def _close(self) -> None:
        """Provisional configs are removed, so that whatever runs next tunes, unless that would reset an argument."""
        self._closed.set()
        self._pool.close()
        self._pool.join()
        if thread := self._thread:
            thread.join(1.0)
        with self._lock:
            caches, self._caches = self._caches, []
        if thread and not caches and self._thread:
            self._log_end(0)
        for cache in caches:
            for key, pending in cache.pending.items():
                if cache.get(key) is pending.config and not _resets_arguments(cache.tuner):
                    del cache[key]
            cache.pending.clear()
            cache.put_back()


_current: BackgroundTuning | None = None


def of(context: CompileContext) -> BackgroundTuning | None:
    """`None` if the setting is off, or in a rank's worker, which nothing would close."""
    global _current
    if not (context.settings.background_tuning and context.is_rank) or context.pool.closed:
        return None
    if triton_version() < (3, 0):
        context.faults.warn_once("background", "background_tuning needs Triton 3, so kernels are tuned at once")
        return None
    if _current is None or _current.context is not context:
        _current = BackgroundTuning(context)
    return _current


def _is_launch_of(tuner: Any, frame: FrameType) -> bool:
    """Whether this is Triton's own `Autotuner.run`, which has the key and the arguments in its locals."""
    is_run = (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("triton.runtime.autotuner", "run")
    return is_run and frame.f_locals.get("self") is tuner and {"key", "args", "kwargs"} <= set(frame.f_locals)


def _resets_arguments(tuner: Any) -> bool:
    return any(map(vars(tuner).get, ("reset_to_zero", "reset_idx", "user_defined_pre_hook")))
