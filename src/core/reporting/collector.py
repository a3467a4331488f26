"""Brings the ranks' events to rank 0, which saves them with the report in `report_file`."""

from dataclasses import asdict
from pathlib import Path

from ..exchange.session import Session
from ..recorder.stats import BUILDS, Event, Stats
from ..report import Report
from ..utils.faults import Faults
from ..utils.log import describe
from ..utils.signals import raise_if_from_signal
from .report_file import SavedReport

MAX_RANKS_IN_FULL = 128  # Higher ranks post only their builds, to limit the traffic through the store.

# A program may activate several times, as for `fit` and then `test`, and its file covers them all.
_saved: dict[Path, SavedReport] = {}


class EventCollector:
    """Posts a rank's events to the store, and on rank 0 fetches and saves them."""

    def __init__(self, path: Path, stats: Stats, faults: Faults) -> None:
        self._path, self._stats, self._faults = path, stats, faults
        self._earlier = _saved.get(path, SavedReport(Report({}), {}))
        self._posted = 0
        self._fetched: dict[str, dict[int, list[Event]]] = {}

    def post(self, session: Session | None) -> None:
        if session and session.rank:
            events = self._stats.events()[self._posted :]
            self._posted += len(events)
            if session.rank >= MAX_RANKS_IN_FULL:
                events = [event for event in events if event.what in BUILDS]
            session.post_events([asdict(event) for event in events])

    def fetch(self, session: Session | None) -> None:
        with self._faults.guard("reading the ranks' timelines", "the saved report lacks some", report_loss=False):
            if session and session.rank == 0:
                found = self._fetched[f"{session.rank_info}/{session.prefix}"] = {}
                for rank in range(1, session.world_size):
                    found[rank] = [Event(**fields) for fields in session.events_of(rank)]

    def save(self, report: Report) -> None:
        events = {rank: [e for found in self._fetched.values() for e in found.get(rank, ())] for rank in report.ranks}
        _saved[self._path] = self._earlier.followed_by(SavedReport(report, events | {0: self._stats.events()}))
        try:
            _saved[self._path].write(self._path)
        except OSError as error:
            raise_if_from_signal(error)
            message = f"the report cannot be saved as {self._path} ({describe(error)}): set report_file to another"
            self._faults.warn_once("report_file", message)
