"""The way of an entry: from the node's cache, else from a peer, else built here and published."""

import contextlib
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from .cache import entry as entry_format
from .cache.entry import Files
from .cache.node import Entry, NodeCache, write_files
from .cache.placement import local_folder
from .errors import DamagedEntryError
from .exchange.blobs import digest_of
from .exchange.claims import Claims, Lease
from .exchange.records import Record
from .faults import Faults
from .log import describe, log
from .tally import Tally

_LOCALLY = "this rank builds what it needs itself"


class Kind(Enum):
    """The value is the figure that counts a build. Intact kernels and launchers are never replaced; winners are."""

    KERNEL = "compiled"
    LAUNCHER = "launchers"
    WINNER = "tuned"


@dataclass(frozen=True)
class Item:
    name: str
    label: str
    kind: Kind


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
    ) -> None:
        self.cache = NodeCache(root, staging=run)
        self.tally = tally
        self.faults = faults
        self.wait_timeout_s = wait_timeout_s
        self._run = run
        self._peers = peers
        self._for_peers = for_peers
        self._since = since
        self._spare: NodeCache | None = None
        self._counted: set[str] = set()
        self._damaged: set[str] = set()

    def obtain(self, item: Item, before_claim: Callable[[], object] = lambda: None) -> "Entry | Build":
        """The entry, or the duty to build it. Waits for a peer that is building it, up to the deadline."""
        lease, alone = None, False
        with self.faults.shield("sharing a kernel", _LOCALLY):
            if entry := self._local(item):
                return entry
            if claims := self._peers():
                alone = True
                with self.tally.working("wait_s"):
                    outcome = claims.acquire(item.name, item.label, before_claim)
                if isinstance(outcome, Lease):
                    lease, alone = outcome, outcome.overdue
                elif entry := self._fetch(item, claims, outcome):
                    return entry
            else:
                before_claim()
        # The node's lock is for processes that share no store with us. After a failure no one waits for it.
        patient = not alone and (lease is None or lease.record is not None)
        build = Build(self, item, lease)
        with self.tally.working("wait_s"):
            in_time = build.lock(self.wait_timeout_s() if patient else 0)
        if patient and not in_time:
            log.warning("another process on this node is stuck on %s, so this one does the work itself", item.label)
        if alone or (patient and not in_time):
            self.tally.add("fallbacks")
        return build.unless_built() or build

    def find(self, item: Item) -> Entry | None:
        """The entry, if the node or a peer already has it."""
        with self.faults.shield("sharing a kernel", _LOCALLY):
            if entry := self._local(item):
                return entry
            if (claims := self._peers()) and (record := claims.find(item.name, item.label)):
                return self._fetch(item, claims, record)
        return None

    def try_build(self, item: Item) -> "Build | None":
        """The duty to build an entry, unless someone has it or is building it. Never waits, and never fetches."""
        with self.faults.shield("sharing a kernel", _LOCALLY):
            claims = self._peers()
            if self.cache.has(item.name):
                if claims:
                    claims.offer(item.name)
                return None
            lease = claims.try_acquire(item.name) if claims else None
            if lease or not claims:
                build = Build(self, item, lease)
                if (build.lock(0) or lease) and not build.unless_built():
                    return build
                build.abandon()
        return None

    def settled(self, items: Sequence[Item]) -> list[bool]:
        """For each item, whether `obtain` would return without waiting for a build."""
        missing = [item.name for item in items if not self.cache.has(item.name)]
        with self.faults.shield("sharing a kernel", _LOCALLY):
            if missing and (claims := self._peers()):
                missing = [name for name, busy in zip(missing, claims.under_way(missing), strict=True) if busy]
        return [item.name not in missing for item in items]

    def adopt(self, item: Item, files: Files) -> Entry:
        """Take in an entry that arrived by another road. The node's own copy wins, if it has one."""
        if not (entry := self._local(item)):
            self._count(item, "cached")
            entry = self._install_in_turn(item, files)
            if claims := self._peers():
                claims.offer(item.name)
        return entry

    def is_from_this_job(self, entry: Entry) -> bool:
        return entry.written_at >= self._since

    def unshared(self, files: Files) -> Entry:
        """Write files that belong in no cache."""
        write_files(folder := self._run / uuid.uuid4().hex, files)
        return Entry(folder, files, time.time())

    def encoded(self, name: str) -> bytes | None:
        """An entry of this node as it is sent to peers."""
        entry = self.cache.intact(name)
        return self._encode(name, entry.files) if entry else None

    def _read(self, item: Item) -> Entry | None:
        try:
            entry = self.cache.read(item.name)
        except DamagedEntryError as error:
            with self.cache.writing(item.name):  # An entry that is being replaced looks damaged for a moment.
                entry = self.cache.intact(item.name)
            if not entry and item.name not in self._damaged:
                self._damaged.add(item.name)
                self.tally.add("damaged")
                log.warning("the cached copy of %s is damaged (%s) and is being replaced", item.label, error)
        return entry or (self._spare.intact(item.name) if self._spare else None)

    def _local(self, item: Item) -> Entry | None:
        if not (entry := self._read(item)):
            return None
        self._count(item, "received" if self.is_from_this_job(entry) else "cached")
        if item.kind is Kind.WINNER:
            # Nodes may bring different winners from earlier jobs.
            agreed = self._publish(item, entry.files)
            return entry if agreed == entry.files else self._install_in_turn(item, agreed)
        if claims := self._peers():
            claims.offer(item.name)
        return entry

    def _fetch(self, item: Item, claims: Claims, record: Record) -> Entry | None:
        with self.cache.writing(item.name):
            entry = self.cache.intact(item.name)
            if entry and item.kind is Kind.WINNER and digest_of(self._encode(item.name, entry.files)) != record.token:
                entry = None
            if entry is None:
                files = self._download(item, claims, record)
                entry = self._install(item, files) if files else None
        if entry:
            self._count(item, "received")
        return entry

    def _encode(self, name: str, files: Files) -> bytes:
        return entry_format.encode(name, self._for_peers(files))

    def _download(self, item: Item, claims: Claims, record: Record) -> Files | None:
        try:
            return entry_format.decode(item.name, claims.download(record))
        except DamagedEntryError as error:
            self.tally.add("damaged")
            log.warning("%s from rank %d is damaged (%s); %s", item.label, record.rank, error, _LOCALLY)
            return None

    def _publish(self, item: Item, files: Files) -> Files:
        """Gives the files that the job agrees on, which are another rank's if it published first."""
        with self.faults.shield("publishing a kernel", "other ranks build it themselves"):
            if claims := self._peers():
                data = self._encode(item.name, files)
                if (record := claims.publish(item.name, data)).token != digest_of(data):
                    return self._download(item, claims, record) or files
        return files

    def _install_in_turn(self, item: Item, files: Files) -> Entry:
        with self.cache.writing(item.name):
            return self._install(item, files)

    def _install(self, item: Item, files: Files) -> Entry:
        replace = item.kind is Kind.WINNER
        with self.faults.shield("storing a kernel", "it is used without being cached"):
            try:
                return self.cache.install(item.name, files, replace=replace)
            except OSError as error:
                if self._spare is None:
                    root = local_folder("spare", avoid=self.cache.root) / self.cache.root.name
                    self._spare = NodeCache(root, staging=root / ".staging")
                    log.warning("%s cannot be written (%s), so new kernels go to %s", self.cache.root, error, root)
                return self._spare.install(item.name, files, replace=replace)
        return self.unshared(files)

    def _count(self, item: Item, figure: str) -> None:
        if item.kind is Kind.KERNEL and item.name not in self._counted:
            self._counted.add(item.name)
            self.tally.add(figure)


class Build:
    """The duty to build one entry. It ends with `finish` or `abandon`, and peers wait until then."""

    def __init__(self, supply: Supply, item: Item, lease: Lease | None) -> None:
        self.item = item
        self._supply = supply
        self._lease = lease
        self._held = contextlib.ExitStack()

    def lock(self, timeout_s: float) -> bool:
        return self._held.enter_context(self._supply.cache.building(self.item.name, timeout_s))

    def unless_built(self) -> Entry | None:
        """The entry, if a neighbour finished it while we waited for the lock. Otherwise the build starts now."""
        supply = self._supply
        with supply.faults.shield("reading the node's cache", _LOCALLY):
            if entry := supply.cache.intact(self.item.name):
                supply._count(self.item, "received")
                return self._conclude(entry.files)
        self._held.enter_context(supply.tally.working("tune_s" if self.item.kind is Kind.WINNER else "compile_s"))
        return None

    def progress(self) -> None:
        if self._lease and (claims := self._supply._peers()):
            claims.renew(self._lease)

    def finish(self, files: Files, *, built: bool = True) -> Entry:
        """Gives the entry to use, which is a peer's if the peer published first."""
        if built:
            self._supply._counted.add(self.item.name)
            self._supply.tally.add(self.item.kind.value)
        else:
            self._supply._count(self.item, "cached")
        return self._conclude(files)

    def abandon(self, error: BaseException | None = None) -> None:
        """Does nothing after `finish`. An interruption is no fault of the kernel, so one peer takes over."""
        lease, self._lease = self._lease, None
        self._held.close()
        if lease and (claims := self._supply._peers()):
            claims.release(lease, describe(error) if isinstance(error, Exception) else None)

    def _conclude(self, files: Files) -> Entry:
        supply = self._supply
        try:
            # Neighbours that see the publication wait on this lock, and so fetch nothing.
            with supply.cache.writing(self.item.name):
                return supply._install(self.item, supply._publish(self.item, files))
        finally:
            self.abandon()
