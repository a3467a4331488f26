"""Takes entries from the archive, for a process that would otherwise build them."""

import functools
import threading
import time
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any, TypeVar, cast

from ..cache.archive.kernels import Collection
from ..cache.archive.storage import Storage
from ..cache.entry import Files
from ..errors import CompileOnceError
from ..exchange.claims import Claims
from ..signals import suppress
from .site import Site

_T = TypeVar("_T")


class _Metered:
    """A storage whose calls share one allowance of time. Each runs on a thread, as a hard mount never times out."""

    def __init__(self, open_storage: Callable[[], Storage], allowance_s: float) -> None:
        self._allowance_s = self._left_s = allowance_s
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
            raise CompileOnceError(f"it has used up archive_timeout_s={self._allowance_s:g}")
        return future.result()


class Reader:
    """Gives up for good at the first failure, and tells the job's other processes, so that they do not each wait."""

    def __init__(self, site: Site, run: Path, peers: Callable[[], Claims | None]) -> None:
        self._site, self._peers = site, peers
        self._given_up = run / "archive-given-up"
        self._turn = threading.Lock()
        self._collection: Collection | None = None
        self._stamped: set[str] = set()
        self._has_asked_peers = False
        self.is_usable = True

    def prepare(self) -> None:
        """List the archive now, while the model is being built."""
        threading.Thread(target=self._find, args=("",), name="compile-once-archive-call", daemon=True).start()

    def read(self, name: str) -> Files | None:
        if self.is_usable and not self._has_asked_peers:
            self._has_asked_peers = True
            self.is_usable = not (self._given_up.exists() or self._losses(0))
        if not self.is_usable:
            return None
        files = self._find(name)
        if not self.is_usable:
            self._losses(1)
        return files

    def _find(self, name: str) -> Files | None:
        with self._turn:
            if not self.is_usable:
                return None
            with self._site.shield("reading", "this job builds what it needs"):
                return self._look_up(name)
            self.is_usable = False
            with suppress(OSError):
                self._given_up.touch()
        return None

    def _look_up(self, name: str) -> Files | None:
        site = self._site
        if self._collection is None:
            storage = cast(Storage, _Metered(site.open, site.settings.archive_timeout_s))
            self._collection = Collection(storage, site.stack, site.skipped)
            self._collection.refresh()
            if not self._collection.packs:
                site.check_exists(storage)
        if not (found := self._collection.find(name)):
            return None
        pack, files = found
        if pack not in self._stamped and not site.settings.archive_read_only:
            self._stamped.add(pack)
            self._collection.storage.stamp(f"{self._collection.folder}/{pack}")
        return files

    def _losses(self, more: int) -> int:
        claims = self._peers()
        return claims.link.call(lambda keys: keys.add(f"{claims.attempt}/archive-lost", more)) if claims else 0
