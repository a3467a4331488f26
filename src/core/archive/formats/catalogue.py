"""Says which packs hold an entry, so that a job need not open the packs of other jobs. It is only a hint.

It is itself a pack. The entry `packs` lists their names, and each of `0`, `1`, ... holds the rows of one bucket::

    | first 8 bytes of the SHA-256 of an entry's name | number of its pack, u32 big-endian |
"""

import hashlib
import struct
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from ...cache import entry as entry_format
from ...errors import DamagedEntryError
from . import pack as pack_format
from .pack import Pack

SUFFIX = ".catalogue"
_ROW = struct.Struct(">QI")
_ROWS_PER_BUCKET = 4096
_FILE = "data"


def short_hash(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "big")


def write(target: Path, scope: str, hashes: Mapping[str, Collection[int]]) -> None:
    """`hashes` has, for each pack, the short hashes of its entries' names."""
    buckets = [bytearray() for _ in range(1 + sum(map(len, hashes.values())) // _ROWS_PER_BUCKET)]
    for number, of_pack in enumerate(hashes.values()):
        for digest in of_pack:
            buckets[digest % len(buckets)] += _ROW.pack(digest, number)
    parts = {"packs": "\n".join(hashes).encode()} | {str(number): bytes(rows) for number, rows in enumerate(buckets)}
    pack_format.write(target, scope, ((name, entry_format.encode(name, {_FILE: data})) for name, data in parts.items()))


class Catalogue:
    """A catalogue that is open for reading. It fetches only the buckets that are asked for."""

    def __init__(self, pack: Pack) -> None:
        self._pack = pack
        self._buckets: dict[int, bytes] = {}
        self._bucket_count = max(1, len(pack.spans) - 1)
        self.packs = self._part("packs").decode(errors="replace").split("\n")

    def holders(self, name: str) -> list[str]:
        digest = short_hash(name)
        if digest.to_bytes(8, "big") not in self._bucket(bucket := digest % self._bucket_count):
            return []
        return [pack for other, pack in self._rows(bucket) if other == digest]

    def hashes(self) -> dict[str, list[int]]:
        hashes: dict[str, list[int]] = {pack: [] for pack in self.packs}
        for bucket in range(self._bucket_count):
            for digest, pack in self._rows(bucket):
                hashes[pack].append(digest)
        return hashes

    def _bucket(self, number: int) -> bytes:
        if number not in self._buckets:
            self._buckets[number] = self._part(str(number))
        return self._buckets[number]

    def _rows(self, bucket: int) -> Iterator[tuple[int, str]]:
        try:
            for digest, number in _ROW.iter_unpack(self._bucket(bucket)):
                yield digest, self.packs[number]
        except (struct.error, IndexError):
            raise DamagedEntryError("a bucket cannot be read") from None

    def _part(self, name: str) -> bytes:
        return entry_format.decode(name, self._pack.encoded(name, read_ahead=False)).get(_FILE, b"")
