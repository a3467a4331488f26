"""Writes a rank's work to the archive in the background: after each scope, once a minute, and at the end."""

import concurrent.futures.thread  # noqa: F401
import functools
import os
import sys
import threading
import time
import weakref
from pathlib import Path

from ..cache.archive import pruning
from ..exchange.graph_vote import GraphVote
from ..handoff import Handoff
from ..membership import Membership
from ..supply import Supply
from .graph_keeper import GraphKeeper
from .kernel_keeper import KernelKeeper
from .site import Site

EVERY_S = 60.0
_live: "weakref.WeakSet[Archivist]" = weakref.WeakSet()


class Archivist:
    def __init__(self, site: Site, handoff: Handoff, supply: Supply, membership: Membership) -> None:
        self._site, self._root, self._membership = site, Path(handoff.root), membership
        self._kernels = KernelKeeper(site, supply, Path(handoff.run), membership.quiet_claims)
        self._graphs: GraphKeeper | None = None
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._asked = self._done = 0
        self._is_final = self._is_closed = False
        self._left_s = site.settings.archive_timeout_s
        self._thread = threading.Thread(target=self._work, name="compile-once-archive", daemon=True)
        if not site.settings.archive_read_only:
            self._thread.start()
            _live.add(self)
            _finish_before_pools_close()

    def joined(self, vote: GraphVote) -> None:
        self.left()
        seat = self._membership
        self._graphs = GraphKeeper(self._site, self._root, seat.rank, seat.world_size, vote)

    def left(self) -> None:
        graphs, self._graphs = self._graphs, None
        if graphs:
            graphs.close()

    def graphs(self) -> GraphKeeper | None:
        """A rank of a larger job has none while it has no store, since it cannot know what its peers take."""
        if self._pid != os.getpid() or self._is_closed:
            return None
        if self._graphs is None and self._membership.is_alone():
            self._graphs = GraphKeeper(self._site, self._root, 0, 1, None)
        return self._graphs

    def nudge(self, *, final: bool = False) -> int:
        with self._changed:
            self._asked, self._is_final = self._asked + 1, final
            self._changed.notify_all()
            return self._asked

    def finish(self, *, failed: bool) -> None:
        """Wait for all that is known to be written. All calls together wait no longer than `archive_timeout_s`."""
        if not self._thread.is_alive():
            return
        started, asked = time.monotonic(), self.nudge(final=not failed)
        with self._changed:
            is_done = self._changed.wait_for(lambda: self._done >= asked, max(0.0, self._left_s))
        self._left_s -= time.monotonic() - started
        if not is_done:
            self._site.faults.warn_once(
                "unfinished archive",
                f"the archive {self._site.name} did not take this rank's latest work within "
                f"archive_timeout_s={self._site.settings.archive_timeout_s:g}, so a later job may build it again",
            )

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        if self._thread.is_alive():
            self._thread.join(min(1.0, max(0.0, self._left_s)))
        self.left()
        _live.discard(self)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or self._asked > self._done, EVERY_S)
                asked, final = self._asked, self._is_final and self._asked > self._done
            if self._is_closed:
                return
            self._flush(final=final)
            with self._changed:
                self._done = asked
                self._changed.notify_all()

    def _flush(self, *, final: bool) -> None:
        site, is_first, has_grown = self._site, self._membership.rank == 0, False
        with site.shield("writing to", "a later job may build this job's kernels again"):
            has_grown = is_first and self._kernels.flush()
        with site.shield("writing to", "a later job may compile this job's graphs again"):
            has_grown |= bool((graphs := self._graphs) and graphs.flush(final=final))
        with site.shield("pruning", "it may stay past archive_limit_gb"):
            if has_grown and is_first:
                pruning.prune(site.open(), int(site.settings.archive_limit_gb * 1e9))


@functools.cache
def _finish_before_pools_close() -> None:
    """By the time of `atexit`, Python refuses the new threads that an object store's client needs."""

    def finish() -> None:
        for archivist in list(_live):
            if archivist._pid == os.getpid():
                archivist.finish(failed=hasattr(sys, "last_value"))

    # These run last first, and the import above has registered the one that closes the pools.
    getattr(threading, "_register_atexit", lambda _: None)(finish)
