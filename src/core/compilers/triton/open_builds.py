"""The builds that Triton has begun in this process and not finished.

Triton never tells its cache manager that a build failed. The hooks around its stages catch most errors at once. For the
rest, a watcher thread abandons a build once the function that began it is no longer on its thread's stack.
"""

import os
import threading
from types import FrameType

from ...shared_cache import Build, EntryKey
from ...utils import stacks
from ...utils.condition import Condition
from ...utils.signals import suppress

_CHECK_S = 0.2


class OpenBuilds:
    """A process's open builds, each with the thread and the frame that began it."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self._builds: dict[Build, tuple[int, FrameType]] = {}
        self._changed = Condition()
        self._is_watched = False

    def add(self, build: Build, caller: FrameType) -> None:
        with self._changed, suppress(RuntimeError):  # Python starts no thread while it shuts down.
            self._builds[build] = threading.get_ident(), caller
            if not self._is_watched and stacks.can_read():
                threading.Thread(target=self._watch, name="compile-once-open-builds", daemon=True).start()
                self._is_watched = True

    def remove(self, build: Build) -> bool:
        """Returns `False` if the build has been removed before."""
        with self._changed:
            self._changed.notify()
            return self._builds.pop(build, None) is not None

    def abandon_own(self, error: BaseException | None = None, entry_key: EntryKey | None = None) -> None:
        """End the builds of the calling thread, or only that of `entry_key`."""
        for build, (thread, _) in self._builds.copy().items():
            if thread == threading.get_ident() and entry_key in (None, build.key) and self.remove(build):
                build.abandon(error)

    def _watch(self) -> None:
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: not self._builds, _CHECK_S):
                    self._is_watched = False
                    return
            for build in filter(self.remove, self._orphaned()):
                build.abandon(RuntimeError("the build ended without a result"))

    def _orphaned(self) -> list[Build]:
        return [
            build
            for build, (thread, caller) in self._builds.copy().items()
            if all(call.frame_id != id(caller) for call in stacks.calls_of(thread))
        ]


_current = OpenBuilds()
_parents: list[OpenBuilds] = []


def current() -> OpenBuilds:
    """A forked child starts afresh. Its parent's builds are kept alive, as their destructors would release locks."""
    global _current
    if _current.pid != os.getpid():
        _parents.append(_current)
        _current = OpenBuilds()
    return _current
