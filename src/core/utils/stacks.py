"""Reads where the other threads of this process are, without disturbing them.

On Python 3.11 a collection can start inside `sys._current_frames` or `frame.f_back`. If a finalizer then lets the other
thread run, the reader deadlocks (CPython's gh-106883) or is given freed memory. So the collector is off for each read.
The program must not see that, or it could save "off" and restore it for good.

A read is therefore a chain of built-in iterators. Python changes threads only between bytecodes, and it runs none.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from itertools import chain, starmap, takewhile
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any, NamedTuple


class Call(NamedTuple):
    """One frame of a stack. It does not hold the frame, which would keep the function's tensors alive."""

    frame_id: int
    module: str
    function: str


def can_read() -> bool:
    """Without the GIL, nothing holds the other thread still."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def thread_ids() -> list[int]:
    """Unlike `threading.enumerate`, this has the threads that C++ started, while they run Python."""
    return _run_uninterrupted(chain.from_iterable(_deferred(sys._current_frames)))


def top_frame(thread: int) -> FrameType | None:
    """The thread's innermost frame. Do not follow its `f_back`: use `calls_of`."""
    frame: FrameType | None = _run_uninterrupted(_top_frame(thread))[0]
    return frame


def calls_of(thread: int) -> Iterator[Call]:
    """The thread's stack at one moment, innermost first. Empty if the thread has ended."""
    frames: list[FrameType] = []
    found: list[Any] = []
    callers = map(attrgetter("f_back"), frames)  # It follows the list as that grows.
    steps = chain(
        _deferred(frames.extend, takewhile(bool, chain(_top_frame(thread), callers))),
        _deferred(found.extend, zip(map(id, frames), map(attrgetter("f_globals", "f_code"), frames), strict=True)),
        _deferred(frames.clear),
    )
    _run_uninterrupted(steps)
    return (Call(frame_id, str(scope.get("__name__")), code.co_name) for frame_id, (scope, code) in found)


def _top_frame(thread: int) -> Iterator[FrameType | None]:
    return map(methodcaller("get", thread), _deferred(sys._current_frames))


def _deferred(function: Callable[..., Any], *args: Any) -> Iterator[Any]:
    """An iterator that makes this one call when it is advanced."""
    return starmap(function, [args])


def _run_uninterrupted(steps: Iterator[Any]) -> list[Any]:
    """The steps' results. No other thread runs in between, and the collector ends as it began."""
    results: list[Any] = []
    read = _deferred(results.extend, steps)
    by_state = {False: read, True: chain(_deferred(gc.disable), read, _deferred(gc.enable))}
    calls = chain.from_iterable(map(by_state.__getitem__, _deferred(gc.isenabled)))
    try:
        list(calls)
    finally:
        list(calls)  # If a step has raised, as an audit hook may, this turns the collector on again.
    return results
