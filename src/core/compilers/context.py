"""The state that the compiler hooks of one process work with."""

import importlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..archive.kernel_reader import KernelReader
from ..archive.location import ArchiveLocation
from ..cache.usage import Usage
from ..exchange.membership import Membership
from ..exchange.worker_env import WorkerEnv, WorkerMembership
from ..patches import Patches
from ..reporting.phases import Phases
from ..reporting.stats import Stats
from ..settings import Settings
from ..shared_cache import JobOnlyCache, SharedCache
from ..utils.faults import Faults
from . import ir, torch_caches
from .pool.threads import CompileThreadPool
from .versions import MANAGER_VARIABLE, stack_id


class CompileContext:
    """What the hooks share in a rank or a worker: its settings, the shared cache and the compile pool."""

    def __init__(
        self,
        worker_env: WorkerEnv,
        membership: Membership | WorkerMembership,
        stats: Stats,
        faults: Faults,
        phases: Phases,
        user_manager: type | None = None,
    ) -> None:
        self.membership, self.stats, self.faults, self.phases = membership, stats, faults, phases
        self.settings = Settings(**worker_env.settings)
        self.cache_root = root = Path(worker_env.root)
        self.user_manager: Any = user_manager or _import_manager(worker_env.user_value(MANAGER_VARIABLE))
        # A user's own cache is read by stock processes too, which expect whole entries.
        self.keeps_ir = self.settings.keep_ir or self.user_manager is not None or not ir.can_rebuild()
        self.archive = None
        if worker_env.archive:
            self.archive = KernelReader(ArchiveLocation(worker_env, faults, stats), membership.claims)
        run_dir = worker_env.run_dir
        parts: dict[str, Any] = {"stats": stats, "faults": faults, "since": worker_env.since}
        parts |= {"get_claims": membership.claims, "wait_timeout_s": membership.wait_timeout_s}
        self.cache = SharedCache(
            root,
            run_dir,
            to_send=lambda files: files if self.keeps_ir else ir.without_ir(files),
            archive=self.archive.read if self.archive else None,
            usage=Usage(root.parent, run_dir),
            has_other_writers=self.user_manager is not None,
            **parts,
        )
        self.job_cache = JobOnlyCache(run_dir / "agreements", run_dir, to_send=dict, **parts)
        self.pool = CompileThreadPool(membership.compile_threads, stats)
        self.provisional: list[Callable[[], None]] | None = None  # While tuning is deferred: how to undo each choice.
        self.pruned_configs: dict[tuple[Any, str], Any] = {}  # By tuner and key, from while tuning was deferred.
        self.last_arguments: dict[str, dict[str, str]] = {}  # By kernel, to say what made it compile again.
        self.install_lock = threading.Lock()
        self.worker_hooks = Patches(quiet=True)  # Only a spawned worker has any. A rank's belong to its activation.


_current: CompileContext | None = None
_inherited: list[CompileContext | None] = []
_lock = threading.RLock()


def current_context() -> CompileContext | None:
    """This process's context. In a process that a rank has started, the first call builds one."""
    global _current
    if _current is None and (worker_env := WorkerEnv.inherited()) and worker_env.stack == stack_id():
        faults = Faults(strict=worker_env.settings["strict"])
        with _lock, faults.guard("joining the parent's job", "this process compiles for itself"):
            stats = Stats(worker_env.journal, worker=True)
            _current = _current or CompileContext(worker_env, WorkerMembership(worker_env), stats, faults, Phases())
    return _current


def sharing_context() -> CompileContext | None:
    """The context, unless torch has taken Triton's cache over. The hooks then behave as stock does."""
    context = current_context()
    return None if context is None or torch_caches.has_taken_over(str(context.cache_root)) else context


def user_manager() -> Any:
    """The class of the cache manager that the user had configured, if any."""
    context = current_context()
    return context.user_manager if context else None


def set_context(context: CompileContext | None) -> None:
    """A process that has compiled as a worker, and now activates as a rank, loses a worker's hooks."""
    global _current
    for earlier in filter(None, (_current, *_inherited)):
        earlier.worker_hooks.undo()
    _current = context


def reset_context_after_fork() -> None:
    """The child starts as a worker. It keeps the parent's context, whose destructors would close the parent's locks."""
    global _current, _lock
    _inherited.append(_current)
    _current, _lock = None, threading.RLock()


def _import_manager(path: str | None) -> Any:
    if not path:
        return None
    module, _, name = path.partition(":")
    if module.startswith("compile_once."):  # Inherited from a job that has ended.
        return None
    return getattr(importlib.import_module(module), name)
