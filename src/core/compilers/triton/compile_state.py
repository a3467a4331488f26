"""The wrappers around Triton's compile and its build of a launcher. Every claim that Triton causes ends with one.

They also carry to the cache manager what Triton's interface cannot: the source, and how to treat this compile.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from ...entries import Build, EntryKey
from ...utils.call_stack import call_with_room
from ...utils.signals import suppress
from ..context import current_context
from ..error_notes import explain
from ..versions import triton_version

_T = TypeVar("_T")


@dataclass(frozen=True)
class Call:
    """One call of a function of Triton's that asks the cache, and builds after a miss."""

    scope: contextlib.ExitStack
    source: Any = None  # `None` for a launcher, and for a compile from IR.
    target: Any = None
    repeat: Callable[[], object] = bool  # Makes the same call, on any thread.


class _ThreadState(threading.local):
    """The flags of one thread. Each is set by one of the functions below."""

    call: Call | None = None
    claimed: Build | None = None
    wants_key_only = False
    is_uncached = False
    is_tuning = False


state = _ThreadState()


class KeyFound(BaseException):
    """Raised to leave Triton's compile as soon as it has computed the key. That is `None` if it is not to be shared."""

    def __init__(self, key: EntryKey | None, call: Call) -> None:
        self.key, self.call = key, call


class Cancelled(BaseException):
    """Raised to leave a candidate's compile between two stages, because it cannot win or the job is closing."""


def around_compile(original: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    given = dict(zip(("src", "target"), args, strict=False)) | kwargs
    source = given["src"] if hasattr(given.get("src"), "fn") else None
    with _calling(source, given.get("target"), functools.partial(around_compile, original, *args, **kwargs)):
        # The note is added within the scope, so that the ranks which wait for this build are told the cause.
        kernel: _T = call_with_room(explain.explaining, original, *args, **kwargs)
    if source and triton_version() < (3, 0):  # The note on a failed launch needs it. Later kernels have it anyway.
        vars(kernel).setdefault("src", source)
    return kernel


def around_launcher_build(original: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    with _calling():
        return original(*args, **kwargs)


def first_compile_of(action: Callable[[], object]) -> tuple[EntryKey, Call] | None:
    """Run `action` up to its first compile, and leave it there. `None` if it needs none, or none that is shared."""
    try:
        with _with_flag("wants_key_only", True), explain.silenced():
            action()
    except KeyFound as found:
        return (found.key, found.call) if found.key else None
    return None


def compile_claimed(build: Build, compile_it: Callable[[], object]) -> None:
    """Compile a kernel whose claim is already held."""
    with _with_flag("claimed", build), suppress(Cancelled):
        compile_it()


def uncached() -> contextlib.AbstractContextManager[None]:
    """Compiles on this thread neither read nor write any cache."""
    return _with_flag("is_uncached", True)


def tuning() -> contextlib.AbstractContextManager[None]:
    """Compiles on this thread are autotune candidates, which differ by design and so are not reported as late."""
    return _with_flag("is_tuning", True)


@contextlib.contextmanager
def _calling(*facts: Any) -> Iterator[None]:
    with contextlib.ExitStack() as scope, _with_flag("call", Call(scope, *facts)):
        if context := current_context():
            scope.enter_context(context.stats.span("compiling_s"))
        yield


@contextlib.contextmanager
def _with_flag(name: str, value: object) -> Iterator[None]:
    previous = getattr(state, name)
    setattr(state, name, value)
    try:
        yield
    finally:
        setattr(state, name, previous)
