"""The state that the compiler hooks of one process work with."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..entries import Files
from ..entries.peers import Member
from ..patches import Patches
from ..recorder.phases import Phases
from ..recorder.stats import Stats
from ..runtime import Runtime
from ..utils.faults import Faults
from ..utils.signals import suppress
from ..worker_env import WorkerEnv
from . import ir, torch_caches, user_manager
from .pool.board import Board
from .pool.processes import WorkerProcesses
from .pool.queue import CompileQueue
from .versions import CACHE_VARIABLE, stack_id, triton_installed


class CompileContext(Runtime):
    """The runtime, with the compile queue and what the compilers' hooks remember."""

    def __init__(
        self, worker_env: WorkerEnv, member: Member | None, stats: Stats, faults: Faults, phases: Phases
    ) -> None:
        super().__init__(worker_env, member, stats, faults, phases)
        self.queue = CompileQueue(self.peers, stats, faults)
        self.board = Board(self.queue, self.peers, faults, share_work=self.settings.share_work)
        self.workers = WorkerProcesses(self.run_dir, is_enabled=self.settings.compile_workers and self.is_rank)
        self.has_triton = triton_installed()  # Without it, only the other compilers' kernels are shared.
        self.front_end_lock = threading.Lock()  # Front ends hold the GIL, so several at once only slow the rank down.
        self.on_close = contextlib.ExitStack()

        self.measuring: set[object] = set()  # The tunings that this process is timing now.
        self.provisional: list[Callable[[], None]] | None = None  # While tuning is deferred: how to undo each choice.
        self.pruned_configs: dict[tuple[Any, str], Any] = {}  # By tuner and key: kept from deferred tuning, for reuse.
        self.awaited_configs: dict[str, list[Path]] = {}  # By graph: the `.best_config` files to archive with it.

        # For the report.
        self.gpu: str | None = None  # The architecture of the last kernel that was asked for.
        self.last_arguments: dict[str, dict[str, str]] = {}  # By kernel, to say what made it compile again.
        self.not_shared: list[str] = []  # Why graphs were not shared.
        self.not_archived: list[str] = []  # The same for AOTAutograd's entries.
        self.graph_misses: list[str] = []  # Why each graph was lowered.
        self.tuned_on_every_rank: list[str] = []  # The tuners that are not plain.

        # Where a spawned worker records its hooks. A rank's belong to its `Activation`.
        self.worker_hooks = None if self.is_rank else Patches(quiet=True)
        self.install_lock = threading.Lock()

    @property
    def user_manager(self) -> Any:
        """The class of the cache manager that the program has given Triton by now, if any."""
        with suppress(Exception):  # Triton raises this error at the next compile.
            return user_manager.chosen()
        return None

    @property
    def keeps_ir(self) -> bool:
        """A user's own cache is read by stock processes too, which expect whole entries."""
        is_asked_for = self.settings.keep_ir or self.settings.verify
        return is_asked_for or self.user_manager is not None or ir.has_listener() or not ir.can_rebuild()

    def files_to_send(self, files: Files) -> Files:
        return files if self.keeps_ir else ir.without_ir(files)

    def close(self) -> None:
        """Stop all compiling of candidates. The workers are killed first, as the threads wait for them."""
        self.queue.close()
        with self.on_close:
            self.workers.close()
            self.queue.join()


_current: CompileContext | None = None
_inherited: list[CompileContext | None] = []
_lock = threading.RLock()


def current_context() -> CompileContext | None:
    """This process's context. In a process that a rank has started, the first call builds one."""
    global _current
    if _current is None and (worker_env := WorkerEnv.inherited()) and worker_env.stack == stack_id():
        faults = _worker_faults(os.getpid(), worker_env.settings["strict"])
        with _lock, faults.guard("joining the parent's job", "this process compiles for itself"):
            stats = Stats(worker_env.journal, worker=True)
            _current = _current or CompileContext(worker_env, None, stats, faults, Phases())
    return _current


@functools.cache
def _worker_faults(pid: int, strict: bool) -> Faults:
    """One for each process, or a worker that cannot join would warn at every hook."""
    return Faults(strict=strict)


def sharing_context() -> CompileContext | None:
    """The context, unless Triton's cache is left to torch or to the user's manager. The hooks then act as stock."""
    context = current_context()
    if context is None or torch_caches.has_taken_over(context.worker_env.our_value(CACHE_VARIABLE)):
        return None
    if user_manager.why_not_plain():
        return None
    context.check_run_dir()
    return context


def set_context(context: CompileContext | None) -> None:
    """Also undoes the hooks that this process installed as a worker, in case it now activates as a rank."""
    global _current
    for earlier in (_current, *_inherited):
        if earlier and earlier.worker_hooks:
            earlier.worker_hooks.undo()
    _current = context


def reset_context_after_fork() -> None:
    """The child starts as a worker. The parent's context is kept alive, as its destructors would release its locks."""
    global _current, _lock
    _inherited.append(_current)
    _current, _lock = None, threading.RLock()
