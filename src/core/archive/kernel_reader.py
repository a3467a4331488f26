"""Reads entries from the archive, for a process that would otherwise build them."""

import functools
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar, cast

from ..cache.entry import Files
from ..errors import CompileOnceError
from ..exchange.claims import Claims
from ..utils.signals import suppress
from . import survey
from .formats.kernels import PackIndex
from .location import ArchiveLocation
from .storage import Storage

_T = TypeVar("_T")


class _DeadlineStorage:
    """A storage whose calls share one timeout. Each runs on a thread, since a hard NFS mount never times out."""

    def __init__(self, open_storage: Callable[[], Storage], timeout_s: float) -> None:
        self._timeout_s = self._left_s = timeout_s
        self._storage = self._call(open_storage)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args: self._call(functools.partial(getattr(self._storage, name), *args))

    def _call(self, action: Callable[[], _T]) -> _T:
        future: futures.Future[_T] = futures.Future()

        def run() -> None:
            try:
                future.set_result(action())
            except Exception as error:
                future.set_exception(error)

        started = time.monotonic()
        threading.Thread(target=run, name="compile-once-archive-call", daemon=True).start()
        futures.wait([future], max(0.0, self._left_s))
        self._left_s -= time.monotonic() - started
        if not future.done():
            raise CompileOnceError(f"it has used up archive_timeout_s={self._timeout_s:g}")
        return future.result()


class KernelReader:
    """One process's reader. After a failure it stops for good and tells the job, so that others do not wait too."""

    def __init__(self, location: ArchiveLocation, get_claims: Callable[[], Claims | None]) -> None:
        self.location, self._get_claims = location, get_claims
        self._given_up = location.run_dir / "archive-given-up"
        self._lock = threading.Lock()
        self._index: PackIndex | None = None
        self._touched: set[str] = set()
        self._has_asked_peers = False
        self._found: list[survey.StackContents] | None = None
        self.is_usable = True

    def prefetch(self) -> None:
        """List the archive now, while the model is being built."""
        threading.Thread(target=self._prefetch, name="compile-once-archive-call", daemon=True).start()

    def why_missed(self, gpu: str | None) -> str:
        return "" if self._found is None else survey.why_missed(self._found, self.location.stack, gpu)

    def _prefetch(self) -> None:
        """The survey has a timeout of its own, and no reader waits for it."""
        self._find("")
        if self.is_usable:
            with suppress(Exception):  # The reader reports what is wrong with the archive.
                storage = _DeadlineStorage(self.location.open, self.location.settings.archive_timeout_s)
                self._found = survey.survey(cast(Storage, storage), self.location.stack)

    def read(self, name: str) -> Files | None:
        if self.is_usable and not self._has_asked_peers:
            self._has_asked_peers = True
            self.is_usable = not (self._given_up.exists() or self._add_failures(0))  # Adding 0 reads the count.
        if not self.is_usable:
            return None
        files = self._find(name)
        if not self.is_usable:
            self._add_failures(1)
        return files

    def _find(self, name: str) -> Files | None:
        with self._lock:
            if not self.is_usable:
                return None
            with self.location.guard("reading", "this job builds what it needs"):
                return self._look_up(name)
            self.is_usable = False
            with suppress(OSError):
                self._given_up.touch()
        return None

    def _look_up(self, name: str) -> Files | None:
        location = self.location
        if self._index is None:
            storage = cast(Storage, _DeadlineStorage(location.open, location.settings.archive_timeout_s))
            self._index = PackIndex(storage, location.stack, location.warn_of_skipped)
            self._index.refresh()
            if not self._index.packs:
                location.check_exists(storage)
        if not (found := self._index.find(name)):
            return None
        pack, files = found
        if pack not in self._touched and not location.settings.archive_read_only:
            self._touched.add(pack)
            self._index.storage.touch(f"{self._index.folder}/{pack}")
        return files

    def _add_failures(self, count: int) -> int:
        claims = self._get_claims()
        return claims.client.add(f"{claims.attempt}/archive-lost", count) if claims else 0
