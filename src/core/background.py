"""A rank's background work: writing the archive, and evicting from the node's caches."""

from collections.abc import Mapping

from .archive.graph_vote import GraphVote
from .archive.graph_writer import GraphWriter
from .archive.writer import ArchiveWriter
from .cache.eviction import BackgroundEvictor, InductorDir, TritonDir
from .cache.placement import Placement, private_name
from .compilers.context import CompileContext
from .exchange.membership import Membership
from .exchange.session import Session
from .settings import Settings
from .utils.faults import Faults


class BackgroundTasks:
    """Runs that work after each barrier or first step, and as the rank joins or leaves the store."""

    def __init__(
        self,
        settings: Settings,
        placements: Mapping[str, Placement],
        context: CompileContext | None,
        membership: Membership,
        faults: Faults,
    ) -> None:
        self._faults = faults
        self._failed = False
        cache_dirs = [
            TritonDir(found.folder) if compiler == "Triton" else InductorDir(found.folder / private_name())
            for compiler, found in placements.items()
        ]
        self._evictor = BackgroundEvictor(cache_dirs, int(settings.cache_limit_gb * 1e9))
        self._evictor.evict_if_needed()
        self._writer = None
        if context and context.archive:
            self._writer = ArchiveWriter(context.archive.location, context.cache, membership)
            if membership.rank == 0:
                context.archive.prefetch()

    def graphs(self) -> GraphWriter | None:
        return self._writer.graphs() if self._writer else None

    def on_connect(self, session: Session) -> None:
        vote = GraphVote(session.client, session.prefix)
        with self._faults.guard("joining the vote on graphs", "all ranks compile theirs"):
            if self._writer:
                self._writer.start_graphs(vote)
                return
        if session.is_local_leader or self._writer:
            vote.cancel()

    def on_disconnect(self) -> None:
        if self._writer:
            self._writer.stop_graphs()

    def after_scope(self) -> None:
        with self._faults.guard("looking after the caches", "that is left to the end of the job"):
            self._flush(final=False)
            self._evictor.evict_if_needed()

    def before_leaving(self, *, failed: bool) -> None:
        """Rank 0 starts to write the archive now, while the other ranks can still upload their entries."""
        self._failed = failed
        self._flush(final=not failed)

    def on_leave(self) -> None:
        """Finish the archive, which needs the store."""
        if self._writer:
            self._writer.finish(failed=self._failed)

    def close(self) -> None:
        if self._writer:
            self._writer.finish(failed=self._failed)
            self._writer.close()
        self._evictor.close()

    def _flush(self, *, final: bool) -> None:
        if self._writer:
            self._writer.request_flush(final=final)
