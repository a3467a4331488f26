"""Finds entries in the packs of one stack, and adds a job's own."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from ...cache.entry import Files
from ...errors import DamagedEntryError, ScratchError
from ...utils.signals import suppress
from ..storage import FileInfo, Storage, UntrustedFileError
from . import catalogue as catalogue_format
from . import pack as pack_format
from .catalogue import Catalogue
from .pack import Pack

MAX_PACKS_PER_JOB = 3
MERGED_AT_ONCE = 32
MAX_UNCATALOGUED = 3
_TRIES = 8
_T = TypeVar("_T")

# Given a job's packs, oldest first and ending with the one that is not yet uploaded: how many of the last become one.
MergeRule = Callable[[Sequence[Pack]], int]
OnSkip = Callable[[str, DamagedEntryError | PermissionError], None]


def folder_of(stack: str) -> str:
    return f"v{pack_format.FORMAT}/{stack}/kernels"


class PackIndex:
    """Finds entries in the packs of one stack. It opens only the newest few, and those that the catalogue names.

    It is not thread-safe. `skipped(file, error)` is called for a file that is damaged, untrusted or refused.
    """

    def __init__(self, storage: Storage, stack: str, skipped: OnSkip) -> None:
        self.storage = storage
        self.folder = folder_of(stack)
        self.packs: dict[str, FileInfo] = {}
        self._skipped = skipped
        self._is_listed = False
        self._catalogues: list[FileInfo] = []
        self._catalogue: Catalogue | None = None
        self._uncatalogued: list[str] = []
        self._open: dict[str, Pack] = {}
        self._unusable: set[str] = set()

    def refresh(self) -> None:
        self._is_listed = False
        self._retrying(lambda: None)

    def find(self, name: str) -> tuple[str, Files] | None:
        """The pack that holds an entry intact, and the entry."""
        return self._retrying(lambda: self._find(name))

    def lists(self, name: str) -> bool:
        """Unlike `find`, this reads only indexes."""
        return self._retrying(lambda: self._lists(name))

    def update_catalogue(self, scratch: Path) -> None:
        """Takes no lock. If two jobs write at once, a pack that the catalogue misses is still opened directly."""
        self.refresh()
        if len(self._uncatalogued) <= MAX_UNCATALOGUED:
            return
        hashes: dict[str, list[int]] = {}
        with suppress(DamagedEntryError, OSError):
            hashes = self._catalogue.hashes() if self._catalogue else {}
        hashes = {name: of_pack for name, of_pack in hashes.items() if name in self.packs}
        for name in self.packs.keys() - hashes.keys():
            with suppress(OSError):
                if pack := self._pack(name):
                    hashes[name] = list(map(catalogue_format.short_hash, pack.spans))
                    del self._open[name]
        temporary = scratch / "catalogue"
        with _writing_to(scratch):
            catalogue_format.write(temporary, self.folder, hashes)
        with _uploading(temporary):
            self.storage.put(temporary, f"{self.folder}/{pack_format.new_name()}{catalogue_format.SUFFIX}")
        for older in self._catalogues:
            with suppress(OSError):
                self.storage.remove(f"{self.folder}/{older.name}")

    def _retrying(self, action: Callable[[], _T]) -> _T:
        """A file may be merged into a later one, or pruned, between being listed and being read."""
        for _ in range(_TRIES - 1):
            with suppress(OSError):
                self._list_if_needed()
                return action()
            self._is_listed = False
        self._list_if_needed()
        return action()

    def _stable_listing(self) -> list[FileInfo]:
        """List until two listings agree, since one can miss both a pack that is removed and its replacement."""
        files = self.storage.list(self.folder)
        for _ in range(_TRIES):
            earlier, files = files, self.storage.list(self.folder)
            if {file.name for file in earlier} == {file.name for file in files}:
                return files
        return list({file.name: file for file in (*earlier, *files)}.values())

    def _list_if_needed(self) -> None:
        if self._is_listed:
            return
        files = sorted(self._stable_listing(), key=lambda file: file.name, reverse=True)
        files = [file for file in files if re.fullmatch(rf"{pack_format.NAME}\.\w+", file.name)]
        for file in files:
            if not file.is_trusted:
                self._skipped(file.name, UntrustedFileError())
        files = [file for file in files if file.is_trusted]
        before = self.packs
        self.packs = {file.name: file for file in files if file.name.endswith(pack_format.SUFFIX)}
        self._catalogues = [file for file in files if file.name.endswith(catalogue_format.SUFFIX)]
        # A pack that was half-written when it was last listed may be whole by now.
        self._unusable -= {
            name for name, file in self.packs.items() if name in before and before[name].size != file.size
        }
        self._open = {name: pack for name, pack in self._open.items() if name in self.packs}
        self._load_catalogue()
        self._is_listed = True

    def _find(self, name: str) -> tuple[str, Files] | None:
        for holder in self._holders(name):
            if (pack := self._pack(holder)) and name in pack.spans:
                for other in self._open.values():
                    if other is not pack:
                        other.drop_buffer()
                try:
                    return holder, pack.files(name)
                except DamagedEntryError as error:
                    self._skipped(holder, error)
        return None

    def _lists(self, name: str) -> bool:
        return any(pack and name in pack.spans for pack in map(self._pack, self._holders(name)))

    def _holders(self, name: str) -> Iterator[str]:
        yield from list(self._uncatalogued)
        if self._catalogue:
            try:
                holders = self._catalogue.holders(name)
            except DamagedEntryError:
                self._unusable.update(file.name for file in self._catalogues)
                self._load_catalogue()
                holders = self._uncatalogued
            yield from sorted(self.packs.keys() & holders, reverse=True)

    def _load_catalogue(self) -> None:
        self._catalogue = None
        for file in self._catalogues[:1]:
            if file.name not in self._unusable:
                with suppress(DamagedEntryError, PermissionError):
                    self._catalogue = Catalogue(self._read(file))
        listed = set(self._catalogue.packs) if self._catalogue else set()
        self._uncatalogued = [name for name in self.packs if name not in listed and name not in self._unusable]

    def _pack(self, name: str) -> Pack | None:
        if name not in self._open and name not in self._unusable:
            try:
                self._open[name] = self._read(self.packs[name])
            except (DamagedEntryError, PermissionError) as error:
                self._unusable.add(name)
                self._skipped(name, error)
        return self._open.get(name)

    def _read(self, file: FileInfo) -> Pack:
        return Pack(partial(self.storage.read, f"{self.folder}/{file.name}"), file.size, self.folder)


def keeping_few(packs: Sequence[Pack]) -> int:
    """A new pack absorbs the smaller ones before it. That suits kernels, which are small."""
    count = 1
    while count < len(packs):
        is_one_too_many = len(packs) - count >= MAX_PACKS_PER_JOB
        if not is_one_too_many and packs[-count - 1].size > 2 * sum(pack.size for pack in packs[-count:]):
            break
        count += 1
    return count


def merging_seldom(packs: Sequence[Pack]) -> int:
    """Packs stay as they are until there are many of like size. That suits graphs, which are large."""
    sizes = [pack.size for pack in packs[-MERGED_AT_ONCE:]]
    is_due = len(sizes) == MERGED_AT_ONCE and sizes[0] <= sum(sizes) / 8
    return MERGED_AT_ONCE if is_due else 1


@dataclass(frozen=True)
class _Unsent:
    """A pack that is ready in the scratch folder."""

    name: str
    entries: list[str]
    absorbed: list[str]


class PackWriter:
    """Writes one job's packs. A new pack absorbs the job's earlier ones as `merge_rule` says, so that they stay few.

    A copy of each is kept in `scratch`, and an older pack is removed only once its successor is in the archive.
    """

    def __init__(self, index: PackIndex, scratch: Path, merge_rule: MergeRule = keeping_few) -> None:
        self._storage, self._folder, self._scratch = index.storage, index.folder, scratch
        self._merge_rule = merge_rule
        self._own: dict[str, Pack] = {}
        self._unsent: _Unsent | None = None

    def add(self, entries: Iterable[tuple[str, bytes]]) -> dict[str, str]:
        """Returns the pack that now holds each entry that was written, or written again."""
        with _writing_to(self._scratch):
            self._unsent = self._pack(entries)
        return self.send()

    def send(self) -> dict[str, str]:
        """Upload the pack that is ready, if any. One that the archive refuses stays so, and is not packed again."""
        unsent = self._unsent
        if not unsent or not (path := self._scratch / unsent.name).exists():
            return {}
        with _uploading(path):
            self._storage.put(path, f"{self._folder}/{unsent.name}", touched=True)
            self._unsent = None
            self._own[unsent.name] = Pack.of_file(path, self._folder)
        for superseded in unsent.absorbed:
            del self._own[superseded]
            (self._scratch / superseded).unlink(missing_ok=True)
            with suppress(OSError):
                self._storage.remove(f"{self._folder}/{superseded}")
        return dict.fromkeys(unsent.entries, unsent.name)

    def _pack(self, entries: Iterable[tuple[str, bytes]]) -> _Unsent | None:
        fresh = self._scratch / "fresh"
        if not pack_format.write(fresh, self._folder, itertools.islice(entries, pack_format.MAX_ENTRIES)):
            return None
        self._own = {name: pack for name, pack in self._own.items() if (self._scratch / name).exists()}
        packs = [*self._own.values(), Pack.of_file(fresh, self._folder)]
        parts = packs[-self._merge_rule(packs) :]
        while sum(len(part.spans) for part in parts) > pack_format.MAX_ENTRIES:
            del parts[0]
        sources = {entry: part for part in parts for entry in part.spans}
        name = pack_format.new_name() + pack_format.SUFFIX
        merged = ((entry, part.encoded(entry)) for entry, part in sources.items())
        names = pack_format.write(self._scratch / name, self._folder, merged)
        fresh.unlink()
        return _Unsent(name, names, [own for own, pack in self._own.items() if pack in parts])


@contextlib.contextmanager
def _writing_to(scratch: Path) -> Iterator[None]:
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ScratchError(error.strerror or str(error)) from error


@contextlib.contextmanager
def _uploading(source: Path) -> Iterator[None]:
    """Someone may clear the node's cache meanwhile, which is no failure of the archive."""
    try:
        yield
    except OSError as error:
        if source.exists():
            raise
        raise ScratchError(f"{source.name} was deleted") from error
