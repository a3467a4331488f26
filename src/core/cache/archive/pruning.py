"""Takes stock of an archive, and removes what was least recently used. Files with names not ours are left alone."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ...errors import DamagedEntryError
from . import catalogue, graphs
from . import pack as pack_format
from .pack import Pack
from .storage import DRAFT, Listed, Storage

# A job stamps what it uses three times as often as this.
IN_USE_S = 900.0
MOST_IN_A_FOLDER = 1000

_KERNEL_FILE = rf"{pack_format.NAME}\.(pack|catalogue)(\.draft)?"
_GRAPH_FILE = rf"{graphs.NODE_FILE}\.(pack|final)(\.draft)?"


@dataclass(frozen=True)
class Holding:
    """What is kept or removed as one: a file of kernels, or a generation of graphs."""

    path: str
    folder: str
    files: tuple[Listed, ...]
    used_at: float

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def is_graphs(self) -> bool:
        return self.path == self.folder

    @property
    def is_in_use(self) -> bool:
        return time.time() - self.used_at < IN_USE_S


def holdings(storage: Storage) -> list[Holding]:
    """Least recently used first."""
    found: list[Holding] = []
    for stack in _folders(storage, f"v{pack_format.FORMAT}", r"[0-9a-f]{16}"):
        files = _files(storage, folder := f"{stack}/kernels", _KERNEL_FILE)
        newest = max((file.used_at for file in files), default=0.0)
        for file in files:
            used_at = newest + 1e-3 if file.name.endswith(catalogue.SUFFIX) else file.used_at
            found.append(Holding(f"{folder}/{file.name}", folder, (file,), used_at))
        for world in _folders(storage, f"{stack}/graphs", r"\d+"):
            for generation in _folders(storage, world, graphs.GENERATION):
                if files := _files(storage, generation, _GRAPH_FILE):
                    found.append(Holding(generation, generation, files, max(file.used_at for file in files)))
    return sorted(found, key=lambda holding: holding.used_at)


def surplus(stock: list[Holding], limit_bytes: int) -> list[Holding]:
    """What has to go for the archive to fit its limits, as far as it is not in use."""
    size, crowds = sum(holding.size for holding in stock), Counter(map(_parent, stock))
    chosen = []
    for holding in stock:
        is_due = size > limit_bytes or crowds[_parent(holding)] > MOST_IN_A_FOLDER or holding.path.endswith(DRAFT)
        if (is_due or not limit_bytes) and not holding.is_in_use:
            chosen.append(holding)
            size -= holding.size
            crowds[_parent(holding)] -= 1
    return chosen


def prune(storage: Storage, limit_bytes: int) -> list[Holding]:
    """A job that begins to use a pack in the moment that it goes builds those entries again, and adds them back."""
    return [holding for holding in surplus(holdings(storage), limit_bytes) if remove(storage, holding)]


def remove(storage: Storage, holding: Holding) -> bool:
    try:
        for file in holding.files:
            storage.remove(f"{holding.folder}/{file.name}")
    except OSError:  # It is another user's, or busy on NFS. A later job tries again.
        return False
    if holding.is_graphs:
        storage.remove_folder(holding.folder)
    return True


def damage_in(storage: Storage, holding: Holding) -> str | None:
    """Reads every entry. What is not trusted is not read."""
    for file in holding.files:
        if file.name.endswith((pack_format.SUFFIX, catalogue.SUFFIX)) and file.is_trusted:
            try:
                pack = Pack(partial(storage.read, f"{holding.folder}/{file.name}"), file.size, holding.folder)
                for name in pack.spans:
                    pack.files(name)
            except DamagedEntryError as error:
                return str(error)
            except FileNotFoundError:
                continue
    return None


def _parent(holding: Holding) -> str:
    return holding.path.rpartition("/")[0]


def _folders(storage: Storage, parent: str, pattern: str) -> Iterator[str]:
    for each in storage.list(parent):
        if each.is_folder and re.fullmatch(pattern, each.name):
            yield f"{parent}/{each.name}"


def _files(storage: Storage, folder: str, pattern: str) -> tuple[Listed, ...]:
    return tuple(each for each in storage.list(folder) if not each.is_folder and re.fullmatch(pattern, each.name))
