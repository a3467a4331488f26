"""Lists a node's caches, and removes what was least recently used and is pinned by no live job."""

import os
import random
import re
import shutil
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock

from ..errors import DamagedEntryError
from ..utils import threads
from ..utils.faults import Faults
from ..utils.files import read_lines
from ..utils.signals import suppress
from . import checksums, graph_record
from . import entry as entry_format
from .node_cache import NodeCache
from .run_dirs import is_unused, remove_if_unused
from .usage import estimated_size, eviction_lock, on_disk, pins_of, record_growth

CLOSE_S = 1.0
_PART_S = 0.3
_BATCH = 50  # A job that is about to read an entry waits while this many are removed.
_INTERVAL_S = 60.0
_KEPT_SHARE = 0.9  # Evict to below the limit, so that each new entry does not start another eviction.


@dataclass(frozen=True)
class CacheItem:
    """What is kept or removed as one. `companions` are its lock, checksum and record files."""

    name: str
    path: Path
    size: int
    used_at: float
    companions: tuple[Path, ...] = ()


class CacheDir(ABC):
    """One cache on this node, as eviction sees it. `root` holds its size and its eviction lock."""

    root: Path

    @abstractmethod
    def items(self) -> Iterator[CacheItem]: ...

    @abstractmethod
    def run_dirs(self) -> list[Path]: ...

    @abstractmethod
    def find_damage(self, item: CacheItem) -> str | None: ...

    def pinned(self) -> set[str]:
        return {name for run_dir in self.run_dirs() if not is_unused(run_dir) for name in pins_of(run_dir)}


class TritonDir(CacheDir):
    """The node's entries, with a folder for each `stack_id` (the versions of torch, Triton and so on)."""

    def __init__(self, private_dir: Path) -> None:
        self.root = private_dir / f"v{entry_format.FORMAT}"

    def items(self) -> Iterator[CacheItem]:
        for stack_dir in (each for each in _children(self.root) if re.fullmatch("[0-9a-f]{16}", each.name)):
            for folder in _shuffled(stack_dir):
                with suppress(OSError):
                    size = on_disk(1) + sum(on_disk(file.lstat().st_size) for file in _children(folder))
                    locks = tuple(stack_dir / ".locks" / f"{folder.name}.{kind}" for kind in ("write", "build"))
                    yield CacheItem(folder.name, folder, size, folder.lstat().st_mtime, locks)

    def run_dirs(self) -> list[Path]:
        return [run_dir for stack_dir in _children(self.root) for run_dir in _children(stack_dir / ".runs")]

    def find_damage(self, item: CacheItem) -> str | None:
        if not (cache := NodeCache(item.path.parent, self.root)).has(item.name):
            return None  # Another package's files, or an entry that is never loaded.
        try:
            cache.read(item.name)
        except DamagedEntryError as error:
            return str(error)
        return None


class InductorDir(CacheDir):
    """The files in Inductor's folder that we have checksums for. Those of stock processes are not ours to remove."""

    def __init__(self, private_dir: Path) -> None:
        self.root = private_dir

    def items(self) -> Iterator[CacheItem]:
        for sums in _shuffled(self.root / checksums.FOLDER):
            with suppress(OSError):
                relative, used_at = "".join(read_lines(sums)[:1]), sums.stat().st_mtime
                path, record = self.root.parent / relative, self.root / graph_record.FOLDER / sums.name
                if checksums.checksum_file_name(relative) == sums.name and path.is_file():
                    size = on_disk(path.stat().st_size) + on_disk(1)
                    yield CacheItem(sums.name, path, size, used_at, (sums, record))
                else:
                    yield CacheItem(sums.name, sums, on_disk(1), used_at, (record,))

    def run_dirs(self) -> list[Path]:
        return _children(self.root / ".runs")

    def find_damage(self, item: CacheItem) -> str | None:
        with suppress(FileNotFoundError):
            sums = self.root / checksums.FOLDER / item.name
            if item.path != sums and not checksums.matches(sums, item.path.read_bytes()):
                return "it does not match its checksum"
        return None


def to_evict(cache_dir: CacheDir, items: list[CacheItem], limit_bytes: int) -> list[CacheItem]:
    size, pinned, chosen = _size_of(items), cache_dir.pinned(), []
    for item in sorted(items, key=lambda item: item.used_at):
        if size > limit_bytes and item.name not in pinned:
            chosen.append(item)
            size -= item.size
    return chosen


def prune(cache_dir: CacheDir, limit_bytes: int, stop: Callable[[], bool] | None = None) -> list[CacheItem]:
    """Returns what was removed.

    A job may end long before a large cache is listed. So if it can be told to `stop`, each part that takes `_PART_S`
    to list gives up its share at once. Items are listed in random order, so a part's oldest are among the cache's.
    """
    for run_dir in cache_dir.run_dirs():
        remove_if_unused(run_dir)
    kept_share = limit_bytes / max(1, estimated_size(cache_dir.root))
    kept: list[CacheItem] = []
    removed: list[CacheItem] = []
    part, part_ends_at = [], time.monotonic() + _PART_S
    for item in cache_dir.items():
        part.append(item)
        if stop and stop():
            return removed
        if stop and time.monotonic() > part_ends_at:
            gone = set(remove(cache_dir, to_evict(cache_dir, part, int(kept_share * _size_of(part))), stop))
            removed += gone
            kept += [each for each in part if each not in gone]
            part, part_ends_at = [], time.monotonic() + _PART_S
    kept += part
    last = remove(cache_dir, to_evict(cache_dir, kept, limit_bytes), stop)
    with suppress(OSError):
        (cache_dir.root / ".usage").write_text(f"{_size_of(kept) - _size_of(last)}\n")
    return removed + last


def _size_of(items: Iterable[CacheItem]) -> int:
    return sum(item.size for item in items)


def remove(cache_dir: CacheDir, items: list[CacheItem], stop: Callable[[], bool] | None = None) -> list[CacheItem]:
    """Reads the pins again under the lock, so a job either pins an item in time or finds all of it gone."""
    removed, trash = [], cache_dir.root / ".trash"
    for first in range(0, len(items), _BATCH):
        with eviction_lock(cache_dir.root, exclusive=True) as is_locked:
            if (stop and stop()) or not is_locked:
                break
            pinned = cache_dir.pinned()
            with suppress(OSError):
                trash.mkdir(exist_ok=True)
            batch = items[first : first + _BATCH]
            gone = [item for item in batch if item.name not in pinned and _delete(item, trash)]
        removed += gone
        record_growth(cache_dir.root, -_size_of(gone))
        for folder in _children(trash):
            shutil.rmtree(folder, ignore_errors=True)
    return removed


def _delete(item: CacheItem, trash: Path) -> bool:
    try:
        if not item.path.is_dir() or item.path.is_symlink():
            item.path.unlink()
        elif trash.is_dir():
            item.path.rename(trash / uuid.uuid4().hex)
        else:  # The disk is too full for one more folder.
            shutil.rmtree(item.path)
        for companion in item.companions:
            companion.unlink(missing_ok=True)
    except OSError:
        return False
    return True


def _children(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [folder / name for name in os.listdir(folder)]
    return []


def _shuffled(folder: Path) -> Iterator[Path]:
    names = []
    with suppress(OSError):
        names = [name for name in os.listdir(folder) if not name.startswith(".")]
    dice = random.Random()  # Drawing from `random` would change the program's results.
    while names:
        chosen = dice.randrange(len(names))
        names[chosen], names[-1] = names[-1], names[chosen]
        yield folder / names.pop()


class BackgroundEvictor:
    """Keeps this node's caches within their limit while a job runs. It lists a cache only once that is too large."""

    def __init__(self, cache_dirs: Sequence[CacheDir], limit_bytes: int, faults: Faults) -> None:
        self._cache_dirs, self._limit_bytes, self._faults = cache_dirs, limit_bytes, faults
        self._is_closed = False
        self._task = threads.every(_INTERVAL_S, "eviction", self._evict, after_s=0.0)

    def close(self) -> None:
        """A cache that is too large gets a moment more, or a series of short jobs would never shrink it."""
        self._task.wake_and_wait(CLOSE_S)
        self._is_closed = True
        self._task.cancel()

    def _evict(self) -> None:
        with self._faults.guard("pruning the node's cache", "it may stay past cache_limit_gb", can_raise=False):
            for cache_dir in self._cache_dirs:
                if estimated_size(cache_dir.root) > self._limit_bytes:
                    with suppress(filelock.Timeout), filelock.FileLock(cache_dir.root / ".janitor", timeout=0):
                        prune(cache_dir, int(self._limit_bytes * _KEPT_SHARE), lambda: self._is_closed)
