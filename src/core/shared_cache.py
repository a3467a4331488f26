"""Takes an entry from the node's cache, else from a peer, else from the archive, or builds and publishes it."""

import contextlib
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from pathlib import Path

from .cache import entry as entry_format
from .cache.entry import Files
from .cache.node_cache import Entry, NodeCache, write_files
from .cache.placement import local_folder
from .cache.read_only import ReadOnlyCache
from .cache.usage import Usage
from .errors import DamagedEntryError
from .exchange.claims import Claims, Lease, Neighbours
from .exchange.records import Record, State
from .reporting.stats import Event, Stats
from .utils.faults import Faults
from .utils.files import digest_of
from .utils.log import describe, log
from .utils.signals import is_from_signal, raise_if_from_signal

JOB_ONLY = "agreed-"  # An entry whose name has this prefix is kept in no cache and no archive.
GRAPH = "graph-"  # The prefix of Inductor's graphs and AOTAutograd's entries, which a node keeps in Inductor's folder.
SPARE = "spare"  # The name of the folder that takes new kernels once the node's cache is full.
_BUILD_LOCALLY = "this rank builds what it needs itself"
_FETCH_ATTEMPTS = 3
_NOTABLE_WAIT_S = 0.02


def is_graph(name: str) -> bool:
    return name.startswith(GRAPH)


class EntryKind(Enum):
    """What an entry holds. The value names the counter of its builds. Only an autotune winner is ever replaced."""

    KERNEL = "compiled"
    LAUNCHER = "launchers"
    WINNER = "tuned"
    GRAPH = "lowered"


@dataclass(frozen=True)
class EntryKey:
    """Identifies an entry: `name` in caches and in the store, and `label` in messages."""

    name: str
    label: str
    kind: EntryKind


@dataclass(eq=False)
class SharedCache:
    """The node's cache, the peers and the archive as one cache, for a rank or a worker.

    If the cache itself fails, the caller gets a `Build` and not an exception.
    """

    root: Path
    run_dir: Path
    _: KW_ONLY
    stats: Stats
    faults: Faults
    get_claims: Callable[[], Claims | None]  # `None` while there is no store.
    wait_timeout_s: Callable[[], float]
    to_send: Callable[[Files], Files]  # Picks the files of an entry that peers get.
    since: float  # When the job started.
    archive: Callable[[str], Files | None] | None = None  # Reads an entry from it.
    read_only: ReadOnlyCache | None = None
    usage: Usage | None = None
    has_other_writers: bool = False  # The user's own cache manager writes to the same folders.
    node_cache_class: type[NodeCache] = NodeCache

    def __post_init__(self) -> None:
        self.node_cache = self.node_cache_class(self.root, staging=self.run_dir, usage=self.usage)
        self._spare: NodeCache | None = None
        self._counted: dict[str, str] = {}  # For each entry, the figure under which the report has it.
        self._found_damaged: set[str] = set()

    def get_or_claim(self, key: EntryKey, before_claim: Callable[[], object] = lambda: None) -> "Entry | Build":
        """The entry, or the right to build it. Waits up to the deadline for a peer that is building it."""
        lease, is_fallback = None, False
        with self.faults.guard("sharing a kernel", _BUILD_LOCALLY):
            if entry := self._from_node(key):
                return entry
            if claims := self.get_claims():
                is_fallback = True
                if isinstance(outcome := self._wait_or_claim(key, claims, before_claim), Entry):
                    return outcome
                if outcome:
                    lease, is_fallback = outcome, outcome.overdue
            else:
                before_claim()
        # The node's lock covers processes that share no store with us. After a failure, waiting for it would not help.
        should_wait = not is_fallback and (lease is None or lease.record is not None)
        build = Build(self, key, lease)
        with build.abandoned_on_error():
            with self._waiting(key, lambda: None):
                in_time = build.lock(self.wait_timeout_s() if should_wait else 0)
            if should_wait and not in_time:
                is_fallback = True
                message = f"another process on this node is stuck on {key.label}, so this one does the work"
                self.faults.warn_once("stuck neighbour", message)
            if is_fallback:
                self.stats.add("fallbacks")
                build.why = build.why or "the rank that had claimed it, or the store, did not deliver it"
            return build.start() or build

    def get(self, key: EntryKey) -> Entry | None:
        """The entry, if the node, a peer or the archive already has it."""
        with self.faults.guard("sharing a kernel", _BUILD_LOCALLY):
            if entry := self._from_node(key):
                return entry
            if not (claims := self.get_claims()):
                return self._restore(key, None)
            record = claims.find(key.name, key.label)
            if self.archive and not record:  # One rank asks the archive for all.
                if lease := claims.reserve(key.name):
                    return self._restore(key, lease)
                record = claims.find(key.name, key.label)
            if record:
                return self._fetch(key, claims, record)
        return None

    def should_help(self, key: EntryKey) -> bool:
        """Whether this rank should help to compile for a tuning that every rank reaches."""
        with self.faults.guard("sharing a kernel", _BUILD_LOCALLY):
            if claims := self.get_claims():
                return claims.should_help(key.name)
        return True

    def try_claim(self, key: EntryKey) -> "Build | None":
        """The right to build an entry, unless someone has it or is building it. Never waits, and never fetches."""
        with self.faults.guard("sharing a kernel", _BUILD_LOCALLY):
            claims = self.get_claims()
            if self.node_cache.has(key.name):
                if claims:
                    claims.offer(key.name)
                return None
            lease = claims.try_acquire(key.name) if claims else None
            if lease or not claims:
                build = Build(self, key, lease)
                with build.abandoned_on_error():
                    if (build.lock(0) or lease) and not build.start():
                        return build
                build.abandon()
        return None

    def build_without_claim(self, key: EntryKey) -> "Build | None":
        """A build for which no one will wait, unless someone has the entry or is building it."""
        with self.faults.guard("sharing a kernel", _BUILD_LOCALLY):
            if self.node_cache.has(key.name):
                if claims := self.get_claims():
                    claims.offer(key.name)
            elif self.states([key]) == [State.OPEN] and not (build := Build(self, key, None)).start():
                return build
        return None

    def states(self, keys: Sequence[EntryKey]) -> list[State]:
        """For each key: `CLAIMED` if someone is building it, and `OPEN` if no one is known to have begun."""
        states = {key.name: State.DONE if self.node_cache.has(key.name) else State.OPEN for key in keys}
        missing = [name for name, state in states.items() if state is State.OPEN]
        with self.faults.guard("sharing a kernel", _BUILD_LOCALLY):
            if missing and (claims := self.get_claims()):
                states.update(zip(missing, claims.states(missing), strict=True))
        return [states[key.name] for key in keys]

    def add(self, key: EntryKey, files: Files, figure: str = "cached") -> Entry:
        """Store an entry that came from elsewhere, such as a cached graph. The node's own copy wins, if it has one."""
        if not (entry := self._from_node(key)):
            self._count(key, figure, files)
            entry = self._install_with_lock(key, files)
            if claims := self.get_claims():
                claims.offer(key.name)
        return entry

    def replace(self, key: EntryKey, files: Files) -> Entry:
        """Store an entry that the job has agreed on, in place of the node's own."""
        self._counted.setdefault(key.name, key.kind.value)
        if not (entry := self._read(key)) or entry.files != files:
            entry = self._install_with_lock(key, files)
        if claims := self.get_claims():
            claims.offer(key.name, entry.written_at)
        return entry

    def upload(self, key: EntryKey) -> None:
        """Hand an entry of the node's to rank 0, for the archive, unless another rank is doing so or has."""
        with self.faults.guard("publishing a graph", "it is not archived"):
            entry, claims = self._read(key), self.get_claims()  # With no store, rank 0 goes by what it has read.
            if entry and claims and (lease := claims.try_acquire(key.name)):
                try:
                    self.publish(key, entry.files)
                finally:
                    claims.release(lease)

    def source_of(self, name: str) -> str:
        """How this process came by an entry: `received`, `restored`, or else `cached`."""
        figure = self._counted.get(name)
        return figure if figure in ("received", "restored") else "cached"

    def is_from_this_job(self, entry: Entry) -> bool:
        return entry.written_at >= self.since

    def unshared(self, files: Files) -> Entry:
        """Write files that belong in no cache."""
        try:
            write_files(folder := self.run_dir / uuid.uuid4().hex, files)
        except OSError as error:
            raise_if_from_signal(error)
            write_files(folder := self._spare_cache(error).root / uuid.uuid4().hex, files)
        return Entry(folder, files, time.time())

    def encoded(self, name: str) -> bytes | None:
        """An entry of this node as it is sent to peers."""
        entry = self.node_cache.read_intact(name) or (self._spare.read_intact(name) if self._spare else None)
        return self._encode(name, entry.files) if entry else None

    def _wait_or_claim(self, key: EntryKey, claims: Claims, before_claim: Callable[[], object]) -> Entry | Lease | None:
        """Returns `None` if what a peer published cannot be fetched."""
        outcome: Record | Lease | None = None
        for _ in range(_FETCH_ATTEMPTS):
            with self._waiting(key, lambda: getattr(outcome, "rank", None)):  # noqa: B023
                outcome = claims.acquire(key.name, key.label, before_claim, self._neighbours(key))
            if isinstance(outcome, Lease):
                return outcome
            if entry := self._fetch(key, claims, outcome) if outcome else self._from_node(key):
                return entry
            if outcome and claims.is_published(key.name, outcome):
                break
        return None

    def _neighbours(self, key: EntryKey) -> Neighbours | None:
        """How to tell that another local process has fetched the entry. `None` if a damaged copy is already there."""
        node, name = self.node_cache, key.name
        return None if node.has(name) else Neighbours(lambda: node.has(name), lambda: node.try_write_lock(name))

    @contextlib.contextmanager
    def _waiting(self, key: EntryKey, peer: Callable[[], int | None]) -> Iterator[None]:
        started = time.monotonic()
        with self.stats.timing("wait_s"):
            yield
        if (seconds := time.monotonic() - started) > _NOTABLE_WAIT_S:
            self.stats.record(Event("waited", key.label, key.name, seconds, peer=peer()))

    def _restore(self, key: EntryKey, lease: Lease | None) -> Entry | None:
        build = Build(self, key, lease)
        try:
            return build.from_archive()
        finally:
            build.abandon()

    def _read(self, key: EntryKey) -> Entry | None:
        try:
            entry = self.node_cache.read(key.name)
        except DamagedEntryError as error:
            with self.node_cache.write_lock(key.name):  # An entry that is being replaced looks damaged for a moment.
                entry = self.node_cache.read_intact(key.name)
            # A user's own cache manager may keep its files in the same folder, before there is an entry.
            is_ours = self.node_cache.has(key.name) or not self.has_other_writers
            if not entry and is_ours and key.name not in self._found_damaged:
                self._found_damaged.add(key.name)
                self.stats.add("damaged")
                log.warning("the cached copy of %s is damaged (%s) and is being replaced", key.label, error)
        return entry or (self._spare.read_intact(key.name) if self._spare else None)

    def _from_node(self, key: EntryKey) -> Entry | None:
        if not (entry := self._read(key) or self._from_read_only(key)):
            return None
        self._count(key, "received" if self.is_from_this_job(entry) else "cached", entry.files)
        if key.kind is EntryKind.WINNER:
            # Nodes may bring different winners from earlier jobs.
            agreed = self.publish(key, entry.files)
            return entry if agreed == entry.files else self._install_with_lock(key, agreed)
        if claims := self.get_claims():
            claims.offer(key.name, entry.written_at)
        return entry

    def _from_read_only(self, key: EntryKey) -> Entry | None:
        """What is used is copied to the node's cache, where Inductor and the other nodes look for it."""
        if self.read_only and (files := self.read_only.read(key.name)):
            self._count(key, "cached", files)
            return self._install_with_lock(key, files)
        return None

    def _fetch(self, key: EntryKey, claims: Claims, record: Record) -> Entry | None:
        with self.node_cache.write_lock(key.name):
            entry = self.node_cache.read_intact(key.name)
            is_winner = key.kind is EntryKind.WINNER  # A node may have another from an earlier job.
            if entry and is_winner and digest_of(self._encode(key.name, entry.files)) != record.token:
                entry = None
            if entry:
                claims.offer(key.name, entry.written_at)
            else:
                files = self._download(key, claims, record)
                entry = self._install(key, files) if files else None
        if entry:
            self._count(key, "received", entry.files, record.rank)
        return entry

    def _encode(self, name: str, files: Files) -> bytes:
        return entry_format.encode(name, self.to_send(files))

    def _download(self, key: EntryKey, claims: Claims, record: Record) -> Files | None:
        try:
            return entry_format.decode(key.name, claims.download(record))
        except DamagedEntryError as error:
            if claims.is_published(key.name, record):
                self.stats.add("damaged")
                log.warning("%s from rank %d is damaged (%s); %s", key.label, record.rank, error, _BUILD_LOCALLY)
            return None

    def publish(self, key: EntryKey, files: Files) -> Files:
        """Returns the files that the job agrees on, which are another rank's if it published first."""
        with self.faults.guard("publishing a kernel", "other ranks build it themselves"):
            if claims := self.get_claims():
                data = self._encode(key.name, files)
                if (record := claims.publish(key.name, data)).token != digest_of(data):
                    return self._download(key, claims, record) or files
        return files

    def _install_with_lock(self, key: EntryKey, files: Files) -> Entry:
        with self.node_cache.write_lock(key.name):
            return self._install(key, files)

    def _install(self, key: EntryKey, files: Files) -> Entry:
        replace = key.kind is EntryKind.WINNER
        with self.faults.guard("storing a kernel", "it is used without being cached"):
            try:
                return self.node_cache.install(key.name, files, replace=replace)
            except OSError as error:
                raise_if_from_signal(error)
                return self._spare_cache(error).install(key.name, files, replace=replace)
        return self.unshared(files)

    def _spare_cache(self, error: OSError) -> NodeCache:
        if self._spare is None:
            root = local_folder(SPARE, avoid=self.root) / self.root.name
            self._spare = NodeCache(root, staging=root / ".staging")
            log.warning("%s cannot be written (%s), so new kernels go to %s", self.root, error, root)
        return self._spare

    def _count(self, key: EntryKey, figure: str, files: Files, peer: int | None = None) -> None:
        if key.name not in self._counted:
            self._counted[key.name] = figure
            self.stats.add("saved_s", cost_s := entry_format.cost_of(files))
            self.stats.record(Event(figure, key.label, key.name, cost_s=cost_s, peer=peer))
            if key.kind is EntryKind.KERNEL:
                self.stats.add(figure)


class JobOnlyCache(SharedCache):
    """A shared cache for entries that hold only for this job. They pass through the store, and never reach a disk."""

    def _install(self, key: EntryKey, files: Files) -> Entry:
        return Entry(self.root, files, time.time())

    def _neighbours(self, key: EntryKey) -> None:
        return None


class Build:
    """The right to build one entry. Peers wait until it ends, with `publish` or `abandon`."""

    def __init__(self, cache: SharedCache, key: EntryKey, lease: Lease | None) -> None:
        self.key = key
        self._cache = cache
        self._lease = lease
        self._resources = contextlib.ExitStack()
        self._started = time.monotonic()
        self.why = "its cached copy was damaged" if key.name in cache._found_damaged else ""  # For the report.
        self.config = ""

    @contextlib.contextmanager
    def abandoned_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.abandon(error)
            raise

    @property
    def holds_claim(self) -> bool:
        """False if the job has left this entry to every rank."""
        return bool(self._lease and self._lease.record)

    def lock(self, timeout_s: float) -> bool:
        return self._resources.enter_context(self._cache.node_cache.build_lock(self.key.name, timeout_s))

    def start(self) -> Entry | None:
        """Start the build's clock. Returns the entry instead if the node has it by now, or the archive has it."""
        cache = self._cache
        with cache.faults.guard("reading the node's cache", _BUILD_LOCALLY):
            if entry := cache.node_cache.read_intact(self.key.name) or cache._from_read_only(self.key):
                cache._count(self.key, "received", entry.files)
                return self._publish_and_install(entry.files)
            if entry := self.from_archive():
                return entry
        self._started = time.monotonic()
        figure = {EntryKind.WINNER: "tune_s", EntryKind.GRAPH: "lower_s"}.get(self.key.kind, "compile_s")
        self._resources.enter_context(cache.stats.timing(figure))
        return None

    def from_archive(self) -> Entry | None:
        cache = self._cache
        if cache.archive and (files := cache.archive(self.key.name)):
            cache._count(self.key, "restored", files)
            return self._publish_and_install(files)
        return None

    def progress(self) -> None:
        if self._lease and (claims := self._cache.get_claims()):
            claims.renew(self._lease)

    def publish(self, files: Files, *, built: bool = True) -> Entry:
        """Returns the entry to use, which is a peer's if the peer published first."""
        if built:
            files = {**files, entry_format.COST: f"{self._count_as_built():.3f}".encode()}
        else:
            self._cache._count(self.key, "cached", files)
        return self._publish_and_install(files)

    def offer(self) -> None:
        """End a build whose result is already on the node, and upload it only if a peer asks."""
        self._count_as_built()
        if self._lease and (claims := self._cache.get_claims()):
            claims.release_as_offer(self._lease)
        self.abandon()

    def abandon(self, error: BaseException | None = None) -> None:
        """Give up the claim, if it is still held. After an interruption one peer takes over; after an error all do."""
        lease, self._lease = self._lease, None
        self._resources.close()
        if lease and (claims := self._cache.get_claims()):
            has_failed = isinstance(error, Exception) and not is_from_signal(error)
            claims.release(lease, describe(error) if error and has_failed else None)

    def _count_as_built(self) -> float:
        """Returns the seconds that the build took."""
        self._cache._counted[self.key.name] = self.key.kind.value
        self._cache.stats.add(figure := self.key.kind.value)
        seconds = time.monotonic() - self._started
        self._cache.stats.record(
            Event(figure, self.key.label, self.key.name, seconds, why=self.why, config=self.config)
        )
        return seconds

    def _publish_and_install(self, files: Files) -> Entry:
        cache = self._cache
        try:
            # Other processes on this node that see the publication wait on this lock, and so download nothing.
            with cache.node_cache.write_lock(self.key.name):
                return cache._install(self.key, cache.publish(self.key, files))
        finally:
            self.abandon()
