"""Finds this node's caches for `compile-once cache`, wherever jobs have had to put them. It makes no folder."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..core.cache import placement
from ..core.cache.eviction import InductorArea, TritonArea
from ..core.cache.runs import is_unused
from ..core.compilers import versions
from ..core.settings import Settings
from .stock import NodeStock


class _SpareArea(TritonArea):
    """Takes the kernels of jobs whose own cache has filled. A job cannot pin them there, so all of its stack's stay."""

    def __init__(self, folder: Path, caches: Sequence[TritonArea]) -> None:
        self.home, self._caches = folder, caches

    def pinned(self) -> set[str]:
        live = {run.parent.parent.name for cache in self._caches for run in cache.runs() if not is_unused(run)}
        return {unit.name for unit in self.units() if unit.path.parent.name in live}


def wanted_folders(settings: Settings) -> tuple[Path, Path]:
    """Triton's and Inductor's."""
    if settings.cache_dir:
        return Path(settings.cache_dir, "triton"), Path(settings.cache_dir, "inductor")
    return versions.tritons_folder(), versions.inductors_folder()


def find(settings: Settings, *, elsewhere: bool) -> Iterator[NodeStock]:
    """With `elsewhere`, also those outside the wanted folders."""
    private, limit_bytes = placement.private_name(), int(settings.cache_limit_gb * 1e9)
    tritons, inductors = wanted_folders(settings)

    def moved(wanted: Path, purpose: str) -> list[Path]:
        # Jobs leave a cache_dir only if it is unusable, so otherwise the moved caches are those of other jobs.
        if elsewhere and (not settings.cache_dir or placement.why_unfit(wanted, code=True)):
            return [*placement.per_host_folders(wanted, purpose).values(), *placement.local_folders(purpose)]
        return []

    def spare(purpose: str) -> list[Path]:
        return placement.local_folders(purpose) if elsewhere else []

    caches = [TritonArea(folder) for folder in _existing(tritons / private, *moved(tritons, "triton"))]
    for cache in caches:
        if cache.home.is_dir():
            yield NodeStock("Triton", cache.home.parent, cache, limit_bytes)
    for folder in _existing(*spare("spare")):
        yield NodeStock("Triton", folder, _SpareArea(folder, caches), limit_bytes)
    folders = [inductors, *moved(inductors, "inductor"), *spare("spare-inductor")]
    for home in _existing(*(folder / private for folder in folders)):
        yield NodeStock("Inductor", home.parent, InductorArea(home), limit_bytes)


def _existing(*folders: Path) -> list[Path]:
    """Each once, although two variables may lead to it by different links."""
    return list({os.path.realpath(folder): folder for folder in folders if os.path.isdir(folder)}.values())
