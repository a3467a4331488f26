"""Inductor's own cache folder: whether a file in it is intact, and where to go when it cannot be written."""

import os
import struct
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...cache import graph_record
from ...cache.checksums import Checksums, checksum_in
from ...cache.placement import local_folder, private_name
from ...patches import Patches
from ...recorder.stats import Stats
from ...utils.faults import Faults
from ...utils.files import read_if_possible
from ...utils.log import log, printable
from ...utils.signals import suppress
from .. import torch_caches
from ..locations import INDUCTOR
from ..versions import INDUCTOR_VARIABLE
from .async_compile import forget_cache_folder

AS_STOCK = "it is loaded as Inductor would"
_HASH_NAME_LENGTH = 51


class InductorCacheDir:
    """Checks files in Inductor's current folder, and moves Inductor elsewhere if that fills."""

    def __init__(self, patches: Patches, faults: Faults, stats: Stats, read_only: Path | None) -> None:
        self._patches, self._faults, self._stats = patches, faults, stats
        self._read_only = read_only
        self._by_folder: dict[str, Checksums | None] = {}
        patches.on_undo(lambda: self._close(self._by_folder))

    def checksums(self) -> Checksums | None:
        """For the current folder, which a program may change. `None` if it is unwritable or from `fresh_cache()`."""
        if torch_caches.is_fresh():
            return None
        if (folder := codecache().cache_dir()) not in self._by_folder:
            self._close(which for which in self._by_folder if not os.path.isdir(which))
            self._by_folder[folder] = None
            with suppress(OSError):
                Path(folder, private_name()).mkdir(mode=0o700, exist_ok=True)
                self._by_folder[folder] = Checksums(Path(folder, private_name()))
        return self._by_folder[folder]

    def _close(self, folders: Iterable[str]) -> None:
        for folder in list(folders):
            if checksums := self._by_folder.pop(folder):
                checksums.close()

    def read_intact(self, checksums: Checksums, relative: str) -> bytes | None:
        """A file's content. A damaged file is removed, and so Inductor makes it again."""
        checksums.pin(relative)
        if (data := read_if_possible(path := checksums.folder / relative)) is None:
            return None
        if (is_intact := checksums.verify(relative, data)) is None:
            is_intact = _looks_intact(path, data)
        if not is_intact:
            self._drop(path)
        return data if is_intact else None

    def check_all(self, folder: str, pattern: str) -> None:
        """Call this before Inductor reads the files of a subfolder that match the pattern."""
        if not (checksums := self.checksums()):
            return
        if self._read_only:
            held = (self._read_only / folder).glob(pattern)
            self.copy_from_read_only(checksums, [f"{folder}/{path.name}" for path in held])
        for path in (checksums.folder / folder).glob(pattern):
            self.read_intact(checksums, f"{folder}/{path.name}")

    def copy_from_read_only(self, checksums: Checksums, files: Iterable[str]) -> None:
        """Inductor knows only one folder, and has been moved from the one that it could not write."""
        if not self._read_only:
            return
        for relative in files:
            data = None if (checksums.folder / relative).exists() else read_if_possible(self._read_only / relative)
            if data is None:
                continue
            with suppress(OSError):
                status = (self._read_only / relative).stat()
                private_dir = self._read_only / private_name(status.st_uid)
                is_intact = checksum_in(private_dir, relative, data)
                if _looks_intact(Path(relative), data) if is_intact is None else is_intact:
                    if record := graph_record.read(private_dir, relative):
                        record.write(checksums.folder / private_name(), relative)
                    checksums.put(relative, data)
                    os.utime(checksums.folder / relative, (status.st_atime, status.st_mtime))  # It is not this job's.

    def drop_unless_equal(self, path: str, content: str | bytes) -> bool:
        with self._faults.guard("checking generated code", AS_STOCK):
            if (checksums := self.checksums()) and (relative := checksums.relative(path)):
                checksums.pin(relative)
            data = read_if_possible(Path(path))
            # Inductor strips the content before it hashes it for the file's name.
            if data is not None and data.strip() != (content.encode() if isinstance(content, str) else content).strip():
                self._drop(Path(path))
                return True
        return False

    def move_away(self, error: OSError) -> None:
        with self._faults.guard("finding another folder for Inductor", "its own error stands"):
            spare = local_folder(INDUCTOR.spare_name, avoid=Path(os.environ.get(INDUCTOR_VARIABLE, "/")))
            if str(spare) != (folder := os.environ.get(INDUCTOR_VARIABLE)):
                log.warning("%s cannot be written (%s), so Inductor's new files go to %s", folder, error, spare)
                self._patches.on_undo(forget_cache_folder)
                self._patches.variable(INDUCTOR_VARIABLE, str(spare))
                forget_cache_folder()

    def _drop(self, path: Path) -> None:
        self._stats.add("damaged")
        log.warning("Inductor's cached %s is damaged and is being replaced", printable(str(path)))
        path.unlink(missing_ok=True)


def codecache() -> Any:
    return sys.modules["torch._inductor.codecache"]


def is_autograd_key(key: str) -> bool:
    """torch's keys begin with `f` for Inductor's graphs, and with `a` for AOTAutograd's entries."""
    return not key.startswith("f")


def folder_of_key(key: str) -> str:
    """Where in its folder Inductor keeps the files of a key: several, if they have different guards."""
    return f"aotautograd/{key}" if is_autograd_key(key) else f"fxgraph/{key[1:3]}/{key}"


def _looks_intact(path: Path, data: bytes) -> bool:
    """The best check that is possible for a file with no checksum."""
    if path.suffix in (".so", ".o"):
        if len(data) < 64 or not data.startswith(b"\x7fELF"):
            return False
        table, row_size, rows = struct.unpack_from("=Q10xHH", data, 40)  # The section table, which is written last.
        return bool(table + row_size * rows <= len(data))
    if len(path.name) == _HASH_NAME_LENGTH and not path.suffix:
        return bool(codecache().sha256_hash(data) == path.name)
    return bool(data.strip(b"\0"))
