"""The cache manager that Triton's compiler is given, through which every kernel and launcher passes.

Triton asks with `get_group` or `get_file`; after a miss it builds, and hands the files in with `put` and `put_group`.
"""

import functools
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton.runtime.cache as triton_cache
from triton.runtime.cache import CacheManager, FileCacheManager

from ...cache.entry import without_cost
from ...cache.kernel_facts import gpu_name
from ...entries import Build, Entry, EntryKey, EntryKind
from ...patches import restore_variable
from ...utils.files import write_atomic
from ...utils.log import printable
from .. import ir, user_manager, verify
from ..context import CompileContext, current_context, sharing_context
from ..versions import CACHE_VARIABLE
from . import group_file, kernel_key, miss_reasons, verification
from .compile_state import Call, Cancelled, KeyFound, state


def manager_for(original: Callable[[str], Any], key: str) -> Any:
    """The hook around `get_cache_manager`. `TRITON_CACHE_MANAGER` stays the user's, and children need not know us."""
    call = state.call
    if call and (context := sharing_context()):
        # The original would make a folder for every key, in a cache that we do not use.
        encode = getattr(triton_cache, "_base32", None) or getattr(triton_cache, "_base64", str)
        return SharedCacheManager(context, call, encode(key), functools.partial(original, key))
    if call and state.wants_key_only:
        raise KeyFound(None, call)
    context = current_context()
    if context and (reason := user_manager.why_not_plain()):
        context.faults.warn_once("cache manager", f"{reason}. Each rank compiles and tunes, as without compile-once.")
        # Its ranks may meet in the user's folder, which we have left if it is on a network file system.
        ours, theirs = context.worker_env.variables[CACHE_VARIABLE]
        restore_variable(CACHE_VARIABLE, ours=ours, theirs=theirs)
    return original(key)


class SharedCacheManager(CacheManager):  # type: ignore[misc]
    """Triton's cache interface on top of the shared cache. Triton makes one for each key."""

    def __init__(self, context: CompileContext, call: Call, key: str, stock_manager: Callable[[], Any]) -> None:
        self.key = key
        self._context, self._call = context, call
        self._stock_manager = functools.cache(stock_manager)  # The user's, or else Triton's own.
        self._files: dict[str, bytes] = {}
        self._build: Build | None = None
        self._is_group = False
        self._is_candidate = False
        self._is_generated = False
        self._to_verify: EntryKey | None = None

    def get_group(self, filename: str) -> dict[str, str] | None:
        self._is_group = True
        entry_key = EntryKey(self.key, f"kernel {printable(filename.removesuffix('.json'))}", EntryKind.KERNEL)
        source = self._call.source
        is_shared = not state.is_uncached and not _is_overriding()
        if source is None:
            is_shared &= not kernel_key.backend_key(self._context.faults)  # A key of IR has none of our additions.
        else:
            is_shared &= kernel_key.has_full_key(source, self._context.faults)
            if arch := getattr(self._call.target, "arch", None):
                self._context.gpu = gpu_name(arch)
            self._is_generated = miss_reasons.is_generated(source)
        is_verified = self._context.settings.verify
        if state.wants_key_only:
            raise KeyFound(entry_key if is_shared and not is_verified else None, self._call)
        if not is_shared:
            return None
        if is_verified:  # Triton's folder is then this rank's own.
            self._to_verify = entry_key
            return FileCacheManager(self.key).get_group(filename)  # type: ignore[no-any-return]
        if state.claimed and state.claimed.key == entry_key:
            self._is_candidate = True
            entry, why = self._begin(state.claimed, filename), miss_reasons.CANDIDATE
        else:
            entry = self._get_or_claim(entry_key, filename)
            why = miss_reasons.note_kernel(self._context, self.key, source, entry)
        if self._build:
            self._build.why = self._build.why or why
        return self._group_of(entry, filename) if entry else None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        files = {file: self._files[file] for file in group if file in self._files}
        has_ir_override = b'"ir_override": "' in files.get(filename, b"")  # The key has its path, not its content.
        if self._build and has_ir_override:
            self._build.abandon(RuntimeError("its IR comes from a file, so each rank compiles it"))
            self._build = None
        if self._to_verify and not has_ir_override:
            verify.compare_or_publish(self._context, self._to_verify, files, verification.to_compare)
            paths = _write_group(FileCacheManager(self.key), files, filename)
        else:
            paths = self._group_of(self._finish(files, filename), filename)
        # Triton goes on to load from this very dict, and the entry may be one that a peer published first.
        group.clear()
        group.update(paths)

    def get_file(self, filename: str) -> str | None:
        if filename in self._files:
            return self._write_ir_file(filename)
        if not filename.endswith(".so"):
            path: str | None = self._stock_manager().get_file(filename)
            return path
        if self._context.read_only and (path := self._context.read_only.stock_file(self.key, filename)):
            return path
        # Triton 2.3 keeps the launchers of several kernels under one key.
        name = f"{self.key}-{hashlib.sha256(filename.encode()).hexdigest()[:8]}"
        entry_key = EntryKey(name, f"launcher {printable(filename)}", EntryKind.LAUNCHER)
        entry = self._get_or_claim(entry_key, filename)
        return entry.paths()[filename] if entry else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        if not self._is_group:
            if filename.endswith(".so"):
                return self._finish({filename: data}, filename).paths()[filename]
            return str(self._stock_manager().put(data, filename, binary=binary))
        if self._is_candidate and self._context.queue.closed:
            raise Cancelled
        # Printing IR holds the GIL, which the pool's other threads need.
        if self._context.keeps_ir or not (self._is_candidate and ir.is_ir(filename)) or ir.is_read_back():
            self._files[filename] = data if isinstance(data, bytes) else str(data).encode()
        if self._build:
            self._build.progress()
        return str(self._context.root / self.key / filename)

    def _group_of(self, entry: Entry, filename: str) -> dict[str, str]:
        if self._is_generated:
            group_file.write(entry, filename)
        return entry.paths()

    def _write_ir_file(self, filename: str) -> str:
        """With `USE_IR_LOC` Triton asks for a file in mid-compile, and puts its path into the binary."""
        (folder := self._context.root / ".ir" / self.key).mkdir(parents=True, exist_ok=True)
        write_atomic(folder / filename, self._files[filename])
        return str(folder / filename)

    def _get_or_claim(self, entry_key: EntryKey, filename: str) -> Entry | None:
        outcome = self._context.cache.get_or_claim(entry_key, self._call.scope)
        return outcome if isinstance(outcome, Entry) else self._begin(outcome, filename)

    def _begin(self, build: Build, filename: str) -> Entry | None:
        """Start a build, unless the user's own cache has the result."""
        if files := self._read_user_cache(filename):
            return build.publish_found(Entry.in_memory(files))
        self._build = build
        return None

    def _finish(self, files: dict[str, bytes], filename: str) -> Entry:
        build, self._build, self._files = self._build, None, {}  # Triton goes on to read the files from the disk.
        if build is None:  # The kernel is not to be shared, or TRITON_ALWAYS_COMPILE forced a rebuild.
            return self._context.cache.unshared(files)
        entry = build.publish(files)
        self._write_user_cache(entry, filename)
        return entry

    def _read_user_cache(self, filename: str) -> dict[str, bytes] | None:
        if not self._context.user_manager:
            return None
        with self._context.faults.guard("reading the configured cache manager", "the kernel is compiled"):
            manager = self._stock_manager()
            paths = manager.get_group(filename) if self._is_group else {filename: manager.get_file(filename)}
            if paths and paths.get(filename):
                return {file: Path(path).read_bytes() for file, path in paths.items()}
        return None

    def _write_user_cache(self, entry: Entry, filename: str) -> None:
        if not self._context.user_manager:
            return
        with self._context.faults.guard("writing to the configured cache manager", "it will miss this kernel"):
            _write_group(self._stock_manager(), without_cost(entry.files), filename if self._is_group else None)


def _write_group(manager: Any, files: dict[str, bytes], group: str | None) -> dict[str, str]:
    paths = {file: manager.put(data, file, binary=True) for file, data in files.items()}
    if group:
        manager.put_group(group, paths)
    return paths


def _is_overriding() -> bool:
    """With `TRITON_KERNEL_OVERRIDE` any stage may be replaced from a file, which no key covers."""
    if knobs := sys.modules.get("triton.knobs"):
        return bool(knobs.compilation.override)
    return os.environ.get("TRITON_KERNEL_OVERRIDE") == "1"
