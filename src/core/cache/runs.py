"""Folders that one process holds for as long as its job lives."""

import contextlib
import fcntl
import itertools
import os
import shutil
import uuid
from pathlib import Path


class Held:
    """A folder and a lock on it, which is how other jobs can prove that a killed job's folder is unused.

    The lock is never released, only closed, so that a forked child cannot take it away from its parent.
    Raises `BlockingIOError` if another process holds the folder.
    """

    def __init__(self, path: Path, *, proof: bool = False) -> None:
        self.path = path
        self._pid = os.getpid()
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Where there are no locks, a folder can be used but never proved unused.
            if proof or isinstance(error, BlockingIOError):
                self.close()
                raise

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
        with contextlib.suppress(OSError):
            Held(folder, proof=True).remove()
    # It is locked before it is moved in, since other jobs take any unlocked folder there for abandoned.
    (draft := cache_root / f".{uuid.uuid4().hex}").mkdir()
    run = Held(draft)
    run.path = draft.rename(runs / draft.name[1:])
    return run


def hold_numbered(home: Path) -> Held:
    """The lowest-numbered folder that no live process holds, so that a later job finds it warm."""
    for number in itertools.count():
        (folder := home / f"rank-{number}").mkdir(exist_ok=True)
        with contextlib.suppress(BlockingIOError):
            return Held(folder)
    raise AssertionError("count() is endless")
