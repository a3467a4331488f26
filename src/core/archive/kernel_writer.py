"""Adds the whole job's kernels, launchers and autotune winners to the archive, from a thread on rank 0."""

import math
import time
from collections.abc import Callable, Iterator

from ..cache import entry as entry_format
from ..cache.usage import pins_of
from ..errors import DamagedEntryError, StoreLostError
from ..exchange.claims import Claims
from ..shared_cache import JOB_ONLY, SharedCache
from . import eviction
from .formats.kernels import PackIndex, PackWriter
from .location import ArchiveLocation

TOUCH_EVERY_S = eviction.IN_USE_S / 3


class KernelWriter:
    """Tracks which of the job's entries the archive lacks, and adds them."""

    def __init__(self, location: ArchiveLocation, cache: SharedCache, get_claims: Callable[[], Claims | None]) -> None:
        self._location, self._cache, self._get_claims = location, cache, get_claims
        self._scratch = location.run_dir / "packs"
        self._archive: tuple[PackIndex, PackWriter] | None = None
        self._pack_of: dict[str, str | None] = {}  # For each entry that the job has used, the pack that holds it.
        self._touched: dict[str, float] = {}
        self._bytes_left = location.settings.archive_limit_gb * 1e9

    def flush(self) -> bool:
        """Returns `True` if the archive has grown."""
        for name in (*pins_of(self._location.run_dir), *self._names_from_peers()):
            self._pack_of.setdefault(name, None)
        if all(pack and not self._needs_touch(pack) for pack in self._pack_of.values()):
            return False
        index, writer = self._archive = self._archive or self._open()
        index.refresh()
        # An entry is read, not just looked up, so that a damaged one is added again.
        for name, pack in self._pack_of.items():
            if pack not in index.packs:
                self._pack_of[name] = found[0] if (found := index.find(name)) else None
        for pack in filter(self._needs_touch, {pack for pack in self._pack_of.values() if pack}):
            index.storage.touch(f"{index.folder}/{pack}")
            self._touched[pack] = time.monotonic()
        self._scratch.mkdir(parents=True, exist_ok=True)
        if written := writer.add(self._missing_entries()):
            self._pack_of |= written
            self._touched |= dict.fromkeys(written.values(), time.monotonic())
            index.update_catalogue(self._scratch)
        return bool(written)

    def _open(self) -> tuple[PackIndex, PackWriter]:
        # Damage is ignored here, since the rank that reads the entry warns of it.
        index = PackIndex(self._location.open(), self._location.stack, lambda file, error: None)
        return index, PackWriter(index, self._scratch)

    def _needs_touch(self, pack: str) -> bool:
        return time.monotonic() - self._touched.get(pack, -math.inf) > TOUCH_EVERY_S

    def _missing_entries(self) -> Iterator[tuple[str, bytes]]:
        for name in [name for name, pack in self._pack_of.items() if pack is None]:
            if self._bytes_left <= 0:
                message = "this job's kernels alone fill archive_limit_gb, so no more of them are archived"
                self._location.faults.warn_once("archive limit", message)
                return
            if data := self._cache.encoded(name) or self._from_peers(name):
                self._bytes_left -= len(data)
                yield name, data

    def _names_from_peers(self) -> list[str]:
        try:
            names = claims.new_names() if (claims := self._get_claims()) else []
        except StoreLostError:
            return []
        return [name for name in names if not name.startswith(JOB_ONLY)]

    def _from_peers(self, name: str) -> bytes | None:
        """`None` for an entry that is still being built. The next flush tries again."""
        try:
            if (claims := self._get_claims()) and (record := claims.find(name, "an entry for the archive")):
                entry_format.decode(name, data := claims.download(record))
                return data
        except (StoreLostError, DamagedEntryError):
            pass
        return None
