"""Run folders: scratch folders that last as long as the job that locked them."""

import fcntl
import itertools
import os
import shutil
import uuid
from pathlib import Path

from ..errors import CompileOnceError
from ..utils.signals import suppress
from .placement import create_and_probe, private_name


class LockedDir:
    """A folder with a `flock` on it. Other jobs remove a run folder that is not locked, since its job has died.

    The lock is never released, only closed, so that a forked child cannot take it away from its parent.
    Raises `BlockingIOError` if another process has the lock, unless both are `shared`.
    """

    def __init__(self, path: Path, *, must_lock: bool = False, shared: bool = False) -> None:
        self.path = path
        self._pid = os.getpid()
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError as error:
            # Where there are no locks, a folder can be used but never proved unused.
            if must_lock or isinstance(error, BlockingIOError):
                self.close()
                raise

    def close(self) -> None:
        self._pid = 0
        os.close(self._descriptor)

    def make_again_if_deleted(self) -> bool:
        """Someone may clear the whole cache while the job runs. Returns whether the folder had to be made."""
        with suppress(OSError):
            if os.getpid() != self._pid or os.path.samestat(os.fstat(self._descriptor), self.path.stat()):
                return False
        for parent in self.path.parents:
            if parent.name == private_name() and (reason := create_and_probe(parent, private=True)):
                raise CompileOnceError(f"{parent} {reason}")
        self.path.mkdir(parents=True, exist_ok=True)
        new = LockedDir(self.path)
        os.dup2(new._descriptor, self._descriptor, inheritable=False)
        new.close()
        return True

    def remove(self) -> None:
        if os.getpid() == self._pid:
            shutil.rmtree(self.path, ignore_errors=True)
        self.close()


def create_run_dir(cache_root: Path) -> LockedDir:
    """A new folder for this job. Also removes the folders left by jobs that were killed."""
    runs = cache_root / ".runs"
    runs.mkdir(parents=True, exist_ok=True)
    for folder in runs.iterdir():
        remove_if_unused(folder)
    # It is locked before it is moved in, since other jobs take any unlocked folder there for abandoned.
    (temporary := cache_root / f".{uuid.uuid4().hex}").mkdir()
    run = LockedDir(temporary)
    run.path = temporary.rename(runs / temporary.name[1:])
    return run


def is_unused(folder: Path) -> bool:
    try:
        LockedDir(folder, must_lock=True).close()
    except OSError:
        return False
    return True


def remove_if_unused(folder: Path) -> None:
    with suppress(OSError):
        LockedDir(folder, must_lock=True).remove()


def lock_numbered_dir(parent: Path) -> LockedDir:
    """The lowest-numbered folder that no live process holds, so that a later job finds it warm."""
    for number in itertools.count():
        (folder := parent / f"rank-{number}").mkdir(exist_ok=True)
        with suppress(BlockingIOError):
            return LockedDir(folder)
    raise AssertionError("count() is endless")
