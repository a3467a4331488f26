"""Keeps a rank joined to its job's store, for as long as there is one."""

import hashlib
import math
import os
from dataclasses import asdict
from typing import Protocol

from ..distributed import launcher, process_group
from ..distributed.store import RankInfo, StoreClient
from ..report import Figures, Report
from ..settings import DEFAULT_WAIT_S, Settings
from ..utils import resources
from ..utils.faults import Faults
from ..utils.files import write_atomic
from ..worker_env import WorkerEnv
from .claims import Claims
from .session import Session, open_client
from .wait_policy import GRACE, GraceState, WaitPolicy
from .worker_claims import WorkerClaims

_grace = GraceState()  # Kept across activations, so that a rank does not wait `leader_grace_s` again.


class Listener(Protocol):
    """Callbacks of a `Membership`. `announce` is called before any use of the claims."""

    def on_connect(self, session: Session) -> None: ...
    def announce(self) -> None: ...


class Membership:
    """A rank's number and its job's store. It opens a new session whenever the process group brings a new store."""

    def __init__(self, settings: Settings, faults: Faults, worker_env: WorkerEnv | None, listener: Listener) -> None:
        self.timeouts = process_group.CollectiveTimeouts()
        self.session: Session | None = None
        self._settings, self._faults, self._worker_env = settings, faults, worker_env
        self._wait_timeout_s = settings.wait_timeout_s or DEFAULT_WAIT_S
        self._rank: int | None = None
        self.world_size = 1
        self._worker_claims: WorkerClaims | None = None
        self._others: dict[int, Figures] = {}
        self._listener = listener

    @property
    def rank(self) -> int:
        return process_group.own_rank() if self._rank is None else self._rank

    @property
    def knows_size(self) -> bool:
        return self._rank is not None

    def client(self) -> StoreClient | None:
        return self.session.client if self.session and not self.session.client.lost else None

    def claims_if_connected(self) -> Claims | None:
        """For a background thread, which leaves it to the rank to report a lost store."""
        return session.claims if (session := self.session) and not session.client.lost else None

    def claims(self) -> Claims | None:
        self._listener.announce()
        if (session := self.session) and session.client.lost:
            with self._faults.guard("reaching the store", "this rank works alone"):
                session.client.call(lambda _: None)  # This raises, and the guard reports the loss.
        return self.claims_if_connected()

    def wait_timeout_s(self) -> float:
        return self._wait_timeout_s

    def ranks_on_these_cpus(self) -> int:
        with self._faults.guard("counting this node's ranks", "its size is taken from the launcher"):
            if self.session and self.client():
                return max(1, self.session.ranks_on_these_cpus())
        return launcher.local_world_size()

    def share_of_cpus(self) -> int:
        return math.ceil(resources.compile_slots() / self.ranks_on_these_cpus())

    def compile_threads(self) -> int:
        return self.share_of_cpus() if self._settings.share_work else resources.compile_slots()

    def join(self, *, has_met_peers: bool = False) -> None:
        """Join the store that there is now, if any. Calling this again changes nothing while that stays the same."""
        with self._faults.guard("joining the job's store", "ranks share kernels only within their node"):
            rank_info = process_group.default_store_info() or launcher.agent_store()
            if rank_info or process_group.group_rank() is not None:
                self._rank = rank_info.rank if rank_info else process_group.group_rank()
                self.world_size = rank_info.world_size if rank_info else process_group.group_size()
            if rank_info is None and process_group.group_size() > 1:
                self._faults.warn_once(
                    "no TCPStore",
                    "the process group's store is not a TCPStore, so ranks share kernels only within their node, "
                    "and barriers do not wait. Use an env:// or tcp:// init_method.",
                )
            self._update_wait_timeout()
            if rank_info and rank_info.world_size > 1 and not self._is_joined(rank_info, has_met_peers):
                self.disconnect()
                self._connect(rank_info)
                self.write_session_for_workers()

    def _is_joined(self, rank_info: RankInfo, has_met_peers: bool) -> bool:
        if not self.session or self.session.rank_info != rank_info:
            return False
        return not (has_met_peers and self.client()) or self.session.is_of_current_attempt()

    def _update_wait_timeout(self) -> None:
        """Follow the shortest collective timeout, which a new group can lower at any time."""
        shortest = self.timeouts.shortest_s() or math.inf
        wait_timeout_s = self._settings.wait_timeout_s or min(DEFAULT_WAIT_S, shortest / 2)
        if wait_timeout_s != self._wait_timeout_s:
            self._wait_timeout_s = wait_timeout_s
            self.write_session_for_workers()

    def post_figures(self, figures: Figures) -> None:
        if self.session:
            self.session.post_figures(asdict(figures))

    def report(self, own: Figures, *, fresh: bool = True) -> Report:
        """Other ranks' figures are those that they last posted, or that we last read before the store went."""
        self.post_figures(own)
        with self._faults.guard("reading the other ranks' figures", "the report has those that were read before"):
            if fresh and self.session and self.client():
                self._others |= {rank: Figures.from_dict(row) for rank, row in self.session.all_figures().items()}
        return Report(dict(sorted((self._others | {self.rank: own}).items())), self.world_size)

    def leave(self, own: Figures, *, wait_for_peers: bool) -> None:
        """Post the last figures. With `wait_for_peers`, rank 0 then waits briefly for those of the other ranks."""
        self.post_figures(own)
        # A lost store is no fault here: rank 0 may host it, and have finished first.
        with self._faults.guard("leaving the job's store", "it is left without notice", report_loss=False):
            if self.session and self.client():
                self.session.leave(wait_for_peers=wait_for_peers and self.rank == 0)

    def disconnect(self) -> None:
        if session := self.session:
            self.session = None
            self.write_session_for_workers()
            _grace.move_to(None)
            if self._worker_claims:
                self._worker_claims.close()
            session.close()

    def _connect(self, rank_info: RankInfo) -> None:
        worker_env = self._worker_env
        node = f"{resources.host_id()}/{worker_env.root if worker_env else ''}"
        client = open_client(rank_info, self._wait_timeout_s)
        try:
            self.session = Session(
                client,
                node_id=hashlib.sha256(os.fsencode(node)).hexdigest()[:16],
                cpu_pool_id=resources.cpu_pool_id(),
                stack=worker_env.stack if worker_env else "",
                wait_policy=WaitPolicy(self._settings.leader_grace_s, self.wait_timeout_s, _grace),
                store_bytes=self._settings.store_bytes,
                run_dir=worker_env.run_dir if worker_env else None,
            )
        except BaseException:
            client.close()
            raise
        _grace.move_to(worker_env.run_dir / GRACE if worker_env else None)
        if worker_env:
            self._worker_claims = WorkerClaims(worker_env.run_dir, self.session.claims)
        self._listener.on_connect(self.session)

    def write_session_for_workers(self) -> None:
        with self._faults.guard("telling workers of the store", "they share kernels only within their node"):
            if self._worker_env:
                text = str(self.session.session_info()) if self.session else ""
                write_atomic(self._worker_env.session_file, text.encode())
