"""Frees the other ranks when a timing does not end. The kernel may be waiting for them, in a way that we cannot see."""

import contextlib
from collections.abc import Iterator

from ...entries import Build, EntryKind
from ...utils import threads
from ..context import CompileContext
from .results import ON_EVERY_RANK

BLOCKED_S = 5.0


class TimingBlocked(Exception):
    """Raised once the timing has ended after all. The job's result is by then that every rank times."""


@contextlib.contextmanager
def watching(context: CompileContext, build: Build) -> Iterator[None]:
    """For the timing of one candidate that has been compiled and loaded."""
    was_blocked = False

    def free_peers() -> None:
        nonlocal was_blocked
        was_blocked = True
        if build.key.kind is EntryKind.AGREEMENT:
            context.peers.put(build.key, ON_EVERY_RANK.files())
        build.abandon()

    alarm = threads.run("blocked-timing", free_peers, after_s=BLOCKED_S)
    try:
        yield
    finally:
        alarm.cancel(wait_s=None)
    if was_blocked:
        raise TimingBlocked(f"one candidate's timing did not end within {BLOCKED_S:g} s")
