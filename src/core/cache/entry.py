"""The entry format: a few named files with checksums, as a folder on disk or as one string of bytes.

The manifest is the same in both::

    <SHA-256 of the next line, in hex> \\n
    {"format": 1, "name": <entry>, "files": [[<file>, <size>, <SHA-256>], ...]}

On disk it is the file `compile-once.manifest`, beside the files. In transit::

    | "CO1E" | manifest size, u32 big-endian | manifest | zlib of the files, joined in the manifest's order |
"""

import io
import json
import re
import struct
import zlib
from collections.abc import Callable, Mapping

from ..errors import DamagedEntryError
from ..utils.files import digest_of

FORMAT = 1
MANIFEST = "compile-once.manifest"
MAX_FILES = 64
MAX_BYTES = 256 << 20
MAX_MANIFEST_BYTES = 64 << 10
MAX_ENCODED_BYTES = 260 << 20
MAX_RATIO = 100  # Of inflated to compressed size, against zip bombs.
ANY_RATIO_BYTES = 1 << 20  # Up to this size, any ratio is allowed.
COST = "compile-once.cost"  # The seconds that the build took, as text. It is one of the files, but not the compiler's.

Files = Mapping[str, bytes]

_HEADER = struct.Struct(">4sI")
_MAGIC = b"CO1E"
_PIECE_BYTES = 1 << 20


class HashedFiles(dict[str, bytes]):
    """Files with their checksums, so that a large one is hashed once for the peers and the node's disk."""

    def __init__(self, files: Files, hashed: Files | None = None) -> None:
        """Checksums are taken from `hashed` where it has the same files."""
        super().__init__(files)
        hashed = files if hashed is None else hashed
        known = hashed.digests if isinstance(hashed, HashedFiles) else {}
        self.digests: dict[str, str] = {
            file: known[file] if file in known and hashed[file] is data else digest_of(data)
            for file, data in files.items()
        }


def check_name(name: object) -> str:
    """Refuse a name that could leave its folder, or that a file system would refuse."""
    plain = isinstance(name, str) and re.fullmatch(r"[^/\\\x00-\x1f\ud800-\udfff]+", name)
    if not plain or name in (".", "..", MANIFEST) or len(plain.group().encode()) > 240:
        raise DamagedEntryError(f"{name!r:.80} is not a plain file name of at most 240 bytes")
    return plain.group()


def manifest_of(name: str, files: Files) -> bytes:
    check_limits(name, [len(data) for data in files.values()])
    digests = HashedFiles(files).digests
    listing = [[check_name(file), len(data), digests[file]] for file, data in files.items()]
    body = json.dumps({"format": FORMAT, "name": name, "files": listing}).encode()
    return digest_of(body).encode() + b"\n" + body


def verified(name: str, manifest: bytes, read: Callable[[str, int], bytes]) -> dict[str, bytes]:
    """The files of an entry, each taken from `read(file, size)` and checked against the manifest."""
    files = {}
    for file, size, digest in _listing(name, manifest):
        files[file] = read(file, size)
        if len(files[file]) != size or digest_of(files[file]) != digest:
            raise DamagedEntryError(f"{file!r} does not match its checksum")
    return files


def encode(name: str, files: Files, *, compress: bool = True) -> bytes:
    """Makes one copy of the files, and no more. Compressing costs ten times as much as all the rest."""
    manifest, size = manifest_of(name, files), sum(map(len, files.values()))
    head = _HEADER.pack(_MAGIC, len(manifest)) + manifest
    if compress and _is_worth_compressing(max(files.values(), key=len)):
        data = _deflated(head, files, level=1)
        if size <= _max_inflated(len(data) - len(head)):
            return data
    return _deflated(head, files, level=0)


def _is_worth_compressing(data: bytes) -> bool:
    if len(data) <= _PIECE_BYTES:
        return True
    sample = b"".join(data[start : start + 4096] for start in range(0, len(data), len(data) // 64))
    return len(zlib.compress(sample, 1)) < 0.9 * len(sample)


def _deflated(head: bytes, files: Files, level: int) -> bytes:
    stream, output = zlib.compressobj(level), io.BytesIO()
    output.write(head)
    for data in files.values():
        for start in range(0, len(data), _PIECE_BYTES):
            output.write(stream.compress(data[start : start + _PIECE_BYTES]))
    output.write(stream.flush())
    return output.getvalue()


def decode(name: str, data: bytes) -> dict[str, bytes]:
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise DamagedEntryError(f"the bytes are not an entry of format {FORMAT}")
    end = _HEADER.size + _HEADER.unpack_from(data)[1]
    stream, rest = zlib.decompressobj(), data[end:]
    allowed = _max_inflated(len(rest))

    def inflate(_: str, size: int) -> bytes:
        # Never inflates more than the manifest declares. To zlib a limit of 0 means no limit.
        nonlocal rest, allowed
        if (allowed := allowed - size) < 0:
            raise DamagedEntryError(f"the files are compressed more than {MAX_RATIO}-fold")
        if not size:
            return b""
        try:
            part = stream.decompress(rest, size)
        except zlib.error as error:
            raise DamagedEntryError(f"the files cannot be decompressed: {error}") from None
        rest = stream.unconsumed_tail
        return part

    return verified(name, data[_HEADER.size : end], inflate)


def without_cost(files: Files) -> dict[str, bytes]:
    return {file: data for file, data in files.items() if file != COST}


def cost_of(files: Files) -> float:
    text = files.get(COST, b"")
    return float(text) if re.fullmatch(rb"\d{1,9}\.\d+", text) else 0.0


def _max_inflated(payload_bytes: int) -> int:
    return max(ANY_RATIO_BYTES, MAX_RATIO * payload_bytes)


def _listing(name: str, manifest: bytes) -> list[tuple[str, int, str]]:
    digest, _, body = manifest.partition(b"\n")
    if len(manifest) > MAX_MANIFEST_BYTES or digest != digest_of(body).encode():
        raise DamagedEntryError("the manifest does not match its checksum")
    try:
        fields = json.loads(body)
        if (fields["format"], fields["name"]) != (FORMAT, name):
            raise DamagedEntryError(f"the manifest is not that of {name} in format {FORMAT}")
        listing = [(check_name(file), int(size), str(sha)) for file, size, sha in fields["files"]]
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise DamagedEntryError("the manifest cannot be read") from None
    check_limits(name, [size for _, size, _ in listing])
    return listing


def check_limits(name: str, sizes: list[int]) -> None:
    if not 0 < len(sizes) <= MAX_FILES or min(sizes) < 0 or sum(sizes) > MAX_BYTES:
        raise DamagedEntryError(
            f"{name} has {len(sizes)} files and {sum(sizes)} bytes; "
            f"an entry holds 1 to {MAX_FILES} files and at most {MAX_BYTES >> 20} MiB"
        )
