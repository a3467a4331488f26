"""Records which graphs a rank uses, and writes those of a node's ranks to the archive as one pack.

The ranks of a node share a folder, where each puts its files and a list of them. The rank that finds that all have
equally many graphs writes the pack, so no rank waits for another.
"""

import json
import math
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import filelock

from ..cache import run_dirs
from ..errors import StoreLostError
from ..utils.files import digest_of, write_atomic
from ..utils.signals import suppress
from .formats import graphs
from .formats import pack as pack_format
from .graph_reader import GraphReader
from .graph_vote import GraphVote
from .kernel_writer import TOUCH_EVERY_S
from .location import ArchiveLocation
from .storage import Storage


class GraphWriter:
    """Records the files of one rank's graphs, and uploads them. Paths are relative to Inductor's folder."""

    def __init__(self, location: ArchiveLocation, rank: int, world_size: int, vote: GraphVote | None) -> None:
        self._location, self._rank, self._vote = location, rank, vote
        generation = graphs.new_generation(sys.argv)
        generation = vote.agree_on_name(generation) if vote else generation
        self._folder = f"{graphs.folder_of(location.stack, world_size)}/{generation}"
        self._shared_dir = run_dirs.open_shared_dir(location.cache_root, generation)
        self._lock = threading.Lock()
        self._used: dict[str, tuple[str | None, str]] = {}  # For each file, its graph and the entry with its content.
        self._restored: dict[str, str] = {}  # For each file, the pack that it came from.
        self._to_touch: set[str] = set()
        self._touched_at = -math.inf
        self._has_new_graph = False
        self._storage: Storage | None = None
        self._write_listing(final=False)
        self._reader: GraphReader | None = GraphReader(location, rank, world_size, vote)

    def take_restored(self) -> dict[str, bytes]:
        """The files that were fetched from the archive. Later calls return nothing."""
        files: dict[str, bytes] = {}
        reader, self._reader = self._reader, None
        for pack, of_pack in reversed((reader.take() if reader else {}).items()):
            files |= of_pack
            self._restored |= dict.fromkeys(of_pack, pack)
        return files

    def filter_own(self, files: list[str]) -> list[str]:
        """Leave out what the node's other ranks wrote under the same key."""
        return [file for file in files if file in self._restored or file in self._used] or files

    def record(self, file: str, data: bytes, graph: str | None, *, written: bool) -> None:
        """Note that the rank uses a file. `graph` is the folder of its cache key, or `None` if it is not a graph."""
        if self._location.settings.archive_read_only:
            return
        name = digest_of(data)
        if not (self._shared_dir.path / name).exists():
            write_atomic(self._shared_dir.path / name, data)
        with self._lock:
            self._used[file] = graph, name
            if graph and file in self._restored and self._rank == 0:
                self._to_touch.add(self._restored[file])
        if not self._has_new_graph and (written or (graph and file not in self._restored)):
            self._has_new_graph = True
            if self._vote:
                self._vote.report_new_graph()

    def flush(self, *, final: bool) -> bool:
        """Returns `True` if the archive has grown. `final` means that this rank has ended without an error."""
        with self._lock:
            to_touch, self._to_touch = self._to_touch, set()
        for pack in to_touch:
            self._open().touch(pack)
        with suppress(StoreLostError):
            self._has_new_graph = self._has_new_graph or bool(self._vote and self._vote.any_new_graph())
        self._write_listing(final=final)
        if not self._has_new_graph:
            return False
        with filelock.FileLock(self._shared_dir.path / "lock", timeout=self._location.settings.archive_timeout_s):
            return self._write_for_node()

    def close(self) -> None:
        if self._reader:
            self._reader.close()
        self._shared_dir.close()
        run_dirs.remove_if_unused(self._shared_dir.path)

    def _open(self) -> Storage:
        self._storage = self._storage or self._location.open()
        return self._storage

    def _write_listing(self, *, final: bool) -> None:
        with self._lock:
            count = len({graph for graph, _ in self._used.values() if graph})
            files = {file: name for file, (_, name) in self._used.items()}
        listing = {"rank": self._rank, "count": count, "final": final, "files": files}
        write_atomic(self._shared_dir.path / f"rank-{self._rank}", json.dumps(listing).encode())

    def _write_for_node(self) -> bool:
        shared_dir = self._shared_dir.path
        listings = [json.loads(path.read_bytes()) for path in sorted(shared_dir.glob("rank-*"))]
        counts, all_ended = {each["count"] for each in listings}, all(each["final"] for each in listings)
        state = json.loads((shared_dir / "state").read_bytes()) if (shared_dir / "state").exists() else {}
        contents = {str(each["rank"]): each["files"] for each in listings}
        should_upload = contents != state.get("contents") and (len(counts) == 1 or all_ended)
        if should_upload:
            stem = f"{self._folder}/{graphs.node_name((each['rank'] for each in listings), counts)}"
            pack_format.write(shared_dir / "pack", self._folder, self._entries(listings))
            self._open().put(shared_dir / "pack", stem + pack_format.SUFFIX, touched="0" in contents)
            previous, state = state.get("stem"), {"stem": stem, "contents": contents}
            write_atomic(shared_dir / "state", json.dumps(state).encode())
            for suffix in (pack_format.SUFFIX, graphs.FINAL) if previous else ():
                self._open().remove(f"{previous}{suffix}")
            self._touched_at = time.monotonic()
        if all_ended and not state.get("ended"):
            write_atomic(shared_dir / "pack", b"")
            self._open().put(shared_dir / "pack", state["stem"] + graphs.FINAL)
            write_atomic(shared_dir / "state", json.dumps(state | {"ended": True}).encode())
        if state and self._rank == 0 and time.monotonic() - self._touched_at > TOUCH_EVERY_S:
            self._touched_at = time.monotonic()
            self._open().touch(state["stem"] + pack_format.SUFFIX)
        return should_upload

    def _entries(self, listings: list[dict[str, Any]]) -> Iterator[tuple[str, bytes]]:
        written = set()
        for each in listings:
            yield graphs.section_entry(each["rank"], each["files"])
            for name in each["files"].values():
                if name not in written:
                    written.add(name)
                    yield graphs.content_entry(name, (self._shared_dir.path / name).read_bytes())
