"""Keeps the summary and the saved report current while the job runs, so that a job that is killed has both."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from ..exchange.membership import Membership
from ..recorder.stats import Stats
from ..report import Figures, Report
from ..settings import Settings
from ..utils.faults import Faults
from ..utils.log import log
from .collector import EventCollector

_PEERS_S = 2.0  # The other ranks settle at about the time that rank 0 does, and post within this.
_ASK_EVERY_S = 30.0
_MAX_EARLY_SUMMARIES = 3  # Work may settle before the first step, as while a checkpoint loads.


class Publisher:
    """Other ranks post their figures and events. Rank 0 logs and saves them."""

    def __init__(
        self, settings: Settings, membership: Membership, stats: Stats, faults: Faults, figures: Callable[[], Figures]
    ) -> None:
        self._membership, self._faults, self._figures = membership, faults, figures
        self._collector = EventCollector(Path(settings.report_file), stats, faults) if settings.report_file else None
        self._lock = threading.RLock()
        self._post_lock = threading.Lock()  # Apart, so that no step waits for the file to be written.
        self._summary, self._summaries = "", 0
        self._summarise_at: float | None = None
        self._asked_at, self._updates_seen = time.monotonic(), 0

    def post(self) -> None:
        with self._post_lock:
            self._membership.post_figures(self._figures())
            if self._collector:
                self._collector.post(self._membership.session)

    def on_tick(self, is_due: bool, has_settled: bool) -> None:
        """Runs on the clock's thread."""
        now, membership = time.monotonic(), self._membership
        with self._lock, self._faults.guard("updating the report", "it is made at the end", report_loss=False):
            if membership.rank != 0:
                if is_due:
                    self.post()
                    if self._collector and (session := membership.session):
                        session.count_update(1)
                return
            if has_settled and self._summaries < _MAX_EARLY_SUMMARIES:
                self._summarise_at = now + _PEERS_S * bool(membership.session)
            if self._summarise_at is not None and now >= self._summarise_at:
                self.publish(membership.report(self._figures()))
            elif self._collector and (is_due or self._have_peers_changed(now)):
                self._save(membership.report(self._figures()))

    def publish(self, report: Report) -> None:
        """Log the summary, unless it has been logged as it is, and save the report."""
        with self._lock:
            self._summarise_at = None
            if self._summary != (summary := report.summary()):
                self._summary, self._summaries = summary, self._summaries + 1
                log.info("%s", summary)
            self._save(report)

    def _save(self, report: Report) -> None:
        if self._collector:
            self._collector.fetch(self._membership.session)
            self._collector.save(report)

    def _have_peers_changed(self, now: float) -> bool:
        if now - self._asked_at < _ASK_EVERY_S or not (session := self._membership.session):
            return False
        self._asked_at, seen, self._updates_seen = now, self._updates_seen, session.count_update(0)
        return seen != self._updates_seen
