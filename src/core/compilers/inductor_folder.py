"""Inductor's own cache folder: whether a file in it is intact, and where to go when it cannot be written."""

import os
import struct
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..cache.placement import local_folder, private_name
from ..cache.seals import Seals
from ..faults import Faults
from ..log import log, printable
from ..patches import Patches
from ..signals import suppress
from ..tally import Tally
from . import torch_caches
from .inductor_pool import forget_cache_folder
from .versions import INDUCTOR_VARIABLE

CODECACHE = "torch._inductor.codecache"
AS_STOCK = "it is loaded as Inductor would"
_CONTENT_NAME_LENGTH = 51


class InductorFolder:
    def __init__(self, patches: Patches, faults: Faults, tally: Tally) -> None:
        self._patches, self._faults, self._tally = patches, faults, tally
        self._by_folder: dict[str, Seals | None] = {}
        patches.on_undo(lambda: self._close(self._by_folder))

    def seals(self) -> Seals | None:
        """For the folder of the moment, which a program may change. `None` if it is unwritable, or to stay fresh."""
        if torch_caches.is_fresh():
            return None
        if (folder := codecache().cache_dir()) not in self._by_folder:
            self._close(which for which in self._by_folder if not os.path.isdir(which))
            self._by_folder[folder] = None
            with suppress(OSError):
                Path(folder, private_name()).mkdir(mode=0o700, exist_ok=True)
                self._by_folder[folder] = Seals(Path(folder, private_name()))
        return self._by_folder[folder]

    def _close(self, folders: Iterable[str]) -> None:
        for folder in list(folders):
            if seals := self._by_folder.pop(folder):
                seals.close()

    def intact(self, seals: Seals, relative: str) -> bytes | None:
        """A file's content. A damaged file is removed, and so Inductor makes it again."""
        seals.pin(relative)
        if (data := read(path := seals.folder / relative)) is None:
            return None
        if (is_intact := seals.vouches_for(relative, data)) is None:
            is_intact = _looks_whole(path, data)
        if not is_intact:
            self._drop(path)
        return data if is_intact else None

    def drop_unless_equal(self, path: str, content: str | bytes) -> bool:
        with self._faults.shield("checking generated code", AS_STOCK):
            if (seals := self.seals()) and (relative := seals.relative(path)):
                seals.pin(relative)
            data = read(Path(path))
            # A file's name ignores the white space at its ends.
            if data is not None and data.strip() != (content.encode() if isinstance(content, str) else content).strip():
                self._drop(Path(path))
                return True
        return False

    def move_away(self, error: OSError) -> None:
        with self._faults.shield("finding another folder for Inductor", "its own error stands"):
            spare = local_folder("spare-inductor", avoid=Path(os.environ.get(INDUCTOR_VARIABLE, "/")))
            if str(spare) != (folder := os.environ.get(INDUCTOR_VARIABLE)):
                log.warning("%s cannot be written (%s), so Inductor's new files go to %s", folder, error, spare)
                self._patches.on_undo(forget_cache_folder)
                self._patches.variable(INDUCTOR_VARIABLE, str(spare))
                forget_cache_folder()

    def _drop(self, path: Path) -> None:
        self._tally.add("damaged")
        log.warning("Inductor's cached %s is damaged and is being replaced", printable(str(path)))
        path.unlink(missing_ok=True)


def codecache() -> Any:
    return sys.modules[CODECACHE]


def read(path: Path) -> bytes | None:
    with suppress(OSError):
        return path.read_bytes()
    return None


def _looks_whole(path: Path, data: bytes) -> bool:
    """As much as can be told of a file that a stock process wrote."""
    if path.suffix in (".so", ".o"):
        if len(data) < 64 or not data.startswith(b"\x7fELF"):
            return False
        table, row_size, rows = struct.unpack_from("=Q10xHH", data, 40)  # The section table, which is written last.
        return bool(table + row_size * rows <= len(data))
    if len(path.name) == _CONTENT_NAME_LENGTH and not path.suffix:
        return bool(codecache().sha256_hash(data) == path.name)
    return bool(data.strip(b"\0"))
