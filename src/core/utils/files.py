"""File operations that stay correct when several processes use one file."""

import errno
import fcntl
import hashlib
import os
import stat
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from .signals import suppress


def write_atomic(path: Path, data: bytes, *, staging: Path | None = None) -> None:
    """A reader sees the old content or the new, never a part. `staging` must be on the same file system as `path`."""
    temporary = (staging or path.parent) / f".{uuid.uuid4().hex}"
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


def write_users_file(path: Path, data: bytes) -> None:
    """Write to a path that the user gave. Links stay links, and anything but a regular file raises `OSError`."""
    target = Path(os.path.realpath(path))
    try:
        status = path.stat()
    except FileNotFoundError:
        status = None
    if status and (not stat.S_ISREG(status.st_mode) or _is_descriptor(path)):
        raise OSError("it is a pipe, a device or a stream of this process, and a regular file is needed")
    target.parent.mkdir(parents=True, exist_ok=True)
    if status is None:
        write_atomic(target, data)
        return
    if status.st_nlink == 1:  # A rename would part it from its other names.
        try:
            write_atomic(target, data)
            return
        except OSError as error:
            if error.errno != errno.EBUSY:  # A file that is mounted into a container cannot be renamed over.
                raise
    target.write_bytes(data)


def _is_descriptor(path: Path) -> bool:
    """Whether links lead through `/proc`, as `/dev/stdout` does. The file behind it may be the job's log."""
    while path.is_symlink():
        folder = path.parent.resolve()
        if folder.is_relative_to("/proc"):
            return True
        path = folder / path.readlink()
    return False


def append_line(path: Path, line: str) -> None:
    """One write, so that the lines of several processes do not mix."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, os.fsencode(line) + b"\n")
    finally:
        os.close(descriptor)


def read_lines(path: Path) -> list[str]:
    """The complete lines, or an empty list if the file cannot be read."""
    return os.fsdecode(read_if_possible(path) or b"").split("\n")[:-1]


def digest_of(data: bytes) -> str:
    """The checksum of a file or payload."""
    return hashlib.sha256(data).hexdigest()


def read_if_possible(path: Path) -> bytes | None:
    with suppress(OSError):
        return path.read_bytes()
    return None


def flock(descriptor: int, mode: int, timeout_s: float) -> bool:
    """Returns `False` if the lock was not free in time, or the file system has no locks."""
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            return True
        except OSError as error:
            if not isinstance(error, BlockingIOError) or time.monotonic() >= deadline:
                return False
            time.sleep(0.005)


class LineFollower:
    """Reads the complete lines that have been appended to a file since it last looked."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def read_new(self) -> Iterator[bytes]:
        if not os.path.exists(self._path):  # It may have been deleted, and will then begin afresh.
            self._offset = 0
        with suppress(OSError), self._path.open("rb") as file:
            if os.fstat(file.fileno()).st_size < self._offset:
                self._offset = 0
            file.seek(self._offset)
            while (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                yield line[:-1]
