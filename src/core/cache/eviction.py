"""Lists a node's caches, and removes what was least recently used and is pinned by no live job."""

import math
import os
import re
import shutil
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock

from ..errors import DamagedEntryError
from ..utils.faults import Faults
from ..utils.files import read_lines
from ..utils.signals import suppress
from . import checksums, graph_record
from . import entry as entry_format
from .node_cache import NodeCache
from .run_dirs import is_unused, remove_if_unused
from .usage import estimated_size, eviction_lock, on_disk, pins_of

CLOSE_S = 5.0
_BATCH = 200
_MIN_INTERVAL_S = 60.0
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
            for folder in (each for each in _children(stack_dir) if not each.name.startswith(".")):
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
        for sums in _children(self.root / checksums.FOLDER):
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
    size, pinned, chosen = sum(item.size for item in items), cache_dir.pinned(), []
    for item in sorted(items, key=lambda item: item.used_at):
        if size > limit_bytes and item.name not in pinned:
            chosen.append(item)
            size -= item.size
    return chosen


def prune(cache_dir: CacheDir, limit_bytes: int, stop: Callable[[], bool] = lambda: False) -> list[CacheItem]:
    """Returns what was removed."""
    for run_dir in cache_dir.run_dirs():
        remove_if_unused(run_dir)
    items = []
    for item in cache_dir.items():
        if stop():
            return []
        items.append(item)
    removed = remove(cache_dir, to_evict(cache_dir, items, limit_bytes), stop)
    left_bytes = sum(item.size for item in items) - sum(item.size for item in removed)
    with suppress(OSError):
        (cache_dir.root / ".usage").write_text(f"{left_bytes}\n")
    return removed


def remove(cache_dir: CacheDir, items: list[CacheItem], stop: Callable[[], bool] = lambda: False) -> list[CacheItem]:
    """Reads the pins again under the lock, so a job either pins an item in time or finds all of it gone."""
    removed, trash = [], cache_dir.root / ".trash"
    for first in range(0, len(items), _BATCH):
        with eviction_lock(cache_dir.root, exclusive=True) as is_locked:
            if stop() or not is_locked:
                break
            pinned = cache_dir.pinned()
            with suppress(OSError):
                trash.mkdir(exist_ok=True)
            batch = items[first : first + _BATCH]
            removed += [item for item in batch if item.name not in pinned and _delete(item, trash)]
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


class BackgroundEvictor:
    """Keeps this node's caches within their limit while a job runs. It lists a cache only once that is too large."""

    def __init__(self, cache_dirs: Sequence[CacheDir], limit_bytes: int) -> None:
        self._cache_dirs, self._limit_bytes = cache_dirs, limit_bytes
        self._faults = Faults(strict=False)  # Never strict, since nothing could catch an error on its thread.
        self._thread: threading.Thread | None = None
        self._next_check_at = -math.inf
        self._deadline = math.inf

    def evict_if_needed(self) -> None:
        if time.monotonic() > self._next_check_at and self._too_large():
            self._next_check_at = math.inf
            self._thread = threading.Thread(target=self._evict, name="compile-once-eviction", daemon=True)
            self._thread.start()

    def close(self) -> None:
        self._deadline = time.monotonic() + CLOSE_S
        if self._thread:
            self._thread.join(CLOSE_S)
        self._evict()

    def _too_large(self) -> list[CacheDir]:
        return [cache_dir for cache_dir in self._cache_dirs if estimated_size(cache_dir.root) > self._limit_bytes]

    def _evict(self) -> None:
        with self._faults.guard("pruning the node's cache", "it may stay past cache_limit_gb"):
            for cache_dir in self._too_large():
                with suppress(filelock.Timeout), filelock.FileLock(cache_dir.root / ".janitor", timeout=0):
                    prune(cache_dir, int(self._limit_bytes * _KEPT_SHARE), lambda: time.monotonic() > self._deadline)
        self._next_check_at = time.monotonic() + _MIN_INTERVAL_S
