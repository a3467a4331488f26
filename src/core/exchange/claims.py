"""Decides which process of a job builds an entry, and hands the result to the others.

A claim is a lease, not a lock: it is timed on the waiter's clock, and two ranks may build one entry after a timeout.
What is guaranteed is that the first publication wins, and that every rank is given that one.
"""

import contextlib
import functools
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..distributed import blobs
from ..distributed.store import NOTICE_S, StoreClient, StoreConnection
from ..utils import processes
from ..utils.log import log, printable
from . import warm_nodes
from .budget import SMALL_BYTES, RecordFeed, StoreBudget
from .mirror import ChangeList, Mirror
from .records import Record, State
from .task_board import TaskBoard
from .wait_policy import WaitPolicy

DEFAULT_STORE_BYTES = 512 << 20
_MAX_REQUESTS = 8
_RELEASED = str(Record())


@dataclass
class Lease:
    """A process's permission to build an entry. `record` is `None` if it holds no claim, so others may build too."""

    name: str
    record: Record | None
    overdue: bool = False
    renewed_at: float = 0.0


class Claims:
    """One process's side of the protocol: claim an entry, wait for it, publish it or offer it."""

    def __init__(
        self,
        client: StoreClient,
        *,
        stack: str,
        own_node: Record,
        wait_policy: WaitPolicy,
        store_bytes: int = DEFAULT_STORE_BYTES,
        note_claim: Callable[[str], None] = lambda name: None,
    ) -> None:
        self._note_claim = note_claim
        self.client = client
        self.attempt = own_node.attempt
        self.listings = warm_nodes.NodeListings(f"{self.attempt}/lists/{stack}")
        self._rank = client.rank
        self._prefix = f"entry/{stack}/"  # `stack` names the versions of torch, Triton, Python and libc.
        self._own_node = own_node
        self._wait_policy = wait_policy
        self._unresponsive = wait_policy.unresponsive
        self._budget = StoreBudget(store_bytes)
        self.largest_payload = self._budget.largest_payload
        self.board = TaskBoard(client, f"{self.attempt}/tasks/{stack}", self._budget.task_bytes)
        self._feed = RecordFeed()
        self._memory = client.node_memory
        self._changes = ChangeList(f"changes/{stack}", self._budget.change_bytes)
        self._mirror = Mirror(client, self._changes, wait_policy.timeout_s)
        self._joined_at = time.time()
        self._is_follower = self._rank not in (0, own_node.rank)  # Neither rank 0 nor its node's first rank.

    def find(self, name: str, label: str) -> Record | None:
        """The publication, if there is one or a warm node can make one. Never waits for a build."""
        outcome = self._wait(name, label, before_claim=None, has_arrived=lambda: False)
        return outcome if isinstance(outcome, Record) else None

    def acquire(
        self,
        name: str,
        label: str,
        before_claim: Callable[[], object] = lambda: None,
        has_arrived: Callable[[], bool] = lambda: False,
    ) -> Record | Lease | None:
        """Wait until the entry is published or this process may build it. `None` if a neighbour fetches it first."""
        return self._wait(name, label, before_claim, has_arrived)

    def try_acquire(self, name: str) -> Lease | None:
        """Claim an entry that no one has or is building, without first leaving it to rank 0."""
        text, record = self.client.call(self._read, name)
        return self._claim(name, text) if record.state is State.OPEN else None

    def reserve(self, name: str) -> Lease | None:
        """Claim an entry that no one has asked for yet, while we look in the archive. `find` waits for that."""
        if self._memory.folder and self.client.call(self._known_text, self._key(name)):
            return None
        return self._claim(name, "", is_copying=True)

    def count(self, name: str, amount: int = 1) -> int:
        """Add to a counter that this attempt keeps under a name, and return its value."""
        return self.client.call(self._count, name, amount)

    def is_among_first(self, name: str, first: int) -> bool:
        """Count this process under a name. Once one process of a node has come too late, the others do not ask."""
        question = f"{self._key(name)}/is-past-{first}"
        if self._memory.recall(question):
            return False
        count = self.count(name)
        if count >= first:
            self._memory.remember(question, b"1")
        return count <= first

    def set_note(self, name: str, text: str) -> str:
        """Returns the first text that was set under the name in this attempt."""
        return self.client.call(self._set_note, self._note_key(name), text)

    def notes(self, names: Sequence[str]) -> list[str]:
        return self.client.call(lambda store: [store.peek(self._note_key(name)) for name in names])

    def without_grace(self) -> contextlib.AbstractContextManager[None]:
        """In the block nothing is left to rank 0, which may never ask for the same entries."""
        return self._wait_policy.without_grace()

    def new_names(self) -> list[str]:
        """The entries that any rank of this stack has begun to use since the last call."""
        names = []
        while keys := self.client.call(self._feed.read_new):
            names += [key.removeprefix(self._prefix) for key in keys if key.startswith(self._prefix)]
        return names

    def states(self, names: Sequence[str]) -> list[State]:
        """A claim by an unresponsive rank is reported as `FAILED`, so that no one waits for it."""
        records = self.client.call(lambda store: [self._read(store, name)[1] for name in names])
        abandoned = (record.state is State.CLAIMED and record.rank in self._unresponsive for record in records)
        return [State.FAILED if is_lost else record.state for record, is_lost in zip(records, abandoned, strict=True)]

    def publish(self, name: str, data: bytes, lease: Lease | None = None) -> Record | None:
        """Upload a result, and renew its lease meanwhile. Returns a different publication, if one came first."""
        key, digest = self._key(name), blobs.digest_of_head(data)
        ours = Record(State.DONE, self._rank, self.attempt, nonce=_nonce(), sha256=digest, size=len(data))
        # Peers may wait for the holder of a lease, which therefore trusts no copy of an evicted publication.
        text = self.client.call(self._mirror.read_from_store if lease else self._mirror.read, key)
        record = Record.parse(text, self.attempt)
        if record.state is not State.DONE:
            if len(data) > self.largest_payload:
                refusal = self._failure("it is too large for store_limit_mb")
                self.client.call(self._compare_set, key, text, str(refusal))
                return None
            blobs.upload(self.client, data, digest, ours.nonce, lambda: self.renew(lease) if lease else None)
            record = self.client.call(self._finish_publishing, key, text, ours)
        self._unresponsive.discard(record.rank)
        return None if record.sha256 == digest else record

    def download(self, record: Record) -> bytes:
        """A node remembers a small payload, since a decision is in no cache from which its neighbours could take it."""
        fetch = functools.partial(blobs.download, self.client, record.sha256, record.size, record.nonce)
        if record.size > SMALL_BYTES:
            return fetch()
        with self._memory.turn_to_ask(record.sha256, timeout_s=self._mirror.stale_s):
            data = self._memory.recall(record.sha256)
            if not data or blobs.digest_of_head(data) != record.sha256:
                self._memory.remember(record.sha256, data := fetch())
        return data

    def is_published(self, name: str, publication: Record) -> bool:
        """False once the budget has evicted the payload."""
        return self.client.call(self._mirror.read_from_store, self._key(name)) == str(publication)

    def renew(self, lease: Lease) -> None:
        """Tell waiters of progress."""
        now = time.monotonic()
        if lease.record and now - lease.renewed_at > min(1.0, self._wait_policy.timeout_s() / 10):
            lease.renewed_at = now
            self._update_lease(lease, replace(lease.record, progress=lease.record.progress + 1))

    def release(self, lease: Lease, error: str | None = None) -> None:
        """Give a claim up. After an error all waiters build at once, so that each meets the error for itself."""
        if lease.record:
            self._update_lease(lease, self._failure(error) if error else Record())
            lease.record = None

    def release_as_offer(self, lease: Lease) -> None:
        """End a claim without an upload. This node has the entry, and uploads it if a peer asks."""
        if lease.record:
            self._update_lease(lease, replace(self._own_node, nonce=_nonce()))
            lease.record = None

    def release_if_orphaned(self, name: str) -> None:
        """Release a claim whose process has ended on this host."""
        self.client.call(self._release_if_orphaned, name, self.client.peek(self._key(name)))

    def offer(self, name: str, written_at: float = 0.0) -> None:
        """Say that this node has an entry, and upload it if a peer is building it. Does not wait."""
        # What reached the node after we joined came through the store, unless another job shares the cache.
        if not (written_at > self._joined_at and self._is_follower):
            self.client.submit(self._post_offer, name)

    def answer_request(self, name: str, read: Callable[[str], bytes | None]) -> None:
        """Upload an entry of this node's. If the node no longer has it, the waiters are left to claim it."""
        claim = Record.parse(self.client.peek(self._key(name)), self.attempt)
        is_for_us = claim.state is State.CLAIMED and claim.server == self._own_node.server
        lease = Lease(name, claim if is_for_us else None)
        data = read(name)
        if data:
            self.publish(name, data, lease)
        else:
            self.release(lease)

    def _wait(
        self, name: str, label: str, before_claim: Callable[[], object] | None, has_arrived: Callable[[], bool]
    ) -> Record | Lease | None:
        """With no `before_claim` it claims nothing, and waits only for an upload."""
        started = progressed = time.monotonic()
        seen, has_logged, has_waited, requests, policy = None, False, False, 0, self._wait_policy
        was_begun = False  # A build that was begun and given up is not left to rank 0 again.
        for now, text, record in self._watch(name, has_arrived):
            if text != seen:
                seen, progressed = text, now
            if record.state is State.DONE:
                self._unresponsive.discard(record.rank)
                if record.rank == 0 != self._rank:
                    policy.leader_has_served()
                return record
            if record.state is State.OFFERED:
                # In a store that is far too small, each upload may be evicted before we see it.
                if (requests := requests + 1) > _MAX_REQUESTS:
                    return Lease(name, None, overdue=True)
                self.client.call(self._request, name, text, record)
            elif before_claim is None and not record.is_copying:
                return None
            elif record.state is State.FAILED:
                write_log = log.info if has_waited and record.rank != self._rank else log.debug
                write_log("rank %d failed at %s: %s", record.rank, label, printable(record.error, 600))
                return Lease(name, None)
            elif record.state is State.CLAIMED:
                has_waited = True
                was_begun |= not record.is_copying
                if policy.is_overdue(record.rank, self._rank, label, now - progressed):
                    lease = self._claim(name, text) if before_claim else None
                    return Lease(name, lease.record if lease else None, overdue=True)
                if now - started > NOTICE_S and not has_logged:
                    has_logged = True
                    self._log_wait(name, label, record, now - started)
            elif before_claim and (was_begun or not self._is_left_to_rank_0(now - started)):
                before_claim()
                if lease := self._claim(name, text):
                    return lease
        return None

    def _is_left_to_rank_0(self, waited_s: float) -> bool:
        return self._rank != 0 and self._wait_policy.should_wait_for_leader(waited_s - self._mirror.lag_s())

    def _watch(self, name: str, has_arrived: Callable[[], bool]) -> Iterator[tuple[float, str, Record]]:
        """Poll an entry's record until a neighbour has fetched the entry."""
        started = time.monotonic()
        for now in self.client.polls(has_arrived):
            if has_arrived():
                return
            yield now, *self.client.call(self._read, name, now - started)

    def _release_if_orphaned(self, store: StoreConnection, name: str, text: str) -> str:
        """Given the entry's value, returns its value afterwards."""
        record = Record.parse(text, self.attempt)
        is_orphaned = record.state is State.CLAIMED and processes.has_ended(record.process)
        return self._compare_set(store, self._key(name), text, _RELEASED) if is_orphaned else text

    def _read(self, store: StoreConnection, name: str, waited_s: float = 0.0) -> tuple[str, Record]:
        """The entry's value, and what it means to this rank, given the warm nodes' listings."""
        text = self._release_if_orphaned(store, name, self._mirror.read(store, self._key(name), waited_s))
        record = Record.parse(text, self.attempt)
        # The node's own entry is missing or damaged, or the caller would not be here.
        excluded = self._unresponsive | {self._own_node.server}
        if record.state is State.OPEN and text != _RELEASED:
            record = self.listings.find_offer(functools.partial(self._read_listing, store), name, excluded) or record
        elif record.state is State.OFFERED and record.rank in self._unresponsive:
            record = Record()
        return text, record

    def _read_listing(self, store: StoreConnection, key: str) -> bytes:
        listing = self._memory.recall(key, self._mirror.stale_s)
        if listing is None:
            self._memory.remember(key, listing := store.read(key))
        return listing

    def _known_text(self, store: StoreConnection, key: str) -> str:
        """A value that the node knows of, which spares a `compare_set` that would fail. "" if it knows of none."""
        return self._mirror.read(store, key) if self._memory.folder else ""

    def _post_offer(self, store: StoreConnection, name: str) -> None:
        key, offer = self._key(name), str(replace(self._own_node, nonce=_nonce()))
        record = Record.parse(self._known_text(store, key) or self._compare_set(store, key, "", offer), self.attempt)
        if record.state is State.CLAIMED and not record.is_copying:
            warm_nodes.request_upload(store, self._own_node.server, name)

    def _request(self, store: StoreConnection, name: str, text: str, offer: Record) -> None:
        # The nonce tells apart the ranks that ask at once, so that only one of them posts the request.
        key, claim = self._key(name), str(replace(offer, state=State.CLAIMED, is_copying=True, nonce=_nonce()))
        is_first = self._compare_set(store, key, text, claim) == claim
        if is_first and not warm_nodes.request_upload(store, offer.server, name):
            self._compare_set(store, key, claim, _RELEASED)

    def _compare_set(self, store: StoreConnection, key: str, old: str, new: str) -> str:
        current = self._mirror.remember(key, store.compare_set(key, old, new))
        if current == new and self.client.is_large_job:
            self._changes.add(store, key, new)
        if current == new and not old:
            self._budget.add_record(store, key)
        return current

    def _count(self, store: StoreConnection, name: str, amount: int) -> int:
        key = f"{self._key(name)}/count-{self.attempt}"
        value = store.add(key, amount)
        if value == amount != 0:
            self._budget.add_counter(store, key)
        return value

    def _set_note(self, store: StoreConnection, key: str, text: str) -> str:
        if (first := store.compare_set(key, "", text)) == text:
            self._budget.add_counter(store, key)
        return first

    def _note_key(self, name: str) -> str:
        return f"{self._key(name)}/note-{self.attempt}"

    def _finish_publishing(self, store: StoreConnection, key: str, text: str, ours: Record) -> Record:
        while (record := Record.parse(text, self.attempt)).state is not State.DONE:
            text = self._compare_set(store, key, text, str(ours))
        if record == ours:
            self._budget.add_payload(store, key, ours, self._own_node)
        else:
            blobs.remove(store, ours.sha256, ours.size, ours.nonce)
        return record

    def _claim(self, name: str, text: str, *, is_copying: bool = False) -> Lease | None:
        process = processes.own_id()
        record = Record(State.CLAIMED, self._rank, self.attempt, nonce=_nonce(), process=process, is_copying=is_copying)
        self._note_claim(name)
        try:
            current = self.client.call(self._compare_set, self._key(name), text, str(record))
        except BaseException:  # A signal ends only our wait for the answer. The claim is still made.
            self.release(Lease(name, record))
            raise
        return Lease(name, record, renewed_at=time.monotonic()) if current == str(record) else None

    def _failure(self, error: str) -> Record:
        return Record(State.FAILED, self._rank, self.attempt, error=error)

    def _update_lease(self, lease: Lease, record: Record) -> None:
        is_renewal = record.state is State.CLAIMED
        change: Callable[..., str] = StoreConnection.compare_set if is_renewal else self._compare_set
        self.client.submit(change, self._key(lease.name), str(lease.record), str(record))
        lease.record = record

    def _log_wait(self, name: str, label: str, claim: Record, waited_s: float) -> None:
        """Only the first waiter logs, or a thousand ranks would print a thousand lines."""
        key = f"{self._key(name)}/notice"
        if self._memory.is_new(key) and self.client.add(key, 1) == 1:
            log.info("rank %d has waited %.0f s for %s from rank %d", self._rank, waited_s, label, claim.rank)

    def _key(self, name: str) -> str:
        return self._prefix + name


def _nonce() -> str:
    return uuid.uuid4().hex[:16]
