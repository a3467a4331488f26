"""Follows which graphs a rank uses, and writes those of a node's ranks to the archive as one pack.

The ranks of a node meet in a folder, where each leaves its files and a list of them. Whichever finds that all have got
equally far writes the pack, so no rank waits for another.
"""

import hashlib
import json
import math
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from ..cache import runs
from ..cache.archive import graphs
from ..cache.archive import pack as pack_format
from ..cache.archive.storage import Storage
from ..cache.whole_file import write_whole
from ..errors import StoreLostError
from ..exchange.graph_vote import GraphVote
from ..signals import suppress
from .graph_restorer import GraphRestorer
from .kernel_keeper import STAMP_EVERY_S
from .site import Site


class GraphKeeper:
    """Paths are relative to Inductor's folder. A `graph` is the folder of one cache key, and `None` for other files."""

    def __init__(self, site: Site, cache_root: Path, rank: int, world_size: int, vote: GraphVote | None) -> None:
        self._site, self._rank, self._vote = site, rank, vote
        generation = graphs.new_generation(sys.argv)
        generation = vote.agree_on_name(generation) if vote else generation
        self._folder = f"{graphs.folder_of(site.stack, world_size)}/{generation}"
        self._meeting = runs.join_run(cache_root, generation)
        self._lock = threading.Lock()
        self._used: dict[str, tuple[str | None, str]] = {}  # For each file, its graph and the entry with its content.
        self._restored: dict[str, str] = {}  # For each file, the pack that it came from.
        self._to_stamp: set[str] = set()
        self._stamped_at = -math.inf
        self._has_learnt = False
        self._storage: Storage | None = None
        self._leave_list(final=False)
        self._restorer: GraphRestorer | None = GraphRestorer(site, rank, world_size, vote)

    def take_restored(self) -> dict[str, bytes]:
        """Gives the files once, at the first call."""
        files: dict[str, bytes] = {}
        restorer, self._restorer = self._restorer, None
        for pack, of_pack in reversed((restorer.take() if restorer else {}).items()):
            files |= of_pack
            self._restored |= dict.fromkeys(of_pack, pack)
        return files

    def own_among(self, files: list[str]) -> list[str]:
        """Under one key, a node's folder may also hold what its other ranks wrote."""
        return [file for file in files if file in self._restored or file in self._used] or files

    def note(self, file: str, data: bytes, graph: str | None, *, written: bool) -> None:
        if self._site.settings.archive_read_only:
            return
        name = hashlib.sha256(data).hexdigest()
        if not (self._meeting.path / name).exists():
            write_whole(self._meeting.path / name, data)
        with self._lock:
            self._used[file] = graph, name
            if graph and file in self._restored and self._rank == 0:
                self._to_stamp.add(self._restored[file])
        if not self._has_learnt and (written or (graph and file not in self._restored)):
            self._has_learnt = True
            if self._vote:
                self._vote.say_learnt()

    def flush(self, *, final: bool) -> bool:
        """Gives `True` if the archive has grown. `final` says that this rank has ended well."""
        with self._lock:
            stamps, self._to_stamp = self._to_stamp, set()
        for pack in stamps:
            self._open().stamp(pack)
        with suppress(StoreLostError):
            self._has_learnt = self._has_learnt or bool(self._vote and self._vote.anyone_learnt())
        self._leave_list(final=final)
        if not self._has_learnt:
            return False
        with filelock.FileLock(self._meeting.path / "lock", timeout=self._site.settings.archive_timeout_s):
            return self._write_for_node()

    def close(self) -> None:
        if self._restorer:
            self._restorer.close()
        self._meeting.close()
        runs.remove_if_unused(self._meeting.path)

    def _open(self) -> Storage:
        self._storage = self._storage or self._site.open()
        return self._storage

    def _leave_list(self, *, final: bool) -> None:
        with self._lock:
            count = len({graph for graph, _ in self._used.values() if graph})
            files = {file: name for file, (_, name) in self._used.items()}
        listing = {"rank": self._rank, "count": count, "final": final, "files": files}
        write_whole(self._meeting.path / f"rank-{self._rank}", json.dumps(listing).encode())

    def _write_for_node(self) -> bool:
        meeting = self._meeting.path
        lists = [json.loads(path.read_bytes()) for path in sorted(meeting.glob("rank-*"))]
        counts, all_ended = {each["count"] for each in lists}, all(each["final"] for each in lists)
        state = json.loads((meeting / "state").read_bytes()) if (meeting / "state").exists() else {}
        contents = {str(each["rank"]): each["files"] for each in lists}
        is_due = contents != state.get("contents") and (len(counts) == 1 or all_ended)
        if is_due:
            stem = f"{self._folder}/{graphs.node_name((each['rank'] for each in lists), counts)}"
            pack_format.write(meeting / "pack", self._folder, self._entries(lists))
            self._open().put(meeting / "pack", stem + pack_format.SUFFIX, stamped="0" in contents)
            previous, state = state.get("stem"), {"stem": stem, "contents": contents}
            write_whole(meeting / "state", json.dumps(state).encode())
            for suffix in (pack_format.SUFFIX, graphs.FINAL) if previous else ():
                self._open().remove(f"{previous}{suffix}")
            self._stamped_at = time.monotonic()
        if all_ended and not state.get("ended"):
            write_whole(meeting / "pack", b"")
            self._open().put(meeting / "pack", state["stem"] + graphs.FINAL)
            write_whole(meeting / "state", json.dumps(state | {"ended": True}).encode())
        if state and self._rank == 0 and time.monotonic() - self._stamped_at > STAMP_EVERY_S:
            self._stamped_at = time.monotonic()
            self._open().stamp(state["stem"] + pack_format.SUFFIX)
        return is_due

    def _entries(self, lists: list[dict[str, Any]]) -> Iterator[tuple[str, bytes]]:
        written = set()
        for each in lists:
            yield graphs.section_entry(each["rank"], each["files"])
            for name in each["files"].values():
                if name not in written:
                    written.add(name)
                    yield graphs.content_entry(name, (self._meeting.path / name).read_bytes())
