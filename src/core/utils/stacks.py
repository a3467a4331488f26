"""Reads where another thread of this process is, without disturbing it.

On Python 3.11 a collection can start inside `sys._current_frames`. If a finalizer then lets another thread run, the
reader deadlocks (CPython's gh-106883). So the collector is off for the read. The program must not see that, or it
could save "off" and restore it for good.

The read is therefore a chain of built-in iterators. Python changes threads only between bytecodes, and it runs none.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from itertools import chain, starmap
from types import FrameType
from typing import Any


def top_frame(thread: int) -> FrameType | None:
    """The thread's innermost frame. Its `f_back` is not safe to read. `None` without the GIL, which holds it still."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return None
    frames: dict[int, FrameType] = {}
    read = map(frames.update, _deferred(sys._current_frames))
    by_state = {False: read, True: chain(_deferred(gc.disable), read, _deferred(gc.enable))}
    calls = chain.from_iterable(map(by_state.__getitem__, _deferred(gc.isenabled)))
    try:
        list(calls)
    finally:
        list(calls)  # If the read has raised, as an audit hook may, this turns the collector on again.
    found = frames.get(thread)
    frames.clear()  # It holds this very frame, and would keep every thread's tensors alive until a collection.
    return found


def _deferred(function: Callable[[], Any]) -> Iterator[Any]:
    """An iterator that makes this one call when it is advanced."""
    return starmap(function, [()])
