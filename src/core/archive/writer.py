"""Writes to the archive in the background: after a barrier or first step, once a minute, and at the end."""

import concurrent.futures.thread  # noqa: F401
import functools
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence

from ..cache import entry as entry_format
from ..cache.usage import pins_of
from ..entries.kinds import Home
from ..errors import DamagedEntryError, StoreLostError
from ..exchange.membership import Membership
from ..utils import threads
from ..utils.signals import suppress
from . import eviction
from .entry_writer import EntryWriter
from .formats.kernels import MergeRule, keeping_few, merging_seldom
from .location import ArchiveLocation
from .reader import ArchiveReader

FLUSH_EVERY_S = 60.0

_open_writers: "weakref.WeakSet[ArchiveWriter]" = weakref.WeakSet()


class ArchiveWriter:
    """Writes the whole job's entries to its archives, if this is rank 0.

    `read_local` gives an entry of this node as it is sent. What one of the `bases` holds is left out.
    """

    def __init__(
        self,
        locations: Mapping[Home, ArchiveLocation],
        read_local: Callable[[str], bytes | None],
        bases: Sequence[ArchiveReader],
        membership: Membership,
        before_flush: Callable[[], None],
    ) -> None:
        self._location, self._read_local, self._membership = next(iter(locations.values())), read_local, membership
        self._bases, self._before_flush = bases, before_flush
        homes: dict[tuple[ArchiveLocation, MergeRule], list[Home]] = {}
        for home, location in locations.items():
            homes.setdefault((location, merging_seldom if home is Home.GRAPHS else keeping_few), []).append(home)
        self._writers = {
            EntryWriter(location, self._read, location.run_dir / f"packs-of-{held[0].value}", merge_rule): held
            for (location, merge_rule), held in homes.items()
        }
        self._left_s = self._location.settings.archive_timeout_s
        self._task = threads.every(FLUSH_EVERY_S, "archive", self._flush)
        _open_writers.add(self)
        _finish_before_pools_close()

    def request_flush(self) -> None:
        self._task.wake()

    def finish(self) -> None:
        """Wait until everything so far is written. All calls together wait at most `archive_timeout_s`."""
        started = time.monotonic()
        is_done = self._task.wake_and_wait(max(0.0, self._left_s))
        self._left_s -= time.monotonic() - started
        if not is_done:
            self._location.faults.warn_once(
                "unfinished archive",
                f"the archive {self._location.name} did not take this rank's latest work within "
                f"archive_timeout_s={self._location.settings.archive_timeout_s:g}, so a later job may build it again",
            )

    def close(self) -> None:
        self.finish()
        self._task.cancel()
        _open_writers.discard(self)

    def _flush(self) -> None:
        if self._membership.rank != 0:
            return
        self._before_flush()
        used = [*pins_of(self._location.run_dir), *self._names_from_peers()]
        for writer, homes in self._writers.items():
            self._write(writer, [name for name in used if Home.of(name) in homes and not self._is_in_a_base(name)])

    def _is_in_a_base(self, name: str) -> bool:
        with suppress(StoreLostError):
            return any(base.holds(name) for base in self._bases)
        return False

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
                return claims.new_names()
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
            writer.finish()

    # These hooks run in reverse order, so ours precedes that of `concurrent.futures.thread`, imported above.
    getattr(threading, "_register_atexit", lambda _: None)(finish)
