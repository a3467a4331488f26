"""Keeps the summary and the saved report current while the job runs, so that a job that is killed has both."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace

from ..exchange.membership import Membership
from ..recorder.stats import Stats
from ..report import Figures, Report, findings_of
from ..settings import Settings
from ..utils.faults import Faults
from ..utils.log import log
from . import job_info
from .collector import EventCollector

_PEERS_S = 2.0  # The other ranks settle at about the time that rank 0 does, and post within this.
_ASK_EVERY_S = 30.0  # Whether another rank has posted. Less in a small job whose trainer logs the figures.
_MAX_EARLY_SUMMARIES = 3  # Work may settle before the first step, as while a checkpoint loads.


class Publisher:
    """Other ranks post their figures and events. Rank 0 logs and saves them."""

    def __init__(
        self, settings: Settings, membership: Membership, stats: Stats, faults: Faults, figures: Callable[[], Figures]
    ) -> None:
        self._membership, self._faults, self._figures = membership, faults, figures
        self._settings, self._started_at = settings, job_info.started_at()
        path = job_info.report_path(str(settings.report_file)) if settings.report_file else None
        self._collector = EventCollector(path, stats, faults) if path else None
        self._lock = threading.RLock()
        self._post_lock = threading.Lock()  # Apart, so that no step waits for the file to be written.
        self._summary, self._summaries = "", 0
        self._notes: set[str] = set()
        self._summarise_at: float | None = None
        self._asked_at, self._updates_seen = time.monotonic(), 0
        self._news, self._news_posted, self._has_reader = 0, 0, False

    def report(self, own: Figures, *, fresh: bool = True) -> Report:
        report = self._membership.report(own, fresh=fresh)
        with self._faults.guard("describing the job", "the report lacks its id, versions and settings"):
            if self._membership.rank == 0:
                return replace(report, job=job_info.of_this_job(self._settings, self._started_at))
        return report

    def note_news(self) -> None:
        self._news += 1

    def news(self) -> int:
        """A number that grows when Dynamo has worked on this rank or, on rank 0, when another rank has posted."""
        self._has_reader = True
        return self._news

    def summarise_soon(self) -> None:
        self._summarise_at = time.monotonic() + _PEERS_S * bool(self._membership.session)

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
                if is_due or self._news != self._news_posted:
                    self._news_posted = self._news
                    self.post()
                    if session := membership.session:
                        session.count_update(1)
                return
            if has_settled and self._summaries < _MAX_EARLY_SUMMARIES:
                self.summarise_soon()
            if self._summarise_at is not None and time.monotonic() >= self._summarise_at:
                self.publish(self.report(self._figures()))
            elif self._have_peers_changed(now):
                self._save(self.report(self._figures()))
                self.note_news()
            elif self._collector and is_due:
                self._save(self.report(self._figures()))

    def publish(self, report: Report) -> None:
        """Log the summary and each note, unless it has been logged as it is, and save the report."""
        with self._lock:
            self._summarise_at = None
            summary, total = report.summary(), report.total
            notes = [*findings_of(total), *(f"next, {hint}" for hint in total.advice[:1])]
            own = report.ranks[0]  # It has logged these two kinds as they came up.
            self._notes.update(
                findings_of(Figures(not_shared=own.not_shared, tuned_on_every_rank=own.tuned_on_every_rank))
            )
            lines = [note for note in notes if note not in self._notes]
            self._notes.update(notes)
            if self._summary != summary:
                self._summary, self._summaries = summary, self._summaries + 1
                lines[:0] = summary.splitlines()
            for line in lines:
                log.info("%s", line)
            self._save(report)

    def _save(self, report: Report) -> None:
        if self._collector:
            self._collector.fetch(self._membership.session)
            self._collector.save(report)

    def _have_peers_changed(self, now: float) -> bool:
        session = self._membership.session
        if not session or not (self._collector or self._has_reader):
            return False
        every_s = min(_ASK_EVERY_S, session.world_size / 16) if self._has_reader else _ASK_EVERY_S
        if now - self._asked_at < every_s:
            return False
        self._asked_at, seen, self._updates_seen = now, self._updates_seen, session.count_update(0)
        return seen != self._updates_seen
