"""Keeps a forked child, such as a DataLoader worker, from destroying what only its parent can.

Dead reference cycles may hold a compiler's thread pool, CUDA events or pinned memory. If the child's collector finds
them, their destructors crash or hang it. So the child freezes every object that it inherits. The collector is off
across the fork itself, since it could otherwise run in the child before the freeze.
"""

import functools
import gc
import os
import threading
from collections.abc import Callable
from typing import Any

from .. import patch_table
from ..patches import Patches
from ..utils.condition import Condition

SPAWN_WAIT_S = 2.0


class _Guard:
    """The fork handlers of one activation."""

    def __init__(self, in_child: Callable[[], None]) -> None:
        self.in_child = in_child
        self.reset()

    def reset(self) -> None:
        self.changed = Condition()
        self.spawning: set[int] = set()
        self.forking: set[int] = set()
        self.was_collecting = False

    def spawn(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """A child forked during `Popen` inherits its pipes, and blocks the spawning thread until the child exits."""
        me = threading.get_ident()
        with self.changed:
            self.changed.wait_for(lambda: self.forking <= {me}, SPAWN_WAIT_S)
            self.spawning.add(me)
        try:
            original(*args, **kwargs)
        finally:
            with self.changed:
                self.spawning.discard(me)
                self.changed.notify_all()

    def before(self) -> None:
        me = threading.get_ident()
        with self.changed:
            if not self.forking:
                self.was_collecting = gc.isenabled()
            self.forking.add(me)
            self.changed.wait_for(lambda: self.spawning <= self.forking, SPAWN_WAIT_S)
            gc.disable()

    def after_in_parent(self) -> None:
        with self.changed:
            self.forking.discard(threading.get_ident())
            if self.was_collecting and not self.forking:
                gc.enable()
            self.changed.notify_all()

    def after_in_child(self) -> None:
        gc.freeze()
        if self.was_collecting:
            gc.enable()
        self.reset()
        self.in_child()


_active: _Guard | None = None
_at_fork = threading.local()


def install(patches: Patches, in_child: Callable[[], None]) -> None:
    """Guard every fork of the process until the patches are undone. `in_child` runs in each child."""
    global _active
    _register()
    _active = guard = _Guard(in_child)
    patches.on_undo(_uninstall)
    patches.apply(patch_table.SUBPROCESS, guard.spawn)


def _uninstall() -> None:
    global _active
    _active = None


def _before() -> None:
    # The same guard must see both halves of a fork, even if another thread closes the job in between.
    _at_fork.guard = _active
    _call_guard(_Guard.before)


def _call_guard(hook: Callable[[_Guard], None]) -> None:
    if guard := getattr(_at_fork, "guard", None):
        hook(guard)


@functools.cache
def _register() -> None:
    """Python cannot unregister fork hooks, so they are registered once, and do nothing while no guard is active."""
    os.register_at_fork(
        before=_before,
        after_in_parent=functools.partial(_call_guard, _Guard.after_in_parent),
        after_in_child=functools.partial(_call_guard, _Guard.after_in_child),
    )
