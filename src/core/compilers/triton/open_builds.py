"""The builds that Triton has begun in this process and not finished.

Triton never tells its cache manager that a build failed. The hooks around its stages catch most errors at once. For the
rest, a watcher thread abandons a build once the function that began it is no longer on its thread's stack.
"""

import os
import threading
import traceback
from types import FrameType

from ...shared_cache import Build, EntryKey
from ...utils.signals import suppress
from ...utils.stacks import top_frames

_CHECK_S = 0.2


class OpenBuilds:
    """A process's open builds, each with the thread and the frame that began it."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self._builds: dict[Build, tuple[int, FrameType]] = {}
        self._changed = threading.Condition()
        self._is_watched = False

    def add(self, build: Build, caller: FrameType) -> None:
        with self._changed, suppress(RuntimeError):  # Python starts no thread while it shuts down.
            self._builds[build] = threading.get_ident(), caller
            if not self._is_watched:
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
        before: list[Build] = []
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: not self._builds, _CHECK_S):
                    self._is_watched = False
                    return
            # A build must be missing twice, since a running thread's stack can change while it is read.
            for build in (now := self._orphaned()):
                if build in before and self.remove(build):
                    build.abandon(RuntimeError("the build ended without a result"))
            before = now

    def _orphaned(self) -> list[Build]:
        builds, frames = self._builds.copy(), top_frames()
        frames.pop(threading.get_ident(), None)  # It would keep this frame, and so all the others, in a cycle.
        return [
            build
            for build, (thread, caller) in builds.items()
            if thread not in frames or not any(frame is caller for frame, _ in traceback.walk_stack(frames[thread]))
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
