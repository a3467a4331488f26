"""The lock of an extension's build folder: a file named `lock`, which its builder makes, keeps open and removes.

A dead builder's lock is taken over in place, never removed, since whoever waits on it loads the extension as soon as it
is gone. A builder counts as dead only if that can be proven, because one that is merely frozen may go on.
"""

import enum
import fcntl
import os
import re
import signal
from pathlib import Path

import psutil

from ..cache.placement import file_system
from ..utils import threads
from ..utils.signals import suppress

NAME = "lock"
TOUCH_S = 10.0

_ONE_HOST_TYPES = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay")
_TOOLS = re.compile(r"ninja|icpx|.*(cc|\+\+|clang)(-[\d.]+)?")


class BuilderState(enum.Enum):
    """What is known of the process that holds a lock."""

    ALIVE = enum.auto()
    DEAD = enum.auto()
    UNKNOWN = enum.auto()


class BuildLock:
    """One process's handle on a folder's lock file: it creates the file, or checks on the builder that holds it."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / NAME
        self._descriptor: int | None = None
        self._toucher: threads.Task | None = None

    @property
    def is_held(self) -> bool:
        return self._descriptor is not None

    def create(self) -> bool:
        try:
            self._hold(os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666))
        except FileExistsError:
            return False
        return True

    def builder_state(self, *, take_over: bool = False) -> BuilderState:
        try:
            descriptor = os.open(self.path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        except BlockingIOError:  # Another waiter holds a lease on the file, to make the same check.
            return BuilderState.ALIVE
        except OSError:
            return BuilderState.UNKNOWN
        try:
            state = self._inspect(descriptor)
            if take_over and state is BuilderState.DEAD and self._is_at_path(descriptor):
                self._hold(os.dup(descriptor))
            return state
        finally:
            os.close(descriptor)

    def release(self) -> None:
        if (descriptor := self._descriptor) is None:
            return
        if self._toucher:
            self._toucher.cancel(wait_s=None)
        self._descriptor = None
        try:
            # It is removed before it is closed, or it would look like a dead builder's.
            if self._is_at_path(descriptor):
                self.path.unlink()
        finally:
            with suppress(OSError):
                os.close(descriptor)

    def _hold(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._toucher = threads.every(TOUCH_S, "build-lock", self._touch)
        with suppress(OSError):  # Without the signature it still works as torch's own lock does.
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.ftruncate(descriptor, 0)
            os.pwrite(descriptor, _signature(descriptor), 0)

    def _touch(self) -> None:
        """One source can take many minutes to compile, with no other sign of life for a waiter on another node."""
        with suppress(OSError):
            os.utime(self.path)

    def _inspect(self, descriptor: int) -> BuilderState:
        try:
            if os.pread(descriptor, 200, 0) == _signature(descriptor):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            elif file_system(self.path) in _ONE_HOST_TYPES and not _serves_nfs():
                # A write lease is granted only on a file that no one else has open, in any PID namespace.
                fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # The default, SIGIO, would kill us.
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            else:
                return BuilderState.UNKNOWN
        except BlockingIOError:
            return BuilderState.ALIVE
        except OSError:
            return BuilderState.UNKNOWN
        return BuilderState.ALIVE if _tools_run_in(self.path.parent) else BuilderState.DEAD

    def _is_at_path(self, descriptor: int) -> bool:
        try:
            return os.path.samestat(os.fstat(descriptor), self.path.stat())
        except OSError:
            return False


def _signature(descriptor: int) -> bytes:
    """Equal for processes that see each other's `flock` whatever the mount's options: same boot, same device."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"compile-once {os.uname().nodename} {boot} {os.fstat(descriptor).st_dev}\n".encode()


def _serves_nfs() -> bool:
    """On an NFS server a lease proves nothing, since it does not show the files that clients have open."""
    with suppress(OSError, ValueError):
        return int(Path("/proc/fs/nfsd/threads").read_text()) > 0
    return False


def _tools_run_in(folder: Path) -> bool:
    """ninja and its compilers outlive a builder that is killed on its own, such as by the OOM killer."""
    real = os.path.realpath(folder)
    for pid in psutil.pids():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if _TOOLS.fullmatch(process.name()) and process.cwd() == real:
                return True
    return False
