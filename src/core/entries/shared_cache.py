"""The way of every entry: the node's disk, a read-only cache, a peer, the archive, and only then a build."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..cache.entry import Files
from ..cache.node_cache import Entry
from ..exchange.claims import Claims, Lease
from ..exchange.records import Record, State
from ..recorder.stats import Event, Stats
from ..utils.faults import Faults
from .build import Build, Tally
from .kinds import EntryKey, EntryKind, Home
from .peers import BUILD_LOCALLY, Peers
from .places import ArchivePlace, KernelFolder, NodePlace, Place

_GUARD = ("sharing a kernel", BUILD_LOCALLY)
_FETCH_ATTEMPTS = 3
_NOTABLE_WAIT_S = 0.02

Scope = contextlib.ExitStack  # That of the wrapper in which a claim is taken. The claim ends when it exits.


@dataclass
class Places:
    """Where the entries of one `Home` are kept, besides the peers."""

    node: NodePlace
    read_only: Place | None = None
    archive: Place | None = None


class SharedCache:
    """All places as one cache, for a rank or a worker. If it fails, the caller gets a `Build` and not an exception."""

    def __init__(
        self,
        kernels: KernelFolder,
        peers: Peers,
        stats: Stats,
        faults: Faults,
        *,
        since: float = 0.0,
        read_only: Place | None = None,
        archives: Mapping[Home, Place] | None = None,
    ) -> None:
        self.since = since  # When the job started.
        self.unshared = kernels.unshared
        self.places = {home: Places(NodePlace(), archive=(archives or {}).get(home)) for home in Home}
        for home in (Home.KERNELS, Home.TILELANG):
            self.places[home].node, self.places[home].read_only = kernels, read_only
        self._peers, self._stats, self._faults, self._tally = peers, stats, faults, Tally(stats)

    def get_or_build(self, key: EntryKey, build: Callable[[], Files]) -> Entry:
        """For a compiler whose work is one call."""
        with Scope() as scope:
            outcome = self.get_or_claim(key, scope)
            return outcome if isinstance(outcome, Entry) else outcome.publish(build())

    def get_or_claim(self, key: EntryKey, scope: Scope, before_claim: Callable[[], object] = bool) -> Entry | Build:
        """The entry, or the right to build it. Waits up to the deadline for a peer that is building it."""
        lease, is_fallback = None, False
        with self._faults.guard(*_GUARD):
            if entry := self._from_node(key):
                return entry
            if claims := self._peers.claims():
                is_fallback = True  # Unless the store answers.
                outcome = self._receive_or_claim(key, claims, before_claim)
                if isinstance(outcome, Entry):
                    return outcome
                lease, is_fallback = outcome, outcome is None or outcome.overdue
            else:
                before_claim()
        build = self._new_build(key, lease, scope)

        # After a peer has failed or fallen silent, it would not help to wait for the node's lock.
        should_wait = not is_fallback and (lease is None or build.holds_claim)
        with self._waiting(key, lambda: None):
            is_locked = build.lock_node(self._peers.wait_timeout_s() if should_wait else 0)
        if should_wait and not is_locked:
            is_fallback = True
            message = f"another process on this node is stuck on {key.label}, so this one does the work"
            self._faults.warn_once("stuck neighbour", message)
        if is_fallback:
            self._stats.add("fallbacks")
            build.why = build.why or "the rank that had claimed it, or the store, did not deliver it"
        return self._last_look(build) or build

    def get(self, key: EntryKey) -> Entry | None:
        """The entry, if any place already has it."""
        with self._faults.guard(*_GUARD), Scope() as scope:
            if entry := self._from_node(key):
                return entry
            claims, archive, lease = self._peers.claims(), self._places(key).archive, None
            record = self._peers.find(key)
            if claims and archive and not record:  # One rank asks the archive for all.
                lease = claims.reserve(key.name)
                record = None if lease else self._peers.find(key)
            if record:
                return self._receive(key, record)
            if archive and (lease or not claims):
                build = self._new_build(key, lease, scope)
                return self._end_from(archive, build)
        return None

    def try_claim(self, key: EntryKey, scope: Scope, *, tell_peers: bool = True) -> Build | None:
        """The right to build an entry, unless someone has it or is building it. Never waits, and never fetches.

        Without `tell_peers` no claim or lock is taken, so no one will wait for this build.
        """
        with self._faults.guard(*_GUARD), Scope() as attempt:
            if self._places(key).node.has(key.name):
                self._peers.offer(key)
                return None
            claims = self._peers.claims()
            lease = claims.try_acquire(self._peers.name_of(key)) if claims and tell_peers else None
            build = self._new_build(key, lease, attempt)
            if not tell_peers:
                is_ours = self.states([key]) == [State.OPEN]
            elif claims and not lease:
                is_ours = False
            else:
                is_ours = build.lock_node(0) or lease is not None
            if is_ours and not self._last_look(build):
                scope.push(attempt.pop_all())
                return build
        return None

    def rebuild(self, key: EntryKey, scope: Scope) -> Build:
        """For a decision that the program has thrown away, whatever any place has."""
        return self._new_build(key, None, scope)

    def states(self, keys: Sequence[EntryKey]) -> list[State]:
        """For each key: `CLAIMED` if someone is building it, and `OPEN` if no one is known to have begun."""
        states = {key: State.DONE if self._places(key).node.has(key.name) else State.OPEN for key in keys}
        missing = [key for key, state in states.items() if state is State.OPEN]
        with self._faults.guard(*_GUARD):
            if missing and (claims := self._peers.claims()):
                states.update(zip(missing, claims.states(list(map(self._peers.name_of, missing))), strict=True))
        return [states[key] for key in keys]

    def add(self, key: EntryKey, files: Files, figure: str = "cached") -> Entry:
        """Store a kernel that a cached graph has brought along. The node's own copy wins, if it has one."""
        self._tally.found(key, figure, Entry.in_memory(files), is_in_graph=True)
        if entry := self._from_node(key):
            return entry
        entry = self._store(key, files)
        self._peers.offer(key)
        return entry

    def replace(self, key: EntryKey, files: Files) -> Entry:
        """Store a decision that the job has agreed on, in place of the node's own."""
        self._tally.figures.setdefault(key.name, key.row.counter)
        entry = self._places(key).node.get(key)
        if not entry or entry.files != files:
            entry = self._store(key, files)
        self._peers.offer(key, entry.written_at)
        return entry

    def on_node(self, key: EntryKey) -> Entry | None:
        """Asks no other place, and counts nothing."""
        return self._places(key).node.peek(key.name)

    def count_as_cached(self, key: EntryKey) -> None:
        """For a kernel that the compiler has in a cache of its own."""
        self._tally.found(key, "cached", Entry.in_memory({}))

    def keep_for_later_jobs(self, key: EntryKey, files: Files) -> None:
        """For an entry that rank 0 may never come across."""
        if archive := self._places(key).archive:
            archive.put(key, files)

    def has_earlier_jobs(self, kind: EntryKind) -> bool:
        """Whether an entry can come from a job on other nodes."""
        return self.places[kind.value.home].archive is not None

    def has_later_jobs(self, kind: EntryKind) -> bool:
        return isinstance(self.places[kind.value.home].archive, ArchivePlace)

    def source_of(self, name: str) -> str:
        """How this process came by an entry: `received`, `restored`, or else `cached`."""
        figure = self._tally.figures.get(name)
        return figure if figure in ("received", "restored") else "cached"

    def is_from_this_job(self, entry: Entry) -> bool:
        return entry.written_at >= self.since

    def newest_names(self, count: int) -> list[str]:
        """What this node offers to cold ones. Graphs come first, since they are fewer and save more."""
        nodes = (self.places[home].node for home in (Home.GRAPHS, Home.KERNELS))
        return [name for node in nodes for name in node.newest(count)][:count]

    def encoded(self, name: str, *, for_archive: bool = False) -> bytes | None:
        """An entry of this node as it is sent."""
        entry = self.places[Home.of(name)].node.peek(name)
        return self._peers.encode(name, entry.files, for_archive=for_archive) if entry else None

    def _places(self, key: EntryKey) -> Places:
        return self.places[key.row.home]

    def _from_node(self, key: EntryKey) -> Entry | None:
        places = self._places(key)
        entry = places.node.get(key)
        if entry:
            self._tally.found(key, "received" if self.is_from_this_job(entry) else "cached", entry)
        elif places.read_only and (found := places.read_only.get(key)):
            self._tally.found(key, places.read_only.figure, found)
            entry = self._store(key, found.files)  # Inductor and the other nodes look only in the node's cache.
        else:
            return None
        if key.row.is_decision:  # Nodes may bring different ones from earlier jobs.
            agreed = self._peers.put(key, entry.files)
            return entry if agreed.files == entry.files else self._store(key, agreed.files)
        self._peers.offer(key, entry.written_at)
        return entry

    def _receive_or_claim(
        self, key: EntryKey, claims: Claims, before_claim: Callable[[], object]
    ) -> Entry | Lease | None:
        """Returns `None` if what a peer published cannot be fetched."""
        name = self._peers.name_of(key)
        outcome: Record | Lease | None = None
        for _ in range(_FETCH_ATTEMPTS):
            with self._waiting(key, lambda: getattr(outcome, "rank", None)):  # noqa: B023
                outcome = claims.acquire(name, key.label, before_claim, self._arrival_of(key))
            if isinstance(outcome, Lease):
                return outcome
            entry = self._receive(key, outcome) if outcome else self._from_node(key)
            if entry or (outcome and claims.is_published(name, outcome)):
                return entry
        return None

    def _arrival_of(self, key: EntryKey) -> Callable[[], bool]:
        """Tells whether another local process has fetched the entry. Not so if a damaged copy is already there."""
        node = self._places(key).node
        return (lambda: False) if node.has(key.name) else functools.partial(node.has, key.name)

    def _receive(self, key: EntryKey, publication: Record) -> Entry | None:
        """One process of the node downloads the entry, and the others find it there."""
        node = self._places(key).node
        with node.write_lock(key.name):
            entry = node.peek(key.name)
            if entry and (not key.row.is_decision or self._peers.has_published(key, entry.files, publication)):
                self._peers.offer(key, entry.written_at)
            elif downloaded := self._peers.download(key, publication):
                entry = self._store(key, downloaded.files)
            else:
                return None
        self._tally.found(key, self._peers.figure, Entry.in_memory(entry.files, peer=publication.rank))
        return entry

    def _last_look(self, build: Build) -> Entry | None:
        """A neighbour may have built the entry meanwhile. Only the holder of the claim asks the archive."""
        places = self._places(build.key)
        with self._faults.guard("reading the node's cache", BUILD_LOCALLY):
            if entry := places.node.peek(build.key.name):
                return build.publish_found(entry, self._peers.figure)
            for place in (places.read_only, places.archive):
                if place and (entry := self._end_from(place, build)):
                    return entry
        build.start_clock()
        return None

    def _end_from(self, place: Place, build: Build) -> Entry | None:
        entry = place.get(build.key)
        return build.publish_found(entry, place.figure) if entry else None

    def _new_build(self, key: EntryKey, lease: Lease | None, scope: Scope) -> Build:
        node = self._places(key).node
        return Build(key, lease, scope, node=node, peers=self._peers, tally=self._tally, store=self._store)

    def _store(self, key: EntryKey, files: Files) -> Entry:
        with self._faults.guard("storing a kernel", "it is used without being cached"):
            return self._places(key).node.put(key, files)
        return self.unshared(files)

    @contextlib.contextmanager
    def _waiting(self, key: EntryKey, peer: Callable[[], int | None]) -> Iterator[None]:
        started = time.monotonic()
        with self._stats.timing("wait_s"), self._stats.span("waiting_s"):
            yield
        seconds = time.monotonic() - started
        if seconds > _NOTABLE_WAIT_S:
            self._stats.record(Event("waited", key.label, key.name, seconds, peer=peer()))
