"""Payloads in the store, in chunks. A `tag` keeps two uploads of the same bytes apart, so that one can be removed."""

from collections.abc import Callable

from ..errors import DamagedEntryError
from ..utils.files import digest_of
from .store import StoreClient, StoreConnection

# A value over 8 MiB kills the connection, and so does a write of 65,536 bytes on torch 2.7.
CHUNK_BYTES = 60_000
MAX_BYTES = 260 << 20
_BYTES_PER_CALL = 8 * CHUNK_BYTES  # Each call of the client has one deadline, and costs two changes of thread.


def digest_of_head(data: bytes) -> str:
    """Names a payload. Each is an entry, which begins with the checksums of its files, and is checked against those."""
    return digest_of(data[: 2 * CHUNK_BYTES])


def upload(
    client: StoreClient, data: bytes, digest: str, tag: str = "", on_progress: Callable[[], object] = bool
) -> None:
    def write(store: StoreConnection, first: int) -> None:
        for start in range(first, min(len(data), first + _BYTES_PER_CALL), CHUNK_BYTES):
            store.set(f"blob/{digest}{tag}/{start}", data[start : start + CHUNK_BYTES])

    for first in range(0, len(data), _BYTES_PER_CALL):
        client.call(write, first)
        on_progress()


def remove(store: StoreConnection, digest: str, size: int, tag: str) -> None:
    for start in range(0, min(size, MAX_BYTES), CHUNK_BYTES):
        store.delete(f"blob/{digest}{tag}/{start}")


def download(client: StoreClient, digest: str, size: int, tag: str = "") -> bytes:
    if not 0 <= size <= MAX_BYTES:
        raise DamagedEntryError(f"a payload of {size} bytes is past the limit of {MAX_BYTES}")
    chunks = []
    for start in range(0, size, CHUNK_BYTES):
        chunks.append(client.read(f"blob/{digest}{tag}/{start}"))
        if len(chunks[-1]) != min(CHUNK_BYTES, size - start):
            break
    data = b"".join(chunks)
    if digest_of_head(data) != digest:
        raise DamagedEntryError("the payload in the store does not match its checksum")
    return data
