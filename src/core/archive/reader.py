"""Reads entries from the archive, for a process that would otherwise build them."""

import contextlib
import functools
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, TypeVar, cast

from ..cache.entry import Files
from ..errors import CompileOnceError, DamagedEntryError, StoreLostError
from ..exchange.claims import Claims
from ..utils import threads
from ..utils.signals import suppress
from . import survey
from .formats import old_graphs
from .formats.kernels import PackIndex
from .location import ArchiveLocation
from .storage import Storage

_T = TypeVar("_T")


class _DeadlineStorage:
    """A storage whose calls share one timeout. Each runs on a thread, since a hard NFS mount never times out."""

    def __init__(self, open_storage: Callable[[], Storage], timeout_s: float) -> None:
        self._timeout_s = self._left_s = timeout_s
        self.unlimited = self._call(open_storage)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args: self._call(functools.partial(getattr(self.unlimited, name), *args))

    def close(self) -> None:
        self._left_s = -math.inf

    def _call(self, action: Callable[[], _T]) -> _T:
        future: futures.Future[_T] = futures.Future()

        def run() -> None:
            try:
                future.set_result(action())
            except Exception as error:
                future.set_exception(error)

        started = time.monotonic()
        is_in_time = self._left_s > 0 and threads.run("archive-call", run).wait(self._left_s)
        self._left_s -= time.monotonic() - started
        if not is_in_time:
            raise CompileOnceError(f"it has used up archive_timeout_s={self._timeout_s:g}")
        return future.result()


class ArchiveReader:
    """One process's reader. After a failure it stops for good and tells the job, so that others do not wait too."""

    def __init__(self, location: ArchiveLocation, get_claims: Callable[[], Claims | None]) -> None:
        self.location, self._get_claims = location, get_claims
        self._given_up = location.run_dir / f"archive-given-up-{location.digest}"
        self._lock = threading.Lock()
        self._opened: _DeadlineStorage | None = None
        self._index: PackIndex | None = None
        self._old_graphs: list[old_graphs.Section] | None = None
        self._touched: set[str] = set()
        self._has_asked_peers = self._has_untold_failure = False
        self._holds: dict[str, bool] = {}
        self._found: list[survey.StackContents] | None = None
        self._surveyed: _DeadlineStorage | None = None
        self._is_closed = False
        self.is_usable = True

    def prefetch(self) -> None:
        """List the archive now, while the model is being built."""
        self.location.import_client()
        threads.run("archive-survey", self._prefetch)

    def close(self) -> None:
        self._is_closed = True
        if self._surveyed:
            self._surveyed.close()

    def why_missed(self, gpu: str | None) -> str:
        return "" if self._found is None else survey.why_missed(self._found, self.location.stack, gpu)

    def _prefetch(self) -> None:
        """The survey has a timeout of its own, and no reader waits for it."""
        self._guarded(self._open)
        if self.is_usable and not self._is_closed:
            with suppress(Exception):  # The reader reports what is wrong with the archive.
                self._surveyed = _DeadlineStorage(self.location.open, self.location.settings.archive_timeout_s)
                self._found = survey.survey(cast(Storage, self._surveyed), self.location.stack)

    def read(self, name: str) -> Files | None:
        files = self._unless_given_up(lambda: self._look_up(name))
        self._holds[name] = files is not None
        return files

    def holds(self, name: str) -> bool:
        """An entry that this process has not read is taken on the word of a pack's index."""
        if name not in self._holds:
            self._holds[name] = bool(self._unless_given_up(lambda: self._open().lists(name)))
        return self._holds[name]

    def tell_peers(self) -> bool:
        """Tell the job of a failure, once there is a store. Returns `False` if another process has already done so."""
        with suppress(StoreLostError):
            if self._has_untold_failure and (count := self._add_failures(1)):
                self._has_untold_failure = False
                return count == 1
        return True

    def read_old_graphs(self, folder: str, rank: int, world_size: int) -> list[bytes]:
        """The files in one folder of Inductor's, as this script and rank archived them in version 1."""
        return self._unless_given_up(lambda: self._look_up_old_graphs(folder, rank, world_size)) or []

    def _unless_given_up(self, read: Callable[[], _T]) -> _T | None:
        """A process that has opened the archive itself, as rank 0 does at once, goes by its own experience."""
        if self.is_usable and not self._has_asked_peers and self._index is None:
            self._has_asked_peers = True
            if self._given_up.exists() or self._add_failures(0):  # Adding 0 reads the count.
                self.is_usable = False
        return self._guarded(read) if self.is_usable else None

    def _note_failure(self) -> bool:
        self._has_untold_failure = True
        return self.tell_peers()

    def _guarded(self, read: Callable[[], _T]) -> _T | None:
        with self._lock:
            if not self.is_usable:
                return None
            with self.location.guard("reading", "this job goes on without it", is_news=self._note_failure):
                return read()
            self.is_usable = False
            with suppress(OSError):
                self._given_up.touch()
        return None

    @property
    def _storage(self) -> Storage:
        self._opened = self._opened or _DeadlineStorage(self.location.open, self.location.settings.archive_timeout_s)
        return cast(Storage, self._opened)

    def _open(self) -> PackIndex:
        if self._index is None:
            self._index = PackIndex(self._storage, self.location.stack, self.location.warn_of_skipped)
            self._index.refresh()
            if not self._index.packs:
                self.location.check_exists(self._storage)
        return self._index

    def _look_up(self, name: str) -> Files | None:
        index = self._open()
        if not (found := index.find(name)):
            return None
        pack, files = found
        self._note_use(f"{index.folder}/{pack}")
        return files

    def _look_up_old_graphs(self, folder: str, rank: int, world_size: int) -> list[bytes]:
        if self._old_graphs is None:
            self._old_graphs = []
            for path, size in old_graphs.packs_of(self._storage, self.location.stack, rank, world_size, sys.argv):
                with self._skipping_if_damaged(path):
                    self._old_graphs.append(old_graphs.Section(self._storage, path, size, rank))
        for section in self._old_graphs:
            with self._skipping_if_damaged(section.path):
                if files := section.files_in(folder):
                    self._note_use(section.path)
                    return files
        return []

    @contextlib.contextmanager
    def _skipping_if_damaged(self, path: str) -> Iterator[None]:
        try:
            with suppress(FileNotFoundError):  # It was pruned after it was listed.
                yield
        except DamagedEntryError as error:
            self.location.warn_of_skipped(path.rpartition("/")[2], error)

    def _note_use(self, pack: str) -> None:
        """No read waits for this, since a client may try a refused write again for minutes."""
        if self._opened and pack not in self._touched and not self.location.is_read_only:
            self._touched.add(pack)
            with suppress(RuntimeError):
                threads.run("archive-touch", functools.partial(self._opened.unlimited.touch, pack))

    def _add_failures(self, count: int) -> int:
        claims = self._get_claims()
        return claims.client.add(f"{claims.attempt}/archive-lost/{self.location.digest}", count) if claims else 0


def read_first(readers: Sequence[ArchiveReader], name: str) -> Files | None:
    return next(filter(None, (reader.read(name) for reader in readers)), None)
