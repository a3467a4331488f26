"""The pack format: many entries in one file, any of which can be read without the others.

::

    | "CO1P" | index size, u32 big-endian | SHA-256 of the index | index | entries, each as it is in transit |

    index = {"format": 1, "scope": <where in the archive it belongs>, "entries": [[<name>, <size>], ...]}

An entry carries its own checksums, so damage to one leaves the others usable.
"""

import hashlib
import json
import shutil
import struct
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

from ...cache import entry as entry_format
from ...errors import DamagedEntryError

FORMAT = 1
SUFFIX = ".pack"
MAX_ENTRIES = 50_000
MAX_INDEX_BYTES = 16 << 20
NAME = r"\d{13}-[0-9a-f]{32}"

_HEADER = struct.Struct(">4sI32s")
_MAGIC = b"CO1P"
_FIRST_READ_BYTES = 64 << 10
# Entries are stored in the order of first use, so the next ones are likely to be wanted next.
_READ_AHEAD_BYTES = 1 << 20


def new_name() -> str:
    """Unique, and later ones sort later."""
    return f"{time.time_ns() // 1_000_000:013d}-{uuid.uuid4().hex}"


def write(target: Path, scope: str, entries: Iterable[tuple[str, bytes]]) -> list[str]:
    """Takes encoded entries one at a time, so that memory does not grow with the pack. Returns their names."""
    with tempfile.TemporaryFile(dir=target.parent) as body:
        listing = [(name, body.write(data)) for name, data in entries]
        if len(listing) > MAX_ENTRIES:
            raise DamagedEntryError(f"a pack holds at most {MAX_ENTRIES} entries, not {len(listing)}")
        index = json.dumps({"format": FORMAT, "scope": scope, "entries": listing}).encode()
        body.seek(0)
        with target.open("wb") as file:
            file.write(_HEADER.pack(_MAGIC, len(index), hashlib.sha256(index).digest()) + index)
            shutil.copyfileobj(body, file)
    return [name for name, _ in listing]


class Pack:
    """A pack that is open for reading, through `read(start, end)`. A damaged one raises `DamagedEntryError`."""

    def __init__(self, read: Callable[[int, int], bytes], size: int, scope: str) -> None:
        self.size = size
        self._read = read
        self._window = (0, b"")
        header = self._bytes(0, _HEADER.size, _FIRST_READ_BYTES)
        magic, index_size, digest = _HEADER.unpack(header)
        if magic != _MAGIC or index_size > MAX_INDEX_BYTES:
            raise DamagedEntryError(f"it is not a pack of format {FORMAT} with an index of at most 16 MiB")
        index = self._bytes(_HEADER.size, index_size, 0)
        if hashlib.sha256(index).digest() != digest:
            raise DamagedEntryError("its index does not match its checksum")
        self.spans = _spans(index, scope, _HEADER.size + index_size, size)

    @classmethod
    def of_file(cls, path: Path, scope: str) -> "Pack":
        def read(start: int, end: int) -> bytes:
            with path.open("rb") as file:
                file.seek(start)
                return file.read(end - start)

        return cls(read, path.stat().st_size, scope)

    def encoded(self, name: str, *, read_ahead: bool = True) -> bytes:
        if name not in self.spans:
            raise DamagedEntryError(f"it lacks {name}")
        return self._bytes(*self.spans[name], _READ_AHEAD_BYTES if read_ahead else 0)

    def files(self, name: str) -> dict[str, bytes]:
        return entry_format.decode(name, self.encoded(name))

    def drop_buffer(self) -> None:
        """Drop what was read ahead."""
        self._window = (0, b"")

    def _bytes(self, start: int, size: int, at_least: int) -> bytes:
        if start + size > self.size:
            raise DamagedEntryError("it is cut short")
        first, data = self._window
        if not first <= start <= start + size <= first + len(data):
            first, data = self._window = start, self._read(start, min(self.size, start + max(size, at_least)))
        if len(part := data[start - first : start - first + size]) != size:
            raise DamagedEntryError("it is cut short")
        return part


def _spans(index: bytes, scope: str, start: int, end: int) -> dict[str, tuple[int, int]]:
    spans = {}
    try:
        fields = json.loads(index)
        if (fields["format"], fields["scope"]) != (FORMAT, scope):
            raise DamagedEntryError(f"it is not a pack of format {FORMAT} for {scope}")
        if len(fields["entries"]) > MAX_ENTRIES:
            raise DamagedEntryError(f"it has more than {MAX_ENTRIES} entries")
        for name, size in fields["entries"]:
            if type(size) is not int or not 0 <= size <= entry_format.MAX_ENCODED_BYTES:
                raise DamagedEntryError(f"an entry's size is not from 0 to {entry_format.MAX_ENCODED_BYTES}")
            spans[entry_format.check_name(name)] = (start, size)
            start += size
    except (ValueError, TypeError, KeyError, RecursionError):
        raise DamagedEntryError("its index cannot be read") from None
    if start != end:
        raise DamagedEntryError("it is cut short" if start > end else "it has grown")
    return spans
