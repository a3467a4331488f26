"""The state that the compiler hooks of one process work with."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..archive.location import ArchiveLocation
from ..archive.reader import ArchiveReader
from ..cache.read_only import ReadOnlyCache
from ..cache.usage import Usage
from ..exchange.membership import Membership
from ..exchange.notes import Notes
from ..exchange.worker_env import Archives, WorkerEnv, WorkerMembership
from ..patches import Patches
from ..reporting.phases import Phases
from ..reporting.stats import Stats
from ..settings import Settings
from ..shared_cache import JobOnlyCache, SharedCache
from ..utils.faults import Faults
from ..utils.signals import suppress
from . import ir, torch_caches, user_manager
from .pool.processes import WorkerProcesses
from .pool.queue import CompileQueue
from .pool.threads import CompileThreadPool
from .versions import CACHE_VARIABLE, stack_id


class CompileContext:
    """What the hooks share in a rank or a worker: its settings, the shared cache and the compile pool."""

    def __init__(
        self,
        worker_env: WorkerEnv,
        membership: Membership | WorkerMembership,
        stats: Stats,
        faults: Faults,
        phases: Phases,
    ) -> None:
        self.membership, self.stats, self.faults, self.phases = membership, stats, faults, phases
        self.settings = Settings(**worker_env.settings)
        self.worker_env = worker_env
        archives = Archives(*worker_env.archives)
        locations = {address: ArchiveLocation(address, worker_env, faults, stats) for address in archives if address}
        readers = {address: ArchiveReader(location, membership.claims) for address, location in locations.items()}
        self.archive = readers.get(archives.kernels)
        self.graph_archive = readers.get(archives.graphs)
        self.old_graph_archive = readers.get(archives.old_graphs)
        root, run_dir = Path(worker_env.root), worker_env.run_dir
        common: dict[str, Any] = {"stats": stats, "faults": faults, "since": worker_env.since}
        common |= {"get_claims": membership.claims, "wait_timeout_s": membership.wait_timeout_s}
        self.read_only = ReadOnlyCache(Path(worker_env.read_only), worker_env.stack) if worker_env.read_only else None
        self.cache = SharedCache(
            root,
            run_dir,
            to_send=lambda files: files if self.keeps_ir else ir.without_ir(files),
            archive=self.archive.read if self.archive else None,
            read_only=self.read_only,
            usage=Usage(root.parent, run_dir),
            **common,
        )
        self.job_cache = JobOnlyCache(run_dir / "agreements", run_dir, to_send=dict, **common)
        self.graph_cache: SharedCache | None = None  # Made at its first use.
        self.notes = Notes(membership.claims, faults)
        self.is_rank = isinstance(membership, Membership)
        self.workers = WorkerProcesses(run_dir, is_enabled=self.settings.compile_workers and self.is_rank)
        self.front_end_lock = threading.Lock()  # Front ends hold the GIL, so several at once only slow the rank down.
        self.measuring: set[object] = set()  # The tunings that this process is timing now.
        self.gpu: str | None = None  # The architecture of the last kernel that was asked for.
        self.on_close = contextlib.ExitStack()
        self.pool = CompileThreadPool(membership.compile_threads, stats)
        self.queue = CompileQueue(self.pool, membership, faults, share_work=self.settings.share_work)
        self.provisional: list[Callable[[], None]] | None = None  # While tuning is deferred: how to undo each choice.
        self.pruned_configs: dict[tuple[Any, str], Any] = {}  # By tuner and key: kept from deferred tuning, for reuse.
        self.last_arguments: dict[str, dict[str, str]] = {}  # By kernel, to say what made it compile again.
        self.not_shared: list[str] = []  # Why graphs were not shared, for the report.
        self.not_archived: list[str] = []  # The same for AOTAutograd's entries.
        self.tuned_on_every_rank: list[str] = []  # The report's lines on the tuners that are not plain.
        self.awaited_configs: dict[str, list[Path]] = {}  # By graph: the `.best_config` files to archive with it.
        self.install_lock = threading.Lock()
        # Where a spawned worker records its hooks. A rank's belong to its `Activation`.
        self.worker_hooks = None if self.is_rank else Patches(quiet=True)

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

    def without_grace(self) -> contextlib.AbstractContextManager[None]:
        """In the block, work goes to the first rank that needs it. Rank 0 may be busy elsewhere for a long time."""
        claims = self.membership.claims()
        return claims.without_grace() if claims else contextlib.nullcontext()

    def close(self) -> None:
        """Stop all compiling of candidates. The workers are killed first, as the threads wait for them."""
        self.pool.close()
        with self.on_close:
            self.workers.close()
            self.pool.join()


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
            _current = _current or CompileContext(worker_env, WorkerMembership(worker_env), stats, faults, Phases())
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
    return None if user_manager.why_not_plain() else context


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
