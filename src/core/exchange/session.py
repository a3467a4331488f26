"""One rank's connection to one store, from joining it to leaving it."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..distributed.attempt import current_attempt
from ..distributed.blobs import CHUNK_BYTES
from ..distributed.store import RankInfo, StoreClient, StoreConnection
from ..utils.polls import polls
from ..utils.signals import suppress
from ..worker_env import WorkerEnv
from . import worker_claims
from .claims import DEFAULT_STORE_BYTES, Claims
from .records import Record
from .wait_policy import GRACE, GraceState, WaitPolicy
from .warm_nodes import MAX_NAMES, UploadServer

STORE_TIMEOUT_S = 30.0
LEAVE_WAIT_S = 3.0
MAX_RANKS_IN_EVERY_REPORT = 128


@dataclass(frozen=True)
class SessionInfo:
    """All that a worker process needs to act for its rank."""

    rank_info: RankInfo
    attempt: int
    node: str
    wait_timeout_s: float
    node_memory: str = ""  # Its folder.

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def of_parent(cls, worker_env: WorkerEnv) -> "SessionInfo | None":
        with suppress(OSError, ValueError):
            fields = json.loads(worker_env.session_file.read_text())
            return cls(RankInfo(**fields.pop("rank_info")), **fields)
        return None

    def connect(self, stack: str, grace_s: float, store_bytes: int, run_dir: Path | None = None) -> Claims:
        """`run_dir` is the rank's folder, where it and its workers share a `GraceState` and list their claims."""
        grace = GraceState(run_dir / GRACE if run_dir else None)
        client = open_client(self.rank_info, self.wait_timeout_s)
        client.share_answers_in(self.node_memory)
        return Claims(
            client,
            stack=stack,
            own_node=Record.parse(self.node, self.attempt),
            wait_policy=WaitPolicy(grace_s, lambda: self.wait_timeout_s, grace, is_worker=True),
            store_bytes=store_bytes,
            note_claim=lambda name: worker_claims.note(run_dir, name) if run_dir else None,
        )


def open_client(rank_info: RankInfo, wait_timeout_s: float) -> StoreClient:
    return StoreClient(rank_info, min(STORE_TIMEOUT_S, max(wait_timeout_s, 1.0)))


class Session:
    """A rank's registration in a store, with its claims, its figures and, on a node's first rank, the upload server."""

    def __init__(
        self,
        client: StoreClient,
        *,
        node_id: str,
        cpu_pool_id: str,
        stack: str,
        wait_policy: WaitPolicy,
        store_bytes: int = DEFAULT_STORE_BYTES,
        run_dir: Path | None = None,
    ) -> None:
        self.client = client
        self.rank_info, self.rank, self.world_size = client.rank_info, client.rank, client.world_size
        self._attempt = attempt = client.call(current_attempt, self.rank_info)
        # A program may activate several times (fit, then test), and ranks do not close and reopen in step.
        activations = client.add(f"{attempt}/turn/{self.rank}", 1)
        self.prefix = f"{attempt}/{activations}"
        self._cpu_pool = f"{self.prefix}/cpus/{cpu_pool_id}"
        self._upload_server = UploadServer(client, attempt)
        self._node, self._node_memory = client.call(self._register, node_id, run_dir)
        client.share_answers_in(self._node_memory)
        self.is_local_leader = self._node == str(self._upload_server.offer)
        self._wait_policy = wait_policy
        own_node = Record.parse(self._node, attempt)
        self.claims = Claims(client, stack=stack, own_node=own_node, wait_policy=wait_policy, store_bytes=store_bytes)

    def serve_node(self, newest: Callable[[int], Sequence[str]], read: Callable[[str], bytes | None]) -> None:
        """If this rank was its node's first, list the node's entries and upload them on request."""
        if self.is_local_leader:
            self._upload_server.open(lambda name: self.claims.answer_request(name, read))
            self.client.call(self.claims.listings.post, self._upload_server.offer, newest(MAX_NAMES))

    def is_of_current_attempt(self) -> bool:
        """A rank that never joined the last attempt cannot tell that it has ended, until a peer opens the next."""
        return self.client.call(current_attempt, self.rank_info) == self._attempt

    def session_info(self) -> SessionInfo:
        return SessionInfo(self.rank_info, self._attempt, self._node, self._wait_policy.timeout_s(), self._node_memory)

    def ranks_on_these_cpus(self) -> int:
        return self.client.add(self._cpu_pool, 0)

    def post_figures(self, figures: dict[str, Any]) -> None:
        self.client.submit(StoreConnection.set, f"{self.prefix}/figures/{self.rank}", json.dumps(figures))

    def all_figures(self) -> dict[int, dict[str, Any]]:
        """In a large job only rank 0 reads them, since a report on every rank would cost the square of its size."""
        found: dict[int, dict[str, Any]] = {}
        if self.rank and self.world_size > MAX_RANKS_IN_EVERY_REPORT:
            return found
        for first in range(0, self.world_size, 256):
            found |= self.client.call(self._read_figures, range(first, min(first + 256, self.world_size)))
        return found

    def post_events(self, events: Sequence[dict[str, Any]]) -> None:
        text = "".join(json.dumps(event) + "\n" for event in events)
        for start in range(0, len(text), CHUNK_BYTES):
            key = f"{self.prefix}/events/{self.rank}"
            self.client.submit(StoreConnection.append, key, text[start : start + CHUNK_BYTES])

    def count_update(self, amount: int) -> int:
        """A counter by which rank 0 sees that another rank has posted."""
        return self.client.add(f"{self.prefix}/updates", amount)

    def events_of(self, rank: int) -> list[dict[str, Any]]:
        text = self.client.peek(f"{self.prefix}/events/{rank}")
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def leave(self, *, wait_for_peers: bool) -> None:
        """With `wait_for_peers`, wait briefly for the other ranks, since this rank may host their store."""
        members = f"{self.prefix}/members"
        deadline = time.monotonic() + LEAVE_WAIT_S + 2 * self.client.poll_interval_s
        self.client.add(members, -1)
        for now in polls(0.02):
            if not wait_for_peers or now > deadline or self.client.add(members, 0) <= 0:
                return

    def close(self) -> None:
        self._upload_server.close()
        self.client.close()

    def _register(self, store: StoreConnection, node_id: str, run_dir: Path | None) -> list[str]:
        """Returns the offer of the node's first rank, and the folder of the node's memory, which is in that rank's."""
        store.add(f"{self.prefix}/members", 1)
        store.add(self._cpu_pool, 1)
        offer = self._upload_server.offer
        own = [str(offer), str(run_dir / f"answers-{offer.server}") if run_dir else ""]
        return list(json.loads(store.compare_set(f"{self.prefix}/node/{node_id}", "", json.dumps(own))))

    def _read_figures(self, store: StoreConnection, ranks: range) -> dict[int, dict[str, Any]]:
        posted = {rank: store.peek(f"{self.prefix}/figures/{rank}") for rank in ranks}
        return {rank: json.loads(text) for rank, text in posted.items() if text}
