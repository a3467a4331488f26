"""The cache manager that Triton is given, through which every kernel and launcher passes.

Triton asks with `get_group` or `get_file`; after a miss it builds, and hands the files in with `put` and `put_group`.
"""

import contextlib
import hashlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import triton.runtime.cache as stock_cache
from triton.runtime.cache import CacheManager, FileCacheManager

from ..build import Build
from ..cache.entry import without_cost
from ..cache.node import Entry
from ..cache.whole_file import write_whole
from ..items import Item, Kind
from ..log import printable
from ..signals import suppress
from . import group_file, ir, kernel_names, late, misses, open_builds, workshop
from .explain import explain
from .workshop import Workshop

PATH = f"{__name__}:Manager"

_T = TypeVar("_T")


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.granted: Build | None = None
        self.naming = False
        self.uncached = False


_thread = _ThreadState()


class _Named(BaseException):
    """Leaves Triton's compile as soon as it has told us the key."""

    def __init__(self, item: Item | None) -> None:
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
        with build.abandoned_on_error(), _setting("granted", build), suppress(_Stopped):
            compile_it()
    finally:
        open_builds.current().remove(build)
        build.abandon()


def uncached() -> contextlib.AbstractContextManager[None]:
    """Compiles on this thread neither read nor write any cache."""
    return _setting("uncached", True)


def releasing(original: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    """A hook for a part of a build. Its error gets a note, and ends the thread's claims."""
    try:
        return original(*args, **kwargs)
    except BaseException as error:
        try:
            explain(error)  # First, so that the ranks which wait for this build are told the cause.
        finally:
            open_builds.current().abandon_own(error)
        raise


def users_manager() -> Any:
    shop = workshop.current()
    return shop.users_manager if shop else None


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
        is_cache = not any(purpose.values())  # Triton's dump and override folders are not.
        if not is_cache and (stock_hash := kernel_names.take_stock_hash()):
            return (stock_cache.get_dump_manager if purpose.get("dump") else stock_cache.get_override_manager)(
                stock_hash
            )
        if not is_cache or not (shop := workshop.sharing()):
            return (users_manager() or FileCacheManager)(key, **purpose)
        manager = super().__new__(cls)
        manager._shop = shop
        return manager

    def __init__(self, key: str, **_: bool) -> None:
        self.key = key
        self._files: dict[str, bytes] = {}
        self._build: Build | None = None
        self._is_group = False
        self._is_candidate = False
        self._is_generated = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("key", "_shop"):
            raise AttributeError(name)
        return getattr(self._fallback(), name)

    def get_group(self, filename: str) -> dict[str, str] | None:
        self._is_group = True
        item = Item(self.key, f"kernel {printable(filename.removesuffix('.json'))}", Kind.KERNEL)
        source = _source_in(caller := _caller())
        is_shared = not _thread.uncached and not _is_overriding()
        if source is not None:
            is_shared &= kernel_names.has_full_name(source, self._shop.faults)
            self._is_generated = late.is_generated(source)
        if _thread.naming:
            raise _Named(item if is_shared else None)
        if not is_shared:
            return None
        if _thread.granted and _thread.granted.item == item:
            self._is_candidate = True
            entry, why = self._begin(_thread.granted, filename, caller), misses.CANDIDATE
        else:
            entry = self._obtain(item, filename, caller)
            why = late.note_kernel(self._shop, self.key, source, entry)
        if self._build:
            self._build.why = self._build.why or why
        return self._group_of(entry, filename) if entry else None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        if not self._is_group:  # Not a compile, but another package keeping its own files in Triton's cache.
            self._fallback().put_group(filename, group)
            return
        files = {file: self._files[file] for file in group if file in self._files}
        if self._build and _is_replaced_from_a_file(files.get(filename, b"")):
            self._end(self._build).abandon(RuntimeError("its IR comes from a file, so each rank compiles it"))
        paths = self._group_of(self._finish(files, filename), filename)
        # Triton goes on to load from this very dict, and the entry may be one that a peer published first.
        group.clear()
        group.update(paths)

    def get_file(self, filename: str) -> str | None:
        if filename in self._files:
            return self._keep_for_debugger(filename)
        if not filename.endswith(".so"):
            path: str | None = self._fallback().get_file(filename)
            return path
        # Triton 2.3 keeps the launchers of several kernels under one key.
        name = f"{self.key}-{hashlib.sha256(filename.encode()).hexdigest()[:8]}"
        entry = self._obtain(Item(name, f"launcher {printable(filename)}", Kind.LAUNCHER), filename, _caller())
        return entry.paths()[filename] if entry else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        if not self._is_group:
            if filename.endswith(".so"):
                return self._finish({filename: data}, filename).paths()[filename]
            return str(self._fallback().put(data, filename, binary=binary))
        if self._is_candidate and self._shop.pool.closed:
            raise _Stopped
        # Printing IR holds the GIL, which the pool's other threads need.
        if self._shop.keeps_ir or not (self._is_candidate and ir.is_ir(filename)) or ir.is_read_back():
            self._files[filename] = data if isinstance(data, bytes) else str(data).encode()
        if self._build:
            self._build.progress()
        return str(self._shop.supply.cache.root / self.key / filename)

    def _group_of(self, entry: Entry, filename: str) -> dict[str, str]:
        if self._is_generated:
            group_file.write(entry, filename)
        return entry.paths()

    def _keep_for_debugger(self, filename: str) -> str:
        """With `USE_IR_LOC` Triton asks for a file in mid-compile, and puts its path into the binary."""
        (folder := self._shop.supply.cache.root / ".ir" / self.key).mkdir(parents=True, exist_ok=True)
        write_whole(folder / filename, self._files[filename])
        return str(folder / filename)

    def _obtain(self, item: Item, filename: str, caller: FrameType) -> Entry | None:
        open_builds.current().abandon_own(item=item)
        outcome = self._shop.supply.obtain(item)
        return outcome if isinstance(outcome, Entry) else self._begin(outcome, filename, caller)

    def _begin(self, build: Build, filename: str, caller: FrameType) -> Entry | None:
        """Take on a build, unless the user's own cache has the result."""
        self._build = build
        open_builds.current().add(build, caller)
        if files := self._read_users_cache(filename):
            return self._end(build).finish(files, built=False)
        return None

    def _end(self, build: Build) -> Build:
        self._build = None
        open_builds.current().remove(build)
        return build

    def _finish(self, files: dict[str, bytes], filename: str) -> Entry:
        if self._build is None:  # The kernel is not to be shared, or TRITON_ALWAYS_COMPILE forced a rebuild.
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


def _caller() -> FrameType:
    """Triton's function that asks the cache, which on a miss builds the result before it returns."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]
    return next((frame for frame in frames if str(frame.f_globals.get("__name__")).startswith("triton.")), frames[0])


def _source_in(caller: FrameType) -> Any:
    """Triton never shows a kernel's source to its cache. `None` for a compile from IR, whose key is its whole text."""
    source = caller.f_locals.get("src") if caller.f_code.co_name == "compile" else None
    return source if hasattr(source, "fn") else None


def _is_overriding() -> bool:
    """Any stage may then be replaced from a file, which no key covers."""
    if knobs := sys.modules.get("triton.knobs"):
        return bool(knobs.compilation.override)
    return os.environ.get("TRITON_KERNEL_OVERRIDE") == "1"


def _is_replaced_from_a_file(metadata: bytes) -> bool:
    """A key has the path of a config's `ir_override`, but not what is in that file."""
    return b'"ir_override": "' in metadata
