"""The way of an entry: from the node's cache, else from a peer, else from the archive, else built and published."""

import contextlib
import functools
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from .build import LOCALLY, Build
from .cache import entry as entry_format
from .cache.entry import Files
from .cache.node import Entry, NodeCache, write_files
from .cache.placement import local_folder
from .cache.usage import Usage
from .errors import DamagedEntryError
from .exchange.blobs import digest_of
from .exchange.claims import Claims, Lease
from .exchange.records import Record, State
from .faults import Faults
from .items import Item, Kind
from .log import log
from .signals import raise_if_from_signal
from .tally import Tally
from .timeline import Event

_FETCH_TRIES = 3
_NOTABLE_WAIT_S = 0.02


class Supply:
    """Used alike by a rank and by its worker processes. Its own failures end in a `Build`, never in an exception."""

    def __init__(
        self,
        root: Path,
        run: Path,
        *,
        tally: Tally,
        faults: Faults,
        peers: Callable[[], Claims | None],
        wait_timeout_s: Callable[[], float],
        for_peers: Callable[[Files], Files],
        since: float,
        archive: Callable[[str], Files | None] | None = None,
        usage: Usage | None = None,
        has_other_writers: bool = False,
    ) -> None:
        self.cache = NodeCache(root, staging=run, usage=usage)
        self.tally = tally
        self.faults = faults
        self.wait_timeout_s = wait_timeout_s
        self._run = run
        self.peers = peers
        self._for_peers = for_peers
        self._since = since
        self.archive = archive
        self._has_other_writers = has_other_writers
        self._spare: NodeCache | None = None
        self.counted: set[str] = set()
        self.found_damaged: set[str] = set()

    def obtain(self, item: Item, before_claim: Callable[[], object] = lambda: None) -> "Entry | Build":
        """The entry, or the duty to build it. Waits for a peer that is building it, up to the deadline."""
        lease, alone = None, False
        with self.faults.shield("sharing a kernel", LOCALLY):
            if entry := self._local(item):
                return entry
            if claims := self.peers():
                alone = True
                if isinstance(outcome := self._await(item, claims, before_claim), Entry):
                    return outcome
                if outcome:
                    lease, alone = outcome, outcome.overdue
            else:
                before_claim()
        # The node's lock is for processes that share no store with us. After a failure no one waits for it.
        patient = not alone and (lease is None or lease.record is not None)
        build = Build(self, item, lease)
        with build.abandoned_on_error():
            with self._waiting(item, lambda: None):
                in_time = build.lock(self.wait_timeout_s() if patient else 0)
            if patient and not in_time:
                self.faults.warn_once(
                    "stuck neighbour",
                    f"another process on this node is stuck on {item.label}, so this one does the work",
                )
            if alone or (patient and not in_time):
                self.tally.add("fallbacks")
                build.why = build.why or "the rank that had claimed it, or the store, did not deliver it"
            return build.unless_built() or build

    def find(self, item: Item) -> Entry | None:
        """The entry, if the node, a peer or the archive already has it."""
        with self.faults.shield("sharing a kernel", LOCALLY):
            if entry := self._local(item):
                return entry
            if not (claims := self.peers()):
                return self._restore(item, None)
            record = claims.find(item.name, item.label)
            if self.archive and not record:  # One rank asks the archive for all.
                if lease := claims.reserve(item.name):
                    return self._restore(item, lease)
                record = claims.find(item.name, item.label)
            if record:
                return self._fetch(item, claims, record)
        return None

    def enlist(self, item: Item) -> bool:
        """Whether this rank should help with a piece of work that all ranks come to."""
        with self.faults.shield("sharing a kernel", LOCALLY):
            if claims := self.peers():
                return claims.enlist(item.name)
        return True

    def try_build(self, item: Item) -> "Build | None":
        """The duty to build an entry, unless someone has it or is building it. Never waits, and never fetches."""
        with self.faults.shield("sharing a kernel", LOCALLY):
            claims = self.peers()
            if self.cache.has(item.name):
                if claims:
                    claims.offer(item.name)
                return None
            lease = claims.try_acquire(item.name) if claims else None
            if lease or not claims:
                build = Build(self, item, lease)
                with build.abandoned_on_error():
                    if (build.lock(0) or lease) and not build.unless_built():
                        return build
                build.abandon()
        return None

    def states(self, items: Sequence[Item]) -> list[State]:
        """For each item: `CLAIMED` if `obtain` would wait for its build, `OPEN` if no one is known to have begun it."""
        states = {item.name: State.DONE if self.cache.has(item.name) else State.OPEN for item in items}
        missing = [name for name, state in states.items() if state is State.OPEN]
        with self.faults.shield("sharing a kernel", LOCALLY):
            if missing and (claims := self.peers()):
                states.update(zip(missing, claims.states(missing), strict=True))
        return [states[item.name] for item in items]

    def adopt(self, item: Item, files: Files) -> Entry:
        """Take in an entry that arrived by another road. The node's own copy wins, if it has one."""
        if not (entry := self._local(item)):
            self.count(item, "cached", files)
            entry = self._install_in_turn(item, files)
            if claims := self.peers():
                claims.offer(item.name)
        return entry

    def replace(self, item: Item, files: Files) -> Entry:
        """Store an entry that the job has agreed on, in place of the node's own."""
        self.counted.add(item.name)
        if not (entry := self._read(item)) or entry.files != files:
            entry = self._install_in_turn(item, files)
        if claims := self.peers():
            claims.offer(item.name, entry.written_at)
        return entry

    def is_from_this_job(self, entry: Entry) -> bool:
        return entry.written_at >= self._since

    def unshared(self, files: Files) -> Entry:
        """Write files that belong in no cache."""
        try:
            write_files(folder := self._run / uuid.uuid4().hex, files)
        except OSError as error:
            raise_if_from_signal(error)
            write_files(folder := self._spare_cache(error).root / uuid.uuid4().hex, files)
        return Entry(folder, files, time.time())

    def encoded(self, name: str) -> bytes | None:
        """An entry of this node as it is sent to peers."""
        entry = self._intact(name)
        return self._encode(name, entry.files) if entry else None

    def _await(self, item: Item, claims: Claims, before_claim: Callable[[], object]) -> Entry | Lease | None:
        """Gives `None` if what a peer published cannot be had."""
        outcome: Record | Lease | None = None
        for _ in range(_FETCH_TRIES):
            with self._waiting(item, lambda: getattr(outcome, "rank", None)):  # noqa: B023
                arrived = self._arrival_of(item)
                turn = functools.partial(self.cache.try_writing, item.name)
                outcome = claims.acquire(item.name, item.label, before_claim, arrived, turn)
            if isinstance(outcome, Lease):
                return outcome
            if entry := self._fetch(item, claims, outcome) if outcome else self._local(item):
                return entry
            if outcome and claims.stands(item.name, outcome):
                break
        return None

    def _arrival_of(self, item: Item) -> Callable[[], bool] | None:
        """A test of whether a neighbour has brought the entry. One that is here already is damaged."""
        return None if self.cache.has(item.name) else functools.partial(self.cache.has, item.name)

    @contextlib.contextmanager
    def _waiting(self, item: Item, peer: Callable[[], int | None]) -> Iterator[None]:
        started = time.monotonic()
        with self.tally.working("wait_s"):
            yield
        if (seconds := time.monotonic() - started) > _NOTABLE_WAIT_S:
            self.tally.record(Event("waited", item.label, item.name, seconds, peer=peer()))

    def _restore(self, item: Item, lease: Lease | None) -> Entry | None:
        build = Build(self, item, lease)
        try:
            return build.from_archive()
        finally:
            build.abandon()

    def _intact(self, name: str) -> Entry | None:
        return self.cache.intact(name) or (self._spare.intact(name) if self._spare else None)

    def _read(self, item: Item) -> Entry | None:
        try:
            entry = self.cache.read(item.name)
        except DamagedEntryError as error:
            with self.cache.writing(item.name):  # An entry that is being replaced looks damaged for a moment.
                entry = self.cache.intact(item.name)
            # A user's own cache manager may keep its files in the same folder, before there is an entry.
            is_ours = self.cache.has(item.name) or not self._has_other_writers
            if not entry and is_ours and item.name not in self.found_damaged:
                self.found_damaged.add(item.name)
                self.tally.add("damaged")
                log.warning("the cached copy of %s is damaged (%s) and is being replaced", item.label, error)
        return entry or (self._spare.intact(item.name) if self._spare else None)

    def _local(self, item: Item) -> Entry | None:
        if not (entry := self._read(item)):
            return None
        self.count(item, "received" if self.is_from_this_job(entry) else "cached", entry.files)
        if item.kind is Kind.WINNER:
            # Nodes may bring different winners from earlier jobs.
            agreed = self.publish(item, entry.files)
            return entry if agreed == entry.files else self._install_in_turn(item, agreed)
        if claims := self.peers():
            claims.offer(item.name, entry.written_at)
        return entry

    def _fetch(self, item: Item, claims: Claims, record: Record) -> Entry | None:
        with self.cache.writing(item.name):
            entry = self.cache.intact(item.name)
            if entry and item.kind is Kind.WINNER and digest_of(self._encode(item.name, entry.files)) != record.token:
                entry = None
            if entry:
                claims.offer(item.name, entry.written_at)
            else:
                files = self._download(item, claims, record)
                entry = self.install(item, files) if files else None
        if entry:
            self.count(item, "received", entry.files, record.rank)
        return entry

    def _encode(self, name: str, files: Files) -> bytes:
        return entry_format.encode(name, self._for_peers(files))

    def _download(self, item: Item, claims: Claims, record: Record) -> Files | None:
        try:
            return entry_format.decode(item.name, claims.download(record))
        except DamagedEntryError as error:
            if claims.stands(item.name, record):
                self.tally.add("damaged")
                log.warning("%s from rank %d is damaged (%s); %s", item.label, record.rank, error, LOCALLY)
            return None

    def publish(self, item: Item, files: Files) -> Files:
        """Gives the files that the job agrees on, which are another rank's if it published first."""
        with self.faults.shield("publishing a kernel", "other ranks build it themselves"):
            if claims := self.peers():
                data = self._encode(item.name, files)
                if (record := claims.publish(item.name, data)).token != digest_of(data):
                    return self._download(item, claims, record) or files
        return files

    def _install_in_turn(self, item: Item, files: Files) -> Entry:
        with self.cache.writing(item.name):
            return self.install(item, files)

    def install(self, item: Item, files: Files) -> Entry:
        replace = item.kind is Kind.WINNER
        with self.faults.shield("storing a kernel", "it is used without being cached"):
            try:
                return self.cache.install(item.name, files, replace=replace)
            except OSError as error:
                raise_if_from_signal(error)
                return self._spare_cache(error).install(item.name, files, replace=replace)
        return self.unshared(files)

    def _spare_cache(self, error: OSError) -> NodeCache:
        if self._spare is None:
            root = local_folder("spare", avoid=self.cache.root) / self.cache.root.name
            self._spare = NodeCache(root, staging=root / ".staging")
            log.warning("%s cannot be written (%s), so new kernels go to %s", self.cache.root, error, root)
        return self._spare

    def count(self, item: Item, figure: str, files: Files, peer: int | None = None) -> None:
        if item.name not in self.counted:
            self.counted.add(item.name)
            self.tally.add("saved_s", cost_s := entry_format.cost_of(files))
            self.tally.record(Event(figure, item.label, item.name, cost_s=cost_s, peer=peer))
            if item.kind is Kind.KERNEL:
                self.tally.add(figure)


class JobSupply(Supply):
    """For entries that hold only for this job. They pass through the store, and are written to no cache."""

    def install(self, item: Item, files: Files) -> Entry:
        return Entry(self.cache.root, files, time.time())

    def _arrival_of(self, item: Item) -> None:
        return None
