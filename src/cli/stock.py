"""A node's cache and an archive, made to look alike for `compile-once cache`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ..core.cache import eviction
from ..core.cache.archive import pruning
from ..core.cache.archive.storage import Storage


@dataclass(frozen=True)
class Piece:
    path: str
    size: int
    in_use: bool
    source: Any


class Stock(Protocol):
    kind: str
    place: str
    limit_bytes: int

    def pieces(self) -> list[Piece]: ...
    def damage_in(self, piece: Piece) -> str | None: ...
    def surplus(self, limit_bytes: int) -> list[Piece]: ...
    def prune(self, limit_bytes: int) -> list[Piece]: ...
    def remove(self, pieces: list[Piece]) -> list[Piece]: ...


class NodeStock:
    def __init__(self, kind: str, place: Path, area: eviction.Area, limit_bytes: int) -> None:
        self.kind, self.place, self.limit_bytes = kind, str(place), limit_bytes
        self._area = area

    def pieces(self) -> list[Piece]:
        return self._pieces(list(self._area.units()))

    def damage_in(self, piece: Piece) -> str | None:
        return self._area.damage_in(piece.source)

    def surplus(self, limit_bytes: int) -> list[Piece]:
        return self._pieces(eviction.surplus(self._area, list(self._area.units()), limit_bytes))

    def prune(self, limit_bytes: int) -> list[Piece]:
        return self._pieces(eviction.prune(self._area, limit_bytes))

    def remove(self, pieces: list[Piece]) -> list[Piece]:
        return self._pieces(eviction.remove(self._area, [piece.source for piece in pieces]))

    def _pieces(self, units: list[eviction.Unit]) -> list[Piece]:
        pinned = self._area.pinned()
        return [Piece(str(unit.path), unit.size, unit.name in pinned, unit) for unit in units]


class ArchiveStock:
    def __init__(self, storage: Storage, place: str, limit_bytes: int) -> None:
        self.kind, self.place, self.limit_bytes = "archive", place, limit_bytes
        self._storage = storage

    def pieces(self) -> list[Piece]:
        return self._pieces(pruning.holdings(self._storage))

    def damage_in(self, piece: Piece) -> str | None:
        return pruning.damage_in(self._storage, piece.source)

    def surplus(self, limit_bytes: int) -> list[Piece]:
        return self._pieces(pruning.surplus(pruning.holdings(self._storage), limit_bytes))

    def prune(self, limit_bytes: int) -> list[Piece]:
        return self._pieces(pruning.prune(self._storage, limit_bytes))

    def remove(self, pieces: list[Piece]) -> list[Piece]:
        return [piece for piece in pieces if pruning.remove(self._storage, piece.source)]

    def _pieces(self, holdings: list[pruning.Holding]) -> list[Piece]:
        return [Piece(f"{self.place}/{each.path}", each.size, each.is_in_use, each) for each in holdings]
