"""Folders that one process holds for as long as its job lives."""

import fcntl
import itertools
import os
import shutil
import time
import uuid
from pathlib import Path

from ..signals import suppress


class Held:
    """A folder and a lock on it, which is how other jobs can prove that a killed job's folder is unused.

    The lock is never released, only closed, so that a forked child cannot take it away from its parent.
    Raises `BlockingIOError` if another process holds the folder, unless both do so as `shared`.
    """

    def __init__(self, path: Path, *, proof: bool = False, shared: bool = False) -> None:
        self.path = path
        self._pid = os.getpid()
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError as error:
            # Where there are no locks, a folder can be used but never proved unused.
            if proof or isinstance(error, BlockingIOError):
                self.close()
                raise

    def is_in_place(self) -> bool:
        return os.fstat(self._descriptor).st_nlink > 0

    def close(self) -> None:
        os.close(self._descriptor)

    def remove(self) -> None:
        if os.getpid() == self._pid:
            shutil.rmtree(self.path, ignore_errors=True)
        self.close()


def start_run(cache_root: Path) -> Held:
    """A new folder for this job. Those that killed jobs have left are removed."""
    runs = cache_root / ".runs"
    runs.mkdir(parents=True, exist_ok=True)
    for folder in runs.iterdir():
        remove_if_unused(folder)
    # It is locked before it is moved in, since other jobs take any unlocked folder there for abandoned.
    (draft := cache_root / f".{uuid.uuid4().hex}").mkdir()
    run = Held(draft)
    run.path = draft.rename(runs / draft.name[1:])
    return run


def join_run(cache_root: Path, name: str) -> Held:
    """A folder that all ranks of a job on this node hold together."""
    folder = cache_root / ".runs" / name
    for _ in range(100):
        folder.mkdir(parents=True, exist_ok=True)
        # Until it is locked, a job that starts may take it for abandoned.
        with suppress(FileNotFoundError, BlockingIOError):
            if (held := Held(folder, shared=True)).is_in_place():
                return held
            held.close()
        time.sleep(0.01)
    raise TimeoutError(f"another process holds {folder}")


def is_unused(folder: Path) -> bool:
    try:
        Held(folder, proof=True).close()
    except OSError:
        return False
    return True


def remove_if_unused(folder: Path) -> None:
    with suppress(OSError):
        Held(folder, proof=True).remove()


def hold_numbered(home: Path) -> Held:
    """The lowest-numbered folder that no live process holds, so that a later job finds it warm."""
    for number in itertools.count():
        (folder := home / f"rank-{number}").mkdir(exist_ok=True)
        with suppress(BlockingIOError):
            return Held(folder)
    raise AssertionError("count() is endless")
