"""Keeps the lock that a killed `torch.utils.cpp_extension.load` leaves from blocking every later one.

Here the lock is taken, or waited for, before torch's own code runs, and torch's baton is told the outcome. A builder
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
from ..cache.jit_caches import EXTENSIONS
from ..cache.placement import local_folder
from ..faults import Faults, users_code
from ..log import log
from ..patches import Patches
from ..signals import suppress
from .build_lock import NAME, Builder, BuildLock
from .build_outcome import Outcome, request_of

QUIET_S = 120.0
POLL_S = 0.25

_turn: contextvars.ContextVar["_Turn | None"] = contextvars.ContextVar("turn", default=None)


def install(patches: Patches, faults: Faults) -> None:
    """From torch 2.14 the lock ends with its process, and waiters get a failed build's error, so nothing is patched."""
    patches.apply(patch_table.EXTENSION_LOCK, _baton)
    patches.apply(patch_table.EXTENSION_BUILD, _Guard(faults).build)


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


class _Turn:
    """Stands in for torch's baton. Either `lock` is held, or `outcome` is that of the build that was waited for."""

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
            # A second try would take this version for built, and load the old library.
            versions.pop(self._name, None)
            versions.update({self._name: self._earlier} if self._earlier else {})
            if error and isinstance(error.__cause__, subprocess.CalledProcessError):
                Outcome(self._request, str(error)).write(self.lock.path.parent)
        self.lock.release()


class _Guard:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        # torch renames an extension that it is asked to build again in another folder.
        self._detours: dict[Path, Path] = {}

    def build(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(stock).bind(*args, **kwargs)
        asked = Path(call.arguments["build_directory"])
        turn = None
        with self._faults.shield("waiting for an extension's build", "torch waits by itself"):
            name = call.arguments["name"]
            turn = self._await_turn(asked, name, request_of(call.arguments, _versioner().get_version(name)))
            if turn.lock.path.parent != asked:
                call.arguments["build_directory"] = str(turn.lock.path.parent)
        if turn and turn.outcome and turn.outcome.error is not None:
            raise RuntimeError(
                f"{turn.outcome.error}\n(This process waited for that build, by {turn.outcome.builder}.)"
            )
        token = _turn.set(turn)
        try:
            return stock(*call.args, **call.kwargs)
        finally:
            _turn.reset(token)
            if turn:
                turn.lock.release()

    def _await_turn(self, folder: Path, name: str, request: str) -> _Turn:
        """A builder may leave no outcome, or one for other sources. One of its waiters then builds for the rest."""
        while True:
            if folder not in self._detours:
                earlier = Outcome.read(folder)
                if _wait(lock := BuildLock(folder)):
                    if lock.is_held:
                        return _Turn(name, request, lock, None)
                    if (outcome := Outcome.read(folder)) and outcome != earlier and outcome.request == request:
                        return _Turn(name, request, lock, outcome)
                    continue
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
    while os.path.lexists(lock.path):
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
            return not os.path.lexists(lock.path)
        # Waiters that look at the same moment each take the other for the builder.
        time.sleep(POLL_S * (1 + os.urandom(1)[0] / 512))
    return True


def _baton(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _turn.get() or stock(*args, **kwargs)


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
