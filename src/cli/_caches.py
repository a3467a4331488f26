"""One view of a node's cache and of an archive, for `compile-once cache`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.archive import eviction as archive_eviction
from ..core.archive import survey
from ..core.archive.storage import Storage
from ..core.archive.survey import StackContents
from ..core.cache import eviction
from ..core.cache.eviction import InductorDir, TritonDir
from ..core.cache.kernel_facts import facts_of
from ..core.cache.placement import local_folders, private_name
from ..core.cache.run_dirs import is_unused
from ..core.compilers.locations import INDUCTOR, TRITON
from ..core.entries.kinds import compiler_of
from ..core.settings import Settings
from ..core.utils.files import read_if_possible


@dataclass(frozen=True)
class StoredItem:
    """An item of either kind of cache. `source` is the `CacheItem` or `ArchiveItem` that it stands for."""

    path: str
    size: int
    in_use: bool
    source: Any


class NodeView:
    """One of this node's caches."""

    def __init__(self, kind: str, place: Path, cache_dir: eviction.CacheDir, limit_bytes: int) -> None:
        self.kind, self.place, self.limit_bytes = kind, str(place), limit_bytes
        self._dir = cache_dir

    def items(self) -> list[StoredItem]:
        return self._wrap(list(self._dir.items()))

    def stacks(self, items: list[StoredItem]) -> list[StackContents]:
        found: dict[str, StackContents] = {}
        for path in (Path(item.path) for item in items if isinstance(self._dir, TritonDir)):
            contents = found.setdefault(path.parent.name, StackContents(path.parent.name))
            contents.winners += path.name.startswith(survey.WINNER_PREFIX)
            if compiler := compiler_of(path.name):
                contents.other_kernels[compiler] += 1
            elif facts := facts_of({file.name: read_if_possible(file) or b"" for file in path.glob("*.json")}):
                contents.facts[facts] += 1
        return list(found.values())

    def find_damage(self, item: StoredItem) -> str | None:
        return self._dir.find_damage(item.source)

    def prune(self, limit_bytes: int, *, dry_run: bool) -> list[StoredItem]:
        if dry_run:
            return self._wrap(eviction.to_evict(self._dir, list(self._dir.items()), limit_bytes))
        return self._wrap(eviction.prune(self._dir, limit_bytes))

    def remove(self, items: list[StoredItem]) -> list[StoredItem]:
        return self._wrap(eviction.remove(self._dir, [item.source for item in items]))

    def _wrap(self, items: list[eviction.CacheItem]) -> list[StoredItem]:
        pinned = self._dir.pinned()
        return [StoredItem(str(item.path), item.size, item.name in pinned, item) for item in items]


class ArchiveView:
    """An archive, with the same methods as `NodeView`."""

    def __init__(self, storage: Storage, place: str, limit_bytes: int) -> None:
        self.kind, self.place, self.limit_bytes = "archive", place, limit_bytes
        self._storage = storage

    def items(self) -> list[StoredItem]:
        return self._wrap(archive_eviction.list_items(self._storage))

    def stacks(self, items: list[StoredItem]) -> list[StackContents]:
        found = (survey.contents_of(self._storage, stack) for stack in survey.stacks_in(self._storage))
        return [contents for contents in found if not contents.is_empty]

    def find_damage(self, item: StoredItem) -> str | None:
        return archive_eviction.find_damage(self._storage, item.source)

    def prune(self, limit_bytes: int, *, dry_run: bool) -> list[StoredItem]:
        items = self._wrap(archive_eviction.to_evict(archive_eviction.list_items(self._storage), limit_bytes))
        return items if dry_run else self.remove(items)

    def remove(self, items: list[StoredItem]) -> list[StoredItem]:
        return [item for item in items if archive_eviction.remove(self._storage, item.source)]

    def _wrap(self, items: list[archive_eviction.ArchiveItem]) -> list[StoredItem]:
        return [StoredItem(f"{self.place}/{item.path}", item.size, item.is_in_use, item) for item in items]


CacheView = NodeView | ArchiveView


class _SpareDir(TritonDir):
    """Takes new kernels once a cache is full. Jobs pin nothing here, so all with a live job's `stack_id` are kept."""

    def __init__(self, folder: Path, caches: Sequence[TritonDir]) -> None:
        self.root, self._caches = folder, caches

    def pinned(self) -> set[str]:
        live = {run.parent.parent.name for cache in self._caches for run in cache.run_dirs() if not is_unused(run)}
        return {item.name for item in self.items() if item.path.parent.name in live}


def node_views(settings: Settings, *, elsewhere: bool) -> Iterator[NodeView]:
    """This node's caches, with `elsewhere` also those that jobs moved to other folders. No folder is created."""
    private, limit_bytes = private_name(), int(settings.cache_limit_gb * 1e9)
    triton_dirs, spare_dirs, inductor_dirs = [TRITON.wanted(settings) / private], [], [INDUCTOR.wanted(settings)]
    if elsewhere:
        triton_dirs += TRITON.moved_dirs(settings)
        spare_dirs += local_folders(TRITON.spare_name)
        inductor_dirs += INDUCTOR.moved_dirs(settings) + local_folders(INDUCTOR.spare_name)
    caches = [TritonDir(folder) for folder in _existing(triton_dirs)]
    for cache in caches:
        if cache.root.is_dir():
            yield NodeView(TRITON.name, cache.root.parent, cache, limit_bytes)
    for folder in _existing(spare_dirs):
        yield NodeView(TRITON.name, folder, _SpareDir(folder, caches), limit_bytes)
    for root in _existing([folder / private for folder in inductor_dirs]):
        yield NodeView(INDUCTOR.name, root.parent, InductorDir(root), limit_bytes)


def _existing(folders: list[Path]) -> list[Path]:
    """Each folder once, although two variables may lead to it by different links."""
    return list({os.path.realpath(folder): folder for folder in folders if os.path.isdir(folder)}.values())
