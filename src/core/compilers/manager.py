"""The cache manager that Triton is given, through which every kernel and launcher passes.

Triton asks with `get_group` or `get_file`; after a miss it builds, and hands the files in with `put` and `put_group`.
"""

import contextlib
import hashlib
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from triton.runtime.cache import CacheManager, FileCacheManager

from ..cache.entry import without_cost
from ..cache.node import Entry
from ..log import printable
from ..supply import Build, Item, Kind
from . import ir, late, misses, workshop
from .workshop import Workshop

PATH = f"{__name__}:Manager"


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.builds: list[Build] = []
        self.granted: Build | None = None
        self.naming = False
        self.uncached = False


_thread = _ThreadState()


class _Named(BaseException):
    """Leaves Triton's compile as soon as it has told us the key."""

    def __init__(self, item: Item) -> None:
        self.item = item


class _Stopped(BaseException):
    """Leaves a background compile between two stages, because the job is closing."""


def name_of(compile_it: Callable[[], object]) -> Item | None:
    """The entry that a compile would produce, found without compiling."""
    try:
        with _setting("naming", True):
            compile_it()
    except _Named as named:
        return named.item
    return None


def compile_granted(build: Build, compile_it: Callable[[], object]) -> None:
    """Compile an autotune candidate whose claim is already held."""
    try:
        with _setting("granted", build), contextlib.suppress(_Stopped):
            compile_it()
    finally:
        build.abandon()


def uncached() -> contextlib.AbstractContextManager[None]:
    """Compiles on this thread neither read nor write any cache."""
    return _setting("uncached", True)


def abandon_builds(error: BaseException) -> None:
    """Triton does not tell its cache manager that a compile failed, so the hooks around the compile call this."""
    while _thread.builds:
        _thread.builds.pop().abandon(error)


@contextlib.contextmanager
def _setting(name: str, value: object) -> Iterator[None]:
    previous = getattr(_thread, name)
    setattr(_thread, name, value)
    try:
        yield
    finally:
        setattr(_thread, name, previous)


class Manager(CacheManager):  # type: ignore[misc]
    _shop: Workshop

    def __new__(cls, key: str, **purpose: bool) -> Any:
        shop = workshop.current()
        if shop is None or any(purpose.values()):  # Triton's dump and override folders are not caches.
            return ((shop and shop.users_manager) or FileCacheManager)(key, **purpose)
        manager = super().__new__(cls)
        manager._shop = shop
        return manager

    def __init__(self, key: str, **_: bool) -> None:
        self.key = key
        self._files: dict[str, bytes] = {}
        self._build: Build | None = None
        self._is_group = False
        self._is_candidate = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("key", "_shop"):
            raise AttributeError(name)
        return getattr(self._fallback(), name)

    def get_group(self, filename: str) -> dict[str, str] | None:
        self._is_group = True
        item = Item(self.key, f"kernel {printable(filename.removesuffix('.json'))}", Kind.KERNEL)
        if _thread.naming:
            raise _Named(item)
        if _thread.uncached:
            return None
        if _thread.granted and _thread.granted.item == item:
            self._is_candidate = True
            entry, why = self._begin(_thread.granted, filename), misses.CANDIDATE
        else:
            entry = self._obtain(item, filename)
            why = late.note_kernel(self._shop, self.key, entry)
        if self._build:
            self._build.why = self._build.why or why
        return entry.paths() if entry else None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        if not self._is_group:  # Not a compile, but another package keeping its own files in Triton's cache.
            self._fallback().put_group(filename, group)
            return
        files = {file: self._files[file] for file in group if file in self._files}
        paths = self._finish(files, filename).paths()
        # Triton goes on to load from this very dict, and the entry may be one that a peer published first.
        group.clear()
        group.update(paths)

    def get_file(self, filename: str) -> str | None:
        if filename in self._files:
            return self._shop.supply.unshared({filename: self._files[filename]}).paths()[filename]
        if not filename.endswith(".so"):
            path: str | None = self._fallback().get_file(filename)
            return path
        # Triton 2.3 keeps the launchers of several kernels under one key.
        name = f"{self.key}-{hashlib.sha256(filename.encode()).hexdigest()[:8]}"
        entry = self._obtain(Item(name, f"launcher {printable(filename)}", Kind.LAUNCHER), filename)
        return entry.paths()[filename] if entry else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        if not self._is_group:
            if filename.endswith(".so"):
                return self._finish({filename: data}, filename).paths()[filename]
            return str(self._fallback().put(data, filename, binary=binary))
        if self._is_candidate and self._shop.pool.closed:
            raise _Stopped
        # Printing IR holds the GIL, which the pool's other threads need.
        if self._shop.keeps_ir or not (self._is_candidate and ir.is_ir(filename)):
            self._files[filename] = data if isinstance(data, bytes) else str(data).encode()
        if self._build:
            self._build.progress()
        return str(self._shop.supply.cache.root / self.key / filename)

    def _obtain(self, item: Item, filename: str) -> Entry | None:
        for stale in [build for build in _thread.builds if build.item == item]:
            _thread.builds.remove(stale)
            stale.abandon()
        outcome = self._shop.supply.obtain(item)
        return outcome if isinstance(outcome, Entry) else self._begin(outcome, filename)

    def _begin(self, build: Build, filename: str) -> Entry | None:
        """Take on a build, unless the user's own cache has the result."""
        self._build = build
        _thread.builds.append(build)
        # For an error that none of our hooks sees: the manager dies with the traceback.
        self._finalizer = weakref.finalize(self, build.abandon)
        self._finalizer.atexit = False
        if files := self._read_users_cache(filename):
            return self._end(build).finish(files, built=False)
        return None

    def _end(self, build: Build) -> Build:
        self._build = None
        self._finalizer.detach()
        with contextlib.suppress(ValueError):
            _thread.builds.remove(build)
        return build

    def _finish(self, files: dict[str, bytes], filename: str) -> Entry:
        if self._build is None:  # The user forced a rebuild, as with TRITON_ALWAYS_COMPILE.
            return self._shop.supply.unshared(files)
        entry = self._end(self._build).finish(files)
        self._write_users_cache(entry, filename)
        return entry

    def _read_users_cache(self, filename: str) -> dict[str, bytes] | None:
        if not self._shop.users_manager:
            return None
        with self._shop.faults.shield("reading the configured cache manager", "the kernel is compiled"):
            theirs = self._fallback()
            paths = theirs.get_group(filename) if self._is_group else {filename: theirs.get_file(filename)}
            if paths and paths.get(filename):
                return {file: Path(path).read_bytes() for file, path in paths.items()}
        return None

    def _write_users_cache(self, entry: Entry, filename: str) -> None:
        if not self._shop.users_manager:
            return
        with self._shop.faults.shield("writing to the configured cache manager", "it will miss this kernel"):
            theirs = self._fallback()
            paths = {file: theirs.put(data, file, binary=True) for file, data in without_cost(entry.files).items()}
            if self._is_group:
                theirs.put_group(filename, paths)

    def _fallback(self) -> Any:
        return (self._shop.users_manager or FileCacheManager)(self.key)
