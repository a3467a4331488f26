"""The shared cache of graphs. A node keeps them only in Inductor's own folder, and the store only for one job.

So deleting Inductor's folder has the effect that it has on stock. An entry holds the files that Inductor has under one
key: several, if they have different guards on their shapes.
"""

import contextlib
import itertools
import os
import sys
import time
from pathlib import Path

from ....cache import entry as entry_format
from ....cache.entry import Files
from ....cache.node_cache import Entry, NodeCache
from ....shared_cache import JOB_ONLY, EntryKey, EntryKind, SharedCache
from ....utils.files import digest_of, read_if_possible
from ....utils.signals import suppress
from ...context import CompileContext
from ...versions import INDUCTOR_VARIABLE
from ..cache_dir import codecache

_PREFIX = f"{JOB_ONLY}graph-"
_MAX_LISTED = 1000


def is_graph(name: str) -> bool:
    return name.startswith(_PREFIX)


def entry_key(graph_key: str, label: str, conditions: object) -> EntryKey:
    return EntryKey(f"{_PREFIX}{graph_key}-{digest_of(repr(conditions).encode())[:16]}", label, EntryKind.GRAPH)


def listed_name(graph_key: str) -> str:
    """How a node lists a graph. An entry's name has conditions that are not known when the node joins."""
    return f"{_PREFIX}{graph_key}"


def listed_names() -> list[str]:
    folders = Path(os.environ.get(INDUCTOR_VARIABLE, os.devnull)).glob("fxgraph/*/*")
    return [listed_name(folder.name) for folder in itertools.islice(folders, _MAX_LISTED)]


def _graph_key(name: str) -> str:
    return name.removeprefix(_PREFIX).partition("-")[0]


class GraphFolder(NodeCache):
    """Inductor's `fxgraph` folder as a node cache. Each file there is named after its checksum."""

    def __init__(self, root: Path, staging: Path) -> None:
        super().__init__(root, staging)
        self._ignored: set[str] = set()

    def ignore_present(self, graph_key: str) -> None:
        """Call this before Inductor's look-up. If that misses, the files that are there now are of no use."""
        self._ignored.update(path.name for path in self._files(graph_key))

    def has(self, name: str) -> bool:
        return bool(self._files(_graph_key(name)))

    def read(self, name: str) -> Entry | None:
        found = {path.name: read_if_possible(path) for path in self._files(_graph_key(name))}
        intact = {file: data for file, data in found.items() if data and codecache().sha256_hash(data) == file}
        # One file and a few bytes are left for the entry's cost.
        fits = len(intact) < entry_format.MAX_FILES and sum(map(len, intact.values())) < entry_format.MAX_BYTES - 16
        return Entry(self.root, intact, time.time()) if intact and fits else None

    def install(self, name: str, files: Files, *, replace: bool = False) -> Entry:
        present = {path.name for path in self._files(_graph_key(name))}
        for file, data in entry_format.without_cost(files).items():
            if file not in present:
                with suppress(OSError):  # The rank then lowers the graph for itself.
                    codecache().FxGraphCache._write_to_local_cache(_graph_key(name), data)
        return Entry(self.root, files, time.time())

    def write_lock(self, name: str) -> contextlib.AbstractContextManager[bool]:
        return super().write_lock(_lock_name(name))

    def try_write_lock(self, name: str) -> contextlib.AbstractContextManager[bool]:
        return super().try_write_lock(_lock_name(name))

    def build_lock(self, name: str, timeout_s: float) -> contextlib.AbstractContextManager[bool]:
        """Another job on the node is not waited for, since nothing shows whether it makes progress."""
        return contextlib.nullcontext(True)

    def _files(self, graph_key: str) -> list[Path]:
        if not hasattr(sys.modules.get("torch._inductor.codecache"), "FxGraphCache"):  # Only a neighbour has graphs.
            return []
        folder = Path(codecache().FxGraphCache._get_tmp_dir(), graph_key[1:3], entry_format.check_name(graph_key))
        with suppress(OSError):
            return [
                folder / file for file in sorted(os.listdir(folder)) if file[0] != "." and file not in self._ignored
            ]
        return []


def _lock_name(name: str) -> str:
    """Graphs share a few lock files, since eviction removes only those of kernels."""
    return f"graphs-{name[-1]}"


class GraphCache(SharedCache):
    """A view of the job's graphs, for one look-up."""

    node_cache: GraphFolder

    def __post_init__(self) -> None:
        super().__post_init__()
        self.node_cache = GraphFolder(self.root, self.run_dir)

    @classmethod
    def of(cls, context: CompileContext) -> "GraphCache":
        kernels = context.cache
        return cls(
            kernels.root,
            kernels.run_dir,
            stats=kernels.stats,
            faults=kernels.faults,
            get_claims=kernels.get_claims,
            wait_timeout_s=kernels.wait_timeout_s,
            to_send=dict,
            since=kernels.since,
        )
