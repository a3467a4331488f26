"""Finds the shared-memory segments of mosaicml-streaming, and removes those that are proven unused."""

import contextlib
import fcntl
import os
import re
import signal
import stat
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from ..utils.files import flock
from ..utils.signals import suppress

SHM = Path("/dev/shm")
_NAME = re.compile(
    r"(\d{6,})_(locals|barrier|next_epoch|cache_usage|shard_states|shard_access_times|resume|epoch_shape|epoch_data)"
)
_LOCK_S = 30.0


class Use(str, Enum):
    """Whether any process uses a dataset's segments."""

    UNUSED = "unused"
    IN_USE = "in use"
    UNKNOWN = "unknown"  # Another user's, or on a kernel that grants no leases.


@dataclass(frozen=True)
class Dataset:
    """The segments of one dataset. Its fields are the output of `compile-once shm list --json`."""

    prefix: int
    paths: list[Path]
    bytes: int
    use: Use


def by_prefix() -> dict[int, list[Path]]:
    """One dataset's segments share a number."""
    groups = defaultdict(list)
    for name in os.listdir(SHM):
        if match := _NAME.fullmatch(name):
            groups[int(match.group(1))].append(SHM / name)
    return groups


def list_datasets() -> list[Dataset]:
    datasets = []
    for prefix, paths in sorted(by_prefix().items()):
        with suppress(FileNotFoundError):  # Its job has just ended.
            datasets.append(Dataset(prefix, sorted(paths), sum(path.lstat().st_size for path in paths), _use_of(paths)))
    return datasets


def _use_of(paths: list[Path]) -> Use:
    try:
        for path in paths:
            with _exclusive_lease(path):
                pass
    except BlockingIOError:
        return Use.IN_USE
    except OSError:
        return Use.UNKNOWN
    return Use.UNUSED


def remove_unused() -> list[Path]:
    """Removes all of a dataset's segments or none: all must be this user's, and not open or mapped anywhere."""
    removed = []
    for paths in by_prefix().values():
        with suppress(OSError), contextlib.ExitStack() as leases:
            for path in paths:
                leases.enter_context(_exclusive_lease(path))
            for path in paths:
                path.unlink()
                removed.append(path)
    return removed


@contextlib.contextmanager
def lock() -> Iterator[None]:
    """Excludes the node's other jobs. The lock is on the folder itself, so it leaves no file behind."""
    descriptor = os.open(SHM, os.O_RDONLY)
    try:
        flock(descriptor, fcntl.LOCK_EX, _LOCK_S)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


@contextlib.contextmanager
def _exclusive_lease(path: Path) -> Iterator[None]:
    """The kernel grants a write lease only on a file that no one else uses, in any PID namespace."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid() or not stat.S_ISREG(status.st_mode):
            raise PermissionError(f"{path} is not this user's segment")
        # Someone opening the file signals the holder of the lease, and the default, SIGIO, would kill us.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield
    finally:
        os.close(descriptor)
