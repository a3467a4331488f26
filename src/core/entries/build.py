"""The right to build one entry."""

import contextlib
import time
from collections.abc import Callable

from ..cache import entry as entry_format
from ..cache.entry import Files
from ..cache.node_cache import Entry
from ..exchange.claims import Lease
from ..recorder.stats import Event, Stats
from ..utils.log import describe
from ..utils.signals import is_from_signal
from .kinds import EntryKey
from .peers import Peers
from .places import NodePlace


class Tally:
    """Counts each entry once for the report, under the way in which this process first came by it."""

    def __init__(self, stats: Stats) -> None:
        self.stats = stats
        self.figures: dict[str, str] = {}

    def found(self, key: EntryKey, figure: str, entry: Entry, *, is_in_graph: bool = False) -> None:
        """The seconds that a graph saves include those of the kernels that it brings along."""
        if key.name not in self.figures:
            self.figures[key.name] = figure
            cost_s = 0.0 if is_in_graph else entry_format.cost_of(entry.files)
            event = Event(figure, key.label, key.name, cost_s=cost_s, peer=entry.peer)
            hits = dict.fromkeys(key.row.counters(figure), 1) if key.row.compiler else {}
            self.stats.record_use(event, {"saved_s": cost_s, **hits})

    def built(self, key: EntryKey, seconds: float, why: str, config: str) -> None:
        figure = self.figures[key.name] = key.row.counter
        for counter in key.row.counters(figure):
            self.stats.add(counter)
        self.stats.record(Event(figure, key.label, key.name, seconds, why=why, config=config))


class Build:
    """Peers wait until it is published or abandoned. It is abandoned at the latest when its `scope` exits."""

    def __init__(
        self,
        key: EntryKey,
        lease: Lease | None,
        scope: contextlib.ExitStack,
        *,
        node: NodePlace,
        peers: Peers,
        tally: Tally,
        store: Callable[[EntryKey, Files], Entry],
    ) -> None:
        self.key = key
        self._lease, self._node, self._peers, self._tally, self._store = lease, node, peers, tally, store
        self._held = contextlib.ExitStack()
        scope.push(lambda kind, error, traceback: self.abandon(error))
        self._started = time.monotonic()
        self.why = "its cached copy was damaged" if node.was_damaged(key.name) else ""  # For the report.
        self.config = ""
        self.is_counted = False

    @property
    def holds_claim(self) -> bool:
        """False if the job has left this entry to every rank."""
        return bool(self._lease and self._lease.record)

    def lock_node(self, timeout_s: float) -> bool:
        """The node's lock covers processes that share no store with this one."""
        return self._held.enter_context(self._node.build_lock(self.key.name, timeout_s))

    def start_clock(self) -> None:
        self._started = time.monotonic()
        self._held.enter_context(self._tally.stats.timing(*self.key.row.counters(self.key.row.clock)))

    def progress(self) -> None:
        lease = self._lease
        if lease and (claims := self._peers.claims()):
            claims.renew(lease)

    def publish(self, files: Files) -> Entry:
        """Returns the entry to use, which is a peer's if the peer published first."""
        seconds = self._count_as_built()
        return self._finish({**files, entry_format.COST: f"{seconds:.3f}".encode()})

    def publish_found(self, entry: Entry, figure: str = "cached") -> Entry:
        """End the build with an entry that turned up elsewhere."""
        self._tally.found(self.key, figure, entry)
        return self._finish(entry.files)

    def offer(self) -> None:
        """End a build whose result is already on the node, and upload it only if a peer asks."""
        self._count_as_built()
        if self._lease and (claims := self._peers.claims()):
            claims.release_as_offer(self._lease)
        self.abandon()

    def abandon(self, error: BaseException | None = None) -> None:
        """Give up the claim, if it is still held. After an interruption one peer takes over; after an error all do."""
        lease, self._lease = self._lease, None
        self._held.close()
        if lease and (claims := self._peers.claims()):
            has_failed = isinstance(error, Exception) and not is_from_signal(error)
            claims.release(lease, describe(error) if error and has_failed else None)

    def _count_as_built(self) -> float:
        seconds = time.monotonic() - self._started
        self._tally.built(self.key, seconds, self.why, self.config)
        self.is_counted = True
        return seconds

    def _finish(self, files: Files) -> Entry:
        files = entry_format.HashedFiles(files)
        # Other processes on this node that see the publication wait on this lock, and so download nothing.
        with self._node.write_lock(self.key.name):
            entry = self._store(self.key, self._peers.put(self.key, files, self._lease).files)
        self.abandon()
        return entry
