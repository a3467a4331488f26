"""Keeps a rank joined to its job's store, from the moment there is one until it goes."""

import hashlib
import math
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from . import resources
from .compilers.workshop import DEFAULT_WAIT_S
from .exchange import groups
from .exchange.claims import Claims
from .exchange.link import Link, Seat
from .exchange.patience import GRACE, Grace, Patience
from .exchange.session import Session, open_link
from .exchange.shelves import MAX_NAMES
from .exchange.worker_claims import WorkerClaims
from .faults import Faults
from .handoff import Handoff
from .report import Figures, Report
from .settings import Settings
from .supply import Supply

_grace = Grace()  # It outlives an activation: a rank that activates again has paid it already.


class Membership:
    def __init__(self, settings: Settings, faults: Faults, handoff: Handoff | None) -> None:
        self.timeouts = groups.Timeouts()
        self.session: Session | None = None
        self._settings, self._faults, self._handoff = settings, faults, handoff
        self._wait_timeout_s = settings.wait_timeout_s or DEFAULT_WAIT_S
        self._rank: int | None = None
        self._world_size = 1
        self._worker_claims: WorkerClaims | None = None
        self._others: dict[int, Figures] = {}
        self.on_connect: Callable[[Session], None] = lambda session: None
        self.on_farewell: Callable[[], None] = lambda: None
        self.on_disconnect: Callable[[], None] = lambda: None

    @property
    def rank(self) -> int:
        return groups.guess_rank() if self._rank is None else self._rank

    @property
    def world_size(self) -> int:
        return self._world_size

    def link(self) -> Link | None:
        return self.session.link if self.session and not self.session.link.lost else None

    def is_alone(self) -> bool:
        """Whether the job has one rank, as far as can be told before there is a process group."""
        sizes = (os.environ.get(name, "1").strip() for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))
        return self._world_size == 1 and (self._rank is not None or all(size in ("", "1") for size in sizes))

    def quiet_claims(self) -> Claims | None:
        """For a background thread, which leaves it to the rank to report a lost store."""
        session = self.session
        return session.claims if session and not session.link.lost else None

    def claims(self) -> Claims | None:
        if session := self.session:
            if not session.link.lost:
                return session.claims
            with self._faults.shield("reaching the store", "this rank works alone"):
                session.link.call(lambda _: None)  # Raises, and so has the loss reported.
        return None

    def wait_timeout_s(self) -> float:
        return self._wait_timeout_s

    def ranks_on_these_cpus(self) -> int:
        with self._faults.shield("counting this node's ranks", "its size is taken from the launcher"):
            if self.session and self.link():
                return max(1, self.session.ranks_on_these_cpus())
        local = os.environ.get("LOCAL_WORLD_SIZE", "")
        return max(1, int(local)) if local.isdecimal() else 1

    def share_of_cpus(self) -> int:
        return math.ceil(resources.compile_slots() / self.ranks_on_these_cpus())

    def join(self, supply: Supply | None) -> None:
        """Join the store that there is now, if any. Calling this again changes nothing while that stays the same."""
        with self._faults.shield("joining the job's store", "ranks share kernels only within their node"):
            seat = groups.group_seat() or groups.launcher_seat()
            if seat or groups.group_rank() is not None:
                self._rank = seat.rank if seat else groups.group_rank()
                self._world_size = seat.world_size if seat else groups.group_size()
            if seat is None and groups.group_size() > 1:
                self._faults.warn_once(
                    "no TCPStore",
                    "the process group's store is not a TCPStore, so ranks share kernels only within their node, "
                    "and barriers do not wait. Use an env:// or tcp:// init_method.",
                )
            self.refresh()
            if seat and seat.world_size > 1 and not (self.session and self.session.seat == seat):
                self.disconnect()
                self._connect(seat, supply)
                self._tell_workers()

    def refresh(self) -> None:
        """Follow the shortest collective timeout, which a new group can lower at any time."""
        shortest = self.timeouts.shortest_s() or math.inf
        wait_timeout_s = self._settings.wait_timeout_s or min(DEFAULT_WAIT_S, shortest / 2)
        if wait_timeout_s != self._wait_timeout_s:
            self._wait_timeout_s = wait_timeout_s
            self._tell_workers()

    def post(self, figures: Figures) -> None:
        if self.session:
            self.session.post_figures(asdict(figures))

    def report(self, own: Figures, *, fresh: bool = True) -> Report:
        """Other ranks' figures are those that they last posted, or that we last read before the store went."""
        self.post(own)
        with self._faults.shield("reading the other ranks' figures", "the report has those that were read before"):
            if fresh and self.session and self.link():
                self._others |= {rank: Figures.from_dict(row) for rank, row in self.session.all_figures().items()}
        return Report(dict(sorted((self._others | {self.rank: own}).items())), self._world_size)

    def sign_out(self, own: Figures, *, linger: bool) -> Report | None:
        """Post the last figures and disconnect. Rank 0 first waits briefly for the others', and gives the report."""
        self.post(own)
        # The store may rightly be gone by now, with a rank 0 that finished first.
        with self._faults.shield("leaving the job's store", "it is left without notice", report_loss=False):
            if self.session and self.link():
                self.session.sign_out(linger=linger and self.rank == 0)
        report = self.report(own) if self.rank == 0 else None
        self.on_farewell()
        self.disconnect()
        return report

    def disconnect(self) -> None:
        if session := self.session:
            self.on_disconnect()
            self.session = None
            self._tell_workers()
            _grace.move_to(None)
            if self._worker_claims:
                self._worker_claims.close()
            session.stop_serving()
            session.link.close()

    def _connect(self, seat: Seat, supply: Supply | None) -> None:
        handoff = self._handoff
        node = f"{resources.host_id()}/{handoff.root if handoff else ''}"
        link = open_link(seat, self._wait_timeout_s)
        try:
            self.session = Session(
                link,
                node_id=hashlib.sha256(os.fsencode(node)).hexdigest()[:16],
                cpu_pool_id=resources.cpu_pool_id(),
                stack=handoff.stack if handoff else "",
                patience=Patience(self._settings.leader_grace_s, self.wait_timeout_s, _grace),
                store_bytes=self._settings.store_bytes,
            )
        except BaseException:
            link.close()
            raise
        _grace.move_to(Path(handoff.run, GRACE) if handoff else None)
        if handoff:
            self._worker_claims = WorkerClaims(Path(handoff.run), self.session.claims)
        if supply:
            self.session.serve_node(lambda: supply.cache.newest(MAX_NAMES), supply.encoded)
        self.on_connect(self.session)

    def _tell_workers(self) -> None:
        with self._faults.shield("telling workers of the store", "they share kernels only within their node"):
            if self._handoff:
                self._handoff.write_pass(self.session.worker_pass() if self.session else None)
