"""A rank's background work: writing the archive, and evicting from the node's caches."""

from collections.abc import Callable, Mapping

from .archive.writer import ArchiveWriter
from .cache.eviction import BackgroundEvictor, InductorDir, TritonDir
from .cache.placement import Placement, private_name
from .compilers.context import CompileContext
from .compilers.inductor.graphs import best_configs
from .exchange.membership import Membership
from .settings import Settings
from .utils.faults import Faults


class BackgroundTasks:
    """Runs that work after each barrier or first step, and as the rank leaves the store."""

    def __init__(
        self,
        settings: Settings,
        placements: Mapping[str, Placement],
        context: CompileContext | None,
        read_local: Callable[[str], bytes | None],
        membership: Membership,
        faults: Faults,
    ) -> None:
        self._context, self._faults = context, faults
        cache_dirs = [
            TritonDir(found.folder) if compiler == "Triton" else InductorDir(found.folder / private_name())
            for compiler, found in placements.items()
        ]
        self._evictor = BackgroundEvictor(cache_dirs, int(settings.cache_limit_gb * 1e9))
        self._evictor.evict_if_needed()
        self._writer = None
        if context and context.archive:
            graph_location = context.graph_archive.location if context.graph_archive else None
            self._writer = ArchiveWriter(context.archive.location, graph_location, read_local, membership)
            if membership.rank == 0:
                context.archive.prefetch()

    def after_scope(self) -> None:
        with self._faults.guard("looking after the caches", "that is left to the end of the job"):
            self.start_archiving()
            self._evictor.evict_if_needed()

    def start_archiving(self) -> None:
        if self._writer and self._context:
            best_configs.publish_finished(self._context)
            self._writer.request_flush()

    def finish_archiving(self) -> None:
        if self._writer:
            self._writer.finish()

    def close(self) -> None:
        if self._writer:
            self._writer.finish()
            self._writer.close()
        self._evictor.close()
