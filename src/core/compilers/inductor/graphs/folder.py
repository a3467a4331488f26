"""The node's graphs. They are kept only in Inductor's own folder, so deleting that has the effect that it has on stock.

An entry that serves all devices is kept under its own key, as it was made. Each device that has used it has a moved
copy under torch's key.

Inductor takes any file under its key whose guards hold. Ranks with one key can need different files, so it is shown
one file at a time.
"""

import contextlib
import os
import shutil
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .... import patch_table
from ....cache import entry as entry_format
from ....cache import graph_record
from ....cache.entry import Files
from ....cache.graph_record import GraphRecord
from ....cache.node_cache import Entry, NodeCache, write_files
from ....cache.placement import private_name
from ....cache.usage import Usage
from ....entries import EntryKey
from ....entries.places import NodePlace
from ....errors import DamagedEntryError
from ....patches import Patches
from ....utils.files import digest_of, read_if_possible
from ....utils.signals import suppress
from ...versions import INDUCTOR_VARIABLE
from ..cache_dir import codecache, folder_of_key, is_autograd_key
from .name import key_in

_CONTENT, _RECORD = "graph", "record.json"  # The files of an entry.
_SHOWN = "entry"  # The only file that AOTAutograd reads on torch 2.7. Inductor takes any name.
_RECORD_BYTES = 1 << 16
_MAX_LISTED = 1000


@dataclass(frozen=True)
class GraphFile:
    """A graph of Inductor's, or an entry of AOTAutograd's. One that a stock process wrote has no record."""

    data: bytes
    record: GraphRecord | None
    written_at: float

    @classmethod
    def of_entry(cls, name: str, files: Files) -> "GraphFile":
        data, record = files.get(_CONTENT, b""), graph_record.parse(files.get(_RECORD))
        if record is None or (record.entry, record.sha256) != (name, digest_of(data)):
            raise DamagedEntryError(f"{name} does not hold a graph with a record of format {graph_record.FORMAT}")
        return cls(data, record, time.time())

    @property
    def entry(self) -> str | None:
        return self.record.entry if self.record else None


class _ThreadState(threading.local):
    """What this thread's look-up is shown, and the record for the graph that it saves."""

    view: Path | None = None
    record: GraphRecord | None = None


_thread = _ThreadState()


def install(patches: Patches) -> None:
    patches.apply(patch_table.GRAPH_FOLDERS, _folder_of_kind)
    patches.apply(patch_table.GRAPH_WRITE, _write)


def inductor_dir() -> Path:
    """A node's first rank serves graphs before it has imported Inductor."""
    is_imported = hasattr(sys.modules.get("torch._inductor.codecache"), "FxGraphCache")
    return Path(codecache().cache_dir() if is_imported else os.environ.get(INDUCTOR_VARIABLE, os.devnull))


def files_under(key: str, is_wanted: Callable[[GraphRecord | None], bool]) -> Iterator[GraphFile]:
    for path, record in _records_under(key):
        if is_wanted(record):
            with suppress(OSError):
                file = GraphFile(path.read_bytes(), record, path.stat().st_mtime)
                if record is None or record.sha256 == digest_of(file.data):
                    yield file


def put(key: str, data: bytes, record: GraphRecord) -> None:
    autograd_cache = sys.modules["torch._functorch._aot_autograd.autograd_cache"].AOTAutogradCache
    cache = autograd_cache if is_autograd_key(key) else codecache().FxGraphCache
    with suppress(OSError), recording(record):  # A later look-up then fetches it again.
        cache._write_to_local_cache(key, data)


def keep_copy(key: str, file: GraphFile) -> None:
    """Keep an entry's graph under another key too: the entry's, or torch's for a device."""
    if file.record and not any(files_under(key, lambda record: bool(record and record.entry == file.entry))):
        put(key, file.data, file.record)


@contextlib.contextmanager
def recording(record: GraphRecord | None) -> Iterator[None]:
    """The graph that torch writes in the block gets this record."""
    _thread.record = record
    try:
        yield
    finally:
        _thread.record = None


@contextlib.contextmanager
def showing_only(key: str, file: GraphFile | None, scratch: Path) -> Iterator[None]:
    """In the block torch finds this file under the key, and no other."""
    view = scratch / uuid.uuid4().hex
    try:
        if file:
            with suppress(OSError):  # On a full disk the look-up misses.
                write_files(view / folder_of_key(key), {_SHOWN: file.data})
        _thread.view = view
        yield
    finally:
        _thread.view = None
        shutil.rmtree(view, ignore_errors=True)


class GraphFolder(NodePlace):
    """Those files as a place for entries.

    It has no build lock. Another job on the node is not waited for, since nothing shows whether it makes progress.
    """

    def __init__(self, kernel_root: Path, usage: Usage) -> None:
        self._locks, self._usage = NodeCache(kernel_root, kernel_root), usage

    def has(self, name: str) -> bool:
        return any(record and record.entry == name for _, record in _records_under(key_in(name)))

    def peek(self, name: str) -> Entry | None:
        file = next(files_under(key_in(name), lambda record: bool(record and record.entry == name)), None)
        if not file or not file.record or len(file.data) > entry_format.MAX_BYTES - _RECORD_BYTES:
            return None
        self._pin(name)
        cost = f"{file.record.cost_s:.3f}".encode()
        files = {_CONTENT: file.data, _RECORD: file.record.to_bytes(), entry_format.COST: cost}
        return replace(Entry.in_memory(files), written_at=file.written_at)

    def put(self, key: EntryKey, files: Files) -> Entry:
        """Its callers hold the write lock."""
        file = GraphFile.of_entry(key.name, files)
        assert file.record
        self._pin(key.name)
        if not any(files_under(key_in(key.name), lambda record: record == file.record)):
            put(key_in(key.name), file.data, file.record)
        return Entry.in_memory(files)

    def newest(self, count: int) -> list[str]:
        count = min(count, _MAX_LISTED)
        with suppress(OSError):
            paths = list((inductor_dir() / private_name() / graph_record.FOLDER).iterdir())
            if len(paths) > count:
                paths.sort(key=os.path.getmtime, reverse=True)
            records = (graph_record.parse(read_if_possible(path)) for path in paths[:count])
            return list(dict.fromkeys(record.entry for record in records if record and record.entry))
        return []

    def write_lock(self, name: str) -> contextlib.AbstractContextManager[bool]:
        """Graphs share a few lock files, since eviction removes only those of kernels."""
        return self._locks.write_lock(f"graphs-{digest_of(name.encode())[0]}")

    def _pin(self, name: str) -> None:
        """The pins are also the list from which rank 0 learns what to archive."""
        self._usage.pin(name, self._locks.root / name)


def _records_under(key: str) -> list[tuple[Path, GraphRecord | None]]:
    root, folder = inductor_dir(), folder_of_key(entry_format.check_name(key))
    with suppress(OSError):
        names = sorted(name for name in os.listdir(root / folder) if not name.startswith("."))
        return [(root / folder / name, graph_record.read(root / private_name(), f"{folder}/{name}")) for name in names]
    return []


def _folder_of_kind(original: Callable[..., str], /, *args: Any) -> str:
    folder = original(*args)
    return str(_thread.view / os.path.basename(folder)) if _thread.view else folder


def _write(original: Callable[..., None], path: Any, content: str | bytes, *args: Any, **kwargs: Any) -> None:
    """If the record cannot be written, neither is its graph, which would then serve ranks of any name."""
    if _thread.record and isinstance(content, bytes):
        root = inductor_dir()
        record = replace(_thread.record, sha256=digest_of(content))
        record.write(root / private_name(), os.path.relpath(path, root))
    original(path, content, *args, **kwargs)
