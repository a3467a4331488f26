"""Reads kernels and winners from a folder that stock Triton has filled, where nothing has a checksum."""

import itertools
import json
import os
import shlex
import struct
from collections.abc import Iterator
from pathlib import Path

from ..errors import DamagedEntryError
from ..utils.log import log, printable
from ..utils.signals import raise_if_from_signal, suppress
from . import entry as entry_format
from .entry import Files
from .kernel_facts import facts_of

GROUP_PREFIX = "__grp__"  # Of the file in which Triton lists a kernel's files. It is written last.
_FOLDERS_TRIED = 20
MENTIONED = ".stock-cache-mentioned"  # A file in the node's cache.
_BINARIES = (".cubin", ".hsaco")
_ELF_HEADER = struct.Struct("<4s28xQQ6xHHHH")  # Magic, offsets of the two tables, and their rows' size and number.


def kernel_folders(cache: Path, depth: int = 3) -> Iterator[Path]:
    """Those that may hold a kernel or a winner. Inductor has its own in `triton/<device>/`. No link is followed."""
    with suppress(OSError), os.scandir(cache) as listing:
        for item in listing:
            if not item.is_dir(follow_symlinks=False):
                continue
            if item.name == "triton" or (item.name.isdecimal() and len(item.name) < 4):
                yield from kernel_folders(Path(item.path), depth - 1) if depth > 1 else ()
            elif any(Path(item.path).glob("*.json")):
                yield Path(item.path)


def read(folder: Path) -> Files:
    """Raises `DamagedEntryError` if what the folder holds is incomplete or malformed."""
    with suppress(OSError):
        for path in folder.glob("*.autotune.json"):
            return {entry_format.check_name(path.name): read_winner(path)}
    return _read_kernel(folder)


def read_winner(path: Path) -> bytes:
    """The file in which Triton keeps the timings of one tuning. Raises `DamagedEntryError`."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        data = _read(path)
        if json.loads(data)["configs_timings"]:
            return data
    raise DamagedEntryError("its timings are missing or malformed")


def _read_kernel(folder: Path) -> Files:
    """The listing has absolute paths, of which only the names are used, so the cache may have been moved or copied."""
    try:
        (listing,) = folder.glob(f"{GROUP_PREFIX}*.json")
        names = list(map(entry_format.check_name, json.loads(_read(listing))["child_paths"]))
        sizes = [(folder / name).lstat().st_size for name in names]
        entry_format.check_limits(folder.name, sizes)
        files = {name: _read(folder / name) for name in names}
    except OSError as error:
        raise_if_from_signal(error)
        raise DamagedEntryError(f"{Path(error.filename or folder).name!r} cannot be read: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise DamagedEntryError("it has no list of its files that can be read") from None
    if listing.name.removeprefix(GROUP_PREFIX) not in files or not facts_of(files):
        raise DamagedEntryError("its metadata is missing or malformed")
    binaries = [data for name, data in files.items() if name.endswith(_BINARIES)]
    if not (binaries and all(map(_is_whole_elf, binaries)) and all(files.values())):
        raise DamagedEntryError("its binary is missing, or a file is cut short")
    return files


def _read(path: Path) -> bytes:
    """Neither follows a link nor waits on a pipe."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        return file.read(min(os.fstat(file.fileno()).st_size, entry_format.MAX_BYTES)) or b""


def _is_whole_elf(binary: bytes) -> bool:
    """Its tables of segments and sections come last."""
    if len(binary) < _ELF_HEADER.size:
        return False
    magic, segments_at, sections_at, segment_size, segments, section_size, sections = _ELF_HEADER.unpack_from(binary)
    end = max(segments_at + segment_size * segments, sections_at + section_size * sections)
    return bool(magic == b"\x7fELF" and end <= len(binary) and any(binary[end - 64 : end]))


def mention_once(stock_dir: Path, own_root: Path) -> None:
    """The first job of a stack that finds kernels in the stock cache says how to take them in."""
    marker = own_root / MENTIONED
    if marker.exists() or not any(map(_has_listing, itertools.islice(kernel_folders(stock_dir), _FOLDERS_TRIED))):
        return
    with suppress(OSError):
        marker.touch(exist_ok=False)
        command = f"compile-once cache import {shlex.quote(str(stock_dir))}"
        log.info("stock Triton's cache has kernels that this job does not use. To take them in: %s", printable(command))


def _has_listing(folder: Path) -> bool:
    return any(folder.glob(f"{GROUP_PREFIX}*"))
