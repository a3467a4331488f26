"""What the store has lately told any process of this node, so that the others need not ask it again."""

import contextlib
import fcntl
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

from ..utils.files import digest_of, flock, write_atomic
from ..utils.signals import raise_if_from_signal, suppress


class NodeMemory:
    """A file for each answer, whose date is that of the answer. With no `folder` it remembers nothing."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder

    def recall(self, question: str, max_age_s: float = math.inf) -> bytes | None:
        if (path := self._path(question)) and self.age_s(question) <= max_age_s:
            with suppress(OSError):
                return path.read_bytes()
        return None

    def remember(self, question: str, answer: bytes) -> None:
        """After a failure, as when the disk is full or the folder's job has left, this process asks the store."""
        try:
            if path := self._path(question):
                path.parent.mkdir(exist_ok=True)
                write_atomic(path, answer)
        except OSError as error:
            raise_if_from_signal(error)
            self.folder = None

    def is_new(self, question: str) -> bool:
        """True for the first process of the node that asks."""
        if self.recall(question):
            return False
        self.remember(question, b"1")
        return True

    def age_s(self, question: str) -> float:
        with suppress(OSError):
            if path := self._path(question):
                return abs(time.time() - path.stat().st_mtime)  # The clock may have been set back.
        return math.inf

    @contextlib.contextmanager
    def turn_to_ask(self, question: str, timeout_s: float) -> Iterator[bool]:
        """A lock, so that neighbours do not all ask at the same moment. Yields `False` if it was not had in time."""
        with contextlib.ExitStack() as stack:
            is_ours = False
            with suppress(OSError):
                if path := self._path(question):
                    path.parent.mkdir(exist_ok=True)
                    lock = stack.enter_context(path.with_suffix(".lock").open("w"))
                    stack.callback(flock, lock.fileno(), fcntl.LOCK_UN, 0)  # A fork may hold a copy of the file.
                    is_ours = flock(lock.fileno(), fcntl.LOCK_EX, timeout_s)
            yield is_ours

    def _path(self, question: str) -> Path | None:
        folder = self.folder
        return folder / digest_of(os.fsencode(question))[:32] if folder else None
