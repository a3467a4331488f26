"""Payloads in the store, in chunks. A `tag` keeps two uploads of the same bytes apart, so that one can be removed."""

from ..errors import DamagedEntryError
from ..utils.files import digest_of
from .store import StoreClient, StoreConnection

# A value over 8 MiB kills the connection, and so does a write of 65,536 bytes on torch 2.7.
CHUNK_BYTES = 60_000
MAX_BYTES = 260 << 20


def upload(client: StoreClient, data: bytes, tag: str = "") -> None:
    digest = digest_of(data)
    for start in range(0, len(data), CHUNK_BYTES):
        client.set(f"blob/{digest}{tag}/{start}", data[start : start + CHUNK_BYTES])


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
    if digest_of(data := b"".join(chunks)) != digest:
        raise DamagedEntryError("the payload in the store does not match its checksum")
    return data
