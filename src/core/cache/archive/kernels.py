"""Finds entries in the packs of one stack, and adds a job's own."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from ...errors import DamagedEntryError
from ...signals import suppress
from ..entry import Files
from . import catalogue as catalogue_format
from . import pack as pack_format
from .catalogue import Catalogue
from .pack import Pack
from .storage import Listed, Storage

MOST_PACKS_OF_A_JOB = 3
MOST_UNCATALOGUED = 3
_TRIES = 8
_T = TypeVar("_T")


def folder_of(stack: str) -> str:
    return f"v{pack_format.FORMAT}/{stack}/kernels"


class Collection:
    """Opens only the newest few packs, and those that the catalogue names. For one thread at a time.

    `skipped(file, error)` is told of a file that is damaged, or with `None` of one that is not trusted.
    """

    def __init__(self, storage: Storage, stack: str, skipped: Callable[[str, DamagedEntryError | None], None]) -> None:
        self.storage = storage
        self.folder = folder_of(stack)
        self.packs: dict[str, Listed] = {}
        self._skipped = skipped
        self._is_listed = False
        self._catalogues: list[Listed] = []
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

    def update_catalogue(self, scratch: Path) -> None:
        """Of two that are written at once, each misses the other's newest pack, which is then opened directly."""
        self.refresh()
        if len(self._uncatalogued) <= MOST_UNCATALOGUED:
            return
        marks: dict[str, list[int]] = {}
        with suppress(DamagedEntryError, OSError):
            marks = self._catalogue.marks() if self._catalogue else {}
        marks = {name: of_pack for name, of_pack in marks.items() if name in self.packs}
        for name in self.packs.keys() - marks.keys():
            with suppress(OSError):
                if pack := self._pack(name):
                    marks[name] = list(map(catalogue_format.mark_of, pack.spans))
                    del self._open[name]
        catalogue_format.write(draft := scratch / "catalogue", self.folder, marks)
        self.storage.put(draft, f"{self.folder}/{pack_format.new_name()}{catalogue_format.SUFFIX}")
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

    def _steady_listing(self) -> list[Listed]:
        """One listing can miss both a pack that goes and the one that replaces it. Two that agree have not."""
        files = self.storage.list(self.folder)
        for _ in range(_TRIES):
            earlier, files = files, self.storage.list(self.folder)
            if {file.name for file in earlier} == {file.name for file in files}:
                return files
        return list({file.name: file for file in (*earlier, *files)}.values())

    def _list_if_needed(self) -> None:
        if self._is_listed:
            return
        files = sorted(self._steady_listing(), key=lambda file: file.name, reverse=True)
        files = [file for file in files if re.fullmatch(rf"{pack_format.NAME}\.\w+", file.name)]
        for file in files:
            if not file.is_trusted:
                self._skipped(file.name, None)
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
                        other.let_go()
                try:
                    return holder, pack.files(name)
                except DamagedEntryError as error:
                    self._skipped(holder, error)
        return None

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
                self._skipped(name, error if isinstance(error, DamagedEntryError) else None)
        return self._open.get(name)

    def _read(self, file: Listed) -> Pack:
        return Pack(partial(self.storage.read, f"{self.folder}/{file.name}"), file.size, self.folder)


class Contribution:
    """A job's own packs. A new one takes in the smaller ones before it, so that they stay few however often it adds.

    A copy of each is kept in `scratch`, and an older pack is removed only once its successor is in the archive.
    """

    def __init__(self, collection: Collection, scratch: Path) -> None:
        self._storage, self._folder, self._scratch = collection.storage, collection.folder, scratch
        self._own: dict[str, Pack] = {}

    def add(self, entries: Iterable[tuple[str, bytes]]) -> dict[str, str]:
        """Gives the pack that now holds each entry that was written, or written again."""
        fresh = self._scratch / "fresh"
        if not pack_format.write(fresh, self._folder, itertools.islice(entries, pack_format.MAX_ENTRIES)):
            return {}
        parts = [Pack.of_file(fresh, self._folder)]
        absorbed: list[str] = []
        for name, older in reversed(self._own.items()):
            is_one_too_many = len(self._own) - len(absorbed) >= MOST_PACKS_OF_A_JOB
            if sum(len(part.spans) for part in (*parts, older)) > pack_format.MAX_ENTRIES:
                break
            if not is_one_too_many and older.size > 2 * sum(part.size for part in parts):
                break
            parts.insert(0, older)
            absorbed.append(name)
        sources = {entry: part for part in parts for entry in part.spans}
        merged = self._scratch / (name := pack_format.new_name() + pack_format.SUFFIX)
        names = pack_format.write(
            merged, self._folder, ((entry, part.encoded(entry)) for entry, part in sources.items())
        )
        fresh.unlink()
        try:
            self._storage.put(merged, f"{self._folder}/{name}", stamped=True)
        except BaseException:
            merged.unlink()
            raise
        self._own[name] = Pack.of_file(merged, self._folder)
        for superseded in absorbed:
            del self._own[superseded]
            (self._scratch / superseded).unlink()
            with suppress(OSError):
                self._storage.remove(f"{self._folder}/{superseded}")
        return dict.fromkeys(names, name)
