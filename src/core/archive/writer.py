"""Writes to the archive in the background: after a barrier or first step, once a minute, and at the end."""

import concurrent.futures.thread  # noqa: F401
import functools
import os
import sys
import threading
import time
import weakref

from ..exchange.membership import Membership
from ..shared_cache import SharedCache
from ..utils.condition import Condition
from . import eviction
from .graph_vote import GraphVote
from .graph_writer import GraphWriter
from .kernel_writer import KernelWriter
from .location import ArchiveLocation

FLUSH_EVERY_S = 60.0
_open_writers: "weakref.WeakSet[ArchiveWriter]" = weakref.WeakSet()


class ArchiveWriter:
    """The thread that writes a rank's kernels and graphs to the archive."""

    def __init__(self, location: ArchiveLocation, cache: SharedCache, membership: Membership) -> None:
        self._location, self._membership = location, membership
        self._kernels = KernelWriter(location, cache, membership.claims_if_connected)
        self._graphs: GraphWriter | None = None
        self._pid = os.getpid()
        self._changed = Condition()
        self._requested = self._done = 0
        self._is_final = self._is_closed = False
        self._left_s = location.settings.archive_timeout_s
        self._thread = threading.Thread(target=self._work, name="compile-once-archive", daemon=True)
        if not location.settings.archive_read_only:
            self._thread.start()
            _open_writers.add(self)
            _finish_before_pools_close()

    def start_graphs(self, vote: GraphVote) -> None:
        self.stop_graphs()
        membership = self._membership
        self._graphs = GraphWriter(self._location, membership.rank, membership.world_size, vote)

    def stop_graphs(self) -> None:
        graphs, self._graphs = self._graphs, None
        if graphs:
            graphs.close()

    def graphs(self) -> GraphWriter | None:
        """`None` while a rank of several has no store, since it cannot know which graphs its peers restore."""
        if self._pid != os.getpid() or self._is_closed:
            return None
        if self._graphs is None and self._membership.is_alone():
            self._graphs = GraphWriter(self._location, 0, 1, None)
        return self._graphs

    def request_flush(self, *, final: bool = False) -> int:
        with self._changed:
            self._requested, self._is_final = self._requested + 1, final
            self._changed.notify_all()
            return self._requested

    def finish(self, *, failed: bool) -> None:
        """Wait until everything so far is written. All calls together wait at most `archive_timeout_s`."""
        if not self._thread.is_alive():
            return
        started, requested = time.monotonic(), self.request_flush(final=not failed)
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
        self.stop_graphs()
        _open_writers.discard(self)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or self._requested > self._done, FLUSH_EVERY_S)
                requested, final = self._requested, self._is_final and self._requested > self._done
            if self._is_closed:
                return
            self._flush(final=final)
            with self._changed:
                self._done = requested
                self._changed.notify_all()

    def _flush(self, *, final: bool) -> None:
        location, is_rank_0, has_grown = self._location, self._membership.rank == 0, False
        with location.guard("writing to", "a later job may build this job's kernels again"):
            has_grown = is_rank_0 and self._kernels.flush()
        with location.guard("writing to", "a later job may compile this job's graphs again"):
            has_grown |= bool((graphs := self._graphs) and graphs.flush(final=final))
        with location.guard("pruning", "it may stay past archive_limit_gb"):
            if has_grown and is_rank_0:
                eviction.prune(location.open(), int(location.settings.archive_limit_gb * 1e9))


@functools.cache
def _finish_before_pools_close() -> None:
    """Write before `atexit` runs, since by then Python refuses the new threads that an S3 client needs."""

    def finish() -> None:
        for writer in list(_open_writers):
            if writer._pid == os.getpid():
                writer.finish(failed=hasattr(sys, "last_value"))

    # These hooks run in reverse order, so ours precedes that of `concurrent.futures.thread`, imported above.
    getattr(threading, "_register_atexit", lambda _: None)(finish)
