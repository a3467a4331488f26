"""A rank's membership of a job, from joining its store to leaving it."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from . import worker_claims
from .attempt import sign_in
from .blobs import CHUNK_BYTES
from .claims import DEFAULT_STORE_BYTES, Claims
from .link import Keys, Link, Seat, polls
from .patience import GRACE, Grace, Patience
from .records import Record
from .shelves import Mailbox

STORE_TIMEOUT_S = 30.0
FAREWELL_S = 3.0
MOST_RANKS_IN_EVERY_REPORT = 128


@dataclass(frozen=True)
class Pass:
    """All that a rank's worker process needs to act for the rank."""

    seat: Seat
    attempt: int
    node: str
    wait_timeout_s: float

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def parse(cls, text: str) -> "Pass":
        fields = json.loads(text)
        return cls(**fields | {"seat": Seat(**fields["seat"])})

    def connect(self, stack: str, grace_s: float, store_bytes: int, run: Path | None = None) -> Claims:
        """`run` is the rank's folder, in which it shares its grace with its workers and reads their claims."""
        return Claims(
            open_link(self.seat, self.wait_timeout_s),
            attempt=self.attempt,
            stack=stack,
            own_node=Record.parse(self.node, self.attempt),
            patience=Patience(grace_s, lambda: self.wait_timeout_s, Grace(run / GRACE if run else None)),
            store_bytes=store_bytes,
            note_claim=lambda name: worker_claims.note(run, name) if run else None,
        )


def open_link(seat: Seat, wait_timeout_s: float) -> Link:
    return Link(seat, min(STORE_TIMEOUT_S, max(wait_timeout_s, 1.0)))


class Session:
    def __init__(
        self,
        link: Link,
        *,
        node_id: str,
        cpu_pool_id: str,
        stack: str,
        patience: Patience,
        store_bytes: int = DEFAULT_STORE_BYTES,
    ) -> None:
        self.link = link
        self.seat = link.seat
        self._attempt = link.call(partial(sign_in, seat=self.seat))
        # A program may activate several times (fit, then test), and ranks do not close and reopen in step.
        turn = link.call(partial(Keys.add, key=f"{self._attempt}/turn/{self.seat.rank}", amount=1))
        self.prefix = f"{self._attempt}/{turn}"
        self._cpu_pool = f"{self.prefix}/cpus/{cpu_pool_id}"
        self._mailbox = Mailbox(link, self._attempt)
        self._node = link.call(partial(self._register, node_id=node_id))
        self.is_nodes_first = self._node == str(self._mailbox.offer)
        self._patience = patience
        own_node = Record.parse(self._node, self._attempt)
        self.claims = Claims(
            link, attempt=self._attempt, stack=stack, own_node=own_node, patience=patience, store_bytes=store_bytes
        )

    def serve_node(self, names: Callable[[], Sequence[str]], read: Callable[[str], bytes | None]) -> None:
        """If this rank was its node's first, list the node's entries and upload them on request."""
        offer = self._mailbox.offer
        if not self.is_nodes_first:
            return

        def serve(name: str) -> None:
            if data := read(name):
                self.claims.publish(name, data)
            else:
                self.claims.decline(name, offer)

        self._mailbox.open(serve)
        self.link.call(partial(self.claims.lists.post, offer=offer, names=names()))

    def worker_pass(self) -> Pass:
        return Pass(self.seat, self._attempt, self._node, self._patience.timeout_s())

    def ranks_on_these_cpus(self) -> int:
        return self.link.call(partial(Keys.add, key=self._cpu_pool, amount=0))

    def post_figures(self, figures: dict[str, Any]) -> None:
        self.link.submit(partial(Keys.set, key=f"{self.prefix}/figures/{self.seat.rank}", value=json.dumps(figures)))

    def all_figures(self) -> dict[int, dict[str, Any]]:
        """In a large job only rank 0 reads them, since a report on every rank would cost the square of its size."""
        found: dict[int, dict[str, Any]] = {}
        if self.seat.rank and self.seat.world_size > MOST_RANKS_IN_EVERY_REPORT:
            return found
        for first in range(0, self.seat.world_size, 256):
            found |= self.link.call(partial(self._figures_from, first=first, count=256))
        return found

    def post_events(self, events: Sequence[dict[str, Any]]) -> None:
        text = "".join(json.dumps(event) + "\n" for event in events)
        for start in range(0, len(text), CHUNK_BYTES):
            key = f"{self.prefix}/events/{self.seat.rank}"
            self.link.submit(partial(Keys.append, key=key, text=text[start : start + CHUNK_BYTES]))

    def events_of(self, rank: int) -> list[dict[str, Any]]:
        text = self.link.call(partial(Keys.peek, key=f"{self.prefix}/events/{rank}"))
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def sign_out(self, *, linger: bool) -> None:
        """With `linger`, wait briefly for the other ranks, which may still need the store that this rank hosts."""
        members = partial(Keys.add, key=f"{self.prefix}/members")
        deadline = time.monotonic() + FAREWELL_S + 2 * self.link.pace_s
        self.link.call(partial(members, amount=-1))
        for now in polls(0.02):
            if not linger or now > deadline or self.link.call(partial(members, amount=0)) <= 0:
                return

    def stop_serving(self) -> None:
        self._mailbox.close()

    def _register(self, keys: Keys, node_id: str) -> str:
        keys.add(f"{self.prefix}/members", 1)
        keys.add(self._cpu_pool, 1)
        return keys.swap(f"{self.prefix}/node/{node_id}", "", str(self._mailbox.offer))

    def _figures_from(self, keys: Keys, first: int, count: int) -> dict[int, dict[str, Any]]:
        ranks = range(first, min(first + count, self.seat.world_size))
        posted = {rank: keys.peek(f"{self.prefix}/figures/{rank}") for rank in ranks}
        return {rank: json.loads(text) for rank, text in posted.items() if text}
