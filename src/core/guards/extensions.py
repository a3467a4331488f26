"""Keeps the lock that a killed `torch.utils.cpp_extension.load` leaves from blocking every later one.

Here the lock is taken, or waited for, before torch's own code runs, and its `FileBaton` is patched out. A builder
that is proven dead is replaced. One that is merely silent is left alone, and the extension is built in another folder.
A waiter loads the library only if it knows that the build succeeded.
"""

import contextvars
import hashlib
import inspect
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import patch_table
from ..cache.placement import local_folder
from ..patches import Patches
from ..utils.faults import Faults, user_code
from ..utils.log import log
from ..utils.signals import suppress
from .build_lock import NAME, BuilderState, BuildLock
from .build_outcome import Outcome, request_of
from .jit_caches import EXTENSIONS

QUIET_S = 120.0
POLL_S = 0.25

_current_baton: contextvars.ContextVar["_Baton | None"] = contextvars.ContextVar("baton", default=None)


def install(patches: Patches, faults: Faults) -> None:
    """From torch 2.14 the lock ends with its process, and waiters get a failed build's error, so nothing is patched."""
    patches.apply(patch_table.EXTENSION_LOCK, _make_baton)
    patches.apply(patch_table.EXTENSION_BUILD, _Guard(faults).build)


def stale_locks() -> list[Path]:
    """The locks in the extensions' cache whose builder is dead, or cannot be seen and has long been silent."""
    paths = sorted(path for depth in ("*", "*/*") for path in EXTENSIONS.folder.glob(f"{depth}/{NAME}"))
    if not paths:
        return []
    from torch.utils import cpp_extension

    def is_stale(folder: Path) -> bool:
        if (state := BuildLock(folder).builder_state()) is BuilderState.UNKNOWN:
            return time.time() - _last_change(folder) > QUIET_S
        return state is BuilderState.DEAD

    return [path for path in paths if hasattr(cpp_extension, "FileBaton") and path.is_file() and is_stale(path.parent)]


class _Baton:
    """A replacement for torch's `FileBaton`. Either `lock` is held, or `outcome` is that of the build we waited for."""

    def __init__(self, name: str, request: str, lock: BuildLock, outcome: Outcome | None) -> None:
        self.lock, self.outcome = lock, outcome
        self._name, self._request = name, request
        self._earlier = _versioner().entries.get(name)
        self._being_handled = sys.exc_info()[1]  # Programs often build in the `except` clause of an import.

    def try_acquire(self) -> bool:
        return self.lock.is_held

    def wait(self) -> None:
        pass

    def release(self) -> None:
        """torch calls this in a `finally` clause, where the build's error can be seen."""
        error, versions = sys.exc_info()[1], _versioner().entries
        if error is self._being_handled:
            if versions.get(self._name) != self._earlier:  # Otherwise torch has built nothing.
                Outcome(self._request, None).write(self.lock.path.parent)
        else:
            # Roll the version back, or a retry would skip the build and load the old library.
            versions.pop(self._name, None)
            versions.update({self._name: self._earlier} if self._earlier else {})
            if error and isinstance(error.__cause__, subprocess.CalledProcessError):
                Outcome(self._request, str(error)).write(self.lock.path.parent)
        self.lock.release()


class _Guard:
    """The hook around torch's build of an extension."""

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        # torch renames an extension that it is asked to build again in another folder.
        self._moved: dict[Path, Path] = {}

    def build(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        asked = Path(call.arguments["build_directory"])
        baton = None
        with self._faults.guard("waiting for an extension's build", "torch waits by itself"):
            name = call.arguments["name"]
            baton = self._acquire(asked, name, request_of(call.arguments, _versioner().get_version(name)))
            if baton.lock.path.parent != asked:
                call.arguments["build_directory"] = str(baton.lock.path.parent)
        if baton and (outcome := baton.outcome) and outcome.error is not None:
            raise RuntimeError(f"{outcome.error}\n(This process waited for that build, by {outcome.builder}.)")
        token = _current_baton.set(baton)
        try:
            return original(*call.args, **call.kwargs)
        finally:
            _current_baton.reset(token)
            if baton:
                baton.lock.release()

    def _acquire(self, folder: Path, name: str, request: str) -> _Baton:
        """Wait for the lock, or for a build of the same sources. If the sources differed, one waiter builds next."""
        while True:
            if folder not in self._moved:
                earlier = Outcome.read(folder)
                if _wait(lock := BuildLock(folder)):
                    if lock.is_held:
                        return _Baton(name, request, lock, None)
                    if (outcome := Outcome.read(folder)) and outcome != earlier and outcome.request == request:
                        return _Baton(name, request, lock, outcome)
                    continue
                self._moved[folder] = _other_folder(folder)
                log.warning(
                    "the build that holds %s has shown no life for %g s, so the extension is built in %s. "
                    "If no job is building it, delete that lock.",
                    *(lock.path, QUIET_S, self._moved[folder]),
                )
            folder = self._moved[folder]


def _wait(lock: BuildLock) -> bool:
    """Wait until the lock is ours or gone. Returns `False` if its builder has gone silent instead."""
    with user_code():  # torch would fail in the same way on a folder that is missing or read-only.
        if lock.create():
            return True
    # A program that names its `build_directory` may read the library from there, so that build is never moved.
    may_move = EXTENSIONS.folder in Path(os.path.abspath(lock.path)).parents
    changed, since, state, has_warned = 0.0, time.monotonic(), BuilderState.UNKNOWN, False
    while os.path.lexists(lock.path):
        # It must look dead twice, as a stock builder closes its lock a moment before it removes it.
        state = lock.builder_state(take_over=state is BuilderState.DEAD)
        if lock.is_held:
            log.warning("%s was left by a build that was killed, so the extension is built again", lock.path)
            break
        if (latest := _last_change(lock.path.parent)) != changed:
            changed, since = latest, time.monotonic()
        # The files' own age spares later jobs the wait. A wrong clock costs only a second build.
        age_s = time.time() - changed if state is BuilderState.UNKNOWN and changed else 0.0
        is_silent = state is not BuilderState.DEAD and max(age_s, time.monotonic() - since) > QUIET_S
        if is_silent and may_move:
            return not os.path.lexists(lock.path)
        if is_silent and not has_warned:
            has_warned = True
            log.warning("waiting for the build that holds %s. If no job is building it, delete that lock.", lock.path)
        # Jitter, since waiters that check at the same moment each take the other for the builder.
        time.sleep(POLL_S * (1 + os.urandom(1)[0] / 512))
    return True


def _make_baton(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _current_baton.get() or original(*args, **kwargs)


def _versioner() -> Any:
    return sys.modules["torch.utils.cpp_extension"].JIT_EXTENSION_VERSIONER


def _last_change(folder: Path) -> float:
    times = [0.0]
    with suppress(OSError):
        for path in folder.iterdir():
            with suppress(OSError):
                times.append(path.stat().st_mtime)
    return max(times)


def _other_folder(folder: Path) -> Path:
    """The same for the ranks of a node, so that they build once."""
    digest = hashlib.sha256(os.fsencode(f"{os.path.abspath(folder)} {sys.prefix}")).hexdigest()[:16]
    (other := local_folder("extensions") / digest).mkdir(exist_ok=True)
    return other
