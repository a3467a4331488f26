"""What eviction needs to know of a cache on this node: how large it is, and what live jobs use.

::

    <home>/.usage         its size when it was last measured, and a line for each addition since
    <home>/.gate          locked together by those that pin, and alone by one that removes
    <run>/used            the names that one job has pinned
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from ..signals import suppress

PINS = "used"
_GATE_S = 2.0
_BLOCK_BYTES = 4096


def on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


class Usage:
    """Records nothing on a disk that is full or gone, where nothing is added either."""

    def __init__(self, home: Path, run: Path) -> None:
        self._home, self._run = home, run
        self._pinned: set[str] = set()
        self._gate_s = _GATE_S

    def pin(self, name: str, path: Path) -> None:
        """Keep a name for as long as the job lives. Call this before reading what it names."""
        if name not in self._pinned:
            with suppress(OSError), gate(self._home, alone=False, timeout_s=self._gate_s) as in_time:
                if not in_time:  # Its holder may be frozen, and each later name would wait as long.
                    self._gate_s = 0.0
                append(self._run / PINS, name)
                os.utime(path)
            self._pinned.add(name)

    def grew(self, size: int) -> None:
        with suppress(OSError):
            append(self._home / ".usage", str(size))


def pins_of(run: Path) -> list[str]:
    return lines(run / PINS)


def estimated_size(home: Path) -> int:
    return sum(int(line) for line in lines(home / ".usage") if line.isascii() and line.isdigit() and len(line) < 20)


@contextlib.contextmanager
def gate(home: Path, *, alone: bool, timeout_s: float = _GATE_S) -> Iterator[bool]:
    """Gives `False` if the lock could not be had in time, or at all."""
    descriptor = os.open(home / ".gate", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        yield _lock(descriptor, fcntl.LOCK_EX if alone else fcntl.LOCK_SH, timeout_s)
    finally:
        with suppress(OSError):  # A child that was forked meanwhile would keep it otherwise.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def append(path: Path, line: str) -> None:
    """One write, so that the lines of several processes do not mix."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, os.fsencode(line) + b"\n")
    finally:
        os.close(descriptor)


def lines(path: Path) -> list[str]:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes()).split("\n")[:-1]
    return []


def _lock(descriptor: int, mode: int, timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            return True
        except OSError as error:
            if not isinstance(error, BlockingIOError) or time.monotonic() >= deadline:
                return False
            time.sleep(0.005)
