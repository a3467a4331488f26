"""The places that hold entries: the node's disk, a read-only cache and the archive. The fourth is `peers.py`."""

import contextlib
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from ..cache.entry import Files
from ..cache.node_cache import Entry, NodeCache, write_files
from ..cache.placement import SPARE, local_folder
from ..cache.usage import Usage
from ..errors import DamagedEntryError
from ..recorder.stats import Stats
from ..utils.log import log
from ..utils.signals import raise_if_from_signal
from .kinds import EntryKey

Lock = contextlib.AbstractContextManager[bool]  # It yields `False` if another process still has it.


class Place(Protocol):
    """Where entries are kept."""

    figure: str  # How the report counts an entry that was found here.

    def get(self, key: EntryKey) -> Entry | None:
        """The entry, checked against its checksums. Never waits for a build."""

    def put(self, key: EntryKey, files: Files) -> Entry:
        """Returns the entry that stands, which is another if that was there first."""


class ReadOnlyPlace:
    """A cache that an image brought along, or an archive that the job may not write."""

    def __init__(self, read: Callable[[str], Files | None], figure: str) -> None:
        self._read, self.figure = read, figure

    def get(self, key: EntryKey) -> Entry | None:
        files = self._read(key.name)
        return Entry.in_memory(files) if files else None

    def put(self, key: EntryKey, files: Files) -> Entry:
        return Entry.in_memory(files)


class ArchivePlace(ReadOnlyPlace):
    """Rank 0 archives in the background all that it has used, and all that passed through the store."""

    def __init__(self, read: Callable[[str], Files | None], send_to_rank_0: Callable[[EntryKey, Files], None]) -> None:
        super().__init__(read, "restored")
        self._send_to_rank_0 = send_to_rank_0

    def put(self, key: EntryKey, files: Files) -> Entry:
        self._send_to_rank_0(key, files)
        return Entry.in_memory(files)


class NodePlace:
    """A place that the processes of one node share, with locks that save them work. This base class keeps nothing."""

    figure = "cached"

    def get(self, key: EntryKey) -> Entry | None:
        return self.peek(key.name)

    def put(self, key: EntryKey, files: Files) -> Entry:
        return Entry.in_memory(files)

    def peek(self, name: str) -> Entry | None:
        """Like `get`, but it says nothing of a damaged copy."""
        return None

    def has(self, name: str) -> bool:
        """A cheap test that does not check the entry."""
        return False

    def was_damaged(self, name: str) -> bool:
        return False

    def newest(self, count: int) -> list[str]:
        return []

    def write_lock(self, name: str) -> Lock:
        """Held while an entry is fetched or installed, so that a node does either once."""
        return contextlib.nullcontext(True)

    def build_lock(self, name: str, timeout_s: float) -> Lock:
        return contextlib.nullcontext(True)


class KernelFolder(NodePlace):
    """The node cache. Once its disk is full, new entries go to a spare folder."""

    def __init__(self, root: Path, run_dir: Path, stats: Stats, usage: Usage | None = None) -> None:
        self._cache, self._run_dir, self._stats = NodeCache(root, run_dir, usage), run_dir, stats
        self._spare: NodeCache | None = None
        self._damaged: set[str] = set()
        self._locked: set[tuple[int, str]] = set()  # By thread and name.

    def get(self, key: EntryKey) -> Entry | None:
        try:
            return self._cache.read(key.name) or self._from_spare(key.name)
        except DamagedEntryError as error:
            with self.write_lock(key.name):  # An entry that is being replaced looks damaged for a moment.
                entry = self._cache.read_intact(key.name)
            if not entry and key.name not in self._damaged:
                self._damaged.add(key.name)
                self._stats.add("damaged")
                log.warning("the cached copy of %s is damaged (%s) and is being replaced", key.label, error)
            return entry or self._from_spare(key.name)

    def put(self, key: EntryKey, files: Files) -> Entry:
        with self.write_lock(key.name):
            try:
                return self._cache.install(key.name, files, replace=key.row.is_decision)
            except OSError as error:
                raise_if_from_signal(error)
                return self._spare_cache(error).install(key.name, files, replace=key.row.is_decision)

    def peek(self, name: str) -> Entry | None:
        return self._cache.read_intact(name) or self._from_spare(name)

    def has(self, name: str) -> bool:
        return self._cache.has(name)

    def was_damaged(self, name: str) -> bool:
        return name in self._damaged

    def newest(self, count: int) -> list[str]:
        return self._cache.newest(count)

    def unshared(self, files: Files) -> Entry:
        """Write files that belong in no cache."""
        folder = self._run_dir / uuid.uuid4().hex
        try:
            write_files(folder, files)
        except OSError as error:
            raise_if_from_signal(error)
            folder = self._spare_cache(error).root / folder.name
            write_files(folder, files)
        return Entry.in_memory(files, folder=folder)

    @contextlib.contextmanager
    def write_lock(self, name: str) -> Iterator[bool]:
        """A thread that has it may take it again."""
        holder = threading.get_ident(), name
        if holder in self._locked:
            yield True
            return
        with self._cache.write_lock(name) as is_locked:
            try:
                self._locked.add(holder)
                yield is_locked
            finally:
                self._locked.discard(holder)

    def build_lock(self, name: str, timeout_s: float) -> Lock:
        return self._cache.build_lock(name, timeout_s)

    def _from_spare(self, name: str) -> Entry | None:
        return self._spare.read_intact(name) if self._spare else None

    def _spare_cache(self, error: OSError) -> NodeCache:
        if self._spare is None:
            full = self._cache.root
            root = local_folder(SPARE, avoid=full) / full.name
            self._spare = NodeCache(root, staging=root / ".staging")
            log.warning("%s cannot be written (%s), so new kernels go to %s", full, error, root)
        return self._spare
