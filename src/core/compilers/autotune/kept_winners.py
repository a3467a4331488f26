"""The winners that Triton itself keeps on disk, for `cache_results=True` and `TRITON_CACHE_AUTOTUNING=1`.

One that it has kept stands, since teams rely on that for runs that are equal bit for bit. We add to them only what
stock would have timed in the same way. Our own winners stay out: Triton's key has neither the GPU's model nor the load.
"""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from triton.runtime import cache as triton_cache

from ... import patch_table
from ...cache import stock_cache
from ...entries import EntryKey, EntryKind
from ...errors import DamagedEntryError
from ...patches import Patches
from ...utils.files import write_atomic
from ...utils.signals import suppress
from ..context import CompileContext, sharing_context
from ..locations import triton_cache_dir
from ..versions import CACHE_VARIABLE


class _ThreadState(threading.local):
    """Where this thread is within Triton's `check_disk_cache`."""

    wants_manager = False  # Its first request for a cache manager is for the winner's file.
    file: "_WinnerFile | None" = None


_thread = _ThreadState()


def install(patches: Patches) -> None:
    patches.apply(patch_table.TUNER_DISK_CACHE, _check_disk_cache)
    patches.apply(patch_table.TUNER_CACHE_MANAGER, _get_cache_manager)


def is_keeping() -> bool:
    """Whether stock would keep the winner of the tuning that this thread is in."""
    return _thread.file is not None


def note_stock_timing() -> None:
    if _thread.file:
        _thread.file.is_timed_by_stock = True


def _check_disk_cache(original: Callable[..., bool], tuner: Any, key: Any, configs: Any, bench: Any) -> bool:
    def after_miss() -> None:
        _thread.wants_manager = False  # Triton keeps no winner for an empty key, or for a config that has a hook.
        bench()

    outer = _thread.file
    _thread.wants_manager, _thread.file = True, None
    try:
        return original(tuner, key, configs, after_miss)
    finally:
        _thread.wants_manager, _thread.file = False, outer


def _get_cache_manager(original: Callable[[str], Any], key: str) -> Any:
    is_for_winner, _thread.wants_manager = _thread.wants_manager, False
    if not (is_for_winner and (context := sharing_context())):
        return original(key)
    _thread.file = _WinnerFile(context, triton_cache._base32(key))
    return _thread.file


def _stock_dir(context: CompileContext) -> Path:
    """The program may have named another folder since it activated."""
    is_unchanged = os.environ.get(CACHE_VARIABLE) == context.worker_env.our_value(CACHE_VARIABLE)
    return Path(context.worker_env.stock_dir) if is_unchanged else triton_cache_dir()


class _WinnerFile:
    """A cache manager for one file, in the place where stock has it."""

    def __init__(self, context: CompileContext, key: str) -> None:
        self.is_timed_by_stock = False
        self._context, self._key = context, key
        self._stock_folder = _stock_dir(context) / key
        self._users = context.user_manager(key) if context.user_manager else None

    def get_file(self, name: str) -> str | None:
        if self._users and (path := self._users.get_file(name)):
            return str(path)
        context = self._context
        with context.faults.guard("reading a winner that Triton has kept", "the kernel is tuned"):
            with suppress(DamagedEntryError):
                stock_cache.read_winner(self._stock_folder / name)
                return str(self._stock_folder / name)
            # These hold what `compile-once cache import` has taken.
            if entry := context.cache.on_node(EntryKey(self._key, name, EntryKind.WINNER)):
                return entry.paths()[name]
            if context.read_only and (files := context.read_only.read(self._key)):
                return context.cache.unshared(files).paths()[name]
        return None

    def put(self, text: str, name: str, binary: bool) -> None:
        if self.is_timed_by_stock and self._users:
            self._users.put(text, name, binary=binary)
        elif self.is_timed_by_stock:
            with self._context.faults.guard("keeping a winner in Triton's cache", "the next job times it again"):
                self._stock_folder.mkdir(parents=True, exist_ok=True)
                write_atomic(self._stock_folder / name, text.encode())
