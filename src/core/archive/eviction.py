"""Lists an archive, and removes what was least recently used. Files whose names are not ours are left alone."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ..errors import DamagedEntryError
from .formats import catalogue, old_graphs
from .formats import pack as pack_format
from .storage import TEMP_SUFFIX, FileInfo, Storage

IN_USE_S = 900.0  # What was touched this recently is kept. A live job touches its packs three times as often.
MAX_PER_FOLDER = 1000

_KERNEL_FILE = rf"{pack_format.NAME}\.(pack|catalogue)(\.draft)?"
_GRAPH_FILE = rf"{old_graphs.NODE_FILE}\.(pack|final)(\.draft)?"


@dataclass(frozen=True)
class ArchiveItem:
    """What is kept or removed as one: a file of entries, or the graphs that one job wrote in version 1."""

    path: str
    folder: str
    files: tuple[FileInfo, ...]
    used_at: float

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def is_in_use(self) -> bool:
        return time.time() - self.used_at < IN_USE_S


def list_items(storage: Storage) -> list[ArchiveItem]:
    """Least recently used first."""
    found: list[ArchiveItem] = []
    for stack in _folders(storage, f"v{pack_format.FORMAT}", r"[0-9a-f]{16}"):
        files = _files(storage, folder := f"{stack}/kernels", _KERNEL_FILE)
        newest = max((file.used_at for file in files), default=0.0)
        for file in files:
            used_at = newest + 1e-3 if file.name.endswith(catalogue.SUFFIX) else file.used_at
            found.append(ArchiveItem(f"{folder}/{file.name}", folder, (file,), used_at))
        for world_size_dir in _folders(storage, f"{stack}/graphs", r"\d+"):
            for job in _folders(storage, world_size_dir, old_graphs.JOB_FOLDER):
                if files := _files(storage, job, _GRAPH_FILE):
                    found.append(ArchiveItem(job, job, files, max(file.used_at for file in files)))
    return sorted(found, key=lambda item: item.used_at)


def to_evict(items: list[ArchiveItem], limit_bytes: int) -> list[ArchiveItem]:
    """What has to go for the archive to fit its limits, as far as it is not in use."""
    size, per_folder = sum(item.size for item in items), Counter(map(_parent, items))
    chosen = []
    for item in items:
        must_go = size > limit_bytes or per_folder[_parent(item)] > MAX_PER_FOLDER or item.path.endswith(TEMP_SUFFIX)
        if (must_go or not limit_bytes) and not item.is_in_use:
            chosen.append(item)
            size -= item.size
            per_folder[_parent(item)] -= 1
    return chosen


def prune(storage: Storage, limit_bytes: int) -> list[ArchiveItem]:
    """Takes no lock. A job that loses a pack just as it starts to use it builds those entries and adds them again."""
    return [item for item in to_evict(list_items(storage), limit_bytes) if remove(storage, item)]


def remove(storage: Storage, item: ArchiveItem) -> bool:
    try:
        for file in item.files:
            storage.remove(f"{item.folder}/{file.name}")
    except OSError:  # It is another user's, or busy on NFS. A later job tries again.
        return False
    if item.path == item.folder:  # A job's graphs of version 1 have a folder of their own.
        storage.remove_folder(item.folder)
    return True


def find_damage(storage: Storage, item: ArchiveItem) -> str | None:
    """Why the item is damaged, if it is. Reads every entry, except in files that are not trusted."""
    for file in item.files:
        if file.name.endswith((pack_format.SUFFIX, catalogue.SUFFIX)) and file.is_trusted:
            try:
                pack = pack_format.Pack(partial(storage.read, f"{item.folder}/{file.name}"), file.size, item.folder)
                for name in pack.spans:
                    pack.files(name)
            except DamagedEntryError as error:
                return str(error)
            except FileNotFoundError:
                continue
    return None


def _parent(item: ArchiveItem) -> str:
    return item.path.rpartition("/")[0]


def _folders(storage: Storage, parent: str, pattern: str) -> Iterator[str]:
    for each in storage.list(parent):
        if each.is_folder and re.fullmatch(pattern, each.name):
            yield f"{parent}/{each.name}"


def _files(storage: Storage, folder: str, pattern: str) -> tuple[FileInfo, ...]:
    return tuple(each for each in storage.list(folder) if not each.is_folder and re.fullmatch(pattern, each.name))
