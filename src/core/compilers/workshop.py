"""The state that the compiler hooks of one process work with."""

import atexit
import importlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..archiving.reader import Reader
from ..archiving.site import Site
from ..cache.usage import Usage
from ..exchange.claims import Claims
from ..faults import Faults
from ..handoff import Handoff
from ..patches import Patches
from ..phases import Phases
from ..settings import Settings
from ..supply import JobSupply, Supply
from ..tally import Tally
from . import ir, torch_caches
from .pool import CompilePool
from .versions import MANAGER_VARIABLE, stack_id

DEFAULT_WAIT_S = 120.0


class Workshop:
    def __init__(
        self,
        handoff: Handoff,
        *,
        tally: Tally,
        faults: Faults,
        phases: Phases,
        peers: Callable[[], Claims | None],
        wait_timeout_s: Callable[[], float],
        threads: Callable[[], int],
        rank: Callable[[], int],
        users_manager: type | None = None,
    ) -> None:
        self.settings = Settings(**handoff.settings)
        self.faults = faults
        self.phases = phases
        self.peers = peers
        self.rank = rank
        self.users_manager: Any = users_manager or _load(handoff.users_value(MANAGER_VARIABLE))
        # A user's own cache is read by stock processes too, which expect whole entries.
        self.keeps_ir = self.settings.keep_ir or self.users_manager is not None or not ir.can_rebuild()
        self.site = Site(handoff, faults, tally) if handoff.archive else None
        self.archive = Reader(self.site, Path(handoff.run), peers) if self.site else None
        self.supply = Supply(
            Path(handoff.root),
            Path(handoff.run),
            tally=tally,
            faults=faults,
            peers=peers,
            wait_timeout_s=wait_timeout_s,
            for_peers=lambda files: files if self.keeps_ir else ir.without_ir(files),
            since=handoff.since,
            archive=self.archive.read if self.archive else None,
            usage=Usage(Path(handoff.root).parent, Path(handoff.run)),
            has_other_writers=self.users_manager is not None,
        )
        self.agreements = JobSupply(
            Path(handoff.run, "agreements"),
            Path(handoff.run),
            tally=tally,
            faults=faults,
            peers=peers,
            wait_timeout_s=wait_timeout_s,
            for_peers=dict,
            since=handoff.since,
        )
        self.pool = CompilePool(threads, tally)
        self.provisional: list[Callable[[], None]] | None = None  # While scouting: how to take each choice back.
        self.scouted_configs: dict[tuple[Any, str], Any] = {}  # By tuner and key: what pruning gave while scouting.
        self.history: dict[str, dict[str, str]] = {}


_current: Workshop | None = None
_workers_hooks: Patches | None = None
_hooks_are_inherited = False
_attaching = threading.RLock()
_parents: list[Workshop | None] = []


def current() -> Workshop | None:
    """This process's workshop. In a process that a rank has started, the first call sets one up."""
    global _current, _workers_hooks
    if _current is None and (handoff := Handoff.inherited()) and handoff.stack == stack_id():
        with _attaching:
            faults = Faults(strict=handoff.settings["strict"])
            with faults.shield("joining the parent's job", "this process compiles for itself"):
                _current = _current or _for_worker(handoff, faults)
                if not (_workers_hooks or _hooks_are_inherited):
                    from . import kernel_hooks

                    kernel_hooks.install(_workers_hooks := Patches(quiet=True))
    return _current


def sharing() -> Workshop | None:
    """The workshop, unless torch has taken Triton's cache over. All is then done as on stock."""
    shop = current()
    return None if shop is None or torch_caches.has_taken_over(str(shop.supply.cache.root)) else shop


def use(workshop: Workshop | None) -> None:
    global _current, _workers_hooks, _hooks_are_inherited
    if _workers_hooks:
        _workers_hooks.undo()
    _current, _workers_hooks, _hooks_are_inherited = workshop, None, False


def after_fork() -> None:
    """Start afresh as a worker. The parent's clients, claims and locks are kept from their destructors, and unused."""
    global _current, _attaching, _hooks_are_inherited
    _parents.append(_current)
    _current, _attaching, _hooks_are_inherited = None, threading.RLock(), True


def _for_worker(handoff: Handoff, faults: Faults) -> Workshop:
    settings = Settings(**handoff.settings)
    connected: dict[str, Claims] = {}

    def peers() -> Claims | None:
        if not (worker_pass := handoff.read_pass()):
            return None
        # A new pass means that the rank has joined another store.
        if (key := f"{worker_pass.seat}{worker_pass.node}") not in connected:
            for stale in connected.values():
                stale.link.close()
            connected.clear()
            connected[key] = worker_pass.connect(
                handoff.stack, settings.leader_grace_s, settings.store_bytes, Path(handoff.run)
            )
            atexit.register(connected[key].link.close)
        return None if connected[key].link.lost else connected[key]

    def wait_timeout_s() -> float:
        worker_pass = handoff.read_pass()
        return worker_pass.wait_timeout_s if worker_pass else settings.wait_timeout_s or DEFAULT_WAIT_S

    return Workshop(
        handoff,
        tally=Tally(handoff.journal, worker=True),
        faults=faults,
        phases=Phases(),
        peers=peers,
        wait_timeout_s=wait_timeout_s,
        threads=lambda: 1,
        rank=lambda: worker_pass.seat.rank if (worker_pass := handoff.read_pass()) else 0,
    )


def _load(path: str | None) -> Any:
    if not path:
        return None
    module, _, name = path.partition(":")
    if module.startswith(__package__):  # Inherited from a job that has ended.
        return None
    return getattr(importlib.import_module(module), name)
