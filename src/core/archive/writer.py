"""Writes to the archive in the background: after a barrier or first step, once a minute, and at the end."""

import concurrent.futures.thread  # noqa: F401
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable

from ..cache import entry as entry_format
from ..cache.usage import pins_of
from ..errors import DamagedEntryError, StoreLostError
from ..exchange.membership import Membership
from ..shared_cache import JOB_ONLY, is_graph
from ..utils.condition import Condition
from ..utils.signals import suppress
from . import eviction
from .entry_writer import EntryWriter
from .formats.kernels import keeping_few, merging_seldom
from .location import ArchiveLocation

FLUSH_EVERY_S = 60.0
_open_writers: "weakref.WeakSet[ArchiveWriter]" = weakref.WeakSet()


class ArchiveWriter:
    """The thread that writes the whole job's entries to its archives, if this is rank 0.

    `read_local` gives an entry of this node as it is sent.
    """

    def __init__(
        self,
        location: ArchiveLocation,
        graph_location: ArchiveLocation | None,
        read_local: Callable[[str], bytes | None],
        membership: Membership,
    ) -> None:
        self._location, self._read_local, self._membership = location, read_local, membership
        self._kernels = EntryWriter(location, self._read, location.run_dir / "packs", keeping_few)
        self._graphs = None
        if graph_location:
            self._graphs = EntryWriter(graph_location, self._read, location.run_dir / "graph-packs", merging_seldom)
        self._pid = os.getpid()
        self._changed = Condition()
        self._requested = self._done = 0
        self._is_closed = False
        self._left_s = location.settings.archive_timeout_s
        self._thread = threading.Thread(target=self._work, name="compile-once-archive", daemon=True)
        if not location.settings.archive_read_only:
            self._thread.start()
            _open_writers.add(self)
            _finish_before_pools_close()

    def request_flush(self) -> int:
        with self._changed:
            self._requested += 1
            self._changed.notify_all()
            return self._requested

    def finish(self) -> None:
        """Wait until everything so far is written. All calls together wait at most `archive_timeout_s`."""
        if not self._thread.is_alive():
            return
        started, requested = time.monotonic(), self.request_flush()
        with self._changed:
            is_done = self._changed.wait_for(lambda: self._done >= requested, max(0.0, self._left_s))
        self._left_s -= time.monotonic() - started
        if not is_done:
            self._location.faults.warn_once(
                "unfinished archive",
                f"the archive {self._location.name} did not take this rank's latest work within "
                f"archive_timeout_s={self._location.settings.archive_timeout_s:g}, so a later job may build it again",
            )

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        if self._thread.is_alive():
            self._thread.join(min(1.0, max(0.0, self._left_s)))
        _open_writers.discard(self)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or self._requested > self._done, FLUSH_EVERY_S)
                requested = self._requested
            if self._is_closed:
                return
            if self._membership.rank == 0:
                self._flush()
            with self._changed:
                self._done = requested
                self._changed.notify_all()

    def _flush(self) -> None:
        used = [*pins_of(self._location.run_dir), *self._names_from_peers()]
        self._write(self._kernels, [name for name in used if not is_graph(name)])
        if self._graphs:
            self._write(self._graphs, [name for name in used if is_graph(name)])

    def _write(self, writer: EntryWriter, used: list[str]) -> None:
        location, has_grown = writer.location, False
        with location.guard("writing to", "a later job may build this job's kernels and graphs again"):
            has_grown = writer.flush(used)
        with location.guard("pruning", "it may stay past archive_limit_gb"):
            if has_grown:
                eviction.prune(location.open(), int(location.settings.archive_limit_gb * 1e9))

    def _names_from_peers(self) -> list[str]:
        with suppress(StoreLostError):
            if claims := self._membership.claims_if_connected():
                return [name for name in claims.new_names() if not name.startswith(JOB_ONLY)]
        return []

    def _read(self, name: str) -> bytes | None:
        return self._read_local(name) or self._read_from_peers(name)

    def _read_from_peers(self, name: str) -> bytes | None:
        """`None` for an entry that is still being built. The next flush tries again."""
        claims = self._membership.claims_if_connected()
        with suppress(StoreLostError, DamagedEntryError):
            if claims and (record := claims.find(name, "an entry for the archive")):
                entry_format.decode(name, data := claims.download(record))
                return data
        return None


@functools.cache
def _finish_before_pools_close() -> None:
    """Write before `atexit` runs, since by then Python refuses the new threads that an S3 client needs."""

    def finish() -> None:
        for writer in list(_open_writers):
            if writer._pid == os.getpid():
                writer.finish()

    # These hooks run in reverse order, so ours precedes that of `concurrent.futures.thread`, imported above.
    getattr(threading, "_register_atexit", lambda _: None)(finish)
