"""Decides which process of a job builds an entry, and hands the result to the others.

A claim is a lease, not a lock: it is timed on the waiter's clock, and two ranks may build one entry after a timeout.
What is guaranteed is that the first publication wins, and that every rank is given that one.
"""

import contextlib
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..log import log, printable
from . import blobs, processes, shelves
from .budget import Budget, Roll
from .link import Keys, Link
from .offers import Offers
from .patience import Patience
from .records import UPLOADING, Record, State

NOTICE_S = 5.0
MOST_HELPERS = 64
DEFAULT_STORE_BYTES = 512 << 20
_MOST_REQUESTS = 8
_MOST_SKIPS = 3  # In a row, since the neighbour that has the turn may be frozen.
_RELEASED = str(Record())

Turn = Callable[[], contextlib.AbstractContextManager[bool]]


def _always() -> contextlib.AbstractContextManager[bool]:
    return contextlib.nullcontext(True)


@dataclass
class Lease:
    """Leave to build an entry. `record` is `None` when a peer's failure or silence has let every waiter build it."""

    name: str
    record: Record | None
    overdue: bool = False
    renewed_at: float = 0.0


class Claims:
    def __init__(
        self,
        link: Link,
        *,
        attempt: int,
        stack: str,
        own_node: Record,
        patience: Patience,
        store_bytes: int = DEFAULT_STORE_BYTES,
        note_claim: Callable[[str], None] = lambda name: None,
    ) -> None:
        self._note_claim = note_claim
        self.link = link
        self.attempt = attempt
        self.lists = shelves.Lists(f"{attempt}/lists/{stack}")
        self._rank = link.seat.rank
        self._stack = stack
        self._own_node = own_node
        self._patience = patience
        self._suspects = patience.suspects
        self._budget = Budget(store_bytes)
        self._roll = Roll()
        self._offers = Offers(link, self._key, self._post_offer)
        self._joined_at = time.time()
        self._is_follower = self._rank not in (0, own_node.rank)

    def find(self, name: str, label: str) -> Record | None:
        """The publication, if there is one or a warm node can make one. Never waits for a build."""
        outcome = self._wait(name, label, before_claim=None)
        return outcome if isinstance(outcome, Record) else None

    def acquire(
        self,
        name: str,
        label: str,
        before_claim: Callable[[], object] = lambda: None,
        arrived: Callable[[], bool] | None = None,
        turn: Turn = _always,
    ) -> Record | Lease | None:
        """Wait for the publication, or for this process's turn to build. Gives `None` if `arrived` comes true first.

        In a large job a look at the store is skipped if `turn` gives `False`, as it does while a neighbour asks.
        """
        if arrived and self._is_follower and self._patience.leaves_it_to_the_node(arrived, self.link.pace_s):
            return None
        takes_turns = arrived and self._rank and self.link.seat.is_in_large_job
        return self._wait(name, label, before_claim, arrived, turn if takes_turns else _always)

    def try_acquire(self, name: str) -> Lease | None:
        """Claim an entry that no one has or is building, with no grace for rank 0."""
        text, record = self.link.call(partial(self._look, name=name))
        return self._claim(name, text) if record.state is State.OPEN else None

    def reserve(self, name: str) -> Lease | None:
        """Claim an entry that no one has asked for yet, to look for it elsewhere. `find` waits for that."""
        return self._claim(name, "", UPLOADING)

    def enlist(self, name: str) -> bool:
        """Whether this rank is among the first to come to a piece of work. More would only ask for what is taken."""
        if self.link.seat.world_size <= MOST_HELPERS:
            return True
        return self.link.call(partial(Keys.add, key=f"{self._key(name)}/helpers", amount=1)) <= MOST_HELPERS

    def new_names(self) -> list[str]:
        """The entries that any rank of this stack has begun to use since the last call."""
        names = []
        while keys := self.link.call(self._roll.news):
            names += [key.removeprefix(self._key("")) for key in keys if key.startswith(self._key(""))]
        return names

    def states(self, names: Sequence[str]) -> list[State]:
        """A claim that is not worth waiting for is given as `FAILED`."""
        records = self.link.call(lambda keys: [self._look(keys, name)[1] for name in names])
        is_overdue = (record.state is State.CLAIMED and record.rank in self._suspects for record in records)
        return [State.FAILED if overdue else record.state for record, overdue in zip(records, is_overdue, strict=True)]

    def publish(self, name: str, data: bytes) -> Record:
        """Publish a result. Gives the publication that stands, which is another's if that came first."""
        ours = Record(State.DONE, self._rank, self.attempt, blobs.digest_of(data), len(data), _nonce())
        key = self._key(name)
        text = self.link.call(partial(Keys.peek, key=key))
        if (record := Record.parse(text, self.attempt)).state is not State.DONE:
            if len(data) > self._budget.largest_payload:
                refusal = Record(State.FAILED, self._rank, self.attempt, note="it is too large for store_limit_mb")
                self.link.call(partial(self._change, key=key, old=text, new=str(refusal)))
                return ours
            blobs.upload(self.link, data, ours.note)
            record = self.link.call(partial(self._conclude, key=key, text=text, ours=ours))
        self._suspects.discard(record.rank)
        return record

    def download(self, record: Record) -> bytes:
        return blobs.download(self.link, record.token, record.number, record.note)

    def stands(self, name: str, publication: Record) -> bool:
        """False once the budget has taken the payload back."""
        return self.link.call(partial(Keys.peek, key=self._key(name))) == str(publication)

    def renew(self, lease: Lease) -> None:
        """Tell waiters of progress."""
        now = time.monotonic()
        if lease.record and now - lease.renewed_at > min(1.0, self._patience.timeout_s() / 10):
            lease.renewed_at = now
            self._amend(lease, replace(lease.record, number=lease.record.number + 1))

    def release(self, lease: Lease, error: str | None = None) -> None:
        """Give a claim up. After an error all waiters build at once, so that each meets the error for itself."""
        if lease.record:
            self._amend(lease, Record(State.FAILED, self._rank, self.attempt, note=error) if error else Record())
            lease.record = None

    def release_if_orphaned(self, name: str) -> None:
        """Release a claim whose process has ended on this host."""
        self.link.call(partial(self._look, name=name))

    def offer(self, name: str, written_at: float = 0.0) -> None:
        """Say that this node has an entry, and upload it if a peer is building it. Does not wait."""
        # What reached the node after we joined came through the store, unless another job shares the cache.
        if written_at > self._joined_at and self._is_follower:
            self._patience.node_serves = True
        else:
            self._offers.add(name)

    def decline(self, name: str, offer: Record) -> None:
        """Answer a request for an entry that the node no longer has, so that the waiters claim it."""
        text = self.link.call(partial(Keys.peek, key=self._key(name)))
        if (claim := Record.parse(text, self.attempt)).state is State.CLAIMED and claim.token == offer.token:
            self.release(Lease(name, claim))

    def _wait(
        self,
        name: str,
        label: str,
        before_claim: Callable[[], object] | None,
        arrived: Callable[[], bool] | None = None,
        turn: Turn = _always,
    ) -> Record | Lease | None:
        arrived = arrived or (lambda: False)
        started = progressed = time.monotonic()
        seen, noticed, has_waited, requests, skips = None, False, False, 0, 0
        was_begun = False  # Rank 0 has had its chance at a build that was begun and given up.
        for now in self.link.polls(arrived):
            if arrived():
                return None
            with turn() as is_ours:
                if skips := 0 if is_ours or skips == _MOST_SKIPS else skips + 1:
                    continue
                text, record = self.link.call(partial(self._look, name=name))
            if text != seen:
                seen, progressed = text, now
            if record.state is State.DONE:
                self._suspects.discard(record.rank)
                if record.rank == 0 != self._rank:
                    self._patience.leader_has_served()
                return record
            if record.state is State.OFFERED:
                # In a store that is far too small, each answer may be let go before we see it.
                if (requests := requests + 1) > _MOST_REQUESTS:
                    return Lease(name, None, overdue=True)
                self.link.call(partial(self._request, name=name, text=text, offer=record))
            elif before_claim is None and record.number != UPLOADING:
                return None
            elif record.state is State.FAILED:
                say = log.info if has_waited and record.rank != self._rank else log.debug
                say("rank %d failed at %s: %s", record.rank, label, printable(record.note, 600))
                return Lease(name, None)
            elif record.state is State.CLAIMED:
                has_waited = True
                was_begun |= record.number != UPLOADING
                if self._patience.is_overdue(record.rank, self._rank, label, now - progressed):
                    lease = self._claim(name, text) if before_claim else None
                    return Lease(name, lease.record if lease else None, overdue=True)
                if now - started > NOTICE_S and not noticed:
                    noticed = True
                    self._give_notice(name, label, record, now - started)
            elif before_claim and (was_begun or not (self._rank and self._patience.defers_to_leader(now - started))):
                before_claim()
                if lease := self._claim(name, text):
                    return lease
        raise AssertionError("polls() is endless")

    def _look(self, keys: Keys, name: str) -> tuple[str, Record]:
        text = keys.peek(self._key(name))
        record = Record.parse(text, self.attempt)
        if record.state is State.CLAIMED and processes.has_ended(record.note):
            record = Record.parse(text := keys.swap(self._key(name), text, _RELEASED), self.attempt)
        # The node's own entry is missing or damaged, or the caller would not be here.
        excluded = self._suspects | {self._own_node.token}
        if record.state is State.OPEN and text != _RELEASED:
            record = self.lists.holder(keys, name, excluded) or record
        elif record.state is State.OFFERED and record.rank in self._suspects:
            record = Record()
        return text, record

    def _post_offer(self, keys: Keys, name: str) -> None:
        offer = str(replace(self._own_node, note=_nonce()))
        record = Record.parse(self._change(keys, self._key(name), "", offer), self.attempt)
        if record.state is State.CLAIMED and record.number != UPLOADING:
            shelves.ask(keys, self._own_node.token, name)

    def _request(self, keys: Keys, name: str, text: str, offer: Record) -> None:
        # The note tells apart the ranks that ask at once, so that only one of them posts the request.
        key, claim = self._key(name), str(replace(offer, state=State.CLAIMED, number=UPLOADING, note=_nonce()))
        if self._change(keys, key, text, claim) == claim and not shelves.ask(keys, offer.token, name):
            keys.swap(key, claim, _RELEASED)

    def _change(self, keys: Keys, key: str, old: str, new: str) -> str:
        standing = keys.swap(key, old, new)
        if not old and standing == new:
            self._budget.add_record(keys, key)
        return standing

    def _conclude(self, keys: Keys, key: str, text: str, ours: Record) -> Record:
        while (record := Record.parse(text, self.attempt)).state is not State.DONE:
            text = self._change(keys, key, text, str(ours))
        if record == ours:
            self._budget.add_payload(keys, key, ours, self._own_node)
        else:
            blobs.remove(keys, ours.token, ours.number, ours.note)
        return record

    def _claim(self, name: str, text: str, number: int = 0) -> Lease | None:
        record = Record(State.CLAIMED, self._rank, self.attempt, uuid.uuid4().hex, number, processes.own_id())
        self._note_claim(name)
        try:
            standing = self.link.call(partial(self._change, key=self._key(name), old=text, new=str(record)))
        except BaseException:  # A signal ends only our wait for the answer. The claim is still made.
            self.release(Lease(name, record))
            raise
        return Lease(name, record, renewed_at=time.monotonic()) if standing == str(record) else None

    def _amend(self, lease: Lease, record: Record) -> None:
        self.link.submit(partial(Keys.swap, key=self._key(lease.name), old=str(lease.record), new=str(record)))
        lease.record = record

    def _give_notice(self, name: str, label: str, claim: Record, waited_s: float) -> None:
        """Only the first waiter speaks, or a thousand ranks would print a thousand lines."""
        if self.link.call(partial(Keys.add, key=f"{self._key(name)}/notice", amount=1)) == 1:
            log.info("rank %d has waited %.0f s for %s from rank %d", self._rank, waited_s, label, claim.rank)

    def _key(self, name: str) -> str:
        return f"entry/{self._stack}/{name}"


def _nonce() -> str:
    return uuid.uuid4().hex[:8]
