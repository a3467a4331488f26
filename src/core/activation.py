"""Wires the parts together for one process, and takes them apart again."""

import atexit
import contextlib
import dataclasses
import os
import sys
import threading
from collections.abc import Iterator, Sequence

from . import resources
from .cache import jit_caches
from .compilers import inductor_pool, workshop
from .compilers.hooks import Compilers
from .compilers.inductor_files import InductorFiles
from .compilers.late import GraphWatch
from .compilers.workshop import Workshop
from .exchange import groups
from .exchange.claims import Claims
from .exchange.vote import Voter
from .faults import Faults
from .guards import extensions, fork, streaming
from .handoff import Handoff
from .log import log
from .membership import Membership
from .patches import Patches
from .phases import Phases
from .progress import Progress
from .report import Figures, Report, plural
from .settings import Settings
from .tally import Tally
from .upkeep import Upkeep


class Activation:
    """What all the nested `Job` handles of a process share."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.is_open = False
        self._start()

    @property
    def is_owner(self) -> bool:
        """False in a forked child, which holds a copy of the parent's activation and must not use its threads."""
        return self.is_open and self._pid == os.getpid()

    def _start(self) -> None:
        self.faults = Faults(strict=self.settings.strict)
        self.phases = Phases()
        self.shop: Workshop | None = None
        self.membership = Membership(self.settings, self.faults, None)
        self._tally = Tally()
        self._graphs = GraphWatch()
        self._patches = Patches()
        self._compilers = Compilers(self.settings, self._patches, self.faults)
        self._progress: Progress | None = None
        self._upkeep: Upkeep | None = None
        self._pid = os.getpid()
        self._has_announced = False
        self._summarised: Figures | None = None
        self.is_open = True
        try:
            fork.arm(self._patches, in_child=_after_fork)
            streaming.install(self._patches, self.faults)
            extensions.install(self._patches, self.faults)
            if _is_a_ranks_worker():
                self._has_announced, self._summarised = True, self.figures()
                return
            self._jit_caches = jit_caches.install(self.settings, self._patches, self.faults)
            self._install_compilers()
            with self.faults.shield("watching for the process group", "its store is joined at the first barrier"):
                groups.watch(self._patches, on_init=self._on_group_init, on_destroy=self._on_group_destroy)
            self.join()
            atexit.register(self._at_exit)
        except BaseException:
            self._dismantle()
            raise

    def _install_compilers(self) -> None:
        if parent := Handoff.inherited():
            parent.disown()
        workshop.use(None)
        with self.faults.shield("hooking into the compilers", "each rank compiles for itself"):
            self._compilers.install(share_of_cpus=lambda: self.membership.share_of_cpus())
            if handoff := self._compilers.handoff:
                members = self.membership = Membership(self.settings, self.faults, handoff)
                self._tally = Tally(handoff.journal)
                self.shop = Workshop(
                    handoff,
                    tally=self._tally,
                    faults=self.faults,
                    phases=self.phases,
                    peers=self._peers,
                    wait_timeout_s=members.wait_timeout_s,
                    threads=members.share_of_cpus if self.settings.share_work else resources.compile_slots,
                    rank=lambda: members.rank,
                    users_manager=self._compilers.users_manager,
                )
                workshop.use(self.shop)
        with self.faults.shield("looking after the caches", "they are neither pruned nor archived"):
            self._upkeep = Upkeep(self.settings, self._compilers, self.shop, self.membership, self._tally, self.faults)
            InductorFiles(self._patches, self.faults, self._tally, self._upkeep.graphs)

    def _peers(self) -> Claims | None:
        self.announce()
        return self.membership.claims()

    def join(self) -> None:
        self.membership.join(self.shop.supply if self.shop else None)
        if self.membership.session:
            self.announce()

    def announce(self) -> None:
        """The opening line waits until the rank is known, or the first work arrives."""
        if self._has_announced:
            return
        self._has_announced = True
        if self.membership.rank != 0:
            return
        places = "; ".join(
            f"{name}'s cache is {place.folder}" + (f", as {place.wanted} {place.reason}" if place.reason else "")
            for name, place in (self._compilers.places | self._jit_caches).items()
        )
        if self.shop and self.shop.site:
            places += f"; the archive is {self.shop.site.name}"
        what = "sharing Triton kernels" if self.shop else "guarding forks only, with no usable Triton,"
        log.info("%s on %s; %s", what, plural(self.membership.world_size, "rank"), places)
        if self.shop:
            self._progress = Progress(self._tally)

    def figures(self) -> Figures:
        return dataclasses.replace(Figures.from_dict(self._tally.counts()), late=tuple(self.phases.late))

    def report(self, *, fresh: bool = True) -> Report:
        if self._pid != os.getpid():
            return Report({})
        return self.membership.report(self.figures(), fresh=fresh)

    def check_graphs(self) -> None:
        with self.faults.shield("reading Dynamo's records", "late graphs are not reported"):
            self._graphs.check(self.phases, speak=self.membership.rank == 0)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """A stretch in which kernels are expected to compile. It waits for no one."""
        self.join()
        self.announce()
        with contextlib.ExitStack() as stack:
            with self.faults.shield("stretching collective timeouts", "they stay as they are"):
                if fixed_s := stack.enter_context(self.membership.timeouts.stretched(self.settings.barrier_timeout_s)):
                    alarm = threading.Timer(fixed_s / 2, self._warn_of_timeout, (fixed_s, self._tally.counts()))
                    alarm.daemon = True
                    alarm.start()
                    stack.callback(alarm.join)
                    stack.callback(alarm.cancel)
            stack.enter_context(self.phases.expecting_compiles())
            try:
                yield
            finally:
                self.membership.post(self.figures())
                if self._upkeep:
                    self._upkeep.after_scope()

    def _warn_of_timeout(self, fixed_s: float, before: dict[str, float]) -> None:
        now = self._tally.counts()
        if now.get("busy") or now.get("compiled") != before.get("compiled"):
            self.faults.warn_once(
                "fixed timeout",
                f"kernels have been compiling for {fixed_s / 2:g} s, and this version of torch cannot stretch the "
                f"{fixed_s:g} s timeout of a process group. If a collective times out, raise "
                "init_process_group(timeout=...), which is DDPStrategy(timeout=...) or Composer's dist_timeout.",
            )

    def voter(self) -> Voter:
        members, limit_s = self.membership, self.settings.barrier_timeout_s
        return Voter(self.faults, members.rank, members.link(), limit_s, members.wait_timeout_s())

    def scouting(self) -> contextlib.AbstractContextManager[Sequence[object]]:
        if not self.shop:
            return contextlib.nullcontext(())
        from .compilers.tuning import scouting

        return scouting(self.shop)

    def close(self, *, failed: bool = False) -> None:
        try:
            if self.is_owner:
                if self.shop:
                    self.shop.pool.close()
                self._sign_out(linger=not failed)
        finally:
            self._dismantle()

    def _at_exit(self) -> None:
        # A process that only started the ranks, as under ddp_spawn, has nothing to sum up.
        if not self._has_announced:
            self._summarised = self.figures()
        self.close()

    def _sign_out(self, *, linger: bool) -> None:
        own = self.figures()
        if self._upkeep:
            self._upkeep.before_farewell(failed=not linger or sys.exc_info()[1] is not None)
        if own == self._summarised and not self.membership.session:
            return
        self._summarised = own
        self.announce()
        if report := self.membership.sign_out(own, linger=linger):
            log.info("%s", report.summary())
            if self._upkeep:
                self._upkeep.save(report)

    def _dismantle(self) -> None:
        if self.is_owner:
            self.membership.disconnect()
            if self._upkeep:
                self._upkeep.close()
            if self._progress:
                self._progress.close()
            self._tally.counts()  # Reads the journal, before it goes with the run's folder.
        if self.is_open:
            self.is_open = False
            atexit.unregister(self._at_exit)
            with self.faults.shield("undoing a patch", "it stays, inert"), contextlib.ExitStack() as last:
                last.callback(workshop.use, None)
                self._patches.undo()

    def _on_group_init(self) -> None:
        if self.is_owner:
            self.join()
        else:  # A child that was forked to be a rank, as by Lightning's ddp_fork.
            self._dismantle()
            self._start()

    def _on_group_destroy(self) -> None:
        """Holding on to a store that rank 0 hosts would hand its old keys to the next `init_process_group`."""
        session = self.membership.session
        if self.is_owner and session and session.seat != groups.launcher_seat():
            self._sign_out(linger=True)


def _after_fork() -> None:
    workshop.after_fork()
    inductor_pool.after_fork()


def _is_a_ranks_worker() -> bool:
    """A spawned worker may run the script's `activate()` again, with the variables that name its parent's seat."""
    parent = Handoff.inherited()
    parents_pass = parent.read_pass() if parent else None
    return parents_pass is not None and parents_pass.seat == groups.launcher_seat()
