"""What a rank does beside its steps: the archive, the size of the node's caches, and the saved report."""

from pathlib import Path

from .archiving.archivist import Archivist
from .archiving.graph_keeper import GraphKeeper
from .cache.eviction import InductorArea, TritonArea
from .cache.placement import private_name
from .compilers.hooks import Compilers
from .compilers.workshop import Workshop
from .exchange.graph_vote import GraphVote
from .exchange.session import Session
from .faults import Faults
from .janitor import Janitor
from .membership import Membership
from .recorder import Recorder
from .report import Report
from .settings import Settings
from .tally import Tally


class Upkeep:
    def __init__(
        self,
        settings: Settings,
        compilers: Compilers,
        shop: Workshop | None,
        membership: Membership,
        tally: Tally,
        faults: Faults,
    ) -> None:
        self._membership, self._faults = membership, faults
        self._failed = False
        self._recorder = Recorder(Path(settings.report_file), tally, faults) if settings.report_file else None
        areas = [
            TritonArea(place.folder) if compiler == "Triton" else InductorArea(place.folder / private_name())
            for compiler, place in compilers.places.items()
        ]
        self._janitor = Janitor(areas, int(settings.cache_limit_gb * 1e9))
        self._janitor.nudge()
        self._archivist = None
        if shop and shop.site and shop.archive and compilers.handoff:
            self._archivist = Archivist(shop.site, compilers.handoff, shop.supply, membership)
            membership.on_disconnect = self._archivist.left
            if membership.rank == 0:
                shop.archive.prepare()
        membership.on_connect, membership.on_farewell = self._on_connect, self._on_farewell

    def graphs(self) -> GraphKeeper | None:
        return self._archivist.graphs() if self._archivist else None

    def after_scope(self) -> None:
        with self._faults.shield("looking after the caches", "that is left to the end of the job"):
            if self._recorder:
                self._recorder.post(self._membership.session)
            if self._archivist:
                self._archivist.nudge()
            self._janitor.nudge()

    def before_farewell(self, *, failed: bool) -> None:
        """Rank 0 starts to write now, while other ranks are still there to serve it."""
        self._failed = failed
        if self._recorder:
            self._recorder.post(self._membership.session)
        if self._archivist:
            self._archivist.nudge(final=not failed)

    def save(self, report: Report) -> None:
        if self._recorder:
            self._recorder.save(report)

    def close(self) -> None:
        if self._archivist:
            self._archivist.finish(failed=self._failed)
            self._archivist.close()
        self._janitor.close()

    def _on_connect(self, session: Session) -> None:
        vote = GraphVote(session.link, session.prefix)
        with self._faults.shield("joining the vote on graphs", "all ranks compile theirs"):
            if self._archivist:
                self._archivist.joined(vote)
                return
        if session.is_nodes_first or self._archivist:
            vote.abstain()

    def _on_farewell(self) -> None:
        if self._recorder:
            self._recorder.fetch(self._membership.session)
        if self._archivist:
            self._archivist.finish(failed=self._failed)
