"""Adds the kernels, launchers and winners of the whole job to the archive. It runs on rank 0, off the main thread."""

import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ..cache import entry as entry_format
from ..cache.archive import pruning
from ..cache.archive.kernels import Collection, Contribution
from ..cache.usage import pins_of
from ..errors import DamagedEntryError, StoreLostError
from ..exchange.claims import Claims
from ..items import JOB_ONLY
from ..supply import Supply
from .site import Site

STAMP_EVERY_S = pruning.IN_USE_S / 3


class KernelKeeper:
    def __init__(self, site: Site, supply: Supply, run: Path, peers: Callable[[], Claims | None]) -> None:
        self._site, self._supply, self._run, self._peers = site, supply, run, peers
        self._archive: tuple[Collection, Contribution] | None = None
        self._holders: dict[str, str | None] = {}  # For each entry that the job has used, the pack that holds it.
        self._stamped: dict[str, float] = {}
        self._room = site.settings.archive_limit_gb * 1e9

    def flush(self) -> bool:
        """Gives `True` if the archive has grown."""
        for name in (*pins_of(self._run), *self._names_from_peers()):
            self._holders.setdefault(name, None)
        if all(pack and not self._is_due(pack) for pack in self._holders.values()):
            return False
        collection, contribution = self._archive = self._archive or self._open()
        collection.refresh()
        # An entry is read, not just looked up, so that a damaged one is added again.
        for name, pack in self._holders.items():
            if pack not in collection.packs:
                self._holders[name] = found[0] if (found := collection.find(name)) else None
        for pack in filter(self._is_due, {pack for pack in self._holders.values() if pack}):
            collection.storage.stamp(f"{collection.folder}/{pack}")
            self._stamped[pack] = time.monotonic()
        (scratch := self._run / "packs").mkdir(parents=True, exist_ok=True)
        if written := contribution.add(self._lacking()):
            self._holders |= written
            self._stamped |= dict.fromkeys(written.values(), time.monotonic())
            collection.update_catalogue(scratch)
        return bool(written)

    def _open(self) -> tuple[Collection, Contribution]:
        # Whoever needs a damaged entry reports it.
        collection = Collection(self._site.open(), self._site.stack, lambda file, error: None)
        return collection, Contribution(collection, self._run / "packs")

    def _is_due(self, pack: str) -> bool:
        return time.monotonic() - self._stamped.get(pack, -math.inf) > STAMP_EVERY_S

    def _lacking(self) -> Iterator[tuple[str, bytes]]:
        for name in [name for name, pack in self._holders.items() if pack is None]:
            if self._room <= 0:
                self._site.faults.warn_once(
                    "archive limit", "this job's kernels alone fill archive_limit_gb, so no more of them are archived"
                )
                return
            if data := self._supply.encoded(name) or self._from_peers(name):
                self._room -= len(data)
                yield name, data

    def _names_from_peers(self) -> list[str]:
        try:
            names = claims.new_names() if (claims := self._peers()) else []
        except StoreLostError:
            return []
        return [name for name in names if not name.startswith(JOB_ONLY)]

    def _from_peers(self, name: str) -> bytes | None:
        """What is still being built is left for the next time."""
        try:
            if (claims := self._peers()) and (record := claims.find(name, "an entry for the archive")):
                entry_format.decode(name, data := claims.download(record))
                return data
        except (StoreLostError, DamagedEntryError):
            pass
        return None
