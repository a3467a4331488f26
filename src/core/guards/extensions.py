"""Keeps the lock that a killed `torch.utils.cpp_extension.load` leaves from blocking every later one.

Here the lock is taken, or waited for, before torch's own code runs, and torch's baton is told the outcome. A builder
that is proven dead is replaced. One that is merely silent is left alone, and the extension is built in another folder.
"""

import contextlib
import contextvars
import hashlib
import inspect
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from ..cache.jit_caches import EXTENSIONS
from ..cache.placement import local_folder
from ..faults import Faults, users_code
from ..log import log
from ..patches import Patches
from .build_lock import NAME, Builder, BuildLock

QUIET_S = 120.0
POLL_S = 0.25

_turn: contextvars.ContextVar[BuildLock | None] = contextvars.ContextVar("turn", default=None)


def install(patches: Patches, faults: Faults) -> None:
    def patch(module: ModuleType) -> None:
        if not hasattr(module, "FileBaton"):  # Later versions take a lock that ends with its process.
            return
        with faults.shield("guarding the builds of extensions", "a killed build's lock can block later ones"):
            if "build_directory" not in inspect.signature(module._jit_compile).parameters:
                raise LookupError("cpp_extension._jit_compile takes no build_directory")
            patches.around(module, "FileBaton", _baton)
            patches.around(module, "_jit_compile", _Guard(faults).build)

    patches.on_import("torch.utils.cpp_extension", patch)


def stale_locks() -> list[Path]:
    """The locks in the extensions' cache whose builder is dead, or cannot be seen and has long been silent."""
    paths = sorted(path for depth in ("*", "*/*") for path in EXTENSIONS.folder.glob(f"{depth}/{NAME}"))
    if not paths:
        return []
    from torch.utils import cpp_extension

    def is_stale(folder: Path) -> bool:
        builder = BuildLock(folder).builder()
        return builder is Builder.DEAD or (builder is Builder.UNKNOWN and time.time() - _last_change(folder) > QUIET_S)

    return [path for path in paths if hasattr(cpp_extension, "FileBaton") and path.is_file() and is_stale(path.parent)]


class _Guard:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        # torch renames an extension that it is asked to build again in another folder.
        self._detours: dict[Path, Path] = {}

    def build(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(stock).bind(*args, **kwargs)
        asked = Path(call.arguments["build_directory"])
        lock = None
        with self._faults.shield("waiting for an extension's build", "torch waits by itself"):
            lock = self._await_turn(asked)
            if lock.path.parent != asked:
                call.arguments["build_directory"] = str(lock.path.parent)
        token = _turn.set(lock)
        try:
            return stock(*call.args, **call.kwargs)
        finally:
            _turn.reset(token)
            if lock:
                lock.release()

    def _await_turn(self, folder: Path) -> BuildLock:
        """A lock that is held, for a build, or that another builder has just released, for loading what it built."""
        while True:
            if folder not in self._detours:
                if _wait(lock := BuildLock(folder)):
                    return lock
                self._detours[folder] = _other_folder(folder)
                log.warning(
                    "the build that holds %s has shown no life for %g s, so the extension is built in %s. "
                    "If no job is building it, delete that lock.",
                    *(lock.path, QUIET_S, self._detours[folder]),
                )
            folder = self._detours[folder]


def _wait(lock: BuildLock) -> bool:
    """False if the builder has gone silent."""
    with users_code():  # torch would fail in the same way on a folder that is missing or read-only.
        if lock.create():
            return True
    changed, since, builder = 0.0, time.monotonic(), Builder.UNKNOWN
    while os.path.exists(lock.path):
        # It must look dead twice, as a stock builder closes its lock a moment before it removes it.
        builder = lock.builder(take_over=builder is Builder.DEAD)
        if lock.is_held:
            log.warning("%s was left by a build that was killed, so the extension is built again", lock.path)
            break
        if (latest := _last_change(lock.path.parent)) != changed:
            changed, since = latest, time.monotonic()
        # The files' own age spares later jobs the wait. A wrong clock costs only a second build.
        age_s = time.time() - changed if builder is Builder.UNKNOWN and changed else 0.0
        if builder is not Builder.DEAD and max(age_s, time.monotonic() - since) > QUIET_S:
            return not os.path.exists(lock.path)
        # Waiters that look at the same moment each take the other for the builder.
        time.sleep(POLL_S * (1 + os.urandom(1)[0] / 512))
    return True


def _baton(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (lock := _turn.get()) is None:
        return stock(*args, **kwargs)
    return SimpleNamespace(try_acquire=lambda: lock.is_held, wait=lambda: None, release=lock.release)


def _last_change(folder: Path) -> float:
    times = [0.0]
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            with contextlib.suppress(OSError):
                times.append(path.stat().st_mtime)
    return max(times)


def _other_folder(folder: Path) -> Path:
    """The same for the ranks of a node, so that they build once."""
    digest = hashlib.sha256(os.fsencode(f"{os.path.abspath(folder)} {sys.prefix}")).hexdigest()[:16]
    (other := local_folder("extensions") / digest).mkdir(exist_ok=True)
    return other
