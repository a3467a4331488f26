"""Per-thread flags that tell the cache manager how to treat a compile, which Triton's interface cannot pass on."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ...shared_cache import Build, EntryKey
from ...utils.signals import suppress
from ..error_notes.explain import explain
from . import open_builds

_T = TypeVar("_T")


class _ThreadState(threading.local):
    """The flags of one thread. Each is set by one of the functions below."""

    claimed: Build | None = None
    wants_key_only = False
    is_uncached = False
    is_tuning = False


state = _ThreadState()


class KeyFound(BaseException):
    """Raised to leave Triton's compile as soon as it has computed the key."""

    def __init__(self, entry_key: EntryKey | None) -> None:
        self.entry_key = entry_key


class Cancelled(BaseException):
    """Raised to leave a candidate's compile between two stages, because it cannot win or the job is closing."""


def key_of(compile_it: Callable[[], object]) -> EntryKey | None:
    """The key of the entry that a compile would produce, found without compiling."""
    try:
        with _with_flag("wants_key_only", True):
            compile_it()
    except KeyFound as found:
        return found.entry_key
    return None


def compile_claimed(build: Build, compile_it: Callable[[], object]) -> None:
    """Compile an autotune candidate whose claim is already held."""
    try:
        with build.abandoned_on_error(), _with_flag("claimed", build), suppress(Cancelled):
            compile_it()
    finally:
        open_builds.current().remove(build)
        build.abandon()


def uncached() -> contextlib.AbstractContextManager[None]:
    """Compiles on this thread neither read nor write any cache."""
    return _with_flag("is_uncached", True)


def tuning() -> contextlib.AbstractContextManager[None]:
    """Compiles on this thread are autotune candidates, which differ by design and so are not reported as late."""
    return _with_flag("is_tuning", True)


def abandon_on_error(original: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    """The hook around a step of a build. An error gets its note, and ends this thread's claims."""
    try:
        return original(*args, **kwargs)
    except BaseException as error:
        try:
            explain(error)  # First, so that the ranks which wait for this build are told the cause.
        finally:
            open_builds.current().abandon_own(error)
        raise


@contextlib.contextmanager
def _with_flag(name: str, value: object) -> Iterator[None]:
    previous = getattr(state, name)
    setattr(state, name, value)
    try:
        yield
    finally:
        setattr(state, name, previous)
