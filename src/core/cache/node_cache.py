"""The cache that the processes of one node share.

::

    <root>/<name>/...      entries, in the layout that Triton and Inductor expect, each with a manifest
    <root>/.locks/         lock files, which prevent duplicate work and are not needed for correctness
    <root>/.runs/<id>/     one folder for each live job: half-written entries, and files for its workers
"""

import contextlib
import math
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from ..errors import DamagedEntryError
from ..utils.signals import raise_if_from_signal, suppress
from . import entry as entry_format
from .entry import MANIFEST, MAX_MANIFEST_BYTES, Files
from .usage import Usage, on_disk

WRITE_LOCK_S = 10.0
_POLL_S = 0.01
_WRITE_POLL_S = 0.001  # A write takes about this long, and the ranks of a node come to each one together.
_AFTER_A_TIMEOUT_S = 0.5  # The limit on later waits, since a frozen process may hold many locks.


@dataclass(frozen=True)
class Entry:
    """An entry's files, just checked, and the folder that holds them."""

    folder: Path
    files: Files
    written_at: float
    peer: int | None = None  # The rank that sent it.

    @classmethod
    def in_memory(cls, files: Files, *, folder: Path = Path(os.devnull), peer: int | None = None) -> "Entry":
        return cls(folder, files, time.time(), peer)

    def paths(self) -> dict[str, str]:
        return {file: str(self.folder / file) for file in entry_format.without_cost(self.files)}


class NodeCache:
    """The entries on this node's disk. Each appears complete, by a rename, and is checked on every read."""

    def __init__(self, root: Path, staging: Path, usage: Usage | None = None) -> None:
        self.root = root
        self._usage = usage
        self._max_wait_s = math.inf
        self._staging = staging

    def has(self, name: str) -> bool:
        """A cheap test that does not check the entry."""
        return os.path.exists(self.root / name / MANIFEST)

    def read(self, name: str) -> Entry | None:
        """The entry, or `None` if there is none. Raises `DamagedEntryError` if it is not whole."""
        folder = self.root / entry_format.check_name(name)
        if self._usage:
            self._usage.pin(name, folder)
        if not os.path.isdir(folder):
            return None
        try:
            manifest = _read_bounded(folder / MANIFEST, MAX_MANIFEST_BYTES)
            files = entry_format.verified(name, manifest, lambda file, size: _read_bounded(folder / file, size))
            return Entry(folder, files, (folder / MANIFEST).stat().st_mtime)
        except OSError as error:
            raise_if_from_signal(error)
            raise DamagedEntryError(f"{Path(error.filename or name).name!r} cannot be read: {error.strerror}") from None

    def read_intact(self, name: str) -> Entry | None:
        with suppress(DamagedEntryError):
            return self.read(name)
        return None

    def install(self, name: str, files: Files, *, replace: bool = False) -> Entry:
        """Store an entry and return it. An intact one that is already there is kept, unless `replace` is set."""
        folder = self.root / entry_format.check_name(name)
        staged, evicted = (self._staging / uuid.uuid4().hex for _ in range(2))
        if self._usage:
            self._usage.pin(name, folder)
        try:
            write_files(staged, {**files, MANIFEST: entry_format.manifest_of(name, files)})
            for attempts_left in (2, 1, 0):
                try:
                    staged.rename(folder)
                    break
                except OSError as error:
                    raise_if_from_signal(error)
                    if (present := self.read_intact(name)) and (not replace or present.files == files):
                        return present
                    if not attempts_left:
                        raise
                    evicted.mkdir(exist_ok=True)
                    with suppress(FileNotFoundError):
                        folder.rename(evicted / str(attempts_left))
            if self._usage:
                self._usage.grew(sum(map(on_disk, map(len, files.values()))) + 2 * on_disk(1))
            return Entry(folder, dict(files), (folder / MANIFEST).stat().st_mtime)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
            shutil.rmtree(evicted, ignore_errors=True)

    def newest(self, count: int) -> list[str]:
        with os.scandir(self.root) as listing:
            found = [item for item in listing if not item.name.startswith(".")]
        if len(found) > count:
            found.sort(key=_modified, reverse=True)
        return [item.name for item in found[:count]]

    def write_lock(self, name: str) -> contextlib.AbstractContextManager[bool]:
        """Held while an entry is fetched or installed, so that a node does either once."""
        return self._lock(f"{name}.write", WRITE_LOCK_S, _WRITE_POLL_S)

    def build_lock(self, name: str, timeout_s: float) -> contextlib.AbstractContextManager[bool]:
        """Held while an entry is built. Yields `False` if another process still held it at the deadline."""
        return self._lock(f"{name}.build", timeout_s, _POLL_S)

    @contextlib.contextmanager
    def _lock(self, name: str, timeout_s: float, poll_s: float) -> Iterator[bool]:
        lock = filelock.FileLock(self.root / ".locks" / name, thread_local=False)
        in_time = True
        try:
            try:
                lock.acquire(timeout=min(timeout_s, self._max_wait_s), poll_interval=poll_s)
            except filelock.Timeout:
                in_time = False
                if timeout_s:
                    self._max_wait_s = _AFTER_A_TIMEOUT_S
            except (OSError, NotImplementedError) as error:
                # A full disk or a file system without locks costs duplicate work, nothing more.
                raise_if_from_signal(error)
            yield in_time
        finally:
            lock.release()


def write_files(folder: Path, files: Files) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for file, data in files.items():
        (folder / file).write_bytes(data)


def _read_bounded(path: Path, size: int) -> bytes:
    """Reads one byte more than expected, so that a file that has grown is noticed without reading all of it."""
    with path.open("rb") as file:
        return file.read(size + 1)


def _modified(item: os.DirEntry[str]) -> float:
    with suppress(OSError):
        return item.stat().st_mtime
    return 0.0
