"""A folder in the node cache that lives as long as one process's job."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path

import filelock


class RunFolder:
    """Its owner holds a lock beside it, which is how later jobs can prove that a killed job's folder is unused."""

    def __init__(self, cache_root: Path) -> None:
        runs = cache_root / ".runs"
        runs.mkdir(parents=True, exist_ok=True)
        _sweep(runs)
        self.path = runs / uuid.uuid4().hex
        self._pid = os.getpid()
        self._lock = _lock_of(self.path)
        # The lock comes first, since a sweep takes any unlocked folder for abandoned.
        with contextlib.suppress(NotImplementedError):
            self._lock.acquire(timeout=0)
        self.path.mkdir()

    def remove(self) -> None:
        if os.getpid() == self._pid:
            _remove(self.path)
            self._lock.release()


def _lock_of(folder: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(folder.with_suffix(".lock"), thread_local=False)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.with_suffix(".lock").unlink()


def _sweep(runs: Path) -> None:
    for folder in runs.iterdir():
        if folder.is_dir():
            with contextlib.suppress(OSError, NotImplementedError), _lock_of(folder).acquire(timeout=0):
                _remove(folder)
