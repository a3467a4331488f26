"""`background_tuning`: tuners launch a provisional config while their candidates compile beside the training steps.

A periodic check finds out when a tuning's candidates are ready. The timing itself is left to the next launch with that
key, which has the arguments, and runs on the thread that the program launches from.
"""

import functools
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...entries import State
from ...utils import threads
from ...utils.log import log
from ...utils.text import plural
from .. import device
from ..context import CompileContext, sharing_context
from ..pool.queue import Batch, Priority
from ..versions import triton_version
from .candidates import Args, Candidates, Meta
from .results import Tuning
from .tasks import CompileTasks

TuneNow = Callable[[Args, Meta], Any]  # Returns the winning config, or `None` if the provisional one must stay.

_POLL_S = 0.1
_UNUSED_S = 30.0  # The log line does not wait longer than this for a key that is ready to be launched again.
# A task's own Python takes the GIL from the step, so tasks are started at a pace that holds it to this share.
_GIL_SHARE = 1 / 3
_SHORTEST_PAUSE_S = 0.02


class _Launch(NamedTuple):
    """A call of Triton's `Autotuner.run`."""

    tuner: Any
    args: Args
    meta: Meta


class _ThreadState(threading.local):
    """The launch that this thread is in."""

    launch: _Launch | None = None


_thread = _ThreadState()


def note_launch(original: Callable[..., Any], tuner: Any, /, *args: Any, **meta: Any) -> Any:
    outer, _thread.launch = _thread.launch, _Launch(tuner, args, meta)
    try:
        return original(tuner, *args, **meta)
    finally:
        _thread.launch = outer


def _launch_of(tuner: Any) -> _Launch | None:
    return _thread.launch if _thread.launch and _thread.launch.tuner is tuner else None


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
        self.awaiting_key: _Pending | None = None  # Triton is about to store its config, and so to show its key.
        self.tuner, self.original, self._background = tuner, tuner.cache, background

    def __contains__(self, key: object) -> bool:
        if key in self.pending:
            self._background.before_launch(self, key)
        return super().__contains__(key)

    def __setitem__(self, key: object, config: Any) -> None:
        super().__setitem__(key, config)
        pending = self.awaiting_key
        if pending and config is pending.config:
            self.pending[key], self.awaiting_key = pending, None

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({key: config for key, config in self.items() if key not in self.pending},)

    def put_back(self) -> None:
        if self.tuner.cache is self:
            self.original.update(self)
            for key in self.original.keys() - self.keys():
                del self.original[key]
            self.tuner.cache = self.original


class BackgroundTuning:
    """A rank's pending tunings, and the periodic check on their compiles."""

    def __init__(self, context: CompileContext) -> None:
        self.context = context
        self._batches: weakref.WeakValueDictionary[str, Batch] = weakref.WeakValueDictionary()  # By kernel.
        self._caches: list[_ProvisionalCache] = []
        self._lock, self._pace_lock = threading.Lock(), threading.Lock()
        self._watcher: threads.Task | None = None
        self._next_task_at = self._began_at = self._last_winner_at = 0.0
        self._winners = 0
        context.on_close.callback(self._close)

    def defer(self, candidates: Candidates, tuning: Tuning, tune_now: TuneNow) -> int | None:
        """Queue the candidates, and return the one to launch meanwhile. `None` if the tuner must be tuned at once."""
        tuner = candidates.tuner
        if not _launch_of(tuner) or type(tuner.cache) not in (dict, _ProvisionalCache) or len(candidates.configs) == 1:
            return None
        # A later launch cannot be timed in place: that would reset its arguments, where stock does not.
        if not candidates.can_be_copied() or (index := candidates.quickest()) is None:
            return None
        tasks = candidates.tasks()
        if self._should_help(tuning):
            self._queue(tasks)
        kernels = [key.name for key in tasks.keys.values()]
        config, is_quick = candidates.configs[index], candidates.has_quick_timer()
        self._add(tuner, _Pending(config, tuning, tune_now, kernels, not is_quick))
        return index

    def before_launch(self, cache: _ProvisionalCache, key: object) -> None:
        if device.is_capturing():
            self.context.faults.warn_once(
                "provisional capture",
                "a CUDA graph is being captured with a provisional autotune config, and will keep it. Capture it after "
                "the log says that background tuning has ended, or turn background_tuning off.",
            )
            return
        pending, launch = cache.pending.get(key), _launch_of(cache.tuner)
        if not (pending and pending.is_ready and launch):
            return
        if sharing_context() is not self.context or launch.meta.get("warmup"):
            return
        is_ours = cache.get(key) is pending.config  # Otherwise the program has removed or replaced it.
        if is_ours and (winner := pending.tune_now(launch.args, launch.meta)):
            cache[key] = winner
        with self._lock:
            self._winners, self._last_winner_at = self._winners + 1, time.monotonic()
            cache.pending.pop(key, None)
            if not (cache.pending or cache.awaiting_key):
                cache.put_back()
                self._caches = [other for other in self._caches if other is not cache]

    def _add(self, tuner: Any, pending: _Pending) -> None:
        with self._lock:
            if type(tuner.cache) is dict:
                tuner.cache = _ProvisionalCache(self, tuner)
                self._caches.append(tuner.cache)
            tuner.cache.awaiting_key = pending
            if not self._watcher:
                self._began_at, self._winners = time.monotonic(), 0
                self._watcher = threads.every(_POLL_S, "tuning", self._watch)

    def _should_help(self, tuning: Tuning) -> bool:
        peers, name = self.context.peers, tuning.agreed_key().name
        if self.context.settings.share_work:
            return peers.should_help(name)
        return peers.set_note(f"helper-{name}", str(peers.rank)) == str(peers.rank)

    def _queue(self, tasks: CompileTasks) -> None:
        """Each kernel is a batch. The ranks' lists of kernels can differ, and no claim keeps two from taking one."""
        context = self.context
        # Low priority does not protect the step from a container's CPU quota, so it is left a core.
        size = max(1, context.compile_threads() - 1)

        def has_room(_: Batch) -> bool:
            return context.queue.begun(Priority.BACKGROUND) < (size if context.workers.is_enabled else 1)

        for index, key in tasks.keys.items():
            run = functools.partial(self._compile, tasks, index)
            self._batches[key.name] = context.queue.add(Batch(key.name, Priority.BACKGROUND, 1, run, has_room))

    def _compile(self, tasks: CompileTasks, index: int, _: int) -> None:
        with self._pace_lock:
            # None starts during a timing, which it would disturb.
            while (time.monotonic() < self._next_task_at or self.context.measuring) and not self.context.queue.closed:
                time.sleep(_SHORTEST_PAUSE_S)
            self._next_task_at = time.monotonic() + _SHORTEST_PAUSE_S
        started = time.thread_time()
        try:
            if not self.context.queue.closed:
                tasks.compile(index, is_background=True)
        finally:
            used_s = time.thread_time() - started
            self._next_task_at = max(self._next_task_at, time.monotonic()) + used_s * (1 / _GIL_SHARE - 1)
            self.context.peers.set_note(f"ended-{tasks.keys[index].name}", "yes")

    def _watch(self) -> None:
        with self._lock:
            pending = [each for cache in self._caches for each in (*cache.pending.values(), cache.awaiting_key) if each]
            watcher = self._watcher
            assert watcher
            if all(each.is_ready and time.monotonic() - each.progressed_at > _UNUSED_S for each in pending):
                watcher.cancel()
                self._watcher = None
                self._log_end(len(pending))
                return
        waiting = [each for each in pending if not each.is_ready]
        with self.context.faults.guard("watching the background's compiles", "this rank tunes now", can_raise=False):
            for each in waiting:
                self._check(each)
            watcher.interval_s = max(_POLL_S, 2 * len(waiting) * self.context.peers.poll_interval_s())
            return
        for each in waiting:
            each.is_ready = True

    def _check(self, pending: _Pending) -> None:
        context = self.context
        while pending.kernels and self._has_ended(pending.kernels[-1]):
            pending.kernels.pop()
            pending.progressed_at = time.monotonic()
        is_compiling = context.queue.begun(Priority.BACKGROUND) > 0
        is_ready = not pending.kernels and not (pending.needs_idle_pool and is_compiling)
        # Another rank may be timing it already, or the one that took a candidate may have died.
        is_begun = context.cache.states([pending.tuning.agreed_key()]) != [State.OPEN]
        is_overdue = time.monotonic() - pending.progressed_at > context.settings.barrier_timeout_s
        if is_ready or is_begun or (is_overdue and not is_compiling):
            pending.progressed_at, pending.is_ready = time.monotonic(), True

    def _has_ended(self, kernel: str) -> bool:
        if self.context.peers.are_connected():
            return any(self.context.peers.notes([f"ended-{kernel}"]))
        batch = self._batches.get(kernel)
        return batch is None or self.context.queue.is_done(batch)

    def _log_end(self, unused: int) -> None:
        if self.context.rank == 0:
            seconds = max(0.0, self._last_winner_at - self._began_at)
            rest = f"; {unused} more will be timed if their kernels are launched again" * bool(unused)
            log.info(
                "background tuning has ended, with %s after %.1f s%s", plural(self._winners, "winner"), seconds, rest
            )

    def _close(self) -> None:
        """Provisional configs are removed, so that whatever runs next tunes, unless that would reset an argument."""
        watcher = self._watcher
        if watcher:
            watcher.cancel(wait_s=1.0)
        with self._lock:
            caches, self._caches = self._caches, []
        if watcher and not caches and self._watcher:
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
    if not (context.settings.background_tuning and context.is_rank) or context.queue.closed:
        return None
    if triton_version() < (3, 0):
        context.faults.warn_once("background", "background_tuning needs Triton 3, so kernels are tuned at once")
        return None
    if _current is None or _current.context is not context:
        _current = BackgroundTuning(context)
    return _current


def _resets_arguments(tuner: Any) -> bool:
    return any(map(vars(tuner).get, ("reset_to_zero", "reset_idx", "user_defined_pre_hook")))
