"""A rank's background work: writing the archive, and evicting from the node's caches."""

import functools
from collections.abc import Mapping

from .archive.writer import ArchiveWriter
from .cache.eviction import BackgroundEvictor, InductorDir, TritonDir
from .cache.placement import Placement, private_name
from .compilers.context import CompileContext
from .compilers.inductor.graphs import best_configs
from .entries.kinds import Home
from .exchange.membership import Membership
from .settings import Settings
from .utils.faults import Faults


class BackgroundTasks:
    """The archive is written once a minute, and also after each scope, and as the rank leaves the store."""

    def __init__(
        self,
        settings: Settings,
        placements: Mapping[str, Placement],
        context: CompileContext | None,
        membership: Membership,
        faults: Faults,
    ) -> None:
        self._context, self._faults = context, faults
        cache_dirs = [
            TritonDir(found.folder) if compiler == "Triton" else InductorDir(found.folder / private_name())
            for compiler, found in placements.items()
        ]
        self._evictor = BackgroundEvictor(cache_dirs, int(settings.cache_limit_gb * 1e9), faults)
        self._writer = None
        if context and context.archives and not settings.archive_read_only:
            locations = {home: reader.location for home, reader in context.archives.items()}
            read_local = functools.partial(context.cache.encoded, for_archive=True)
            self._writer = ArchiveWriter(
                locations, read_local, context.base_archives, membership, context.check_run_dir
            )
        for reader in context.layers(Home.KERNELS) if context and membership.rank == 0 else ():
            reader.prefetch()

    def start_archiving(self) -> None:
        with self._faults.guard("archiving", "that is left to the end of the job"):
            if self._writer and self._context:
                best_configs.publish_finished(self._context)
                self._writer.request_flush()

    def finish_archiving(self) -> None:
        if self._writer:
            self._writer.finish()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        for reader in self._context.all_archives if self._context else ():
            reader.close()
        self._evictor.close()
