"""A process's turn to build an entry, from its claim to its publication."""

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .cache import entry as entry_format
from .cache.entry import Files
from .cache.node import Entry
from .exchange.claims import Lease
from .items import Item, Kind
from .log import describe
from .signals import is_from_signal
from .timeline import Event

if TYPE_CHECKING:
    from .supply import Supply

LOCALLY = "this rank builds what it needs itself"


class Build:
    """The duty to build one entry. It ends with `finish` or `abandon`, and peers wait until then."""

    def __init__(self, supply: "Supply", item: Item, lease: Lease | None) -> None:
        self.item = item
        self._supply = supply
        self._lease = lease
        self._held = contextlib.ExitStack()
        self._started = time.monotonic()
        self.why = "its cached copy was damaged" if item.name in supply.found_damaged else ""

    @contextlib.contextmanager
    def abandoned_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.abandon(error)
            raise

    def lock(self, timeout_s: float) -> bool:
        return self._held.enter_context(self._supply.cache.building(self.item.name, timeout_s))

    def unless_built(self) -> Entry | None:
        """The entry, if a neighbour finished it meanwhile or the archive has it. Otherwise the build starts now."""
        supply = self._supply
        with supply.faults.shield("reading the node's cache", LOCALLY):
            if entry := supply.cache.intact(self.item.name):
                supply.count(self.item, "received", entry.files)
                return self._conclude(entry.files)
            if entry := self.from_archive():
                return entry
        self._started = time.monotonic()
        self._held.enter_context(supply.tally.working("tune_s" if self.item.kind is Kind.WINNER else "compile_s"))
        return None

    def from_archive(self) -> Entry | None:
        supply = self._supply
        if supply.archive and (files := supply.archive(self.item.name)):
            supply.count(self.item, "restored", files)
            return self._conclude(files)
        return None

    def progress(self) -> None:
        if self._lease and (claims := self._supply.peers()):
            claims.renew(self._lease)

    def finish(self, files: Files, *, built: bool = True) -> Entry:
        """Gives the entry to use, which is a peer's if the peer published first."""
        if built:
            self._supply.counted.add(self.item.name)
            self._supply.tally.add(figure := self.item.kind.value)
            seconds = time.monotonic() - self._started
            self._supply.tally.record(Event(figure, self.item.label, self.item.name, seconds, why=self.why))
            files = {**files, entry_format.COST: f"{seconds:.3f}".encode()}
        else:
            self._supply.count(self.item, "cached", files)
        return self._conclude(files)

    def abandon(self, error: BaseException | None = None) -> None:
        """Does nothing after `finish`. An interruption is no fault of the kernel, so one peer takes over."""
        lease, self._lease = self._lease, None
        self._held.close()
        if lease and (claims := self._supply.peers()):
            has_failed = isinstance(error, Exception) and not is_from_signal(error)
            claims.release(lease, describe(error) if error and has_failed else None)

    def _conclude(self, files: Files) -> Entry:
        supply = self._supply
        try:
            # Neighbours that see the publication wait on this lock, and so fetch nothing.
            with supply.cache.writing(self.item.name):
                return supply.install(self.item, supply.publish(self.item, files))
        finally:
            self.abandon()
