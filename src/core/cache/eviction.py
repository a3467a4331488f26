"""Takes stock of a node's caches, and removes what was least recently used and is pinned by no live job."""

import os
import re
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import DamagedEntryError
from ..signals import suppress
from . import entry as entry_format
from . import seals
from .node import NodeCache
from .runs import is_unused, remove_if_unused
from .usage import gate, lines, on_disk, pins_of

_BATCH = 200


@dataclass(frozen=True)
class Unit:
    name: str
    path: Path
    size: int
    used_at: float
    attachments: tuple[Path, ...] = ()


class Area(ABC):
    """One cache. `private` is this user's subfolder of the compiler's folder."""

    home: Path

    @abstractmethod
    def units(self) -> Iterator[Unit]: ...

    @abstractmethod
    def runs(self) -> list[Path]: ...

    @abstractmethod
    def damage_in(self, unit: Unit) -> str | None: ...

    def pinned(self) -> set[str]:
        return {name for run in self.runs() if not is_unused(run) for name in pins_of(run)}


class TritonArea(Area):
    """The entries of all stacks."""

    def __init__(self, private: Path) -> None:
        self.home = private / f"v{entry_format.FORMAT}"

    def units(self) -> Iterator[Unit]:
        for root in filter(lambda root: re.fullmatch("[0-9a-f]{16}", root.name), _children(self.home)):
            for folder in filter(lambda folder: not folder.name.startswith("."), _children(root)):
                with suppress(OSError):
                    size = on_disk(1) + sum(on_disk(file.lstat().st_size) for file in _children(folder))
                    locks = tuple(root / ".locks" / f"{folder.name}.{kind}" for kind in ("write", "build"))
                    yield Unit(folder.name, folder, size, folder.lstat().st_mtime, locks)

    def runs(self) -> list[Path]:
        return [run for root in _children(self.home) for run in _children(root / ".runs")]

    def damage_in(self, unit: Unit) -> str | None:
        if not (cache := NodeCache(unit.path.parent, self.home)).has(unit.name):
            return None  # Another package's files, or an entry that is never loaded.
        try:
            cache.read(unit.name)
        except DamagedEntryError as error:
            return str(error)
        return None


class InductorArea(Area):
    """The files that were written under a seal. Those of stock processes are not ours to remove."""

    def __init__(self, private: Path) -> None:
        self.home = private

    def units(self) -> Iterator[Unit]:
        for seal in _children(self.home / seals.FOLDER):
            with suppress(OSError):
                relative, used_at = "".join(lines(seal)[:1]), seal.stat().st_mtime
                path = self.home.parent / relative
                if seals.seal_name(relative) == seal.name and path.is_file():
                    yield Unit(seal.name, path, on_disk(path.stat().st_size) + on_disk(1), used_at, (seal,))
                else:
                    yield Unit(seal.name, seal, on_disk(1), used_at)

    def runs(self) -> list[Path]:
        return _children(self.home / ".runs")

    def damage_in(self, unit: Unit) -> str | None:
        with suppress(FileNotFoundError):
            if not all(seals.matches(seal, unit.path.read_bytes()) for seal in unit.attachments):
                return "it does not match its checksum"
        return None


def surplus(area: Area, units: list[Unit], limit_bytes: int) -> list[Unit]:
    size, pinned, chosen = sum(unit.size for unit in units), area.pinned(), []
    for unit in sorted(units, key=lambda unit: unit.used_at):
        if size > limit_bytes and unit.name not in pinned:
            chosen.append(unit)
            size -= unit.size
    return chosen


def prune(area: Area, limit_bytes: int, stop: Callable[[], bool] = lambda: False) -> list[Unit]:
    """Gives what was removed."""
    for run in area.runs():
        remove_if_unused(run)
    units = []
    for unit in area.units():
        if stop():
            return []
        units.append(unit)
    removed = remove(area, surplus(area, units, limit_bytes), stop)
    with suppress(OSError):
        (area.home / ".usage").write_text(f"{sum(unit.size for unit in units) - sum(unit.size for unit in removed)}\n")
    return removed


def remove(area: Area, units: list[Unit], stop: Callable[[], bool] = lambda: False) -> list[Unit]:
    """Pins are read again behind the gate, so a job either pins a unit in time or finds it gone as a whole."""
    removed, trash = [], area.home / ".trash"
    for first in range(0, len(units), _BATCH):
        with gate(area.home, alone=True) as is_locked:
            if stop() or not is_locked:
                break
            pinned = area.pinned()
            with suppress(OSError):
                trash.mkdir(exist_ok=True)
            removed += [
                unit for unit in units[first : first + _BATCH] if unit.name not in pinned and _take(unit, trash)
            ]
        for folder in _children(trash):
            shutil.rmtree(folder, ignore_errors=True)
    return removed


def _take(unit: Unit, trash: Path) -> bool:
    try:
        if not unit.path.is_dir() or unit.path.is_symlink():
            unit.path.unlink()
        elif trash.is_dir():
            unit.path.rename(trash / uuid.uuid4().hex)
        else:  # The disk is too full for one more folder.
            shutil.rmtree(unit.path)
        for attachment in unit.attachments:
            attachment.unlink(missing_ok=True)
    except OSError:
        return False
    return True


def _children(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [folder / name for name in os.listdir(folder)]
    return []
