"""What eviction needs to know of a cache on this node: how large it is, and what live jobs use.

::

    <root>/.usage         its size when it was last measured, and a line for each addition or removal since
    <root>/.gate          the eviction lock: shared while pinning, exclusive while removing
    <run>/used            the names that one job has pinned
"""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..utils.files import append_line, flock, read_lines
from ..utils.signals import suppress

PINS = "used"
_LOCK_TIMEOUT_S = 2.0
_BLOCK_BYTES = 4096


def on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


class Usage:
    """Records what one job adds to a cache and uses in it. On a full or missing disk it records nothing."""

    def __init__(self, root: Path, run_dir: Path) -> None:
        self._root, self._run_dir = root, run_dir
        self._pinned: set[str] = set()
        self._timeout_s = _LOCK_TIMEOUT_S

    def pin(self, name: str, path: Path) -> None:
        """Protect an item from eviction for as long as the job lives. Call this before reading the item."""
        if name not in self._pinned:
            with suppress(OSError), eviction_lock(self._root, exclusive=False, timeout_s=self._timeout_s) as in_time:
                if not in_time:  # Its holder may be frozen, and each later name would wait as long.
                    self._timeout_s = 0.0
                append_line(self._run_dir / PINS, name)
                os.utime(path)
            self._pinned.add(name)

    def grew(self, size: int) -> None:
        record_growth(self._root, size)

    def pin_again(self) -> None:
        """For a run folder that has been deleted and made again."""
        for name in list(self._pinned):
            append_line(self._run_dir / PINS, name)


def record_growth(root: Path, size: int) -> None:
    with suppress(OSError):
        append_line(root / ".usage", str(size))


def pins_of(run_dir: Path) -> list[str]:
    return read_lines(run_dir / PINS)


def estimated_size(root: Path) -> int:
    return sum(int(line) for line in read_lines(root / ".usage") if re.fullmatch("-?[0-9]{1,19}", line))


@contextlib.contextmanager
def eviction_lock(root: Path, *, exclusive: bool, timeout_s: float = _LOCK_TIMEOUT_S) -> Iterator[bool]:
    """Yields `False` if the lock could not be had in time, or at all."""
    descriptor = os.open(root / ".gate", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        yield flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH, timeout_s)
    finally:
        with suppress(OSError):  # Closing is not enough if a child was forked meanwhile.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
