"""Adds entries that the job has used to an archive, from a thread on rank 0."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from . import eviction
from .formats.kernels import MergeRule, PackIndex, PackWriter
from .location import ArchiveLocation

TOUCH_EVERY_S = eviction.IN_USE_S / 3


class EntryWriter:
    """Tracks which of the job's entries the archive lacks, and adds them. `read` gives an entry as it is sent."""

    def __init__(
        self, location: ArchiveLocation, read: Callable[[str], bytes | None], scratch: Path, merge_rule: MergeRule
    ) -> None:
        self.location = location
        self._read, self._scratch, self._merge_rule = read, scratch, merge_rule
        self._archive: tuple[PackIndex, PackWriter] | None = None
        self._pack_of: dict[str, str | None] = {}  # For each entry that the job has used, the pack that holds it.
        self._touched: dict[str, float] = {}
        self._sizes: dict[str, int] = {}  # Of the entries that count against `archive_limit_gb`.

    def flush(self, used: Iterable[str]) -> bool:
        """Returns `True` if the archive has grown."""
        for name in used:
            self._pack_of.setdefault(name, None)
        if all(pack and not self._needs_touch(pack) for pack in self._pack_of.values()):
            return False
        index, writer = self._archive = self._archive or self._open()
        has_grown = self._note_written(writer.send())  # While the archive refuses that pack, nothing more is packed.
        index.refresh()
        # An entry is read, not just looked up, so that a damaged one is added again.
        for name, pack in self._pack_of.items():
            if pack not in index.packs:
                found = index.find(name)
                self._pack_of[name] = found[0] if found else None
        for pack in filter(self._needs_touch, {pack for pack in self._pack_of.values() if pack}):
            index.storage.touch(f"{index.folder}/{pack}")
            self._touched[pack] = time.monotonic()
        has_grown |= self._note_written(writer.add(self._missing_entries()))
        if has_grown:
            index.update_catalogue(self._scratch)
        return has_grown

    def _note_written(self, written: dict[str, str]) -> bool:
        self._pack_of |= written
        self._touched |= dict.fromkeys(written.values(), time.monotonic())
        return bool(written)

    def _open(self) -> tuple[PackIndex, PackWriter]:
        # Damage is ignored here, since the rank that reads the entry warns of it.
        index = PackIndex(self.location.open(), self.location.stack, lambda file, error: None)
        return index, PackWriter(index, self._scratch, self._merge_rule)

    def _needs_touch(self, pack: str) -> bool:
        return time.monotonic() - self._touched.get(pack, -math.inf) > TOUCH_EVERY_S

    def _missing_entries(self) -> Iterator[tuple[str, bytes]]:
        left_bytes = self.location.settings.archive_limit_gb * 1e9 - sum(self._sizes.values())
        for name in [name for name, pack in self._pack_of.items() if pack is None]:
            if left_bytes <= 0 and name not in self._sizes:
                message = "this job's entries alone fill archive_limit_gb, so no more of them are archived"
                self.location.faults.warn_once("archive limit", message)
                return
            if data := self._read(name):
                left_bytes -= len(data) - self._sizes.get(name, 0)
                self._sizes[name] = len(data)
                yield name, data
